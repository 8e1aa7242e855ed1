"""JSON files, in any of the encodings that the standard library detects."""

import json
from pathlib import Path
from typing import Any

from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.formats.sniff import sniff

LARGEST = 256 << 20  # five times the largest tokenizers and indexes
DEEPEST = 100  # of what is written back; copying and printing recurse


def read_text(path: Path) -> str:
    sniff(path)
    if path.stat().st_size > LARGEST:
        raise invalid(path, f"it is larger than the limit of {LARGEST >> 20} MiB")
    with open_binary(path) as file:
        data = file.read(path.stat().st_size)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise invalid(path, f"byte {error.start} is not {error.encoding.upper()}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except ValueError as error:
        raise invalid(path, str(error)) from error
    except RecursionError as error:
        raise invalid(path, f"it is nested more than {DEEPEST} deep") from error


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise invalid(path, "it does not hold an object")
    level: list[Any] = [value]
    for _ in range(DEEPEST):
        inner = (x for item in level for x in (item.values() if type(item) is dict else item))
        level = [x for x in inner if type(x) in (dict, list)]
    if level:
        raise invalid(path, f"it is nested more than {DEEPEST} deep")
    return value


def foreign_encoding(path: Path) -> str | None:
    """Loaders read plain UTF-8 alone."""
    with open_binary(path) as file:
        encoding = json.detect_encoding(file.read(4))
    return {"utf-8": None, "utf-8-sig": "UTF-8 with a BOM"}.get(encoding, encoding.upper())


def invalid(path: Path, why: str) -> InputError:
    fix = "correct the file and save it as UTF-8, or copy it again"
    return InputError(f"{path} is not valid JSON: {why}", fix, "json-invalid", [path.name])


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
