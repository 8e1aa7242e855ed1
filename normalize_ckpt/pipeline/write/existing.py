"""Is a folder what a plan would write? Its files are made again, and compared instead of written.

A copy or a sync changes every stamp, and two steps of a training run can share sizes and times,
so only the bytes can tell. An ordinary job pays nothing for this, and another job little, since
the comparison stops at the first band that differs.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from normalize_ckpt.compute.hashing import visible_files
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats import checksums
from normalize_ckpt.mappings.files import WEIGHTS
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.plan import Plan
from normalize_ckpt.pipeline.write.execute import write_parts
from normalize_ckpt.pipeline.write.output import Output, fill
from normalize_ckpt.pipeline.write.resources import Resources
from normalize_ckpt.pipeline.write.store import Attempt, PartStore, file_stamps
from normalize_ckpt.report import Progress


class Existing:
    """A folder that has a plan's names. `stamps` are from before anything was compared."""

    def __init__(
        self, folder: Path, stamps: dict[str, list[int]], compared: Callable[[Path], Output]
    ) -> None:
        self.stamps, self._store = stamps, _InPlace(folder, compared)

    @classmethod
    def alike(
        cls, folder: Path, plan: Plan, files: Mapping[str, Path | bytes]
    ) -> "Existing | None":
        """The folder, if it has these `files`, and weights under the plan's names and no others."""
        names = {*files, *(name for task in plan.tasks for name in task.files)}
        with suppress(OSError, InputError, _DiffersError):
            listed = checksums.read_checksums(folder / checksums.NAME)
            strays = filter(WEIGHTS.fullmatch, visible_files(folder) - names)
            if listed.keys() == names and not any(strays):
                stamps = file_stamps(folder, (*listed, checksums.NAME))
                compared = partial(_Compared, {folder / name: listed[name] for name in listed})
                for name, content in files.items():
                    fill(compared(folder / name), content)
                return cls(folder, stamps, compared)
        return None

    def has_weights(self, plan: Plan, resources: Resources, progress: Progress | None) -> bool:
        with suppress(_DiffersError):
            write_parts(plan.model, plan.tasks, self._store, resources, progress)
            return True
        return False


class _DiffersError(Exception):
    pass


@dataclass
class _InPlace(PartStore):
    compared: Callable[[Path], Output]

    def output(self, file: Path, nbytes: int, task: PartTask) -> Output:
        return self.compared(file)

    @contextmanager
    def attempt(self, task: PartTask) -> Iterator[Attempt]:
        yield Attempt(self.folder, {})


class Hashed(Output):
    """Nothing is written. The bytes that it is given must have the `listed` hash."""

    def __init__(self, listed: str) -> None:
        self._listed, self._digest = listed, hashlib.sha256()

    def write(self, data: bytes | memoryview) -> None:
        self._digest.update(data)

    def finish(self) -> str:
        if self._digest.hexdigest() != self._listed:
            raise _DiffersError
        return self._listed

    def close(self) -> None:
        pass


class _Compared(Hashed):
    """The file must also have those bytes."""

    def __init__(self, listed: Mapping[Path, str], path: Path) -> None:
        super().__init__(listed[path])
        self._there = path.open("rb")

    def write(self, data: bytes | memoryview) -> None:
        if not self._there.read(len(data)).startswith(data):  # == is slow on a memoryview
            raise _DiffersError
        super().write(data)

    def finish(self) -> str:
        if self._there.read(1):
            raise _DiffersError
        return super().finish()

    def close(self) -> None:
        self._there.close()
