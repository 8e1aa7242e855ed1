"""The finished parts of a job, which outlive the run that wrote them.

Each attempt at a part has a folder of its own, and ends with a receipt once its files are on disk.
So a task that is retried, duplicated or left over from a dead run does no harm. Nothing is
renamed, which the mount of an object store may be unable to do.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.errors import EnvironmentFailure, changed
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.write.output import Output, Shared, clone, link

RECEIPT = "receipt.json"
CHECK_DISK = "check that disk, and run the job again"


class Attempt(NamedTuple):
    """The writer fills `folder`, and enters each file's SHA-256 in `digests`."""

    folder: Path
    digests: dict[str, str]


@dataclass
class PartStore:
    """`folder` is named after all that decides the bytes, so no other job ever finds it."""

    folder: Path

    def reopen(self, tasks: Sequence[PartTask]) -> list[PartTask]:
        """Clears away whatever is unfinished or was touched since. Returns the tasks left to do."""
        self.folder.mkdir(exist_ok=True)
        links = {min(task.files): _link_stamp(task) for task in tasks}
        whole = ((place, r) for place, r in self._receipts().items() if is_untouched(place, r))
        kept = {place: r for place, r in whole if r.get("link") == links.get(min(r["files"]))}
        for entry in set(self.folder.iterdir()) - kept.keys():
            (entry / RECEIPT).unlink(missing_ok=True)  # this must not fail unnoticed
            shutil.rmtree(entry, ignore_errors=True)
        finished = {name for receipt in kept.values() for name in receipt["files"]}
        return [task for task in tasks if not finished.issuperset(task.files)]

    def has_parts(self) -> bool:
        return bool(self._receipts())

    def obstacle(self) -> str | None:
        """Why this machine cannot write parts."""
        return None if os.access(self.folder, os.W_OK) else f"cannot write to {self.folder.parent}"

    def output(self, file: Path, nbytes: int, task: PartTask) -> Output:
        """For one of the task's files, which will have `nbytes`."""
        if task.original and not file.exists():
            clone(task.original, file)
        return Shared(file) if task.original and file.exists() else Output(file)

    def require_readable(self, folder: Path, task: PartTask) -> None:
        """By the library that engines use, which proves each header against its file's size."""
        from safetensors import SafetensorError, safe_open

        for name in task.files:
            try:
                with safe_open(folder / name, "numpy"):
                    pass
            except SafetensorError as error:
                message = f"{folder / name} does not open after it was written: {error}"
                raise EnvironmentFailure(message, CHECK_DISK) from error

    @contextmanager
    def attempt(self, task: PartTask) -> Iterator[Attempt]:
        folder = self.folder / f"attempt-{os.urandom(8).hex()}"
        folder.mkdir()  # without parents: where they are gone, the job is over
        try:
            if task.original and task.link:
                link(task.original, folder / min(task.files))
            stamp = _link_stamp(task)
            yield (attempt := Attempt(folder, {}))
            receipt = {"digests": attempt.digests, "files": file_stamps(folder, task.files)}
            (folder / RECEIPT).write_text(json.dumps(receipt | {"link": stamp}))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def collect(self, tasks: Sequence[PartTask]) -> list[Attempt]:
        """One finished attempt at each of the tasks."""
        self._require_links_unchanged(tasks)
        found = {min(attempt.digests): attempt for attempt in self._finished()}
        try:
            return [found[min(task.files)] for task in tasks]
        except KeyError as name:
            message = f"{self.folder} has lost {name} since it was written"
            raise EnvironmentFailure(message, CHECK_DISK) from None

    def _require_links_unchanged(self, tasks: Sequence[PartTask]) -> None:
        """Since they were made. Only another link may have moved their ctimes."""
        linked = {min(task.files): task for task in tasks if task.link}
        for receipt in self._receipts().values() if linked else ():
            if (task := linked.get(min(receipt["files"]))) and task.original:
                (ctime, links), status = receipt["link"], task.original.stat()
                if status.st_ctime_ns != ctime and status.st_nlink == links:
                    raise changed(task.original)

    def _finished(self) -> list[Attempt]:
        return [Attempt(place, receipt["digests"]) for place, receipt in self._receipts().items()]

    def _receipts(self) -> dict[Path, Any]:
        receipts = {}
        for file in self.folder.glob(f"attempt-*/{RECEIPT}"):
            with suppress(OSError, ValueError):  # it is being written, or was when its run died
                receipts[file.parent] = json.loads(file.read_bytes())
        return receipts


def _link_stamp(task: PartTask) -> list[int] | None:
    """A link gives its file a new ctime. So the folder's name cannot have that, and receipts do."""
    status = task.original.stat() if task.original and task.link else None
    return [status.st_ctime_ns, status.st_nlink] if status else None


def is_untouched(folder: Path, receipt: Any) -> bool:
    with suppress(OSError, LookupError, TypeError):
        return bool(receipt["files"] == file_stamps(folder, receipt["digests"]))
    return False


def file_stamps(folder: Path, names: Iterable[str]) -> dict[str, list[int]]:
    """Sizes and times, which a rename keeps."""
    found = ((name, (folder / name).stat()) for name in sorted(names))
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found}
