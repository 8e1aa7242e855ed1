"""Which rank files a folder has, and the tensors in them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.converters.hf.weight_files import WeightFiles, read_tensors
from normalize_ckpt.errors import FETCH_AGAIN, InputError, Refusals
from normalize_ckpt.findings import some
from normalize_ckpt.layout import Layout
from normalize_ckpt.mappings.vllm.files import RANK_FILE, rank_file
from normalize_ckpt.model import Source
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.tensors import Stored, Tensor

FROM_SOURCE = "convert the checkpoint that they were made from"


class MisfitError(InputError):
    """The files have other names or shapes than a layout calls for."""


class RankFiles(NamedTuple):
    """`parallel` is what their names say, which is nothing of EP."""

    folder: Path
    parallel: Parallel
    paths: list[Path]
    ranks: list[dict[str, Stored]]

    def named(self, name: str, gpu: int) -> str:
        stage, rank = divmod(gpu, self.parallel.tp)
        return f"{name} of rank {rank}" + f" in stage {stage}" * (self.parallel.pp > 1)

    def tensors(self) -> dict[str, Tensor]:
        """As they are stored."""
        return {self.named(n, g): t for g, own in enumerate(self.ranks) for n, t in own.items()}

    def most_bytes(self) -> int:
        """On one GPU."""
        return max(sum(tensor.nbytes for tensor in own.values()) for own in self.ranks)

    def misfits(self, layouts: Sequence[Layout]) -> list[str]:
        """The tensors that are missing, surplus or misshapen."""
        return sorted(
            self.named(name, gpu)
            for gpu, pair in enumerate(zip(self.ranks, layouts, strict=True))
            for name in _misfits(*pair)
        )

    def require(self, layouts: Sequence[Layout], authority: str) -> None:
        if names := self.misfits(layouts):
            raise MisfitError(
                f"{self.folder}: the files are not what {authority} calls for with "
                f"{self.parallel}: {some(names)} is missing, unexpected or of the wrong shape",
                f"copy the missing files, or {FROM_SOURCE}",
                "ranks-wrong",
                names,
            )


def _misfits(tensors: dict[str, Stored], layout: Layout) -> set[str]:
    there = {(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    wanted = {(name, slot.dtype, slot.shape) for name, slot in layout.items()}
    return {name for name, *_ in there ^ wanted}


def missing_file(folder: Path, parallel: Parallel, gpu: int) -> InputError:
    name = rank_file(parallel, gpu, "*")
    return InputError(f"{folder} has no {name}", FETCH_AGAIN, "file-missing", [name])


def read_rank_files(folder: Path, source: Source) -> RankFiles:
    places: defaultdict[tuple[int, int], list[Path]] = defaultdict(list)
    kinds: dict[bool, str] = {}
    for file in sorted(folder.iterdir()):
        if match := RANK_FILE.fullmatch(file.name):
            places[int(match["stage"] or 0), int(match["rank"])].append(file)
            kinds.setdefault(match["stage"] is None, file.name)
    if len(names := list(kinds.values())) > 1:
        message = f"{folder} holds two sets of rank files: those of {' and of '.join(names)}"
        raise InputError(message, "move one set away", "several-weight-sets", names)
    stages, numbers = zip(*places, strict=True)
    parallel = Parallel(max(numbers) + 1, max(*stages, False in kinds) + 1)
    paths = [file for own in places.values() for file in own]
    refusals, ranks = Refusals(), []
    for gpu in range(parallel.size):
        if not (own := places.get(divmod(gpu, parallel.tp))):
            raise missing_file(folder, parallel, gpu)
        with refusals.kept():
            source.add(own)
            tensors = read_tensors(WeightFiles(own)).items()
            ranks.append({name: tensor for name, tensor in tensors if isinstance(tensor, Stored)})
    refusals.raise_any()
    return RankFiles(folder, parallel, paths, ranks)
