"""Which TP, PP and EP sizes a model allows. `series` is the vLLM whose limits apply."""

from collections.abc import Iterator

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, one_of
from normalize_ckpt.mappings.architectures import Axis
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.vllm.classes import class_of
from normalize_ckpt.mappings.vllm.layouts import Serving, stage_bytes
from normalize_ckpt.mappings.vllm.limits import Quantized
from normalize_ckpt.mappings.vllm.model_class import NEWEST_LAYOUT, Series
from normalize_ckpt.mappings.vllm.splits import indivisible
from normalize_ckpt.model import Model
from normalize_ckpt.parallel import Parallel

LARGEST_LISTED_TP = 64


def require_divisible(model: Model, parallel: Parallel, series: Series) -> None:
    if error := tp_refusal(model, parallel, series):
        raise error
    require_pp_and_ep(model, parallel)


def tp_refusal(model: Model, parallel: Parallel, series: Series) -> InputError | None:
    if parallel == Parallel():
        return None
    architecture = architecture_of(model)
    for axis, wrong in _bad_splits(_axes(model), Quantized.of(architecture), parallel, series):
        sizes = valid_sizes(model, parallel, series)
        fix = f"use --tp {one_of(sizes)}" if sizes else "use a --tp that divides them"
        message = f"{model.path}: TP {parallel.tp} {wrong}"
        return InputError(message, fix, "tp-indivisible", [axis.noun])
    return None


def require_pp_and_ep(model: Model, parallel: Parallel) -> None:
    if parallel == Parallel():
        return
    architecture = architecture_of(model)
    layers = architecture.layers if architecture else model.text_config.get("num_hidden_layers")
    if isinstance(layers, int) and 0 < layers < parallel.pp:
        message = f"{model.path} has {count(layers, 'layer')}, too few for PP {parallel.pp}"
        raise InputError(message, f"use --pp {layers} or less", "pp-too-deep", ["layers"])
    experts = "experts" in architecture.axes if architecture else _names_experts(model)
    if parallel.ep and not experts:
        message = f"{model.path} has no experts to spread over the GPUs"
        raise InputError(message, "leave out --ep", "ep-without-experts", ["experts"])


def _bad_splits(
    axes: dict[str, Axis], quantized: Quantized | None, parallel: Parallel, series: Series
) -> Iterator[tuple[Axis, str]]:
    for axis in indivisible(axes, parallel):
        yield axis, f"does not divide its {axis.units} {axis.noun}"
    for axis, share, together in quantized.cuts(parallel, series) if quantized else ():
        cut = f"splits its {axis.units} {axis.noun} into shards {share} wide"
        yield axis, f"{cut}, and they are quantized in groups of {together}"
    if quantized and quantized.misplaces_states(parallel):
        shared = "copies its one Mamba group to each rank"
        yield axes["states"], f"{shared}, and vLLM then misreads an in_proj in this quantization"


def _names_experts(model: Model) -> bool:
    return any("expert" in key and value for key, value in model.text_config.items())


def valid_sizes(model: Model, parallel: Parallel, series: Series) -> tuple[int, ...]:
    """For TP, beside the other sizes of `parallel`. Without a table they are not known."""
    if not (architecture := architecture_of(model)):
        return ()
    axes, quantized = architecture.axes, Quantized.of(architecture)
    tried = (parallel._replace(tp=tp) for tp in range(1, LARGEST_LISTED_TP + 1))
    return tuple(own.tp for own in tried if not any(_bad_splits(axes, quantized, own, series)))


def bytes_per_gpu(model: Model, parallel: Parallel) -> int:
    """Of weights, on the fullest. Without a table it is an even share of what is stored."""
    architecture, holding = architecture_of(model), None
    dtype = model.declared_dtype or model.stored_dtype or DType.BF16
    dtype = DType.BF16 if dtype is DType.F32 else dtype  # vLLM halves it unless told not to
    quantized = Quantized.of(architecture)
    if quantized and not any(quantized.unknown(parallel, NEWEST_LAYOUT, dtype)):
        holding = quantized.holding(parallel, NEWEST_LAYOUT)
    known = holding or not model.packed
    if architecture and known and (model_class := class_of(architecture, NEWEST_LAYOUT)):
        serving = Serving(model_class, parallel, dtype, bool(model.tie), holding=holding)
        return max(stage_bytes(architecture, serving))
    return sum(weight.nbytes for weight in model.distinct_weights.values()) // parallel.size


def _axes(model: Model) -> dict[str, Axis]:
    """Without a table, only the rules that vLLM applies to every model can be checked."""
    if architecture := architecture_of(model):
        return architecture.axes
    heads = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
    keys = {"q": heads[::-1], "kv": ("multi_query_group_num", "num_key_value_heads")}
    nouns = {"q": "attention heads", "kv": "key/value heads"}
    found = ((axis, model.text_config.get(key)) for axis in keys for key in keys[axis])
    return {axis: Axis(n, 1, nouns[axis]) for axis, n in found if isinstance(n, int) and n > 0}
