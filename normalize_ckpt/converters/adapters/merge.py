"""Folds adapters into a model. Every tensor of an adapter lands somewhere, or the job stops."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from normalize_ckpt.converters.adapters import old_peft, structure
from normalize_ckpt.converters.adapters.adapter import Adapter
from normalize_ckpt.converters.adapters.base_name import compare_base
from normalize_ckpt.converters.adapters.lowrank import merged_weights
from normalize_ckpt.converters.adapters.replication import replicate_layers
from normalize_ckpt.converters.adapters.settings import OTHER_KINDS
from normalize_ckpt.converters.adapters.side_files import adopt_files
from normalize_ckpt.converters.adapters.targets import Targets
from normalize_ckpt.converters.adapters.trainer_names import translate
from normalize_ckpt.converters.hf.vocabulary import set_vocabulary
from normalize_ckpt.converters.hf.weight_files import placeholders
from normalize_ckpt.converters.locate import display_name
from normalize_ckpt.errors import InputError
from normalize_ckpt.extras import require_extra
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.stored import is_zero
from normalize_ckpt.mappings.files import VOCABULARIES
from normalize_ckpt.mappings.names import LAYER_NUMBER, embedding_of, head_of
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor, recipes, stored_in


def merge_all(model: Model, adapters: Sequence[Adapter], residual_base: bool) -> None:
    """All replacements come first, so that none wipes out another adapter's delta."""
    replaced: dict[str, Adapter] = {}
    base = dict(model.weights)
    for adapter in adapters:
        adapter.settings.require_mergeable(model.log, residual_base)
        translate(adapter, model)
        _require_usable(adapter)
        if not residual_base:
            compare_base(model, adapter)
        model.sources.append(adapter.source)
        if adapter.settings.get("layer_replication"):
            if len(adapters) > 1:
                message = f"{adapter.path} sets layer_replication, so other adapters would not fit"
                raise InputError(message, "merge one adapter at a time")
            replicate_layers(model, adapter)
        for name in _replace(model, adapter, base):
            if (other := replaced.setdefault(name, adapter)) is not adapter:
                message = f"{other.path} and {adapter.path} both replace {name}"
                raise InputError(message, "merge only one of them: full tensors cannot be summed")
    model.replaced = set(replaced)
    for adapter in adapters:
        if adapter.modules:
            _add_deltas(model, adapter)


def _require_usable(adapter: Adapter) -> None:
    factors = {f"{m} ({role})": t for m, f in adapter.modules.items() for role, t in f.items()}
    if empty := [name for name, tensor in (factors | adapter.whole).items() if not tensor.size]:
        raise placeholders(adapter.path, empty)
    if not adapter.modules and not adapter.whole:
        raise placeholders(adapter.path, [])
    if not adapter.modules and adapter.trainer:  # which saved whole weights
        return
    if not adapter.modules:
        raise InputError(
            f"{adapter.path} holds no {adapter.settings.kind} tensors",
            "give the folder that PEFT saved",
        )

    def is_idle(module: str) -> bool:
        roles = adapter.modules[module].items()
        factors = [t for role, t in roles if role not in ("bias", "magnitude", "tokens")]
        return any(map(is_zero, stored_in(t for t in factors if not any(recipes(t)))))

    if all(map(is_idle, adapter.modules)):
        raise InputError(
            f"{adapter.path} changes nothing: in each module, a matrix (e.g. lora_B) is all zeros",
            "use a checkpoint from after the first training step, saved with its weights gathered",
        )


def _replace(model: Model, adapter: Adapter, base: dict[str, Tensor]) -> list[str]:
    name, embedding = display_name(adapter.path), embedding_of(model)
    before = model.weights[embedding].shape[:1] if embedding else ()
    added = structure.add_task_head(model, adapter)
    targets = Targets(model, adapter)
    whole = structure.replacements(targets, base)
    model.weights |= whole
    names = list(whole)
    for module, factors in adapter.modules.items():
        if rows := factors.get("tokens"):
            names += structure.replace_tokens(targets, module, rows)
    if names := list(dict.fromkeys(names)):
        model.log.note("replaced", f"took {some(names)} from the adapter {name}", names)
        if adapter.weight != 1:
            message = f"the weight {adapter.weight:g} does not scale the full tensors in {name}"
            model.log.warn("replacement-unweighted", message, names)
    if adapter.files:
        adopt_files(model, adapter.path, adapter.files)
    if embedding and model.weights[embedding].shape[:1] != before:
        _follow_vocabulary(targets, embedding, before[0])
    return added + names


def _follow_vocabulary(targets: Targets, embedding: str, before: int) -> None:
    model, head = targets.model, head_of(targets.model)
    if head and model.weights[head].shape[:1] != model.weights[embedding].shape[:1]:
        raise targets.refusal(
            f"the adapter resizes {embedding}, but has no {head} of that size",
            "save the adapter again with save_embedding_layers=True",
        )
    rows, width = model.weights[embedding].shape[0], model.weights[embedding].shape[-1]
    vectors = ((name, w) for name, w in model.weights.items() if w.shape[-1:] == (w.size,))
    if before != width and (left := [name for name, w in vectors if w.size == before]):
        why = f"the adapter resizes {embedding}, but not {some(left)}"
        raise targets.refusal(why, "pass --base a model saved after resize_token_embeddings")
    set_vocabulary(model, rows)
    model.log.note("vocab-size-set", f"set vocab_size to {rows}, as in the adapter", ["vocab_size"])
    if not VOCABULARIES & targets.adapter.files.keys():
        message = "kept the base's tokenizer, as the adapter resizes the vocabulary but has none"
        model.log.warn("tokenizer-not-grown", f"{message}; save the trained one beside the adapter")


def _add_deltas(model: Model, adapter: Adapter) -> None:
    targets, names = Targets(model, adapter), dict[str, str]()  # with the module of each
    old_peft.judge_patterns(targets)
    modules = {module: f for module, f in adapter.modules.items() if f.keys() != {"tokens"}}
    merge: Callable[..., Iterator[tuple[str, Tensor]]] = partial(merged_weights, targets)
    if adapter.settings.kind in OTHER_KINDS:
        require_extra("peft", f"{adapter.path}, which is {adapter.settings.kind},")
        from normalize_ckpt.converters.adapters.through_peft import PeftMerger

        merge = PeftMerger(targets).merged_weights
    for module, factors in modules.items():
        for name, weight in merge(module, factors):
            model.unmerged.setdefault(name, model.weights[name])
            model.weights[name] = weight
            names[name] = module
    _require_every_layer(targets, names)
    if targets.refitted:
        message = (
            f"merged {some(targets.refitted, 1)} by rows: the base fuses projections otherwise"
        )
        model.log.note("adapter-refitted", message, targets.refitted)
    weighted = f" at weight {adapter.weight:g}" * (adapter.weight != 1)
    message = f"merged {count(len(modules), 'module')} from {display_name(adapter.path)}{weighted}"
    model.log.note("merged", message, names)


def _require_every_layer(targets: Targets, names: dict[str, str]) -> None:
    """An adapter for a shallower model of the same width fits in every other way."""
    settings = targets.adapter.settings
    listed = settings.get("target_modules")
    everywhere = isinstance(listed, list) and all("." not in str(name) for name in listed)
    chosen = any(key in settings.fields for key in ("layers_to_transform", "exclude_modules"))
    if not everywhere or chosen:
        return
    depth = targets.model.text_config.get("num_hidden_layers")
    for name, module in names.items():
        ends = {*name.split(".")[-2:-1], module.rpartition(".")[2]}
        if (match := LAYER_NUMBER.search(name)) and not ends.isdisjoint(listed):
            following = f"{name[: match.start(1)]}{int(match[1]) + 1}{name[match.end(1) :]}"
            draft = type(depth) is int and int(match[1]) + 1 >= depth  # trainers leave those out
            if following in targets.model.weights and following not in names and not draft:
                raise targets.refusal(
                    f"the adapter targets every layer, but has nothing for {following}",
                    "check the base model; if only some layers were trained, list them as "
                    "layers_to_transform in adapter_config.json",
                )
