"""Gives a model the names and shapes under which its vendor published it."""

from functools import partial

from normalize_ckpt.converters.repairs.names import rename_all
from normalize_ckpt.converters.trainers.translate import permuted
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.mappings import vendors
from normalize_ckpt.mappings.architectures import Settings
from normalize_ckpt.mappings.families import family_of
from normalize_ckpt.mappings.names import VALUE_HEAD, generates, is_pooled
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor, joined, reshaped, strided

TRL_PREFIX = "pretrained_model."


def settle_training_parts(model: Model) -> None:
    """A reward model's head is its output, and is kept: only a generator's value head goes."""
    if prefix := [name for name in model.weights if "prefix_encoder." in name]:
        message = f"{model.path}: {prefix[0]} is from prefix tuning, which cannot be merged"
        fix = "serve it with transformers; or pass --drop '*prefix_encoder.*' for the untuned model"
        raise InputError(message, fix, "prefix-tuned", prefix)
    generator = generates(model) and "auto_map" not in model.config
    if generator and (names := list(filter(VALUE_HEAD.match, model.weights))):
        model.weights = {n: w for n, w in model.weights.items() if n not in names}
        wrong = f"{model.architecture} has no parameter for the value head {some(names)}"
        done = f"dropped the value head {some(names)}"
        model.log.repair("value-head-dropped", wrong, done, names)
    if any(name.startswith(TRL_PREFIX) for name in model.weights):
        names = rename_all(model, lambda n: n.removeprefix(TRL_PREFIX), f"without {TRL_PREFIX}")
        wrong = f"TRL left the prefix {TRL_PREFIX} on {count(len(names), 'tensor name')}"
        model.log.repair("wrappers-stripped", wrong, f"removed the prefix {TRL_PREFIX}", names)


def restore_class(model: Model) -> None:
    if name := vendors.CLASSES.get(own := model.architecture or ""):
        model.config["architectures"] = [name]
        wrong, done = f"engines know {own} as {name}", f"renamed {own} to {name}"
        model.log.repair("names-restored", wrong, done, ["architectures"])


def restore_vendor_form(model: Model) -> None:
    """A quantized model is left alone, since its config lists modules by name."""
    if not model.packed and (family_of(model) or "auto_map" not in model.config):
        _restore_names(model)
        _join_tower_qkv(model)
        _restore_prefixes(model)
        _restore_vision_level(model)
        _split_experts(model)
        _transpose_experts(model)


def _restore_names(model: Model) -> None:
    rule = partial(vendors.vendor_name, model_type=model.model_type)
    if not (names := rename_all(model, rule, "under the vendor's names")):
        return
    done = f"renamed {count(len(names), 'tensor')}, such as {names[0]} to {rule(names[0])}"
    model.log.note("names-restored", done, names)
    if unread := [
        n for n in names if not n.startswith(vendors.ALSO_READ.get(model.model_type, ()))
    ]:
        wrong = f"transformers saved {some(unread, 1)} under other names than the vendor's"
        model.log.repairable("names-restored", wrong, unread)


def tower_qkv(model: Model) -> tuple[str, int] | None:
    """The name of the tower's projection that transformers splits, and its number of heads."""
    if not (fused := vendors.TOWER_QKV.get(model.model_type)) or not (family := family_of(model)):
        return None
    return fused, Settings(family, model).number("vision.num_attention_heads")


def _join_tower_qkv(model: Model) -> None:
    """Parts that do not fit together are left for the family's table to refuse."""
    if not (found := tower_qkv(model)):
        return
    (fused, heads), weights = found, model.weights
    for first in [name for name in weights if ".q_proj." in name and vendors.TOWER.match(name)]:
        *names, new = (first.replace("q_proj", n) for n in ("q_proj", "k_proj", "v_proj", fused))
        kinds = [(weights[name].dtype, weights[name].shape) for name in names if name in weights]
        rows, *rest = weights[first].shape or (0,)
        if kinds == kinds[:1] * 3 and rows and not rows % (2 * heads) and new not in weights:
            q, k, v = map(weights.pop, names)
            weights[new] = joined([permuted(q, heads), permuted(k, heads), v], (3 * rows, *rest))


def _wanted_prefixes(model: Model, found: str) -> vendors.Prefixes | None:
    name = model.architecture or ""
    if name.endswith("ForConditionalGeneration") or "Omni" in name:
        return vendors.PREFIXES.get(model.model_type)
    text_only = name.endswith("ForCausalLM") and model.text_config is model.config
    return vendors.PLAIN if family_of(model) or (text_only and "language_model" in found) else None


def _restore_prefixes(model: Model) -> None:
    named = (name for name in model.weights if name.endswith("embed_tokens.weight"))
    found = [match[1] for name in named if (match := vendors.TEXT_EMBEDDING.fullmatch(name))]
    if len(found) != 1 or not (wanted := _wanted_prefixes(model, text := found[0])):
        return
    if text == wanted.text:
        return
    starts = (text,) if text else vendors.DECODER

    def rule(name: str) -> str:
        for pattern, prefix in ((vendors.TOWER, wanted.towers), (vendors.HEAD, wanted.head)):
            if match := pattern.match(name):
                return prefix + name[match.end() :]
        return wanted.text + name.removeprefix(text) if name.startswith(starts) else name

    names = rename_all(model, rule, "under the vendor's prefixes")
    nested = text == vendors.NESTED_TEXT and model.model_type in vendors.PREFIXES
    code = "vlm-names-nested" if nested else "prefixes-restored"
    done = f"moved the language model from {text or 'the top level'} to {wanted.text}"
    wrong = f"{model.architecture} names start with {wanted.text}, not {text or 'no prefix'}"
    if is_pooled(model):  # their loaders take either
        model.log.note(code, done, names)
    else:
        model.log.repair(code, wrong, done, names)


def _restore_vision_level(model: Model) -> None:
    vision = model.config.get("vision_config")
    kind = vision.get("model_type") if isinstance(vision, dict) else None
    if kind not in vendors.TOWERS_WITH_A_LEVEL or model.model_type not in vendors.PREFIXES:
        return

    def rule(name: str) -> str:
        level = vendors.WITHOUT_LEVEL.match(name)
        return f"{level[0]}vision_model.{name[level.end() :]}" if level else name

    if names := rename_all(model, rule, "with the vision_model level"):
        wrong = f"{names[0]} and others lack vision_model in their names"
        model.log.repair(
            "vision-level-added", wrong, "added vision_model to the vision tower's names", names
        )


def _fused(model: Model) -> list[str]:
    names = [name for name in model.weights if name.endswith(vendors.FUSED_EXPERTS)]
    for name in names:
        shape = model.weights[name].shape
        if len(shape) != 3 or 0 in shape:
            message = f"{model.path}: {name} is {list(shape)}, but fused experts need three axes"
            raise InputError(message, "save the model again", "shape-wrong", [name])
    return names


def _split_experts(model: Model) -> None:
    if not (vendor := vendors.EXPERTS.get(model.model_type)) or not (fused := _fused(model)):
        return
    config, split = model.text_config, {}
    width = config.get("moe_latent_size") or config.get("hidden_size")
    for name in fused:
        experts, rows, columns = (stack := model.weights.pop(name)).shape
        parts = vendor.within(name)
        if rows % len(parts) or width not in (None, rows if vendor.down in parts else columns):
            message = f"{model.path}: {name} is {list(stack.shape)}, not [experts, out, in]"
            fix = "use the config that it was trained with"
            raise InputError(message, fix, "shape-wrong", [name])
        shape = (rows // len(parts), columns)
        for i in range(experts * len(parts)):
            new = f"{name.rpartition('.')[0]}.{i // len(parts)}.{parts[i % len(parts)]}.weight"
            split[new] = reshaped(stack, shape, i * shape[0] * columns)
    if twice := sorted(split.keys() & model.weights.keys()):
        message = f"{model.path} has {twice[0]} both on its own and among the fused experts"
        raise InputError(message, "leave one form out with --drop", "names-collide", twice)
    model.weights |= split
    block = f".{vendor.block}."
    moved = rename_all(model, lambda name: name.replace(".mlp.", block), f"under {vendor.block}")
    wrong = f"the experts are fused, as in {fused[0]}"
    done = f"split the fused experts into {len(split):,} weights, as the vendor stores them"
    code = "experts-stacked" if model.model_type in vendors.NEVER_FUSED else "experts-split"
    model.log.repair("experts-renamed" if moved else code, wrong, done, fused)


def split_turned_experts(model: Model) -> None:
    """For stacks with their inputs first, in a model whose type now has one weight an expert."""
    model.weights |= {name: _transposed(model.weights[name]) for name in _fused(model)}
    _split_experts(model)


def _transpose_experts(model: Model) -> None:
    """One of a layer's two stacks may be square, but never both."""
    if model.model_type not in vendors.INPUTS_FIRST:
        return
    fused = _fused(model)
    swapped = []
    for name in fused:
        block = name.rpartition(".")[0]
        up, down = (model.weights.get(f"{block}.{part}_proj") for part in ("gate_up", "down"))
        if up and down and up.shape[1:] == (2 * down.shape[2], down.shape[1]):
            swapped.append(name)
    model.weights |= {name: _transposed(model.weights[name]) for name in swapped}
    if swapped:
        wrong = f"{swapped[0]} and others have their last two axes swapped"
        model.log.repair("experts-turned", wrong, "transposed the experts' last two axes", swapped)
    if square := [name for name in fused if len(set(model.weights[name].shape[1:])) == 1]:
        message = (
            f"{square[0]} is square, so its shape does not show which axis has the inputs: vLLM "
            "takes the first, as the vendor stores it, and transformers 5 takes the second"
        )
        model.log.warn("experts-square", message, square)


def _transposed(stack: Tensor) -> Tensor:
    experts, rows, columns = stack.shape
    return strided(stack, (experts, columns, rows), (rows * columns, 1, columns))
