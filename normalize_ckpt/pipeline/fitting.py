"""Holds a model against its TP size, and with --pad-for-tp grows it until that divides."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

from normalize_ckpt.converters.widening import widen
from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.engine import Engine
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.vllm.growth import (
    HEADS,
    VOCABULARY,
    Growth,
    Sizes,
    UnpaddableError,
    heads_free_since,
)
from normalize_ckpt.mappings.vllm.schemes import OLDEST
from normalize_ckpt.mappings.vllm.tables import label
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline import target
from normalize_ckpt.pipeline.options import Options
from normalize_ckpt.pipeline.padding import pad_vocabulary
from normalize_ckpt.sizes import show_size

FLAG = "--pad-for-tp"
INDIVISIBLE = "tp-indivisible"
USUAL_SIZES = (2, 3, 4, 6, 8, 16)


def fit_to_parallel(model: Model, options: Options, engine: Engine) -> None:
    if options.pad_for_tp and model.refusals:
        return  # what has to be padded is not known yet
    if options.pad_for_tp:
        try:
            _pad(model, options, engine)
        except UnpaddableError as error:
            _require_divisible(model, options, engine, error)
    _require_divisible(model, options, engine)


def _require_divisible(
    model: Model, options: Options, engine: Engine, obstacle: UnpaddableError | None = None
) -> None:
    try:
        target.require_divisible(model, options.parallel)
    except InputError as error:
        if error.code != INDIVISIBLE:
            raise
        if obstacle:
            raise _unpaddable(model, options, engine, error, obstacle) from None
        sound = model.weights and all(refusal.flags for refusal in model.refusals)
        raise (_offering(model, options, engine, error) if sound else error) from None


def _offering(model: Model, options: Options, engine: Engine, error: InputError) -> InputError:
    """The flag is advised only where it would work."""
    trial = replace(
        model, config=deepcopy(model.config), weights=dict(model.weights), findings=[], unpadded={}
    )
    try:
        _pad(trial, options, engine, shapes_only=True)
        target.require_divisible(trial, options.parallel)
    except UnpaddableError as obstacle:
        fix = "; or ".join(filter(None, (error.fix, obstacle.fix)))
        return InputError(error.message, fix, error.code, error.subjects, error.flags)
    except InputError:
        return error
    fix = f"pass {FLAG}, which adds {show_size(_nbytes(trial) - _nbytes(model))}; or {error.fix}"
    return InputError(error.message, fix, error.code, error.subjects, [FLAG])


def _unpaddable(
    model: Model, options: Options, engine: Engine, error: InputError, obstacle: UnpaddableError
) -> InputError:
    others = []
    for tp in set(USUAL_SIZES) - {options.tp, *target.valid_sizes(model, options.parallel)}:
        with suppress(UnpaddableError):
            _sizes(model, replace(options, parallel=options.parallel._replace(tp=tp)), engine)
            others.append(tp)
    padded = others and f"keep {FLAG} with --tp {' or '.join(map(str, sorted(others)))}"
    fix = "; or ".join(filter(None, (obstacle.fix, error.fix, padded)))  # type: ignore[arg-type]
    message = f"{error.message}, and padding would not be exact: {obstacle.why}"
    return InputError(message, fix, error.code, error.subjects)


def _sizes(model: Model, options: Options, engine: Engine) -> Sizes:
    if not (architecture := architecture_of(model)):
        raise UnpaddableError(f"no table says where {model.architecture} has its heads and MLPs")
    if model.packed:
        raise UnpaddableError("it is quantized", f"pass --dequantize and {FLAG}")
    return Growth(architecture, options.parallel, {}, True).sizes(engine, options.pad_vocab or 1)


def _pad(model: Model, options: Options, engine: Engine, shapes_only: bool = False) -> None:
    sizes, before, nbytes = _sizes(model, options, engine), architecture_of(model), _nbytes(model)
    assert before
    rows = sizes.pop(VOCABULARY, None)
    grown = widen(before, sizes)
    if rows:
        pad_vocabulary(model, rows, shapes_only)
    after = architecture_of(model)
    assert after
    changes = dict.fromkeys(
        f"{old.units} {old.noun} to {new.units}"
        for old, new in zip(before.axes.values(), after.axes.values(), strict=True)
        if old.units != new.units
    )
    if changes:
        more = _nbytes(model) - nbytes
        cost = f"which adds {show_size(more)} ({more / nbytes:.1%})"
        model.note("padded", f"padded {', '.join(changes)} for TP {options.tp}, {cost}", grown)
    if HEADS in sizes and (since := heads_free_since(after)) != label(OLDEST):
        message = f"vLLM before {since} would load the padded heads wrongly, and might not say so"
        model.warn("padding-engine-specific", message, ["head_dim"])


def _nbytes(model: Model) -> int:
    return sum(weight.nbytes for weight in model.distinct_weights.values())
