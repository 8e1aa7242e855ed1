"""Rank files whose layout comes from the engine itself."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from normalize_ckpt import rank_record
from normalize_ckpt.dtypes import DType
from normalize_ckpt.findings import count, some
from normalize_ckpt.layout import Layout
from normalize_ckpt.mappings.vllm import GPUS, RANK_RECORD
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline import probing
from normalize_ckpt.pipeline.options import Options
from normalize_ckpt.pipeline.parts import natural
from normalize_ckpt.pipeline.target import NoRanksError
from normalize_ckpt.tensors import Computed, Elementwise, Supplied, Tensor, cast
from normalize_ckpt.trace import Header, Step, Trace

LARGEST_EXP = 1 << 22  # elements: it is computed whole


class Traced(NamedTuple):
    trace: Trace
    versions: Mapping[str, str]
    gpus: tuple[str, ...]
    defaults: tuple[str, ...]

    def kept_as_stored(self, dtype: DType) -> set[str]:
        """The weights that the engine does not simply hold in the model's dtype."""
        slots = (pair for layout in self.trace.ranks for pair in layout.items())
        own = (slot for name, slot in slots if slot.dtype is not dtype or name in self.trace.steps)
        return {weight for slot in own for weight, _ in slot.pieces}

    def adopt(self, model: Model) -> tuple[list[Layout], dict[str, bytes]]:
        """The layouts and the record. What the loader computes is added to the model's weights."""
        trace = self.trace._replace(weights=headers_of(model))
        engine = f"vLLM {self.versions['vllm']}"
        message = (
            f"split the model for {count(len(trace.ranks), 'rank')} as the installed {engine} does"
        )
        model.note("traced", message)
        if len(self.gpus) < len(GPUS):
            model.note("gpu-specific", f"the rank files are for {', '.join(self.gpus)} GPUs only")
        warn_of_gaps(model, engine, trace.ignored(), self.defaults)
        digest = rank_record.config_digest(model.config)
        record = rank_record.Record(trace, self.versions, self.gpus, digest)
        layouts = [bound(model, layout, trace) for layout in trace.ranks]
        return layouts, {RANK_RECORD: record.as_bytes()}


def headers_of(model: Model) -> dict[str, Header]:
    return {name: Header(w.dtype, w.shape) for name, w in model.distinct_weights.items()}


def trace_model(model: Model, options: Options, python: str) -> Traced:
    install, dtype = probing.find_install(python), model.declared_dtype
    assert dtype
    question = probing.Question(
        model, headers_of(model), dtype.label, options.parallel, options.gpu_arch
    )
    answer, engine = probing.ask(install, question), f"vLLM {install.versions['vllm']}"
    if not (trace := answer.trace):
        verb = "would not load it as it is" if answer.rejected else "could not be followed"
        raise NoRanksError(f"{engine} {verb}: {answer.why}")
    if not options.gpu_arch and len(answer.gpus) < len(GPUS):
        why = f"{engine} shapes its tensors to suit the GPU, and --gpu-arch was not given"
        raise NoRanksError(why, "pass --gpu-arch sm80, sm90 or sm100, or use --layout hf")
    for name, steps in trace.steps.items():
        sizes = (
            model.weights[w].size for own in trace.ranks if name in own for w, _ in own[name].pieces
        )
        if any(step.operation == "exp" for step in steps) and max(sizes) > LARGEST_EXP:
            raise NoRanksError(f"{name} is the exponential of a large tensor")
    return Traced(trace, install.versions, answer.gpus, answer.defaults)


def warn_of_gaps(model: Model, engine: str, ignored: list[str], defaults: tuple[str, ...]) -> None:
    if ignored:
        model.warn("engine-ignores", f"{engine} makes no use of {some(ignored)}", ignored)
    if defaults:
        message = f"no weight fills {some(defaults)}, which {engine} leaves at its initial value"
        model.warn("engine-defaults", message, defaults)


def bound(model: Model, layout: Layout, trace: Trace) -> Layout:
    def source(weight: str, steps: tuple[Step, ...], dtype: DType) -> str:
        name = f"{weight} as {dtype.label}" + "".join(f", {o} {n} {t.name}" for o, n, t in steps)
        if name not in model.weights:
            tensor = model.weights[weight]
            for step in steps:
                tensor = _after(tensor, step)
            exact = Computed(dtype, tensor.shape, tensor) if steps else cast(tensor, dtype)
            model.weights[name] = exact
        return name

    result = {name: layout[name] for name in sorted(layout, key=natural)}
    for name, slot in layout.items():
        steps = trace.steps.get(name, ())
        if steps or any(model.weights[w].dtype is not slot.dtype for w, _ in slot.pieces):
            pieces = tuple((source(w, steps, slot.dtype), piece) for w, piece in slot.pieces)
            result[name] = slot._replace(pieces=pieces)
    return result


def _after(tensor: Tensor, step: Step) -> Tensor:
    """The recipes nest, so that each step is rounded as the loader rounds it."""
    if step.operation == "exp":
        wide = Computed(DType.F32, tensor.shape, tensor)
        return Computed(step.dtype, tensor.shape, Supplied(DType.F32, tensor.shape, _exp, (wide,)))
    maps = () if step.operation == "round" else (Elementwise(step.operation, step.operand),)
    return Computed(step.dtype, tensor.shape, tensor, maps=maps)


def _exp(data: bytes) -> bytes:
    """In float64, where the last bit that differs between processors is rounded away."""
    with np.errstate(all="ignore"):
        exact = np.exp(np.frombuffer(data, np.float32), dtype=np.float64)
        return bytes(exact.astype(np.float32).data)
