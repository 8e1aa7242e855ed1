"""JSON files that hold one object."""

import json
from pathlib import Path
from typing import Any

from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.sniff import sniff


def read_json(path: Path) -> Any:
    sniff(path)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        fix = "correct the file, or copy it again"
        raise InputError(f"{path} is not valid JSON: {error}", fix) from error


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise InputError(f"{path} does not hold a JSON object", "copy the file again")
    return value


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
