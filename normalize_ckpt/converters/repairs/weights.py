"""Checks a model's weights against its config, and against its table if it has one."""

import glob
import re
import shlex
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from itertools import accumulate

from normalize_ckpt.converters.hf.vocabulary import repair_vocabulary
from normalize_ckpt.converters.hf.weight_files import placeholders
from normalize_ckpt.converters.quantized.components import (
    check_components,
    fits_table,
    refuse_missing,
)
from normalize_ckpt.converters.quantized.peers import require_components
from normalize_ckpt.converters.repairs import pruned, ties
from normalize_ckpt.dtypes import FLOATS
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats.stored import is_zero
from normalize_ckpt.mappings import vendors
from normalize_ckpt.mappings.architectures import MOST_LAYERS, Architecture, Family, Row
from normalize_ckpt.mappings.families import family_of
from normalize_ckpt.mappings.language_models import TOWER
from normalize_ckpt.mappings.names import INDICES, ROPE_CACHE, embedding_of, is_pooled
from normalize_ckpt.mappings.packings import packing_of, stored_patterns
from normalize_ckpt.mappings.vllm.classes import classes_of
from normalize_ckpt.mappings.vllm.kv_scales import is_cache_scale
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Stored

NOT_TEXT_ONLY = {"vision_config", "audio_config", "auto_map", "mm_vision_tower"}
RIGHT_SHARDS = "check that every shard is there, and that the config is this model's"


def require_values(model: Model) -> None:
    empty = [name for name, weight in model.weights.items() if not weight.size]
    if len(empty) == len(model.weights) or any(name.endswith("weight") for name in empty):
        raise placeholders(model.path, empty)


def conform(model: Model, strict: bool) -> None:
    """With `strict`, a tensor that the architecture has no place for is refused.

    Otherwise a checkpoint with code of its own need not follow the table of its class's name.
    """
    repair_vocabulary(model)
    pruned.resize_lists(model)
    family = family_of(model)
    followed = strict or "auto_map" not in model.config
    if family and "auto_map" not in model.config:
        pruned.take_widest(model)
    if family and followed and (not model.packed or fits_table(Architecture(family, model))):
        return _conform_to_table(model, family, strict)
    require_components(model)
    with model.log.refusals.kept():
        ties.require_head(model)
        _require_layers(model)
        pruned.require_even_mlps(model)
        what = f"this {'quantized ' * bool(model.packed)}{model.architecture or 'model'}"
        message = f"this tool does not know the tensors of {what}, so it cannot check them"
        model.log.skipped("tensors-unjudged", message)
    towers = list(filter(vendors.TOWER.match, model.weights))
    plain = not any(map(model.config.get, NOT_TEXT_ONLY))
    alone = plain and (model.architecture or "").endswith("ForCausalLM")
    rope_caches = list(filter(ROPE_CACHE.search, model.weights)) * ("auto_map" not in model.config)
    return _settle_extras(model, rope_caches + towers * alone, strict)


def _conform_to_table(model: Model, family: Family, strict: bool) -> None:
    if model.model_type == "mistral":
        _clear_idle_biases(model)
    pruned.widen_mlps(Architecture(family, model))
    architecture = Architecture(family, model)
    rows = list(stored_patterns(architecture))
    absent = _unused_and_absent(model, architecture, [row for row in rows if not row.experts])
    rows = [row for row in rows if row.name not in absent]
    plain = [row for pattern in rows if not pattern.part for row in pattern.expanded()]
    missing = _check_shapes(architecture, plain)
    unknown = set(model.weights).difference(*(row.names for row in rows))
    if packing := packing_of(model):
        check_components(architecture, packing, [row for row in rows if row.part])
        unknown -= {name for name in unknown & model.packed if is_cache_scale(name)}
    extras = [name for name in model.weights if name in unknown and not architecture.is_spare(name)]
    _settle_extras(model, extras, strict, missing)


def _unused_and_absent(model: Model, architecture: Architecture, rows: list[Row]) -> list[str]:
    """What vLLM builds its model without is lost on the way through rank files."""
    classes = [model_class for model_class in classes_of(architecture).values() if model_class]
    if not classes or not (unused := classes[-1].unused):
        return []
    absent = (row for row in rows if row.name not in model.weights)
    names = [row.name for row in absent if unused(architecture.settings, row)]
    if names and not model.absent:
        message = f"{some(names)} is missing: vLLM does not need it, but transformers does"
        model.log.warn("weights-absent", message, names)
    return names


def _check_shapes(architecture: Architecture, rows: list[Row]) -> list[str]:
    """Returns the names that are missing."""
    model, head, shapes = architecture.model, architecture.head, {r.name: r.shape for r in rows}
    missing = [name for name in shapes if name not in model.weights]
    found = ((name, model.weights[name]) for name in shapes if name in model.weights)
    wrong = [
        n for n, w in found if w.shape != shapes[n] or (w.dtype in FLOATS) == n.endswith(INDICES)
    ]
    if wrong and (uneven := pruned.uneven_layers(model, rows, [n for n in missing if n != head])):
        model.log.refusals.append(InputError(uneven, pruned.SAME_WIDTH, "shape-wrong", wrong))
        return missing
    if missing == [head]:
        model.log.refusals += [ties.missing_head(model, head)] * (not is_pooled(model))
    elif missing:
        fix = pruned.renumbering(model, architecture.layers) or RIGHT_SHARDS
        refuse_missing(model, missing, f"{model.architecture} needs", fix)
    if wrong:
        weight = model.weights[wrong[0]]
        numbers = "integers" if wrong[0].endswith(INDICES) else "floats"
        message = (
            f"{model.path}: {wrong[0]} is {weight.dtype.label}{list(weight.shape)}, "
            f"but the config implies {numbers} of shape {list(shapes[wrong[0]])}"
        )
        fix = "use the config that these weights were trained with, or correct it with --set"
        model.log.refusals.append(InputError(message, fix, "shape-wrong", wrong))
    return missing


def _clear_idle_biases(model: Model) -> None:
    """transformers' Mistral ignores these keys, which vLLM obeys."""
    keys = [key for key in ("attention_bias", "mlp_bias") if model.config.get(key)]
    if keys and not any(name.endswith(".bias") for name in model.weights):
        model.config |= dict.fromkeys(keys, False)
        wrong = f"the config sets {some(keys)}, but there are no biases"
        model.log.repair("config-completed", wrong, f"set {some(keys)} to false", keys)


def _require_layers(model: Model) -> None:
    """Remote code and searched architectures may have layers without weights."""
    depth, embedding = model.text_config.get("num_hidden_layers"), embedding_of(model) or ""
    if any(map(model.config.get, ("auto_map", "block_configs", "is_encoder_decoder"))):
        return
    stack = embedding.replace("embed_tokens.weight", "layers.")
    inside = (name.removeprefix(stack) for name in model.weights if name.startswith(stack))
    if stack.endswith("layers.") and type(depth) is int and depth <= MOST_LAYERS:
        present = {name.partition(".")[0] for name in inside}
        if present and (absent := [f"{stack}{i}" for i in range(depth) if str(i) not in present]):
            message = f"{model.path} has no tensor of {some(absent)}"
            fix = pruned.renumbering(model, depth) or RIGHT_SHARDS
            raise InputError(message, fix, "tensor-missing", absent)


def _settle_extras(
    model: Model, extras: list[str], strict: bool, missing: list[str] | None = None
) -> None:
    def is_idle(name: str) -> bool:
        weight = model.weights[name]
        zero_bias = name.endswith(".bias") and isinstance(weight, Stored) and is_zero(weight)
        return (zero_bias and not vendors.TOWER.match(name)) or bool(ROPE_CACHE.search(name))

    if idle := list(filter(is_idle, extras)):
        for name in idle:
            del model.weights[name]
        model.log.note("idle-dropped", f"dropped RoPE caches or zero biases: {some(idle)}", idle)
    if not (unknown := [name for name in extras if name in model.weights]):
        return
    message = f"{model.architecture} has no parameter named {some(unknown)}"
    if not strict:
        model.log.warn("unmapped-tensors", message, unknown)
        return
    flags = [word for pattern in _patterns(model, unknown) for word in ("--drop", pattern)]
    fix = f"if serving does not need it, pass {shlex.join(flags)}"
    unexpected_tower = not model.config.get("vision_config") and all(map(TOWER.match, unknown))
    if missing:  # probably the same tensors, under other names
        fix, flags = f"if it is {missing[0]} under another name, pass --rename OLD=NEW", []
    elif unexpected_tower and family_of(model):
        fix, flags = "if serving needs no images, pass --text-only", ["--text-only"]
    elif all(name.endswith(".bias") for name in unknown):
        fix, flags = f"pass --set attention_bias=true or --set mlp_bias=true; or, {fix}", []
    elif any(name.startswith("model.layers.") for name in unknown):  # these were part of the answer
        fix, flags = f"correct num_hidden_layers or architectures with --set; or, {fix}", []
    error = InputError(f"{model.path}: {message}", fix, "unmapped-tensors", unknown, flags)
    model.log.refusals.append(error)


def _patterns(model: Model, names: list[str]) -> list[str]:
    """Few globs for these names, which match no other weight."""
    if len(names) == 1:
        return [glob.escape(names[0])]
    kept = model.weights.keys() - names
    shared = {stem for name in kept for stem in _stems(name)}

    @cache
    def is_safe(pattern: str) -> bool:
        return not any(fnmatchcase(name, pattern) for name in kept)

    def widest(name: str) -> str:
        own = next((f"{glob.escape(s)}*" for s in _stems(name) if s not in shared), None)
        own = own or glob.escape(name)
        each_layer = re.sub(r"(?<=\.)\d+(?=\.)", "*", own)
        return each_layer if is_safe(each_layer) else own

    return list(dict.fromkeys(map(widest, names)))


def _stems(name: str) -> Iterator[str]:
    return accumulate(f"{word}." for word in name.split(".")[:-1])
