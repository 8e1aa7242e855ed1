"""A repository on the Hugging Face Hub as the destination.

Each part is written to disk, uploaded and deleted. Nothing shows in the repository until one
commit names them all. Files are known by their SHA-256, which the Hub lists for the large ones.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from normalize_ckpt.buckets.path import UrlPath
from normalize_ckpt.converters.hub.ids import SCHEME, HubId
from normalize_ckpt.converters.hub.repository import LOG_IN, without_bars
from normalize_ckpt.converters.hub.retries import Value, patiently
from normalize_ckpt.converters.locate import display_name
from normalize_ckpt.errors import EnvironmentFailure, InputError, NormalizeError
from normalize_ckpt.formats import checksums
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.model import Source
from normalize_ckpt.pipeline import manifest
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.plan import Plan
from normalize_ckpt.pipeline.write.existing import Existing, Hashed
from normalize_ckpt.pipeline.write.lock import claimed
from normalize_ckpt.pipeline.write.publish import (
    OUTPUT,
    STATE,
    UNUSABLE,
    Destination,
    Staging,
    empty,
)
from normalize_ckpt.pipeline.write.store import Attempt, PartStore
from normalize_ckpt.version import __version__

CARD = "README.md"
IGNORE = ".gitignore"  # the Hub would leave what it matches out of the commit
INVALID = 400
FIXES = {
    401: f"{LOG_IN}, or set HF_TOKEN, with a token that may write there",
    403: f"{LOG_IN}, or set HF_TOKEN, with a token that may write there; or free some storage",
    412: "someone committed meanwhile: run the same command again",
}


def _ask(what: object, request: Callable[[], Value]) -> Value:
    try:
        with without_bars():
            return patiently(str(what), request)
    except NormalizeError:
        raise
    except Exception as error:  # its HTTP library, and so its errors, differ between releases
        if isinstance(error, errors.RevisionNotFoundError):
            raise InputError(f"{what} is not a branch", "create the branch first") from None
        if isinstance(error, errors.HFValidationError):
            raise InputError(f"{what} cannot be a repository", "correct its name") from None
        status = getattr(getattr(error, "response", None), "status_code", 0)
        said = " ".join(word.partition("?")[0] for word in str(error).split())  # URLs are signed
        fix = FIXES.get(status, "check the network, then run the same command again")
        raise EnvironmentFailure(f"{what} cannot be written: {said}", fix) from None


@dataclass
class _Parts(PartStore):
    """The Hub keeps what an interrupted run has sent, and does not ask for it again."""

    send: Callable[[Mapping[str, Path]], None]
    done: list[Attempt] = field(default_factory=list)

    @contextmanager
    def attempt(self, task: PartTask) -> Iterator[Attempt]:
        yield (attempt := Attempt(self.folder, {}))
        super().require_readable(self.folder, task)
        self.send({name: self.folder / name for name in task.files})
        self.done.append(attempt)

    def require_readable(self, folder: Path, task: PartTask) -> None:
        """They were opened before they were sent."""

    def _finished(self) -> list[Attempt]:
        return self.done


class HubDestination(Destination):
    """`path` is the commit's folder in the cache, with no more than our own records in it."""

    most_threads, stamps_are_hashes, is_folder = 1, True, False

    def __init__(self, hub_id: HubId, card: Path | bytes | None) -> None:
        """`card` is the output's README.md."""
        self._id, self._api, self._has_card = hub_id, HfApi(), card is not None
        self._where: dict[str, Any] = {"repo_id": hub_id.repo, "revision": hub_id.revision}
        self.shown, self._added = UrlPath.of(f"{SCHEME}{hub_id}"), list[CommitOperationAdd]()
        self._work_folder = Path(constants.HF_ASSETS_CACHE, "normalize-ckpt-uploads")
        self._work_folder /= f"{hub_id.folder_name}--{hub_id.revision or 'main'}".replace("/", "--")
        self._read_state()
        if card is not None:
            self._require_valid(card)

    def _read_state(self) -> None:
        self._commit, self._files = _ask(self.shown, self._listing)
        self.path = self._id.cache / "snapshots" / (self._commit or "none")
        for name in self._files.keys() & {STATE, manifest.NAME, checksums.NAME}:
            self._download(name)
        super()._read_state()

    def _listing(self) -> tuple[str | None, dict[str, str | None]]:
        """The commit, and its files with the hashes of the large ones."""
        try:
            commit = self._api.model_info(**self._where).sha
        except errors.RepositoryNotFoundError:
            if self._id.revision not in (None, "main"):
                raise InputError(f"{self.shown} is not a branch", "create it first") from None
            return None, {}
        tree = self._api.list_repo_tree(self._id.repo, revision=commit, recursive=True)
        files = (entry for entry in tree if hasattr(entry, "lfs"))
        return commit, {file.path: getattr(file.lfs, "sha256", None) for file in files}

    def _download(self, name: str) -> Path:
        request = partial(self._api.hf_hub_download, self._id.repo, name, revision=self._commit)
        return Path(str(_ask(self.shown, request)))

    def _require_valid(self, card: Path | bytes) -> None:
        """The Hub would refuse the commit, after all the weights were sent."""

        def objections() -> list[Any]:
            url = f"{self._api.endpoint}/api/validate-yaml"
            body = {"content": text, "repoType": "model"}
            answer = get_session().post(url, json=body, headers=build_hf_headers())
            if answer.status_code == INVALID:
                return list(answer.json()["errors"])
            hf_raise_for_status(answer)
            return []

        if isinstance(card, Path):
            with open_binary(card) as file:
                card = file.read()
        try:
            text = card.decode()
        except UnicodeDecodeError:
            why = "it is not UTF-8"
        else:
            why = "; ".join(str(each.get("message")) for each in _ask(self.shown, objections))
        if why:
            message = f"the Hub refuses the source's {CARD}: {why}"
            raise InputError(message, "correct that file, or remove it", UNUSABLE)

    def _present(self) -> set[str]:
        """A model card that was written on the Hub stays, unless the output has one."""
        visible = {name for name in self._files if "/." not in f"/{name}" or name == IGNORE}
        ours = self._has_card or CARD in self._state.get("files", {})
        return visible if ours else visible - {CARD}

    def _stamps(self, names: Iterable[str]) -> dict[str, Any]:
        return {
            name: self._files[name] or checksums.digest_of(self._download(name))
            for name in self._files.keys() & {*names}
        }

    def _edited(self, present: set[str]) -> list[str]:
        listed = self._state.get("files") or checksums.read_checksums(self.path / checksums.NAME)
        return sorted(
            n for n, digest in self._stamps(present).items() if listed.get(n, digest) != digest
        )

    def alike(self, plan: Plan, files: Mapping[str, Path | bytes]) -> Existing | None:
        names = {*files, *(name for task in plan.tasks for name in task.files), checksums.NAME}
        with suppress(OSError):
            if self._present() == names:
                there = self._stamps(names)
                if all(there[name] == checksums.digest_of(files[name]) for name in files):
                    return Existing(self.path, {}, lambda file: Hashed(there[file.name]))
        return None

    def require_apart_from(self, sources: Iterable[Source]) -> None:
        for source in sources:
            if display_name(source.path).startswith(f"{self._id.repo}@{self._commit}"):
                message = f"{self.shown} is the input {source.path}, which is never changed"
                raise InputError(message, "choose another repository", UNUSABLE)

    def require_space(self, tasks: Sequence[PartTask]) -> None:
        self._require_free(self._work_folder, max((task.nbytes for task in tasks), default=0))

    @contextmanager
    def staged(
        self, job: str, device: str, force: bool, names: Collection[str]
    ) -> Iterator[Staging]:
        with claimed(work := self._work_folder) as ours:
            if not ours:
                message = f"another run is writing {self.shown}"
                raise EnvironmentFailure(message, "wait for it to finish")
            create = partial(self._api.create_repo, self._id.repo, private=True, exist_ok=True)
            if not self._commit:
                _ask(self.shown, create)
            self._require_still_writable(force)
            empty(work)
            try:
                (folder := work / OUTPUT).mkdir()
                yield Staging(folder, _Parts(work / "parts", self._send), {})
                self._publish(job, folder, names)
            finally:
                empty(work)

    def _send(self, files: Mapping[str, Path]) -> None:
        added = [CommitOperationAdd(name, file) for name, file in files.items()]
        _ask(self.shown, partial(self._api.preupload_lfs_files, additions=added, **self._where))
        for operation, file in zip(added, files.values(), strict=True):
            if not operation.path_or_fileobj:  # a small file is sent with the commit
                file.unlink()
        self._added += added

    def _publish(self, job: str, folder: Path, names: Collection[str]) -> None:
        listing = folder / checksums.NAME
        digests = checksums.read_checksums(listing) | {listing.name: checksums.digest_of(listing)}
        state = json.dumps({"job": job, "files": digests, "checksums": digests[listing.name]})
        rest = sorted({*names} - {operation.path_in_repo for operation in self._added})
        operations = [
            *self._added,
            *(CommitOperationAdd(name, folder / name) for name in rest),
            CommitOperationAdd(STATE, state.encode()),
            *map(CommitOperationDelete, sorted(self._present().difference(names))),
        ]
        commit = partial(self._api.create_commit, operations=operations, **self._where)
        message = f"Convert with normalize-ckpt {__version__}"
        _ask(self.shown, partial(commit, commit_message=message, parent_commit=self._commit))

    def sweep(self, job: str) -> None:
        """A commit leaves nothing behind."""

    def adopt(self, job: str, stamps: dict[str, list[int]]) -> None:
        """Saving the next comparison is not worth a commit."""
