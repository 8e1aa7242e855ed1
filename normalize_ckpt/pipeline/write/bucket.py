"""A prefix in a bucket as the destination.

Nothing can be renamed there, and a copy would move every byte again. So files are written under
their final names, while config.json, without which nothing loads, goes first and comes back last.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from normalize_ckpt.buckets.path import BucketPath, refresh
from normalize_ckpt.compute.hashing import visible_files
from normalize_ckpt.errors import EnvironmentFailure, InputError, NormalizeError
from normalize_ckpt.findings import some
from normalize_ckpt.formats import checksums
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.write.lease import Lease, Seen, read_state, require_held
from normalize_ckpt.pipeline.write.output import fill
from normalize_ckpt.pipeline.write.publish import (
    CONFIGS,
    STAGING,
    STATE,
    UNUSABLE,
    Destination,
    Staging,
    state_of,
)
from normalize_ckpt.pipeline.write.store import Attempt, PartStore, file_stamps, is_untouched
from normalize_ckpt.pipeline.write.upload import Upload, upload_sizes

Item = TypeVar("Item")
Value = TypeVar("Value")
AT_ONCE = 16


def _each(work: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Small requests, side by side."""
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(work, items))


def _delete(files: Iterable[BucketPath]) -> None:
    _each(lambda file: file.key.delete(), files)


@dataclass
class BucketParts(PartStore):
    """The parts lie in `prefix`. `folder` has only their receipts, with their ETags."""

    folder: BucketPath
    prefix: BucketPath
    run: str
    uploads: dict[str, Upload] = field(default_factory=dict)

    def reopen(self, tasks: Sequence[PartTask]) -> list[PartTask]:
        finished = {name for attempt in self._finished() for name in attempt.digests}
        return [task for task in tasks if not finished.issuperset(task.files)]

    def has_parts(self) -> bool:
        return bool(self._finished())

    def obstacle(self) -> str | None:
        self.require_held()
        return None

    def require_held(self) -> None:
        require_held((self.prefix / STATE).key, self.run)

    @contextmanager
    def attempt(self, task: PartTask) -> Iterator[Attempt]:
        yield (attempt := Attempt(self.prefix, {}))
        stamps = {name: self.uploads.pop(name).stamp for name in task.files}
        receipt = json.dumps({"digests": attempt.digests, "files": stamps})
        (self.folder / f"{min(task.files)}.json").key.put(receipt.encode())

    def output(self, file: Path, nbytes: int, task: PartTask) -> Upload:
        assert isinstance(file, BucketPath)
        self.uploads[file.name] = Upload(file.key, nbytes, len(task.files), self.require_held)
        return self.uploads[file.name]

    def require_readable(self, folder: Path, task: PartTask) -> None:
        """Each file had its planned size, and the listing shows that it is still that upload."""

    def _finished(self) -> list[Attempt]:
        def read(file: BucketPath) -> Any:
            with suppress(FileNotFoundError, ValueError):
                return json.loads(file.key.read()[0])

        refresh(self.prefix)
        receipts = _each(read, self.folder.iterdir())
        return [
            Attempt(self.prefix, r["digests"]) for r in receipts if is_untouched(self.prefix, r)
        ]


@dataclass
class _Uploading(Staging):
    store: BucketParts
    withheld: dict[str, Path | bytes] = field(default_factory=dict)

    @property
    def files(self) -> dict[str, Path | bytes]:
        return super().files | self.withheld

    def put(self, files: Mapping[str, Path | bytes]) -> dict[str, str]:
        self.withheld |= {name: files[name] for name in files.keys() & CONFIGS}
        digests = {name: checksums.digest_of(files[name]) for name in files.keys() & CONFIGS}
        return digests | self.send({name: files[name] for name in files.keys() - CONFIGS})

    def send(self, files: Mapping[str, Path | bytes]) -> dict[str, str]:
        def upload(name: str) -> str:
            content, key = files[name], (self.store.prefix / name).key
            nbytes = len(content) if isinstance(content, bytes) else content.stat().st_size
            return fill(Upload(key, nbytes, AT_ONCE, self.store.require_held), content)

        digests = dict(zip(files, _each(upload, files), strict=True))
        refresh(self.folder)
        return digests


class BucketDestination(Destination):
    """While a run has the prefix, the state file also names the job that it is `writing`."""

    path: BucketPath
    is_folder = False

    def __init__(self, path: BucketPath) -> None:
        self.shown = self.path = path.resolve()
        self._key = (self.path / STATE).key
        self._read_state()
        # vLLM would take rank files in a subfolder for those of the output around it.
        around = [folder / STATE for folder in self.path.parents]
        if not self._state and (found := [f for f in _each(_if_there, [self.path, *around]) if f]):
            what = "is not a folder" if found[0] == self.path else f"lies in {found[0].parent}"
            raise InputError(f"{self.shown} {what}", "choose a new or empty prefix", UNUSABLE)

    def _read_state(self) -> None:
        refresh(self.path)
        listed = self.path / STATE in self.path.iterdir()
        self._seen = read_state(self._key) if listed else Seen({})
        self._state = self._seen.state

    def require_space(self, tasks: Sequence[PartTask]) -> None:
        """A bucket has room."""

    def buffer_bytes(self, tasks: Sequence[PartTask]) -> int:
        def held(task: PartTask) -> int:
            part, parts = upload_sizes(task.nbytes // len(task.files), len(task.files))
            return len(task.files) * part * parts

        return max(map(held, tasks), default=0)

    @contextmanager
    def staged(
        self, job: str, device: str, force: bool, names: Collection[str]
    ) -> Iterator[Staging]:
        """A refusal leaves nothing. After any other failure, finished parts wait for the retry."""
        self._read_state()
        if seconds := self._seen.seconds_held_against(job):
            fix = f"wait for it to finish; if it was killed, its claim ends in {seconds:.0f} s"
            raise EnvironmentFailure(f"another job is writing {self.shown}", fix)
        self.require_writable(force)
        old = visible_files(self.path)  # all of which are ours
        journal = {"job": None, "files": dict.fromkeys({*old, *names}), "checksums": ""}
        (lease := Lease(self._key, self._seen.version)).put(journal | {"writing": job})
        receipts = self.path / STAGING / f"{job}-{device.partition(':')[0]}"
        staging = _Uploading(self.path, BucketParts(receipts, self.path, lease.run), {})
        try:
            with lease.renewed(journal | {"writing": job}):
                # A run that lost its claim may have published since the listing.
                _delete(self.path / name for name in CONFIGS & {*old, *names})
                _delete(self.path / name for name in old.difference(names))
                yield staging
                if added := sorted(visible_files(self.path).difference(names)):
                    message = f"{some(added)} appeared in {self.shown} while it was being written"
                    raise InputError(message, "move that away, or choose another prefix", UNUSABLE)
                staging.send(staging.withheld)
                state = state_of(job, self.path, names)
        except BaseException as error:
            with suppress(NormalizeError, OSError):
                lease.put(journal)
                if isinstance(error, InputError) or not staging.store.has_parts():
                    self._remove(lease, journal | {"writing": job})
            raise
        lease.put(state)
        self.sweep(job)

    def _remove(self, lease: Lease, journal: dict[str, Any]) -> None:
        lease.put(journal)
        refresh(self.path)
        present = visible_files(self.path) & journal["files"].keys()
        for names in (present & CONFIGS, present - CONFIGS):
            _delete(self.path / name for name in names)
        _delete((self.path / STAGING).glob("*/*"))
        self._key.delete()

    def sweep(self, job: str) -> None:
        with suppress(NormalizeError, OSError):  # the output is whole, and may be read-only to us
            _delete((self.path / STAGING).glob("*/*"))

    def adopt(self, job: str, stamps: dict[str, list[int]]) -> None:
        with suppress(NormalizeError, OSError):
            refresh(self.path)
            if stamps == file_stamps(self.path, stamps):
                Lease(self._key, self._seen.version).put(state_of(job, self.path, stamps))


def _if_there(path: BucketPath) -> BucketPath | None:
    """Without listing its folder, which may be large or closed to us."""
    with suppress(OSError):
        return path if path.key.name and path.key.head().size else None
    return None
