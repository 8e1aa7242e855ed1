"""Where each weight goes in the rank files, whether a table said so or the engine itself."""

from collections.abc import Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from normalize_ckpt import rank_record
from normalize_ckpt.dtypes import FLOATS, DType, holds
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.layout import Layout, weights_in
from normalize_ckpt.mappings.names import natural
from normalize_ckpt.mappings.vllm.files import RANK_RECORD
from normalize_ckpt.mappings.vllm.tables import is_gpu_specific
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Computed, Elementwise, Supplied, Tensor, cast
from normalize_ckpt.trace import Header, Step, Trace

COUNTS = (DType.I32, DType.I64)


class RankLayout(NamedTuple):
    """It holds for these `versions` and `gpus`. `findings` are what there is to tell of it.

    With vLLM's `transformers_backend`, remote code could take the place of transformers' class.
    """

    trace: Trace
    versions: Mapping[str, str]
    gpus: tuple[str, ...]
    findings: list[Finding]
    transformers_backend: bool = False

    def kept_as_stored(self, dtype: DType) -> set[str]:
        """The weights that the engine does not simply hold in the model's dtype."""
        slots = (pair for layout in self.trace.ranks for pair in layout.items())
        own = (slot for name, slot in slots if slot.dtype is not dtype or name in self.trace.steps)
        return weights_in(own)

    def apply(self, model: Model) -> tuple[list[Layout], dict[str, bytes]]:
        """The layouts and the record. What the loader computes is added to the model's weights."""
        trace = self.trace._replace(weights=headers_of(model))
        model.log.findings += self.findings
        if is_gpu_specific(self.gpus):
            model.log.note("gpu-specific", f"the rank files fit only {', '.join(self.gpus)} GPUs")
        if rounded := _rounded_scales(model, trace):
            model.log.note("cast", f"cast {some(rounded)} as the engine's loader would", rounded)
        digest = rank_record.config_digest(model.config)
        record = rank_record.Record(trace, self.versions, self.gpus, digest)
        return bound(model, trace), {RANK_RECORD: record.as_bytes()}


def _rounded_scales(model: Model, trace: Trace) -> list[str]:
    slots = (slot for layout in trace.ranks if model.packed for slot in layout.values())
    stacks = dict.fromkeys((slot.weights, slot.dtype) for slot in slots if slot.dtype in FLOATS)
    held = {name: dtype for names, dtype in stacks for name in names}
    scales = ((name, model.weights[name].dtype) for name in held if name in model.packed)
    return [name for name, dtype in scales if dtype in FLOATS and not holds(held[name], dtype)]


def headers_of(model: Model) -> dict[str, Header]:
    return {name: Header(w.dtype, w.shape) for name, w in model.distinct_weights.items()}


def bound(model: Model, trace: Trace) -> list[Layout]:
    """Each rank's, with weights that are what the loader would make of them."""

    def source(weight: str, steps: tuple[Step, ...], dtype: DType) -> str:
        name = f"{weight} as {dtype.label}" + "".join(f", {o} {n} {t.name}" for o, n, t in steps)
        if name not in model.weights:
            tensor = model.weights[weight]
            if tensor.dtype in COUNTS:  # the kernels read only floats
                wide = dtype if dtype in COUNTS else DType.F32
                recast = partial(_recast, tensor.dtype, wide)
                tensor = Supplied(wide, tensor.shape, recast, (tensor,))
            for step in steps:
                tensor = _after(tensor, step)
            exact = Computed(dtype, tensor.shape, tensor) if steps else cast(tensor, dtype)
            model.weights[name] = exact
        return name

    @cache
    def sources(weights: tuple[str, ...], steps: tuple[Step, ...], dtype: DType) -> tuple[str, ...]:
        if steps or any(model.weights[weight].dtype is not dtype for weight in weights):
            return tuple(source(weight, steps, dtype) for weight in weights)
        return weights

    order = cache(natural)  # the ranks have the same names

    def with_sources(layout: Layout) -> Layout:
        result = {name: layout[name] for name in sorted(layout, key=order)}
        for name, slot in layout.items():
            own = sources(weights := slot.weights, trace.steps.get(name, ()), slot.dtype)
            result[name] = slot if own == weights else slot.taking(own)
        return result

    return [with_sources(layout) for layout in trace.ranks]


def _after(tensor: Tensor, step: Step) -> Tensor:
    """The recipes nest, so that each step is rounded as the loader rounds it."""
    if step.operation == "exp":
        wide = Computed(DType.F32, tensor.shape, tensor)
        return Computed(step.dtype, tensor.shape, Supplied(DType.F32, tensor.shape, _exp, (wide,)))
    maps = () if step.operation == "round" else (Elementwise(step.operation, step.operand),)
    return Computed(step.dtype, tensor.shape, tensor, maps=maps)


def _recast(source: DType, target: DType, data: bytes) -> bytes:
    return np.frombuffer(data, source.label).astype(target.label).tobytes()


def _exp(data: bytes) -> bytes:
    """In float64, where the last bit that differs between processors is rounded away."""
    with np.errstate(all="ignore"):
        exact = np.exp(np.frombuffer(data, np.float32), dtype=np.float64)
        return bytes(exact.astype(np.float32).data)
