"""One bucket in memory, with as much of GCS's XML API and of Azure Blob Storage as we use."""

import itertools
import re
import threading
import time
import zlib
from email.utils import formatdate
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support.s3 import SECRET


class Blob(NamedTuple):
    data: bytes
    etag: str
    generation: int
    modified: float

    def headers(self):
        date = formatdate(self.modified, usegmt=True)
        return {"ETag": self.etag, "Last-Modified": date, "x-goog-generation": self.generation}


def xml(tag, *inner, **fields):
    own = (f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{tag}>{''.join((*own, *inner))}</{tag}>"


def refusal(status, code):
    return status, {}, xml("Error", Code=code).encode()


class ObjectStore:
    """An `upstream` for the proxy. The bucket is named "models"."""

    def __init__(self):
        self.blobs, self.uploads, self.blocks = {}, {}, {}
        self.numbers, self.lock = itertools.count(1), threading.Lock()

    def __call__(self, method, path, headers, body):
        url = urlsplit(path)
        bucket, _, key = unquote(url.path[1:]).partition("/")
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        if SECRET not in headers.get("Authorization", ""):
            return refusal(403, "AccessDenied")
        if bucket != "models":
            return refusal(404, "NoSuchBucket")
        with self.lock:
            if query.get("comp") == "batch":
                return self.delete_in_azure(body.decode())
            if not key:
                return 200, {}, self.listing(query).encode()
            if query.keys() & {"uploads", "uploadId", "comp"}:
                return self.in_parts(method, key, query, body)
            if method == "PUT":
                return self.put(key, headers, body)
            if method == "DELETE":
                return (204, {}, b"") if self.blobs.pop(key, None) else refusal(404, "NoSuchKey")
            return self.get(key, headers)

    def get(self, key, headers):
        if not (blob := self.blobs.get(key)):
            return refusal(404, "NoSuchKey")
        if headers["If-Match"] not in (None, blob.etag):
            return refusal(412, "PreconditionFailed")
        if not headers["Range"]:
            return 200, blob.headers() | {"Content-Length": len(blob.data)}, blob.data
        first, last = map(int, re.findall(r"\d+", headers["Range"]))
        span = f"bytes {first}-{min(last, len(blob.data) - 1)}/{len(blob.data)}"
        return 206, blob.headers() | {"Content-Range": span}, blob.data[first : last + 1]

    def put(self, key, headers, data):
        old = self.blobs.get(key, Blob(b"", "", 0, 0))
        if (
            (headers.get("If-None-Match") and old.etag)
            or headers.get("If-Match", old.etag) != old.etag
            or int(headers.get("x-goog-if-generation-match", old.generation)) != old.generation
        ):
            return refusal(412, "PreconditionFailed")
        etag = f'"{zlib.crc32(data):08x}{len(data):x}"'
        self.blobs[key] = Blob(data, etag, next(self.numbers), time.time())
        return 200, self.blobs[key].headers(), xml("Result", ETag=etag).encode()

    def delete_in_azure(self, batch):
        found = self.blobs.pop(unquote(re.search(r"DELETE /models/(\S+)", batch)[1]), None)
        status = "202 Accepted" if found else "404 The specified blob does not exist."
        part = ["Content-Type: application/http", "Content-ID: 0", "", f"HTTP/1.1 {status}", "", ""]
        text = "\r\n".join(["--batchresponse", *part, "--batchresponse--", ""])
        return 202, {"Content-Type": "multipart/mixed; boundary=batchresponse"}, text.encode()

    def in_parts(self, method, key, query, body):
        if query.get("comp") == "block":
            self.blocks[query["blockid"]] = body
            return 201, {}, b""
        if query.get("comp") == "blocklist":
            names = re.findall(r"<Uncommitted>(.*?)<", body.decode())
            return self.put(key, {}, b"".join(self.blocks[name] for name in names))
        if "uploads" in query:
            self.uploads[number := str(next(self.numbers))] = key, {}
            return 200, {}, xml("InitiateMultipartUploadResult", UploadId=number).encode()
        if query["uploadId"] not in self.uploads:
            return refusal(404, "NoSuchUpload")
        if method == "PUT":
            self.uploads[query["uploadId"]][1][query["partNumber"]] = body
            return 200, {"ETag": '"part"'}, b""
        _, parts = self.uploads.pop(query["uploadId"])
        if method == "DELETE":
            return 204, {}, b""
        numbers = re.findall(r"<PartNumber>(\d+)<", body.decode())
        return self.put(key, {}, b"".join(parts[number] for number in numbers))

    def listing(self, query):
        prefix = query.get("prefix", "")
        azure, entries = "comp" in query, {}
        for key in sorted(key for key in self.blobs if key.startswith(prefix)):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and "delimiter" in query:
                tag, field = ("BlobPrefix", "Name") if azure else ("CommonPrefixes", "Prefix")
                entries[f"{name}/"] = xml(tag, **{field: f"{prefix}{name}/"})
            else:
                entries[key] = (in_azure if azure else in_gcs)(key, self.blobs[key])
        if azure:
            return xml("EnumerationResults", xml("Blobs", *entries.values()), Prefix=prefix)
        return xml("ListBucketResult", *entries.values())


def in_gcs(key, blob):
    date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(blob.modified))
    return xml("Contents", Key=key, Size=len(blob.data), ETag=blob.etag, LastModified=date)


def in_azure(key, blob):
    fields = {"Last-Modified": blob.headers()["Last-Modified"], "Etag": blob.etag.strip('"')}
    fields |= {"Content-Length": len(blob.data), "Content-Type": "application/octet-stream"}
    return xml("Blob", xml("Properties", **fields), Name=key)
