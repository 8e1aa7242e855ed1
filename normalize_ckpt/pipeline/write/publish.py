"""The destination: whether it may be written, and how it is published atomically.

A new folder is staged beside its place and renamed. An existing one may be a mount point, so it
is staged inside. There, and where a folder cannot be renamed, the files arrive one by one:
config.json, without which nothing loads, goes first and comes back last.
"""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.compute.hashing import differing, visible_files
from normalize_ckpt.errors import EnvironmentFailure, InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats import checksums
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.mappings.files import ADAPTER_CONFIG, CONFIG
from normalize_ckpt.model import Source
from normalize_ckpt.pipeline import manifest
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.plan import Plan
from normalize_ckpt.pipeline.write.existing import Existing
from normalize_ckpt.pipeline.write.lock import LOCK, claimed
from normalize_ckpt.pipeline.write.output import write_file
from normalize_ckpt.pipeline.write.store import PartStore, file_stamps
from normalize_ckpt.sizes import show_size

STATE, STAGING = ".normalize-ckpt-state.json", ".normalize-ckpt-partial"
OUTPUT, TRIAL, UNUSABLE = "output", "trial", "destination-unusable"
OLDER = "pass --force to replace it"  # convert.mk does so where it reads these words
CONFIGS = {CONFIG, ADAPTER_CONFIG}


@dataclass
class Staging:
    """The output is what `folder` holds and the `parts`, which are entered by their names.

    `store` may have parts from a run that was cut off.
    """

    folder: Path
    store: PartStore
    parts: dict[str, Path]

    def put(self, files: Mapping[str, Path | bytes]) -> dict[str, str]:
        """Gives their hashes."""
        return {name: write_file(self.folder / name, data) for name, data in files.items()}

    @property
    def files(self) -> dict[str, Path | bytes]:
        """The output so far."""
        return {**{name: self.folder / name for name in visible_files(self.folder)}, **self.parts}


class Destination:
    """The state file has the `job` that made the folder, the size and time of its `files`, and
    the hash of its `checksums`.

    While a folder is being replaced it has no job, and lists the old and the new files.
    """

    most_threads: int | None = None
    stamps_are_hashes, is_folder = False, True

    def __init__(self, path: Path) -> None:
        self.shown, self.path = path, Path(os.path.realpath(path))  # resolve() raises on a loop
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise InputError(f"{path} is not a folder", "choose a new or empty folder", UNUSABLE)
        self._beside = self.path.parent / f".{self.path.name}{STAGING}"
        self._read_state()

    def _read_state(self) -> None:
        self._state: dict[str, Any] = {}
        with suppress(InputError):
            state = read_object(self.path / STATE)
            self._state = state if isinstance(state.get("files"), dict) else {}

    def require_apart_from(self, sources: Iterable[Source]) -> None:
        for source in sources:
            inside = source.path.is_dir() and self.path.is_relative_to(source.path.resolve())
            if inside or any(file.resolve().is_relative_to(self.path) for file in source.files):
                message = f"{self.shown} overlaps the input {source.path}, which is never changed"
                raise InputError(message, "choose a destination elsewhere", UNUSABLE)

    def holds(self, job: str) -> bool:
        if self._state.get("job") != job:
            return False
        with suppress(OSError):
            return bool(self._state["files"] == self._stamps(self._state["files"]))
        return False

    def stamps(self) -> dict[str, list[int]]:
        """Of its files, as the state file has them now."""
        self._read_state()
        return dict(self._state.get("files", {}))

    def alike(self, plan: Plan, files: Mapping[str, Path | bytes]) -> Existing | None:
        return Existing.alike(self.path, plan, files)

    def _stamps(self, names: Iterable[str]) -> dict[str, Any]:
        return file_stamps(self.path, names)

    def _present(self) -> set[str]:
        return visible_files(self.path)

    @property
    def interrupted(self) -> bool:
        return bool(self._state) and not self._state.get("job")

    def require_writable(self, force: bool) -> None:
        if not (present := self._present()):
            return
        if not (ours := self._our_files()):
            message = f"{self.shown} is not empty, and normalize-ckpt did not write it"
            raise InputError(message, "choose a new or empty folder", UNUSABLE)
        if foreign := sorted(present - ours):
            message = f"{self.shown} also holds {some(foreign)}, which normalize-ckpt did not write"
            raise InputError(message, "move that away, or choose another folder", UNUSABLE)
        if not force and not self.interrupted:
            if edited := self._edited(present):
                message = f"{self.shown} has changes to {some(edited)} since it was written"
                fix = "move it away to keep them, or pass --force to lose them"
                raise InputError(message, fix, "destination-outdated")
            message = f"{self.shown} holds the output of another job, or an incomplete one"
            raise InputError(message, OLDER, "destination-outdated")

    def _edited(self, present: set[str]) -> list[str]:
        """A copy has other times too, so files with other times are hashed."""
        stamps, now = self._state.get("files", {}), file_stamps(self.path, present)
        touched = {name for name in present if now[name] != stamps.get(name)}
        listing = self.path / checksums.NAME
        try:
            expected = checksums.read_checksums(listing)
        except (InputError, OSError):
            return sorted(touched)
        # Whoever edits a file may have updated the checksums too.
        expected[checksums.NAME] = self._state.get("checksums") or checksums.digest_of(listing)
        known = {self.path / name: expected[name] for name in touched & expected.keys()}
        same = known.keys() - differing(known, None, None)
        return sorted(name for name in touched if self.path / name not in same)

    def _our_files(self) -> set[str]:
        if self._state:
            return set(self._state["files"])
        with suppress(InputError, OSError):  # a copy may have lost the hidden file
            if "format_version" in read_object(self.path / manifest.NAME):
                return {checksums.NAME, *checksums.read_checksums(self.path / checksums.NAME)}
        return set()

    def can_link(self, file: Path | None) -> bool:
        if not file or not self.is_folder or isinstance(file, BucketPath):
            return False
        return file.stat().st_dev == _nearest(self.path).stat().st_dev

    def buffer_bytes(self, tasks: Sequence[PartTask]) -> int:
        """What a thread holds of the files that it writes."""
        return 0

    def require_space(self, tasks: Sequence[PartTask]) -> None:
        self._require_free(self.path, sum(task.nbytes for task in tasks if not task.link))

    def _require_free(self, folder: Path, nbytes: int) -> None:
        usage = shutil.disk_usage(_nearest(folder))
        if usage.total and usage.free < nbytes:  # some mounts report no size at all
            raise EnvironmentFailure(
                f"{self.shown} needs {show_size(nbytes)}, but {show_size(usage.free)} is free",
                "free some space, or choose another disk",
            )

    @contextmanager
    def staged(
        self, job: str, device: str, force: bool, names: Collection[str]
    ) -> Iterator[Staging]:
        """For an output with files of these `names`, which is published if the block ends well.

        An error leaves nothing; a signal, finished parts.
        """
        with claimed(work := self._work()) as ours:
            if not ours:
                message = f"another run is writing {self.shown}"
                raise EnvironmentFailure(message, "wait for it to finish")
            store = PartStore(work / f"{job}-{device.partition(':')[0]}")
            self._require_still_writable(force)
            empty(work, but=store.folder)
            try:
                ordinary = self._is_ordinary(work)
                (folder := work / OUTPUT).mkdir()
                yield (staging := Staging(folder, store, {}))
                files = {name: folder / name for name in visible_files(folder)} | staging.parts
                if self.path.exists() or not ordinary or not self._rename(folder, files, job):
                    self._require_still_writable(force)
                    self._replace_contents(work, files, job)
                _sync_folders(self.path)
                _sync_folders(self.path.parent)
            except BaseException as error:
                resumable = not isinstance(error, Exception) and store.has_parts()
                empty(work, but=store.folder if resumable else None)
                raise
            empty(work)

    def sweep(self, job: str) -> None:
        """Removes what a run of this job left, if it was killed just after it had published."""
        own = (job, str(self._state.get("job")), LOCK, OUTPUT, STATE, TRIAL)
        for work in filter(Path.exists, (self.path / STAGING, self._beside)):
            with suppress(OSError), claimed(work) as ours:
                if ours and all(entry.name.startswith(own) for entry in work.iterdir()):
                    empty(work)

    def adopt(self, job: str, stamps: dict[str, list[int]]) -> None:
        """Notes that the files with these stamps are this job's output, which saves comparing."""
        with suppress(OSError), claimed(work := self._work()) as ours:  # it may be read-only
            if ours and stamps == file_stamps(self.path, stamps):
                self._put_state(work, state_of(job, self.path, stamps))

    def _work(self) -> Path:
        beside = self._beside
        inside = self.path.exists() and not (beside.exists() and self._shares_disk(beside))
        return self.path / STAGING if inside else beside

    def _shares_disk(self, other: Path) -> bool:
        return not self.path.is_mount() and self.path.stat().st_dev == other.stat().st_dev

    def _require_still_writable(self, force: bool) -> None:
        """Another run, or the user, may have written there since the job was planned."""
        self._read_state()
        self.require_writable(force)

    def _is_ordinary(self, work: Path) -> bool:
        """Mounts of object stores have no hard links. Some rename a folder, but file by file."""
        (trial := work / TRIAL).write_bytes(b"")
        with suppress(OSError):
            os.link(trial, trial.with_suffix(".link"))
        try:
            trial.unlink()
        except OSError as error:
            message = f"{self.shown} is on a mount that cannot delete files: {error.strerror}"
            fix = "mount it with --allow-delete --allow-overwrite, or convert to a disk and sync"
            raise EnvironmentFailure(message, fix) from error
        return trial.with_suffix(".link").exists()

    def _rename(self, folder: Path, files: dict[str, Path], job: str) -> bool:
        """Whether the whole could be put in place at once. `files` is kept true if not."""
        with suppress(OSError):
            for name, file in files.items():
                files[name] = file if file == folder / name else file.rename(folder / name)
            write_file(folder / STATE, json.dumps(state_of(job, folder, files)).encode())
            _sync_folders(folder, files)
            folder.rename(self.path)
            return True
        return False

    def _replace_contents(self, work: Path, files: dict[str, Path], job: str) -> None:
        ours = self._our_files()
        old = visible_files(self.path) & ours
        self.path.mkdir(exist_ok=True)
        for name in CONFIGS:
            (self.path / name).unlink(missing_ok=True)
        if not (self.interrupted and ours.issuperset(files)):
            journal = {"job": None, "files": dict.fromkeys(old | files.keys()), "checksums": ""}
            self._put_state(work, journal)
        _sync_folders(self.path)
        for name in old - CONFIGS:
            (self.path / name).unlink()
            for folder in Path(name).parents[:-1]:
                with suppress(OSError):  # it is not empty yet
                    (self.path / folder).rmdir()
        for name in files.keys() - CONFIGS:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            _move(files[name], self.path / name)
        _sync_folders(self.path, files)
        for name in files.keys() & CONFIGS:
            _move(files[name], self.path / name)
        self._put_state(work, state_of(job, self.path, files))

    def _put_state(self, work: Path, state: dict[str, Any]) -> None:
        (draft := work / STATE).unlink(missing_ok=True)
        write_file(draft, json.dumps(state).encode())
        _move(draft, self.path / STATE)
        draft.unlink(missing_ok=True)


def _nearest(folder: Path) -> Path:
    """That exists."""
    return next(filter(Path.exists, (folder, *folder.parents)))


def _move(file: Path, target: Path) -> None:
    """Copies where the mount cannot rename a file. shutil.move would not sync it."""
    with suppress(OSError):
        file.replace(target)
        return
    target.unlink(missing_ok=True)
    try:
        write_file(target, file)
    except BaseException:
        target.unlink(missing_ok=True)
        raise


def empty(work: Path, but: Path | None = None) -> None:
    with suppress(OSError):  # what cannot be removed is met again, and named, when it is in the way
        for entry in set(work.iterdir()) - {work / LOCK, but}:
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()


def state_of(job: str, folder: Path, names: Iterable[str]) -> dict[str, Any]:
    stamps, listing = file_stamps(folder, names), checksums.digest_of(folder / checksums.NAME)
    return {"job": job, "files": stamps, "checksums": listing}


def _sync_folders(folder: Path, names: Iterable[str] = ()) -> None:
    for place in {folder, *((folder / name).parent for name in names)}:
        with suppress(OSError):  # not every system can
            descriptor = os.open(place, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
