"""Python sources from the wheels of a package index, fetched by range: the binaries stay there."""

import io
import json
import re
import zipfile
from functools import cache
from urllib.parse import urljoin
from urllib.request import Request, urlopen

BLOCK = 1 << 20


def releases(index, project):
    """Each plain x.y.z version, oldest first, with the URL and size of an x86-64 wheel."""
    page = f"{index.rstrip('/')}/{project}/"
    with urlopen(Request(page, headers={"Accept": "application/vnd.pypi.simple.v1+json"})) as reply:
        files = json.load(reply)["files"]
    found = {}
    for file in files:
        if match := re.fullmatch(r"\w+-(\d+)\.(\d+)\.(\d+)-.*x86_64\.whl", file["filename"]):
            found[tuple(map(int, match.groups()))] = urljoin(page, file["url"]), file["size"]
    return dict(sorted(found.items()))


class RemoteFile(io.RawIOBase):
    def __init__(self, url, size):
        self.url, self.size, self.position = url, size, 0
        self.block = cache(self._fetch)

    def _fetch(self, number):
        span = f"bytes={number * BLOCK}-{min(self.size, (number + 1) * BLOCK) - 1}"
        with urlopen(Request(self.url, headers={"Range": span}), timeout=300) as reply:
            if reply.status != 206:
                raise OSError(f"{self.url} is not served by range")
            return reply.read()

    def seekable(self):
        return True

    def seek(self, offset, whence=0):
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, length=-1):
        stop, data = min(self.size, self.position + length if length >= 0 else self.size), b""
        while self.position < stop:
            number, offset = divmod(self.position, BLOCK)
            data += (more := self.block(number)[offset : offset + stop - self.position])
            self.position += len(more)
        return data


def sources(url, size, wanted):
    """The text of the members whose names match `wanted`."""
    with zipfile.ZipFile(RemoteFile(url, size)) as wheel:
        return {n: wheel.read(n).decode() for n in wheel.namelist() if re.fullmatch(wanted, n)}
