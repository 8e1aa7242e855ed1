"""Tests a model's input files against the checksums that came with them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.compute.crcs import Crcs
from normalize_ckpt.compute.hashing import ALGORITHMS, has_digest, may_be_git_id
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats import checksums
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.formats.recorded import Recorded, recorded_hashes
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.formats.zips import all_members
from normalize_ckpt.mappings.files import INDEX, WEIGHTS
from normalize_ckpt.model import Model
from normalize_ckpt.paths import folder_of
from normalize_ckpt.report import Progress
from normalize_ckpt.tensors import Extent, stored_in


class Check(NamedTuple):
    """Of a whole file against a `digest`, or else of the zip members that hold these `extents`."""

    file: Path
    origin: str
    is_weights: bool
    nbytes: int
    digest: str = ""
    extents: Sequence[Extent] = ()

    @property
    def is_sha256(self) -> bool:
        """Of the file's bytes alone."""
        named = ALGORITHMS.get(len(self.digest)) == "sha256"
        return named and not may_be_git_id(self.file, self.digest)


# It is told each check, and whether the file passed. None is for a zip that was saved without CRCs.
Tell = Callable[[Check, bool | None], None]


def checks_of(model: Model) -> list[Check]:
    """The longest first, since each is serial."""
    used: dict[Path, set[Extent]] = defaultdict(set)
    for tensor in stored_in(model.weights.values()):
        for extent in tensor.extents:
            used[extent.path].add(extent)
    recorded: dict[Path, Recorded] = {}
    checks = []
    for source in model.sources:
        recorded |= recorded_hashes(source.files, folder_of(source.path))
    for file, (digest, origin) in recorded.items():
        if file in model.resaved and origin.endswith(checksums.NAME):
            continue
        named = bool(WEIGHTS.fullmatch(file.name)) and not file.name.endswith(INDEX)
        checks.append(Check(file, origin, named or file in used, file.stat().st_size, digest))
    for file, extents in used.items():
        if file.suffix not in (".safetensors", ".gguf") and sniff(file) == "zip":
            nbytes = min(file.stat().st_size, sum(extent.length for extent in extents))
            checks.append(Check(file, "its zip directory", True, nbytes, "", sorted(extents)))
    return sorted(checks, key=lambda check: -check.nbytes)


def run_checks(
    threads: int,
    checks: Sequence[Check],
    tell: Tell,
    progress: Progress | None,
    crcs: Crcs | None = None,
) -> None:
    pool = WorkerPool(sum(check.nbytes for check in checks), progress)

    def work(mine: Iterator[Check]) -> None:
        for check in mine:
            tell(check, passes(check, pool.advance, crcs))

    pool.run(threads, checks, work)


def passes(check: Check, advance: Callable[[int], None], crcs: Crcs | None = None) -> bool | None:
    if check.digest:
        return has_digest(check.file, check.digest, advance)
    verdict, offsets = None, [extent.offset for extent in check.extents]
    with open_binary(check.file) as file, suppress(InputError):  # a DCP may hold more than zips
        crc_of = (crcs or Crcs()).of(file, check.file, advance)
        for (_, offset, length), expected, _ in all_members(file, check.file):
            # A trainer's file is mostly the optimizer's state, which is never read.
            used = bisect_left(offsets, offset) < bisect_left(offsets, offset + length)
            if expected and used and not (verdict := crc_of(offset, length) == expected):
                break
    return verdict
