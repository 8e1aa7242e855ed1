"""Results that are slow to make, kept between runs in the user's cache folder.

An entry is named by the hash of all that decides it, and begins with the hash of its content. One
that is missing, damaged or cannot be written costs only time.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

HASH_BYTES = 32


class Entry:
    def __init__(self, kind: str, inputs: Iterable[bytes]) -> None:
        name = hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in inputs))
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self._file = Path(home, "normalize-ckpt", kind, name.hexdigest())

    def read(self) -> bytes | None:
        """Only if this user wrote it: an entry may be machine code, and the folder a shared one."""
        if not self._file.is_absolute():  # the user has no home, and the working folder is anyone's
            return None
        with suppress(OSError), self._file.open("rb") as file:
            ours = not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid == os.geteuid()
            digest, content = file.read(HASH_BYTES), file.read()
            return content if ours and digest == self._digest(content) else None
        return None

    def write(self, content: bytes) -> None:
        if not self._file.is_absolute():
            return
        draft = self._file.with_suffix(f".{os.urandom(8).hex()}")
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.touch(0o600)
                draft.write_bytes(self._digest(content) + content)
                draft.replace(self._file)
            finally:
                draft.unlink(missing_ok=True)

    def _digest(self, content: bytes) -> bytes:
        return hashlib.sha256(self._file.name.encode() + content).digest()
