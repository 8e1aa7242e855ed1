"""SHA256SUMS, as `sha256sum` writes and checks it."""

import hashlib
import io
import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.access import open_binary

NAME = "SHA256SUMS"
ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}  # a line that uses one starts with a backslash
LINE = re.compile(r"(\\?)([0-9a-fA-F]{64}) [ *](.+)")


def checksum_bytes(digests: Mapping[str, str]) -> bytes:
    lines = []
    for name, digest in sorted(digests.items()):
        escaped = name.translate(str.maketrans(ESCAPES))
        lines.append("\\" * (escaped != name) + f"{digest}  {escaped}\n")
    return "".join(lines).encode(errors="surrogateescape")


def digest_of(content: Path | bytes) -> str:
    """Of a small file."""
    with io.BytesIO(content) if isinstance(content, bytes) else open_binary(content) as file:
        return hashlib.sha256(file.read()).hexdigest()


def read_checksums(path: Path) -> dict[str, str]:
    digests, plain = {}, {escape: character for character, escape in ESCAPES.items()}
    with open_binary(path) as file:
        lines = file.read().splitlines()
    for number, raw in enumerate(lines, 1):
        if not (line := raw.decode("utf-8-sig", "surrogateescape")).strip():
            continue
        if not (match := LINE.fullmatch(line)):
            message = f"{path}: line {number} is not a SHA-256 and a file name"
            raise InputError(message, "copy the file again")
        escaped, digest, name = match.groups()
        if escaped:
            name = re.sub(r"\\.", lambda found: plain.get(found[0], found[0]), name)
        digests[inside(path, name)] = digest.lower()
    return digests


def inside(listing: Path, name: str) -> str:
    """A name from a file that lists others, once it is known to stay in that file's folder."""
    path = PurePath(name)  # on Windows, a drive or a backslash leads outside too
    if path.anchor or ".." in path.parts or "\0" in name:
        message = f"{listing} names {name}, which is outside its folder"
        raise InputError(message, "correct that name")
    return path.as_posix()
