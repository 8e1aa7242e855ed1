"""Checks that the TP size divides a model, and with --pad-for-tp pads it until it does."""

from contextlib import suppress
from dataclasses import replace

from normalize_ckpt.converters.transforms.pad_heads import pad_heads_and_mlp
from normalize_ckpt.converters.transforms.pad_vocab import pad_vocabulary
from normalize_ckpt.engines import sharding
from normalize_ckpt.engines.base import Engine
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import one_of
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.vllm.padded_sizes import VOCABULARY, PaddedSizes, UnpaddableError
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.sizes import show_size

FLAG = "--pad-for-tp"
USUAL_SIZES = {2, 3, 4, 6, 8, 16}


def fit_to_parallel(model: Model, options: Options, engine: Engine) -> Model:
    """The model itself, or a padded copy."""
    if options.pad_for_tp and model.log.refusals:
        return model  # what has to be padded is not known yet
    obstacle = None
    if options.pad_for_tp and (
        options.pad_vocab
        or options.tp not in sharding.valid_sizes(model, options.parallel, engine.vllm_series)
    ):
        try:
            model = _padded(model, options, engine)
        except UnpaddableError as caught:
            obstacle = caught
    if error := sharding.tp_refusal(model, options.parallel, engine.vllm_series):
        if obstacle:
            raise _padding_refusal(model, options, engine, error, obstacle)
        sound = model.weights and all(refusal.flags for refusal in model.log.refusals)
        raise _with_padding_advice(model, options, engine, error) if sound else error
    sharding.require_pp_and_ep(model, options.parallel)
    return model


def _with_padding_advice(
    model: Model, options: Options, engine: Engine, error: InputError
) -> InputError:
    """The flag is advised only where it would work."""
    try:
        trial = _padded(model, options, engine, shapes_only=True)
        sharding.require_divisible(trial, options.parallel, engine.vllm_series)
    except UnpaddableError as obstacle:
        fix = _either(error.fix, obstacle.fix)
        return InputError(error.message, fix, error.code, error.subjects, error.flags)
    except InputError:
        return error
    offer = f"pass {FLAG}, which adds {show_size(_nbytes(trial) - _nbytes(model))}"
    return InputError(error.message, _either(offer, error.fix), error.code, error.subjects, [FLAG])


def _padding_refusal(
    model: Model, options: Options, engine: Engine, error: InputError, obstacle: UnpaddableError
) -> InputError:
    others = []
    valid = sharding.valid_sizes(model, options.parallel, engine.vllm_series)
    for tp in sorted(USUAL_SIZES - {options.tp, *valid}):
        with suppress(UnpaddableError, InputError):
            resized = replace(options, parallel=options.parallel._replace(tp=tp))
            _padded(model, resized, engine, shapes_only=True)
            others.append(tp)
    padded = f"keep {FLAG} with --tp {one_of(others)}" if others else ""
    message = f"{error.message}, and it cannot be padded: {obstacle.why}"
    return InputError(message, _either(obstacle.fix, error.fix, padded), error.code, error.subjects)


def _either(*fixes: str) -> str:
    return "; or ".join(filter(None, fixes))


def _padded(original: Model, options: Options, engine: Engine, shapes_only: bool = False) -> Model:
    model = original.draft()
    model.log.extend(original.log)
    model.unpadded = {name: original.weights[name] for name in original.unmerged}
    if not (before := architecture_of(model)):
        raise UnpaddableError(f"the tensors of {model.architecture} are not known to this tool")
    padded = PaddedSizes(before, options.parallel)
    warning = padded.needs_heads and engine.require_paddable_heads(before)
    sizes = padded.sizes(options.pad_vocab or 1)
    rows = sizes.pop(VOCABULARY, None)
    grown = pad_heads_and_mlp(before, sizes) if sizes else []
    if rows:
        pad_vocabulary(model, rows, shapes_only)
    after = Architecture(before.family, model)
    changes = dict.fromkeys(
        f"{old.units} {old.noun} to {new.units}"
        for old, new in zip(before.axes.values(), after.axes.values(), strict=True)
        if old.units != new.units
    )
    if changes:
        more = _nbytes(model) - (nbytes := _nbytes(original))
        cost = f"which adds {show_size(more)} ({more / nbytes:.1%})"
        model.log.note("padded", f"padded {', '.join(changes)} for TP {options.tp}, {cost}", grown)
    if warning:
        model.log.warn("padding-engine-specific", warning, ["head_dim"])
    return model


def _nbytes(model: Model) -> int:
    return sum(weight.nbytes for weight in model.distinct_weights.values())
