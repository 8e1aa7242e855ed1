"""Applies --quantize, or refuses it with the schemes that would work."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial

from normalize_ckpt.compute.measure import measure_quantized_merge
from normalize_ckpt.converters.transforms.quantize import Choice, choose, quantize, rounded
from normalize_ckpt.converters.transforms.unstack import unstack_experts
from normalize_ckpt.dtypes import DType
from normalize_ckpt.engines import sharding
from normalize_ckpt.engines.base import Engine
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import one_of
from normalize_ckpt.mappings.projections import ONE_EXPERT
from normalize_ckpt.mappings.schemes import ENDLESS, SCHEMES
from normalize_ckpt.mappings.vllm.kernels import ONLY_BFLOAT16
from normalize_ckpt.mappings.vllm.releases import WITHOUT_FLOAT16
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.tensors import Packed, recipes


def quantize_model(model: Model, name: str, options: Options, engine: Engine) -> None:
    for glob in options.keep_precision:
        if not any(_matches([glob], weight) for weight in model.weights):
            message = f"{model.path} has no tensor that matches --keep-precision {glob}"
            fix = "give a glob of whole names, such as '*.down_proj'; `inspect --tensors` has them"
            raise InputError(message, fix, "quantize-unfit", [glob])
    choice, dtype = _choose(model, name, options), _dtype(model, name, options)
    if why := _obstacle(model, name, choice, options, engine):
        fix = _other_schemes(model, options, engine) or "leave out --quantize"
        raise InputError(f"{model.path} cannot become {name}: {why}", fix, "quantize-unfit")
    chosen = [each.name for each in choice.chosen]
    if any(isinstance(r.source, Packed) for n in chosen for r in recipes(model.weights[n])):
        message = f"the weights were quantized before, and {name} adds its error to theirs"
        model.log.warn("quantized-twice", message)
    if merged := [own for own in chosen if own in model.unmerged]:
        rounding = partial(rounded, model, choice.scheme, dtype)
        model.merge = measure_quantized_merge(model, merged, rounding, choice.scheme.block[0])
        model.unmerged = {}
    quantize(model, name, choice, dtype)


@contextmanager
def offering_other_schemes(plain: Model | None, options: Options, engine: Engine) -> Iterator[None]:
    """If the TP size is refused. `plain` is the model as it was, if it has been quantized."""
    try:
        yield
    except InputError as error:
        if not plain or error.code != "tp-indivisible":
            raise
        fix = "; or ".join(filter(None, (error.fix, _other_schemes(plain, options, engine))))
        raise InputError(error.message, fix, error.code, error.subjects, error.flags) from None


def _other_schemes(plain: Model, options: Options, engine: Engine) -> str:
    """A remedy that names those which would work for this model as it is, if any would."""

    def works(name: str) -> bool:
        choice = _choose(trial := plain.draft(), name, options)
        if name == options.quantize or _obstacle(trial, name, choice, options, engine):
            return False
        quantize(trial, name, choice, _dtype(plain, name, options))
        return not sharding.tp_refusal(trial, options.parallel, engine.vllm_series)

    names = list(filter(works, SCHEMES))
    return f"use --quantize {one_of(names)}" if names else ""


def _choose(model: Model, name: str, options: Options) -> Choice:
    is_spared = partial(_matches, options.keep_precision)
    unstack_experts(model, is_spared)
    return choose(model, SCHEMES[name], is_spared)


def _matches(globs: Iterable[str], weight: str) -> bool:
    """A glob may name a weight, its module, or a module around that."""
    return any(fnmatchcase(weight, glob) or fnmatchcase(weight, f"{glob}.*") for glob in globs)


def _dtype(model: Model, name: str, options: Options) -> DType:
    """Of the scales and the other weights. No quantized kernel computes in float32."""
    half = DType.F16 is (model.declared_dtype or model.stored_dtype)
    usable = half and model.model_type not in WITHOUT_FLOAT16 and name not in ONLY_BFLOAT16
    return options.dtype or (DType.F16 if usable else DType.BF16)


def _obstacle(model: Model, name: str, choice: Choice, options: Options, engine: Engine) -> str:
    if options.dtype is DType.F16 and name in ONLY_BFLOAT16:
        return "its kernels compute only in bfloat16, and --dtype is float16"
    if not choice.chosen and choice.unfit:
        return "its blocks fit none of the projections"
    if not choice.chosen:
        return "no weight is left that is known to be a linear projection with its outputs first"
    for each in (each for each in choice.chosen if each.split is not None):  # it has no table
        assert each.split is not None
        size, block = model.weights[each.name].shape[each.split], choice.scheme.block[each.split]
        whole = options.parallel.ep and ONE_EXPERT.search(each.name)
        if (
            options.tp > 1
            and block not in (1, ENDLESS)
            and size % (block * options.tp)
            and not whole
        ):
            return f"TP {options.tp} would split {each.name} within a group of {block}"
    experts = any(ONE_EXPERT.search(each.name) for each in choice.chosen)
    return engine.objection_to(name, experts, options.gpu_arch)
