"""Whether the tables know a model's rank files, and for which releases and GPUs they would do."""

from collections.abc import Collection, Iterator
from itertools import groupby
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Layout, same_layouts
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.gpus import ARCHS
from normalize_ckpt.mappings.release import Release, label
from normalize_ckpt.mappings.vllm.classes import class_of, classes_of, turning_points
from normalize_ckpt.mappings.vllm.layouts import Serving, rank_layouts
from normalize_ckpt.mappings.vllm.limits import Quantized
from normalize_ckpt.mappings.vllm.model_class import (
    GPUS,
    NEWEST_LAYOUT,
    OLDEST_LAYOUT,
    STAGE_FILES_SINCE,
    Series,
    latest,
)
from normalize_ckpt.mappings.vllm.quantized import CHANGES, WHOLE_GATES
from normalize_ckpt.mappings.vllm.splits import shares_of
from normalize_ckpt.parallel import Parallel

ASK = "pass --engine-python with the python that has your vLLM, or use --layout hf"
FEWER_STAGES = "use a smaller --pp"
DECODE_OR_ASK = f"pass --dequantize, or {ASK}"


class NoRanksError(Exception):
    """Why rank files cannot be written safely."""

    def __init__(self, why: str, fix: str = "use --layout hf") -> None:
        self.why, self.fix = why, fix


def is_gpu_specific(fitting: Collection[str]) -> bool:
    return any(gpu not in fitting for gpu in GPUS)


def gpu_unstated(release: object) -> NoRanksError:
    why = f"the shapes of its tensors in {release} depend on the GPU, and --gpu-arch was not given"
    return NoRanksError(why, "pass --gpu-arch with your GPU, such as h100, or use --layout hf")


def first_series(parallel: Parallel) -> Series:
    """The first that takes rank files for these sizes."""
    return STAGE_FILES_SINCE if parallel.pp > 1 else OLDEST_LAYOUT


class Deployment(NamedTuple):
    """A model as it is to be served, on whichever release and GPU."""

    architecture: Architecture
    parallel: Parallel
    dtype: DType
    tied: bool
    quantized: Quantized | None = None

    def serving(self, series: Series, gpu: str) -> Serving:
        """Raises `NoRanksError` if vLLM's class of this series is unknown, or would not fit."""
        architecture, settings = self.architecture, self.architecture.settings
        model = architecture.model
        whose = f"{model.architecture} of vLLM {label(series)}"
        if not (model_class := class_of(architecture, series)):
            known = " or ".join(self._spans()) or "none"
            raise NoRanksError(f"no rank layout is known for {whose}, only for {known}", ASK)
        if why := model_class.misfit(architecture, self.tied):
            raise NoRanksError(f"{whose} {why}")
        if not model_class.takes_stages(architecture, self.parallel.pp):
            raise NoRanksError(f"{whose} cannot load it in {self.parallel.pp} stages", FEWER_STAGES)
        model_class = model_class.on_gpu(gpu) if "experts" in architecture.axes else model_class
        if quantized := self.quantized:  # their kernels pad after loading, whatever the GPU
            if what := next(quantized.unknown(self.parallel, series, self.dtype), None):
                why = f"no rank layout of vLLM {label(series)} is known for {what}"
                raise NoRanksError(why, DECODE_OR_ASK)
            if quantized.has_whole_gates(series):
                model_class = model_class._replace(unsplit=WHOLE_GATES)
            holding = quantized.holding(self.parallel, series)
            return Serving(model_class, self.parallel, self.dtype, self.tied, holding=holding)
        rounding = model_class.rounding(settings, gpu, self.dtype)
        share = shares_of(architecture.axes, self.parallel, 0).get("expert")
        rounding = rounding if share and share.room % rounding else 1
        return Serving(model_class, self.parallel, self.dtype, self.tied, rounding)

    def _spans(self) -> Iterator[str]:
        classes = classes_of(self.architecture)
        every = [(0, minor) for minor in range(OLDEST_LAYOUT[1], NEWEST_LAYOUT[1] + 1)]
        for known, run in groupby(every, lambda series: bool(classes and latest(classes, series))):
            if known and (span := list(run)):
                yield f"{label(span[0])} to {label(span[-1])}"

    def layouts(self, release: Release, gpu: str | None) -> tuple[list[Layout], tuple[str, ...]]:
        """Also the GPU families that they fit. Neither release nor GPU is guessed if it matters."""
        series = release.series
        serving = self.serving(series, gpu or GPUS[0])
        layouts = rank_layouts(self.architecture, serving)
        if release.guessed and (other := self._series_that_differs(serving, layouts, gpu)):
            raise NoRanksError(
                f"its rank files for vLLM {label(other)} differ from those for {label(series)}, "
                "and --engine-version was not given",
                "pass --engine-version with the release that will serve it, or use --layout hf",
            )
        traits = self._gpu_traits(serving)
        gpus = tuple(
            g for g in ARCHS if self._gpu_traits(self._on_gpu(serving, series, g)) == traits
        )
        if not gpu and is_gpu_specific(gpus):
            raise gpu_unstated(release)
        return layouts, gpus

    def _on_gpu(self, serving: Serving, series: Series, gpu: str) -> Serving:
        """Spares a large quantized model the work where the GPU makes no difference."""
        same = self.quantized and not serving.model_class.wide_router
        return serving if same else self.serving(series, gpu)

    def _gpu_traits(self, serving: Serving) -> tuple[int, str]:
        """Another rounding may give the same size, but then the larger one is a multiple of it."""
        share = shares_of(self.architecture.axes, self.parallel, 0).get("expert")
        room = share.room + -share.room % serving.rounding if share else 0
        return room, serving.model_class.float32

    def _series_that_differs(
        self, serving: Serving, layouts: list[Layout], gpu: str | None
    ) -> Series | None:
        first = first_series(self.parallel)
        firsts = {*turning_points(self.architecture), *(CHANGES if self.quantized else ())}
        for series in sorted({max(first, s) for s in firsts}, reverse=True):
            try:
                other = self.serving(series, gpu or GPUS[0])
            except NoRanksError:
                return series
            if other != serving and not same_layouts(
                rank_layouts(self.architecture, other), layouts
            ):
                return series
        return None
