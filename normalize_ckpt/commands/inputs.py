"""The files that a job reads: some must be downloaded first, and none may change while it runs."""

from collections.abc import Sequence
from pathlib import Path

from normalize_ckpt.buckets.path import refresh
from normalize_ckpt.errors import changed
from normalize_ckpt.formats.access import REMOTE, Remote
from normalize_ckpt.model import Source, stamp
from normalize_ckpt.report import Progress


class Inputs:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._restamp_downloads()
        self.linked = {file for source in sources for file in source.files if _is_linked(file)}

    @property
    def remote(self) -> list[Remote]:
        files = dict.fromkeys(file for source in self._sources for file in source.files)
        return [REMOTE[file] for file in files if file in REMOTE]

    @property
    def pending(self) -> bool:
        """Whether any is still to be downloaded."""
        return any(file.pending for file in self.remote)

    def download(self, progress: Progress | None) -> None:
        done, total = 0, sum(file.size for file in self.remote if file.pending)
        for file in self.remote:
            if file.pending and progress:
                progress(done, total)
                done += file.size
            file.keep()
        self._restamp_downloads()

    def require_unchanged(self) -> None:
        """Making or removing a hard link, as --link does in any job, moves only a file's ctime."""
        for folder in {file.parent for source in self._sources for file in source.files}:
            refresh(folder)
        for source in self._sources:
            for file, before in source.files.items():
                now = stamp(file) if file.exists() else ()
                if now[:3] != before[:3] or (now != before and not self._has_links(file)):
                    raise changed(file)

    def restamp_links(self) -> bool:
        """Takes the ctimes that links have moved. Says whether there were any."""
        moved = False
        for source in self._sources:
            for file in filter(self._has_links, list(source.files)):
                before, now = source.files[file], stamp(file) if file.exists() else None
                if now and now != before and now[:3] == before[:3]:
                    source.files[file], moved = now, True
        return moved

    def _has_links(self, file: Path) -> bool:
        return file in self.linked or _is_linked(file)

    def _restamp_downloads(self) -> None:
        """A download takes the place of its stand-in. Both are of one commit."""
        for source in self._sources:
            source.add(source.files.keys() & REMOTE)


def _is_linked(file: Path) -> bool:
    return file.exists() and file.stat().st_nlink > 1
