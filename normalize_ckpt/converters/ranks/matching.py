"""The layouts of the tables that have the names and shapes of some rank files."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from operator import itemgetter
from typing import NamedTuple

from normalize_ckpt.converters.ranks.files import FROM_SOURCE, MisfitError, RankFiles
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.layout import Layout
from normalize_ckpt.mappings.architectures import Row
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.gpus import ARCHS
from normalize_ckpt.mappings.release import Release, label
from normalize_ckpt.mappings.vllm.classes import classes_of
from normalize_ckpt.mappings.vllm.files import RANK_RECORD
from normalize_ckpt.mappings.vllm.layouts import Serving, rank_layouts
from normalize_ckpt.mappings.vllm.model_class import FLOAT32, NEWEST_LAYOUT, Series
from normalize_ckpt.mappings.vllm.splits import indivisible
from normalize_ckpt.mappings.vllm.tables import Deployment, NoRanksError, first_series
from normalize_ckpt.model import TIED, Model
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.trace import Header


class UnknownLayoutError(InputError):
    """The tables cannot tell what some rank files hold."""


class Match(NamedTuple):
    """`series` is the newest that has these layouts."""

    series: Series
    parallel: Parallel
    tied: bool
    layouts: list[Layout]


def unknown(files: RankFiles, why: str, way_out: str = "") -> InputError:
    message = f"{files.folder} has rank files without {RANK_RECORD}, and {why}"
    return UnknownLayoutError(message, way_out + FROM_SOURCE, "ranks-unknown")


class Matcher:
    """Raises if no table describes the model."""

    def __init__(self, model: Model, files: RankFiles) -> None:
        if model.config.get("quantization_config"):
            raise unknown(files, "vLLM saves quantized weights as its kernels have repacked them")
        # A table asks of the weights only whether there is a tower, and what it does not list.
        seen = replace(model, weights={n: t for own in files.ranks for n, t in own.items()})
        architecture, dtype = architecture_of(seen), seen.stored_dtype
        if not architecture or not dtype or not classes_of(architecture):
            raise unknown(files, f"no rank layout is known for {model.architecture}")
        self.architecture, self.dtype, self._files = architecture, dtype, files
        self.tied = any(map(architecture.settings.get, (TIED, f"outer.{TIED}")))

    def weights(self, tied: bool) -> dict[str, Header]:
        rows, head = self.architecture.rows(), self.architecture.head if tied else None
        return {r.name: Header(self._dtype_of(r), r.shape) for r in rows if r.name != head}

    def _dtype_of(self, row: Row) -> DType:
        """Nothing says that what vLLM keeps in float32 was ever narrower."""
        return DType.F32 if re.search(FLOAT32, row.stem) else self.dtype

    def unknown_series(self) -> str:
        """The first since which vLLM has built the model with a class that has no table."""
        first, model_class = max(classes_of(self.architecture).items(), key=itemgetter(0))
        return "" if model_class else label(first)

    def matches(self, release: Release | None) -> list[Match]:
        """The newest first. A head that the files hold is read, even if the config ties it."""
        files, every = self._files, self._all_series()
        if release and release.series < every[-1]:
            raise unknown(files, f"what {release} saves with {files.parallel} is not known")
        series = [min(release.series, NEWEST_LAYOUT)] if release else every
        misfits: list[tuple[int, list[Layout]]] = []
        for tied in dict.fromkeys((False, self.tied)):
            found = []
            for serving, newest in self._servings(series, tied).items():
                layouts = rank_layouts(self.architecture, serving)
                if wrong := len(files.misfits(layouts)):
                    misfits = [min([*misfits, (wrong, layouts)], key=lambda pair: pair[0])]
                else:
                    found.append(Match(newest, serving.parallel, tied, layouts))
            if found:
                return found
        for _, nearest in misfits:
            files.require(nearest, f"the config, on {release}," if release else "the config")
        if all(indivisible(self.architecture.axes, parallel) for parallel in self._parallels()):
            message = f"{files.folder} has files for {files.parallel}, which the config rules out"
            raise MisfitError(message, f"copy the missing files, or {FROM_SOURCE}", "ranks-wrong")
        why = f"no rank layout is known for this model on {release or 'any release'}"
        raise unknown(files, why)

    def _all_series(self) -> list[Series]:
        first = first_series(self._files.parallel)
        return [(NEWEST_LAYOUT[0], minor) for minor in range(NEWEST_LAYOUT[1], first[1] - 1, -1)]

    def _parallels(self) -> Iterator[Parallel]:
        yield (parallel := self._files.parallel)
        if parallel.tp > 1 and "experts" in self.architecture.axes:
            yield parallel._replace(ep=True)

    def _servings(self, series: list[Series], tied: bool) -> dict[Serving, Series]:
        found: dict[Serving, Series] = {}
        usable = [p for p in self._parallels() if not indivisible(self.architecture.axes, p)]
        for each, parallel, gpu in product(series, usable, ARCHS):
            with suppress(NoRanksError):
                deployment = Deployment(self.architecture, parallel, self.dtype, tied)
                found.setdefault(serving := deployment.serving(each, gpu), each)
                found.setdefault(serving._replace(rounding=1), each)  # with another MoE backend
        return found
