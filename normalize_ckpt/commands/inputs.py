"""The files that a job reads: some must be downloaded first, and none may change while it runs."""

from collections.abc import Sequence, Set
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
        self._links = {file: _links(file) for source in sources for file in source.files}
        self.linking: set[Path] = set()  # by this job or its batch. Whoever links one watches it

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
        """A hard link that comes or goes moves a file's ctime, and changes nothing."""
        for folder in {file.parent for source in self._sources for file in source.files}:
            refresh(folder)
        for source in self._sources:
            for file, before in source.files.items():
                if (now := stamp(file) if file.exists() else ()) == before:
                    continue
                relinked = file in self.linking or _links(file) != self._links[file]
                if now[:3] != before[:3] or not relinked:
                    raise changed(file)

    def take_ctimes(self, files: Set[Path]) -> None:
        """Those that this job's own links have given them."""
        for source in self._sources:
            for file in files & source.files.keys():
                source.files[file] = (*source.files[file][:3], stamp(file)[3])

    def _restamp_downloads(self) -> None:
        """A download takes the place of its stand-in. Both are of one commit."""
        for source in self._sources:
            source.add(source.files.keys() & REMOTE)


def _links(file: Path) -> int:
    return file.stat().st_nlink if file.exists() else 0
