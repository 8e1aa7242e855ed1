"""From what a user typed to a path: on this machine, on the Hub or in a bucket."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from normalize_ckpt.buckets.path import BUCKET_URL, BucketPath, UrlPath
from normalize_ckpt.buckets.snapshot import snapshot
from normalize_ckpt.converters.hub.commands import with_ids
from normalize_ckpt.converters.hub.ids import SCHEME, HubId, id_in_url, parse_id, snapshot_in
from normalize_ckpt.errors import InputError, NormalizeError, UsageError
from normalize_ckpt.findings import Finding
from normalize_ckpt.paths import expanded

Value = TypeVar("Value")
SIGNED_URL = re.compile(r"(?!hf:)\w\w+://([^/]*@|[^/]*:.*@|.*\?[\w-]+=)")
BUCKET_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class Visit:
    """The Hub repositories of one call. Each is seen at one commit, through a folder of its own.

    With `whole`, a file is downloaded when it is opened, and not read in ranges.
    """

    def __init__(self, stack: ExitStack, whole: bool) -> None:
        self._stack, self._whole = stack, whole
        self.folders: dict[HubId, Path] = {}
        self.origins: dict[Path, Finding] = {}

    def path_of(self, hub_id: HubId, ask: bool) -> Path:
        from normalize_ckpt.converters.hub.repository import fetch_chunks, opened

        if (repository := hub_id._replace(path="")) not in self.folders:
            root, current = self._stack.enter_context(opened(repository, self._whole, ask))
            self.folders[repository] = root
            where = "the Hub" if current else "the Hugging Face cache, which may be out of date"
            message = f"took {repository} at commit {root.name[:12]} from {where}"
            self.origins[root] = Finding("from-hub", message, (str(repository),), not current)
        fetch_chunks(path := self.folders[repository] / hub_id.path)
        return path

    def named(self, value: Value) -> Value:
        """With ids in place of our folders, which do not outlast the call."""
        return self._named(value) if self.folders else value

    def _named(self, value: Any) -> Any:
        if is_dataclass(value) and not isinstance(value, type):
            return replace(
                value, **{f.name: self._named(getattr(value, f.name)) for f in fields(value)}
            )
        if isinstance(value, dict):
            return {key: self._named(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._named, value))
        if isinstance(value, Path) and not isinstance(value, UrlPath):
            return Path(self._named(str(value)))
        for hub_id, folder in self.folders.items():
            if isinstance(value, str) and str(folder) in value:
                value = value.replace(str(folder), str(hub_id))
        return value


_visit: ContextVar[Visit | None] = ContextVar("visit", default=None)


@contextmanager
def visiting_hub(whole: bool = False) -> Iterator[Visit]:
    """Only within this may `locate` go to the Hub."""
    with snapshot(), ExitStack() as stack:
        stack.callback(_visit.reset, _visit.set(visit := Visit(stack, whole)))
        try:
            yield visit
        except NormalizeError as error:
            error.args = error.message, error.fix = visit.named((error.message, error.fix))
            raise


def command_text(words: list[str], more: Mapping[HubId, Path]) -> str | None:
    """A serve command for a shell, with Hub ids in place of our folders and of `more`."""
    return with_ids(words, {**(visit.folders if (visit := _visit.get()) else {}), **more}) or None


def refuse_url(text: str) -> None:
    """Unless it is a bucket's."""
    if not BUCKET_URL.match(text) and re.match(r"\w\w+:/", text):  # a Path loses the second slash
        fix = "give a folder, or s3://, gs://, az:// or hf:// (in Python, as a string)"
        raise InputError(f"{text} is a URL that cannot be used", fix)


def locate(text: str, revision: str | None = None) -> Path:
    """A path here or in a bucket, or else a model on the Hub or in its cache."""
    if isinstance(path := expanded(text), BucketPath):
        try:
            path.stat()  # unlike `exists`, it tells of a refusal
        except FileNotFoundError:
            raise InputError(f"{text} does not exist", "check the path") from None
        return path.resolve()
    if not (hub_id := parse_id(text, revision)):
        refuse_url(text)
    if path.exists():
        return snapshot_in(path, "main") or path
    ask = _means_hub(text, Path())
    if hub_id and (visit := _visit.get()) and (ask or hub_id.snapshot()):
        found: Path | None = visit.path_of(hub_id, ask)
    else:
        found = hub_id.cached() if hub_id else None
    if found and found.exists():
        return found
    fix = "check the path"
    if hub_id and _visit.get() and not ask:
        fix += f"; for a model on the Hub, write {SCHEME}{text}"
    raise InputError(f"{text} does not exist", fix)


def _means_hub(text: str, folder: Path) -> bool:
    """A bare name, or a path into a folder that is there, is taken for a slip of the keyboard."""
    first, slash, _ = text.partition("/")
    if text.startswith(SCHEME) or not slash:
        return text.startswith(SCHEME)
    place = folder / first
    return not (place.exists() if isinstance(place, BucketPath) else os.path.lexists(place))


def anchored(text: str, folder: Path) -> str:
    """What `text` means to someone in `folder`, in a form that means the same here."""
    if "://" in text:
        return text
    if parse_id(text) and _means_hub(text, folder):
        return text if _means_hub(text, Path()) else SCHEME + text
    return as_local(folder / expanded(text))


def as_local(path: os.PathLike[str]) -> str:
    """Text that cannot be taken for a Hub id."""
    text = os.fspath(path)
    return f"./{text}" if parse_id(text) and _means_hub(text, Path()) else text


def origins(paths: Iterable[Path]) -> list[Finding]:
    """Says which of these inputs came from the Hub, since a mistyped path can look like an id."""
    paths, known = list(paths), visit.origins if (visit := _visit.get()) else {}
    return [note for root, note in known.items() if any(p.is_relative_to(root) for p in paths)]


def display_name(path: Path) -> str:
    """A name that gives away nothing about this machine."""
    path = path.resolve() if path.name in ("", "..") else path.absolute()
    for folder in (path, *path.parents):
        repository = folder.parent.parent.name
        if folder.parent.name == "snapshots" and repository.startswith("models--"):
            name = repository.removeprefix("models--").replace("--", "/")
            return "/".join((f"{name}@{folder.name}", *path.relative_to(folder).parts))
    return path.name


def _can_be_path(text: str) -> bool:
    with suppress(UnicodeError):
        return bool(text) and b"\0" not in os.fsencode(text)
    return False


def path_text(what: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not _can_be_path(os.fspath(value)):
        raise UsageError(f"the {what} cannot be {value!r}", "give a path")
    if not isinstance(value, str):
        return as_local(value)
    text = value if os.path.lexists(value) else id_in_url(value) or value
    if SIGNED_URL.match(text):  # so it is not quoted
        fix = "give the plain URL, and put credentials in the usual variables"
        raise UsageError(f"the URL of the {what} has a user, a password or a query", fix)
    if (url := BUCKET_URL.match(text)) and not BUCKET_NAME.fullmatch(url[2].partition("/")[0]):
        raise UsageError(f"{text} does not name a bucket", f"write {url[1]}://BUCKET/PREFIX")
    return text
