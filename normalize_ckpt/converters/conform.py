"""Hold a model against its config: find its tied head, and check it against its table."""

import shlex

from normalize_ckpt.converters.weight_files import placeholders
from normalize_ckpt.dtypes import FLOATS
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats.stored import is_zero
from normalize_ckpt.mappings.architectures import EMBEDDING, FAMILIES, HEAD, architecture_of
from normalize_ckpt.mappings.names import EMBEDDINGS, HEADS, STALE_ROTARY
from normalize_ckpt.model import Model, Tie
from normalize_ckpt.tensors import Stored

WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")
TIED = "tie_word_embeddings"


def embedding_of(model: Model) -> str | None:
    """The name of the token embedding, where there is no doubt."""
    matches = [match for name in model.weights if (match := EMBEDDINGS.search(name))]
    names = [m.string for m in matches if m[1] == "shared"] or [m.string for m in matches]
    return names[0] if len(names) == 1 else None


def head_of(model: Model) -> str | None:
    return model.tie.head if model.tie else next(filter(HEADS.search, model.weights), None)


def find_tie(model: Model) -> None:
    """Give both sides of a tied pair a weight, so that an adapter can change either."""
    known = model.architecture in FAMILIES
    declared = model.config.get(TIED, model.text_config.get(TIED, False if known else None))
    if declared is False or not (model.architecture or "").endswith(WITH_HEAD):
        return
    embedding, head = EMBEDDING if known else embedding_of(model), head_of(model)
    if not embedding or any(name.startswith("lm_head.") for name in model.packed):
        return
    prefix = "language_model." if embedding.startswith("language_model.") else ""
    tie = Tie(embedding, head or prefix + HEAD, certain=bool(declared) or not head)
    if weight := model.weights.get(tie.embedding) or model.weights.get(tie.head):
        model.weights.setdefault(tie.embedding, weight)
        model.weights.setdefault(tie.head, weight)
        model.tie = tie


def conform(model: Model, strict: bool) -> None:
    """With `strict`, a tensor that the architecture has no place for is refused."""
    if empty := [
        name for name, w in model.weights.items() if not w.size and name.endswith("weight")
    ]:
        raise placeholders(model.path, empty)
    if model.architecture not in FAMILIES or model.packed:
        return
    follow_embedding(model)
    architecture = architecture_of(model)
    assert architecture
    shapes = {row.name: row.shape for row in architecture.rows()}
    if missing := [name for name in shapes if name not in model.weights]:
        tied = "set tie_word_embeddings to true in the config if the head is the embedding"
        fix = (
            tied
            if missing == [HEAD]
            else "check that the config and all the shards are this model's"
        )
        raise InputError(
            f"{model.path} lacks {some(missing)}, which {model.architecture} needs", fix
        )
    for name, shape in shapes.items():
        weight = model.weights[name]
        if weight.shape != shape or weight.dtype not in FLOATS:
            raise InputError(
                f"{model.path}: {name} is {weight.dtype.label}{list(weight.shape)}, "
                f"but the config calls for floats of shape {list(shape)}",
                "use the config that these weights were trained with",
            )
    _settle_extras(model, [name for name in model.weights if name not in shapes], strict)


def follow_embedding(model: Model) -> None:
    embedding = model.weights.get(embedding_of(model) or "")
    declared = model.text_config.get("vocab_size")
    if embedding and embedding.shape and (rows := embedding.shape[0]) != declared:
        for config in (model.config, model.text_config):
            if "vocab_size" in config or config is model.text_config:
                config["vocab_size"] = rows
        message = f"set vocab_size to the embedding's {rows} rows; it was {declared}"
        model.note("vocab-size-set", message, ["vocab_size"])


def _settle_extras(model: Model, extras: list[str], strict: bool) -> None:
    def is_idle(name: str) -> bool:
        weight = model.weights[name]
        zero_bias = name.endswith(".bias") and isinstance(weight, Stored) and is_zero(weight)
        return zero_bias or bool(STALE_ROTARY.search(name))

    if idle := list(filter(is_idle, extras)):
        for name in idle:
            del model.weights[name]
        model.note("idle-dropped", f"dropped {some(idle)}: rotary caches or zero biases", idle)
    if unknown := [name for name in extras if name in model.weights]:
        message = f"{model.architecture} has no place for {some(unknown)}"
        if not strict:
            return model.warn("unmapped-tensors", message, unknown)
        fix = f"if serving does not need it, pass --drop {shlex.quote(_pattern(unknown))}"
        if all(name.endswith(".bias") for name in unknown):
            fix = f"set attention_bias or mlp_bias in the config; or, {fix}"
        raise InputError(f"{model.path}: {message}", fix)
    return None


def _pattern(names: list[str]) -> str:
    """A glob for the first name and those like it."""
    first, *rest = names[0].split(".")
    if len(names) == 1:
        return names[0]
    if first not in ("model", "lm_head", "blk"):
        return f"{first}.*"
    return ".".join("*" if word.isdigit() else word for word in (first, *rest))
