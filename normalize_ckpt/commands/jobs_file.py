"""jobs.toml: a `[defaults]` table and `[[job]]` entries, each with the keywords of `convert`."""

import difflib
import glob
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.commands.arguments import check_options, split_loras
from normalize_ckpt.converters.locate import anchored, path_text
from normalize_ckpt.errors import UsageError
from normalize_ckpt.formats.gguf import SPLIT_NAME
from normalize_ckpt.mappings.files import INDEX, WEIGHTS
from normalize_ckpt.options import Options
from normalize_ckpt.paths import expanded
from normalize_ckpt.typed import require_types

PLACEHOLDER = "{name}"
WILDCARD = re.compile(r"[*?[]")
NOT_IN_FILES = ("progress", "ray")
EXAMPLE = 'write [[job]] on a line, then src = "in" and dst = "out"'


class Entry(NamedTuple):
    source: str
    destination: str
    options: Options


def read_jobs(path: Path, convert: Callable[..., Any], overrides: Mapping[str, Any]) -> list[Entry]:
    """`convert` gives the keywords, their types and defaults. `overrides` outrank the file."""
    tables, keywords = _read_tables(path), convert.__kwdefaults__ or {}
    allowed = {"src", "dst", *keywords} - set(NOT_IN_FILES)
    _require_known(f"{path}", tables, ("defaults", "job"))
    defaults, jobs = tables.get("defaults", {}), tables.get("job")
    if not isinstance(jobs, list) or {type(t) for t in (defaults, *jobs)} != {dict} or not jobs:
        raise UsageError(f"{path} needs [[job]] tables, and at most one [defaults]", EXAMPLE)
    _require_known(f"{path}: [defaults]", defaults, allowed)
    entries: list[Entry] = []
    for number, job in enumerate(jobs, 1):
        _require_known(where := f"{path}: job {number}", job, allowed)
        try:
            require_types(convert, defaults | job)
            entries += _entries(path.parent, {**keywords, **defaults, **job, **overrides})
        except UsageError as error:
            raise UsageError(f"{where}: {error.message}", error.fix) from error
    _require_separate(path, entries)
    return entries


def _read_tables(path: Path) -> dict[str, Any]:
    if not path.exists() or path.is_dir():
        raise UsageError(f"{path} is not a file", "give the path of a jobs file")
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8", "save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        fix = "correct that line; text needs straight quotes, single ones if it has backslashes"
        raise UsageError(f"{path} is not valid TOML: {error}", fix) from error


def _require_known(where: str, table: Mapping[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, 1) or sorted(known)
            fix = "pass --ray to the whole batch" if key == "ray" else f"use {', '.join(close)}"
            raise UsageError(f"{where} has the unknown key {key}", fix)


def _entries(folder: Path, given: dict[str, Any]) -> Iterator[Entry]:
    if absent := [key for key in ("src", "dst") if key not in given]:
        raise UsageError(f"it has no {absent[0]}", EXAMPLE)
    source, destination = path_text("src", given["src"]), path_text("dst", given["dst"])
    if re.search(r"[{}]", destination.replace(PLACEHOLDER, "")):
        raise UsageError(f"dst is {destination}", f"use no placeholder but {PLACEHOLDER}")
    weighted = split_loras(given["lora"], folder)
    given["lora"] = [(anchored(text, folder), weight) for text, weight in weighted]
    given["base"] = given["base"] and anchored(path_text("base", given["base"]), folder)
    if template := given["chat_template"]:
        given["chat_template"] = folder / expanded(path_text("chat-template", template))
    given["text"] = given["text"] and folder / expanded(path_text("text", given["text"]))
    if "/" in str(given["engine_python"]):  # a bare name is a command
        python = path_text("engine-python", given["engine_python"])
        given["engine_python"] = folder / expanded(python)
    options = check_options(given)
    for found, name in _matches(folder, source) or [(source, _name(PurePath(source).name))]:
        target = destination.replace(PLACEHOLDER, name)
        target = target if "://" in target else str(folder / expanded(target))
        yield Entry(anchored(found, folder), target, options)


def _matches(folder: Path, pattern: str) -> list[tuple[str, str]]:
    """The checkpoints that a glob finds, each named after the parts of its path that vary."""
    pattern = str(expanded(pattern))
    if isinstance(place := folder / expanded(pattern), BucketPath):
        return _matches_in_bucket(place.resolve())
    if not WILDCARD.search(pattern) or (folder / pattern).exists():
        return []
    varies = [bool(WILDCARD.search(part)) for part in PurePath(pattern).parts]
    matches = []
    for found in sorted(glob.glob(pattern, root_dir=folder)):  # noqa: PTH207 (it skips dot files)
        parts = [part for part, v in zip(PurePath(found).parts, varies, strict=True) if v]
        if _is_checkpoint(folder / found):
            matches.append((found, _name("-".join(parts))))
    return matches


def _matches_in_bucket(pattern: BucketPath) -> list[tuple[str, str]]:
    if not WILDCARD.search(pattern.key.name) or pattern.exists():
        return []
    matches = []
    for found in filter(_is_checkpoint, BucketPath.of(pattern.key.root).glob(pattern.key.name)):
        pairs = zip(found.parts, pattern.parts, strict=True)
        parts = [part for part, typed in pairs if WILDCARD.search(typed)]
        if not any(part.startswith(".") for part in parts):
            matches.append((str(found), _name("-".join(parts))))
    return matches


def _is_checkpoint(path: Path) -> bool:
    if path.is_dir():
        return path.name != "lost+found"
    split = SPLIT_NAME.fullmatch(path.name)
    return bool(WEIGHTS.fullmatch(path.name)) and not (split and int(split[2]) > 1)


def _name(text: str) -> str:
    if split := SPLIT_NAME.fullmatch(text):
        return split[1]
    return PurePath(text.removesuffix(INDEX)).stem if WEIGHTS.fullmatch(text) else text


def _require_separate(path: Path, entries: list[Entry]) -> None:
    places = sorted(
        (Path(os.path.realpath(entry.destination)).parts, entry.source, entry.destination)
        for entry in entries
    )
    for (outer, first, shown), (inner, second, _) in pairwise(places):
        if inner[: len(outer)] == outer:
            message = f"{path}: {first} and {second} would both be written into {shown}"
            raise UsageError(message, f"give each its own dst, with {PLACEHOLDER} for a glob")
