"""The finished parts of a job, which outlive the run that wrote them.

A part is written in a folder of its own, and renamed once it is on disk. The first attempt to be
renamed wins, so a task that is retried, duplicated or left over from a dead run does no harm.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.pipeline.parts import PartTask

RECEIPT = "receipt.json"


class Attempt(NamedTuple):
    """The writer fills `folder`, and enters each file's SHA-256 in `digests`."""

    folder: Path
    digests: dict[str, str]


class PartStore(NamedTuple):
    """`folder` is named after all that decides the bytes, so no other job ever finds it."""

    folder: Path

    def reopen(self, tasks: Sequence[PartTask]) -> list[PartTask]:
        """Clears away whatever is unfinished or was touched since. Returns the tasks left to do."""
        self.folder.mkdir(exist_ok=True)
        kept = {self._place(task) for task in tasks if self._is_untouched(task)}
        for entry in set(self.folder.iterdir()) - kept:
            shutil.rmtree(entry, ignore_errors=True)
        return [task for task in tasks if self._place(task) not in kept]

    def has_parts(self) -> bool:
        return any(self.folder.glob(f"part-*/{RECEIPT}"))

    @contextmanager
    def attempt(self, task: PartTask) -> Iterator[Attempt]:
        folder = self.folder / f"attempt-{os.urandom(8).hex()}"
        folder.mkdir()  # without parents: where they are gone, the job is over
        try:
            yield (attempt := Attempt(folder, {}))
            receipt = {"digests": attempt.digests, "files": file_stamps(folder, task.files)}
            (folder / RECEIPT).write_text(json.dumps(receipt))
            try:
                folder.rename(self._place(task))
            except OSError:
                if not (self._place(task) / RECEIPT).exists():
                    raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def collect(self, task: PartTask, into: Path) -> dict[str, str]:
        """Moves a finished part's files, and returns their SHA-256."""
        digests: dict[str, str] = self._receipt(task)["digests"]
        for name in task.files:
            (self._place(task) / name).rename(into / name)
        return digests

    def _place(self, task: PartTask) -> Path:
        return self.folder / f"part-{Path(min(task.files)).stem}"

    def _receipt(self, task: PartTask) -> Any:
        return json.loads((self._place(task) / RECEIPT).read_bytes())

    def _is_untouched(self, task: PartTask) -> bool:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return bool(self._receipt(task)["files"] == file_stamps(self._place(task), task.files))
        return False


def file_stamps(folder: Path, names: Iterable[str]) -> dict[str, list[int]]:
    """Sizes and times, which a rename keeps."""
    found = ((name, (folder / name).stat()) for name in sorted(names))
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found}
