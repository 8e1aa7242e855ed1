"""Requests to a bucket. Their failures become our errors, which quote no secret."""

import errno
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

from normalize_ckpt.buckets.connect import connect
from normalize_ckpt.errors import (
    CHECK_ACCESS,
    EnvironmentFailure,
    InputError,
    NormalizeError,
    changed,
)

Value = TypeVar("Value")
Version = dict[str, str]  # what a conditional write goes by: GCS has its own numbers
REQUESTS = ThreadPoolExecutor(64, "bucket")  # its tasks never wait for one another
TRIES = 5  # for answers that break off; obstore itself retries the requests that fail
STATUS = re.compile(r"(?:status |\()code: (\d{3})([A-Za-z ]*)")  # or as Azure's deletes have it
ASKING_FOR_CREDENTIALS = re.compile(r"performing token request|/latest/(api/token|meta-data/)")
ERROR_CODE = re.compile(r"<Code>([\w.]{1,64})</Code>")
SECRET_VARIABLE = re.compile(r"KEY|SECRET|TOKEN|SAS|PASSWORD", re.IGNORECASE)
AGAIN = "check the network and the endpoint, then run the same command again"


class Object(NamedTuple):
    size: int
    etag: str
    modified: float


class ConflictError(OSError):
    """The object is not the one that a conditional request expected."""


OS_ERRORS: dict[str, tuple[type[OSError], int]] = {
    **dict.fromkeys(("401", "403"), (PermissionError, errno.EACCES)),
    "404": (FileNotFoundError, errno.ENOENT),
    **dict.fromkeys(("409", "412"), (ConflictError, errno.EBUSY)),
}


class _BrokenError(Exception):
    pass


class Key(NamedTuple):
    """An object or a prefix in the bucket whose URL is `root`."""

    root: str
    name: str

    def __str__(self) -> str:
        return f"{self.root}/{self.name}".rstrip("/")

    def split(self) -> tuple["Key", str]:
        """Its folder, and its name there."""
        folder, _, name = self.name.rpartition("/")
        return Key(self.root, folder), name

    def entries(self) -> dict[str, Object | None]:
        """What lies right under this prefix. None stands for a folder."""
        found = self._ask(lambda store: store.list_with_delimiter(self.name))
        # Consoles and mounts mark a folder with an empty object of its own name.
        objects = {o["path"]: _object(o) for o in found["objects"] if o["path"] != self.name}
        keys = objects | dict.fromkeys(found["common_prefixes"])
        return {key.rpartition("/")[2]: keys[key] for key in sorted(keys)}

    def head(self) -> Object:
        return _object(self._ask(lambda store: store.head(self.name)))

    def fetch(self, expected: Object, start: int, stop: int) -> memoryview:
        """A range of the `expected` version."""

        def get(store: Any) -> memoryview:
            answer = store.get(self.name, options={"range": (start, stop), "if_match": etag})
            if _object(answer.meta).etag != expected.etag:  # some servers ignore conditions
                raise ConflictError
            if len(data := memoryview(answer.bytes())) != stop - start:
                raise _BrokenError(f"{len(data):,} bytes came, and not {stop - start:,}")
            return data

        etag = f'"{expected.etag}"'
        try:
            return self._ask(get)
        except (ConflictError, FileNotFoundError):
            raise changed(self) from None

    def read(self) -> tuple[bytes, Object, Version]:
        """All of a small object, as it is now."""

        def get(store: Any) -> tuple[bytes, Object, Version]:
            meta = (answer := store.get(self.name)).meta
            return bytes(answer.bytes()), _object(meta), _version(meta)

        return self._ask(get)

    def put(self, content: bytes | Iterable[bytes], **settings: Any) -> str:
        """Gives the ETag. A failure aborts the upload, as does an error that `content` raises."""
        done = self._ask(lambda store: store.put(self.name, content, **settings), tries=1)
        return _bare(done["e_tag"])

    def swap(self, content: bytes, old: Version | None) -> Version:
        """Writes only over the `old` version, or where there is nothing."""
        try:
            return _version(self._ask(lambda s: s.put(self.name, content, mode=old or "create")))
        except FileNotFoundError:
            raise ConflictError from None

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            self._ask(lambda store: store.delete(self.name))

    def _ask(self, request: Callable[[Any], Value], tries: int = TRIES) -> Value:
        if threading.current_thread() is threading.main_thread():  # obstore is deaf to signals
            return REQUESTS.submit(self._ask, request, tries).result()
        while True:
            try:
                return request(store_of(self.root))
            except (ConflictError, NormalizeError):
                raise
            except Exception as error:
                if _broke_off(error) and (tries := tries - 1):
                    continue
                ours = self._failure(error)
            raise ours  # out here, so that the library's error is not even its context

    def _failure(self, error: Exception) -> Exception:
        if ASKING_FOR_CREDENTIALS.search(text := str(error)):
            return EnvironmentFailure(f"{self}: no credentials were found", CHECK_ACCESS)
        if not (status := STATUS.search(text)):
            fix = AGAIN if "HTTP error" in text or _broke_off(error) else CHECK_ACCESS
            return EnvironmentFailure(f"{self}: {_harmless(text) or type(error).__name__}", fix)
        code = match[1] if (match := ERROR_CODE.search(text)) else ""
        answer = f"the server answered {status[1]}{status[2].rstrip()}" + f" ({code})" * bool(code)
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return InputError(f"the bucket {self.root} does not exist", "check its name")
        if status[1] in OS_ERRORS and code != "NoSuchUpload":
            kind, number = OS_ERRORS[status[1]]
            return kind(number, answer, str(self))
        return EnvironmentFailure(f"{self}: {answer}", AGAIN)


store_of = cache(connect)


def _broke_off(error: Exception) -> bool:
    return isinstance(error, _BrokenError) or "body error" in str(error)


def _harmless(text: str) -> str:
    """A server's answer may quote the request, and an address may hold a password or a token."""
    text = re.sub(r"(?<=://)[^/\s]*@|\?\S*|<.*", "", text.partition("\n")[0])
    for name, value in os.environ.items():
        if SECRET_VARIABLE.search(name) and len(value) >= 8:
            text = text.replace(value, "***")
    return " ".join(text.split())


def _object(meta: dict[str, Any]) -> Object:
    return Object(meta["size"], _bare(meta["e_tag"]), meta["last_modified"].timestamp())


def _version(meta: dict[str, Any]) -> Version:
    return {key: meta[key] for key in ("e_tag", "version") if meta[key]}


def _bare(etag: str | None) -> str:
    """Azure quotes it in headers, but not in listings."""
    return str(etag).removeprefix("W/").strip('"')
