"""What is kept of a case, and how two such records differ."""

import difflib
import hashlib
import json
import re
import stat
from contextlib import suppress
from pathlib import Path

MANIFEST, CHECKSUMS, STATE = "normalize-ckpt.json", "SHA256SUMS", ".normalize-ckpt-state.json"
TEXT_BELOW = 6000  # bytes; a smaller file is kept whole, so that a difference can be shown
DIFF_LINES = 12
VARYING = {
    r'(?<="seconds": )[\d.]+': "0",
    r"(?<= in )[\d.]+(?= s on )": "0",
    r"(?m)^((?:written|planned|up-to-date) +\S+ \S+ +)[\d.]+ +": r"\g<1>0 ",
    r"(?m)^\d+% of \S+ \w+\n": "",
    r"(?<=127\.0\.0\.1:)\d+": "0",
}
WORDING = ("message", "fix", "tool_version")


def steady(reply: dict) -> dict:
    """Without times, progress and the mock Hub's port."""
    for stream in ("stdout", "stderr"):
        for pattern, fixed in VARYING.items():
            reply[stream] = re.sub(pattern, fixed, reply[stream])
    return reply


def files_in(folder: Path) -> dict[str, dict]:
    found = {}
    for path in sorted(folder.rglob("*")):
        if path.name == STATE:
            continue
        entry = found[str(path.relative_to(folder))] = {"mode": stat.filemode(path.lstat().st_mode)}
        if path.is_file():
            data = path.read_bytes()
            entry["SHA-256"] = hashlib.sha256(data).hexdigest()
            if len(data) < TEXT_BELOW or path.name in (MANIFEST, CHECKSUMS):
                entry["text"] = data.decode(errors="backslashreplace")
    return found


def _blanked(value, model):
    """`value` without its wording, and without the keys that `model` lacks."""
    if isinstance(value, dict) and isinstance(model, dict):
        return {
            key: bool(item) if key in WORDING else _blanked(item, model[key])
            for key, item in value.items()
            if key in model
        }
    if isinstance(value, list) and isinstance(model, list):
        return [*map(_blanked, value, model), *value[len(model) :]]
    return value


def _json(text: str):
    with suppress(ValueError):
        return json.loads(text)
    return None


def _facts(record: dict, ignore_wording: bool) -> dict:
    """All that is compared, by a label. JSON is parsed where its wording is to be ignored."""
    facts = {}
    for number, reply in enumerate(record["steps"], 1):
        if ignore_wording:
            reply = {"exit code": reply["exit code"], "stdout": _json(reply["stdout"])}
        facts |= {f"{name} of step {number}": value for name, value in reply.items()}
    for name, entry in record["files"].items():
        if ignore_wording and name.endswith(MANIFEST):
            entry = {"mode": entry["mode"], "text": _json(entry["text"])}
        elif ignore_wording and name.endswith(CHECKSUMS):
            lines = re.sub(rf"\w+(?= +{MANIFEST})", "", entry["text"])
            entry = {"mode": entry["mode"], "text": lines}
        facts[f"file {name}"] = entry
    return facts


def _lines(value) -> list[str]:
    if isinstance(value, dict) and "mode" in value:
        return [line for item in value.values() for line in _lines(item)]
    if isinstance(value, str) and _json(value) is None:
        return value.split("\n")
    return json.dumps(_json(value) if isinstance(value, str) else value, indent=1).split("\n")


def differences(old: dict, new: dict, ignore_wording: bool) -> list[str]:
    """Each is a label and a short diff."""
    before, after, found = _facts(old, ignore_wording), _facts(new, ignore_wording), []
    for label in before | after:
        a, b = before.get(label, "(absent)"), after.get(label, "(absent)")
        if ignore_wording:
            a, b = _blanked(a, a), _blanked(b, a)
        if json.dumps(a) != json.dumps(b):  # unlike ==, this sees the order of keys
            diff = difflib.unified_diff(_lines(a), _lines(b), n=0, lineterm="")
            changed = [line for line in list(diff)[2:] if not line.startswith("@@")]
            found.append("\n    ".join([label, *(line[:240] for line in changed[:DIFF_LINES])]))
    return found
