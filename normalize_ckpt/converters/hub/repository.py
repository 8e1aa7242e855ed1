"""A repository on the Hugging Face Hub, as a folder whose files arrive when they are needed.

The folder has a link for each file that is in the cache, and a stand-in for every other. So the
usual readers choose the files, and can refuse a model before any of its weights are downloaded.
"""

import io
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors, utils

from normalize_ckpt.converters.hub.ids import HubId
from normalize_ckpt.converters.hub.retries import Value, patiently
from normalize_ckpt.errors import EnvironmentFailure, InputError, NormalizeError
from normalize_ckpt.formats.access import REMOTE
from normalize_ckpt.formats.checksums import inside
from normalize_ckpt.formats.jsonfile import json_bytes, read_object
from normalize_ckpt.mappings.files import INDEX, WEIGHTS

LARGEST_SIDE_FILE = 64 << 20  # smaller ones are downloaded whole
TIMEOUT_SECONDS = 30
PARTIAL_CONTENT = 206
LOG_IN = "log in with `hf auth login`"
# The first that fits. A gated repository is a kind of missing one.
REFUSALS = (
    (errors.GatedRepoError, "is gated on the Hub", f"accept its terms there, and {LOG_IN}"),
    (
        errors.RepositoryNotFoundError,
        "does not exist, here or on the Hub",
        f"check the path; for a private model, {LOG_IN}",
    ),
    (
        errors.RevisionNotFoundError,
        "is not a revision on the Hub",
        "check the branch, tag or commit",
    ),
    (errors.HFValidationError, "does not exist", "check the path"),
)


class Opened(NamedTuple):
    """A repository's folder. Unless it is `current`, its commit is the cache's."""

    root: Path
    current: bool


@contextmanager
def opened(hub_id: HubId, whole: bool, ask: bool) -> Iterator[Opened]:
    """Where the Hub is out of reach, or not to be asked, it shows the cache's commit."""
    listing = _listing(hub_id) if ask else None
    current = listing is not None
    if listing:
        _remember(hub_id, *listing)
    else:
        snapshot = hub_id.snapshot()
        assert snapshot
        if not (known := _remembered(hub_id, snapshot.name)).is_file():
            yield Opened(snapshot, current)
            return
        listing = snapshot.name, read_object(known)
    commit, sizes = listing
    # Beside the cache, so that the nodes of a cluster that see the one see the other.
    (home := Path(constants.HF_ASSETS_CACHE, "normalize-ckpt")).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.resolve()) as scratch:
        Path(scratch).chmod(home.stat().st_mode)
        (root := Path(scratch, hub_id.folder_name, "snapshots", commit)).mkdir(parents=True)
        files = [
            HubFile(hub_id, commit, inside(Path(hub_id.repo), name), size, root, whole)
            for name, size in sizes.items()
        ]
        REMOTE.update({file.path: file for file in files})
        try:
            yield Opened(root, current)
        finally:
            for file in files:
                REMOTE.pop(file.path, None)


def _remembered(hub_id: HubId, commit: str) -> Path:
    folder = Path(constants.HF_ASSETS_CACHE, "normalize-ckpt-listings")
    return folder / f"{hub_id.folder_name}--{commit}.json"


def _remember(hub_id: HubId, commit: str, sizes: dict[str, int]) -> None:
    """We fetch only some files, so the cache alone would pass a part off as the whole."""
    if not (path := _remembered(hub_id, commit)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(json_bytes(sizes))
        draft.replace(path)


def fetch_chunks(folder: Path) -> None:
    """Planning a DCP reads the header of every chunk, which would take a request each."""
    if not any(file.suffix in (".safetensors", ".gguf") for file in folder.glob("*")):
        for file in (*folder.glob("*.distcp"), *folder.glob("*/*.distcp")):
            if isinstance(remote := REMOTE.get(file), HubFile):
                remote.download()


def _listing(hub_id: HubId) -> tuple[str, dict[str, int]] | None:
    """The commit, and each file's size. None where the cache has to do."""
    try:
        if constants.HF_HUB_OFFLINE:
            message = f"{hub_id} does not exist, here or in the Hugging Face cache"
            raise InputError(message, "check the path, or unset HF_HUB_OFFLINE to download it")
        failure = "does not exist here, and the Hub cannot be reached"
        return _ask(str(hub_id), failure, partial(_list, hub_id))
    except NormalizeError:
        if hub_id.snapshot():
            return None
        raise


def _list(hub_id: HubId) -> tuple[str, dict[str, int]]:
    api, repo = huggingface_hub.HfApi(), hub_id.repo
    commit = api.model_info(repo, revision=hub_id.revision, timeout=TIMEOUT_SECONDS).sha
    if not commit or not commit.isalnum():
        raise ValueError(f"it gave the commit {commit!r}")
    entries = api.list_repo_tree(repo, revision=commit, recursive=True)
    return commit, {e.path: e.size for e in entries if hasattr(e, "size")}


def _ask(what: str, failure: str, request: Callable[[], Value]) -> Value:
    try:
        return patiently(what, request)
    except NormalizeError:
        raise
    except Exception as error:  # its HTTP library, and so its errors, differ between releases
        for kind, why, fix in REFUSALS:
            if isinstance(error, kind):
                raise InputError(f"{what} {why}", fix) from error
        message = f"{what} {failure}: {' '.join(str(error).split()) or type(error).__name__}"
        fix = "check the name, the network and the space in the Hugging Face cache"
        raise EnvironmentFailure(message, fix) from error


class HubFile:
    def __init__(
        self, hub_id: HubId, commit: str, name: str, size: int, root: Path, whole: bool
    ) -> None:
        self._id, self._commit, self._name = hub_id, commit, name
        self.path, self.size, self.pending = root / name, size, True
        weights = WEIGHTS.fullmatch(name) and not name.endswith(INDEX)
        self._in_ranges = not whole and (weights or size > LARGEST_SIDE_FILE)
        self._lock = threading.Lock()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if (cached := hub_id.cache / "snapshots" / commit / name).is_file():
            self._link(cached)
        else:
            with self.path.open("xb") as stand_in:
                stand_in.truncate(size)

    def open(self) -> io.RawIOBase:
        if not self._in_ranges:
            self.download()
        return _Ranges(self) if self.pending else io.FileIO(self.path)

    def keep(self) -> None:
        self.download()
        # A download by commit leaves the cache unaware of the branch, which offline runs go by.
        if (revision := self._id.revision or "main") != self._commit:
            ref = self._id.cache / "refs" / revision
            with suppress(OSError):
                ref.parent.mkdir(parents=True, exist_ok=True)
                if not ref.is_file() or ref.read_text() != self._commit:
                    ref.write_text(self._commit)

    def download(self) -> None:
        with self._lock:
            if not self.pending:
                return
            request = partial(
                huggingface_hub.hf_hub_download, self._id.repo, self._name, revision=self._commit
            )
            with without_bars():
                cached = _ask(str(self.path), "cannot be downloaded", request)
            self._link(Path(cached))

    def read(self, offset: int, length: int) -> bytes:
        if self.pending:
            data = _ask(str(self.path), "cannot be read", partial(self._range, offset, length))
            if data is not None:
                return data
            self.download()
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def _range(self, offset: int, length: int) -> bytes | None:
        """None if the server would send the whole file."""
        url = huggingface_hub.hf_hub_url(self._id.repo, self._name, revision=self._commit)
        span = f"{offset}-{offset + length - 1}"
        headers = {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        session: Any = utils.get_session()
        settings = {"headers": utils.build_hf_headers() | headers, "timeout": TIMEOUT_SECONDS}
        if before_httpx := not callable(session.stream):  # huggingface_hub 0.x
            request = session.get(url, stream=True, **settings)
        else:
            request = session.stream("GET", url, follow_redirects=True, **settings)
        with request as response:
            utils.hf_raise_for_status(response)
            if response.status_code != PARTIAL_CONTENT:
                return None
            data: bytes = response.content if before_httpx else response.read()
            if len(data) != length or f" {span}/" not in response.headers.get("Content-Range", ""):
                raise ValueError(f"the server sent other bytes than {span}")
            return data

    def _link(self, cached: Path) -> None:
        link = self.path.with_name(f".{self.path.name}.link")
        try:
            link.symlink_to(cached.absolute())
        except OSError:  # Windows, without the privilege
            os.link(cached, link)
        link.replace(self.path)
        self.pending = False


class _Ranges(io.RawIOBase):
    def __init__(self, file: HubFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._file.size - self._position)
        data = self._file.read(self._position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def without_bars() -> Iterator[None]:
    """The API prints nothing. A user who has set the library's own variable gets their way."""
    unset = constants.HF_HUB_DISABLE_PROGRESS_BARS is None
    if shown := unset and not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            utils.enable_progress_bars()
