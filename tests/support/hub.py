"""As much of the Hugging Face Hub as downloading takes, on 127.0.0.1."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def blob_name(name, data):
    large = name.endswith((".safetensors", ".gguf", ".bin"))
    return (
        hashlib.sha256(data) if large else hashlib.sha1(b"blob %d\0" % len(data) + data)
    ).hexdigest()


class Hub(ThreadingHTTPServer):
    """`downloaded` has the names of the files sent whole, and `ranged` the bytes sent in ranges.

    `busy` has, for a kind of request, the statuses and headers that it gets before its answer.
    """

    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.gated, self.allows_ranges = {}, set(), True
        self.requests, self.downloaded, self.ranged = 0, [], 0
        self.busy = {}

    @contextmanager
    def in_use(self, monkeypatch, home):
        settings = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        with self:
            yield
            self.shutdown()

    def publish(self, repo, folder, revision="main", **more):
        """Returns the commit."""
        found = (file for file in folder.rglob("*") if file.is_file())
        files = {str(file.relative_to(folder)): file.read_bytes() for file in found}
        return self.add_commit(repo, revision, files | more)

    def add_commit(self, repo, revision, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(
            dict.fromkeys((revision, commit), (commit, files))
        )
        return commit

    def handle_error(self, request, client_address):
        """A client that is refused its range hangs up."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        match = ROUTE.fullmatch(urlsplit(self.path).path)
        repo, kind, revision, name = map(unquote, match.groups("")) if match else [""] * 4
        asked = self.command if kind == "resolve" else "tree" if kind == "tree" else "info"
        if refusals := hub.busy.get("range" if self.headers["Range"] else asked):
            status, headers = refusals.pop(0)
            return self.answer(status, b"", headers)
        if repo not in hub.revisions:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in hub.revisions[repo]:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[repo][revision or "main"]
        if kind == "tree":
            return self.answer(200, json.dumps([self.entry(*f) for f in files.items()]).encode())
        if kind != "resolve":
            return self.answer(200, json.dumps({"id": repo, "sha": commit}).encode())
        if repo in hub.gated:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        data, span = files[name], re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and hub.allows_ranges:
            hub.ranged += len(part := data[int(span[1]) : int(span[2]) + 1])
            return self.answer(
                206, part, {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(data)}"}
            )
        hub.downloaded += [name] * (self.command == "GET" and not span)
        return self.answer(
            200, data, {"X-Repo-Commit": commit, "ETag": f'"{blob_name(name, data)}"'}
        )

    do_HEAD = do_GET  # noqa: N815

    def entry(self, name, data):
        return {"type": "file", "path": name, "size": len(data), "oid": ""}

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
