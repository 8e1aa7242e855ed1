"""The embedding and the head, which may be one matrix."""

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.architectures import EMBEDDING, HEAD
from normalize_ckpt.mappings.config_classes import language_sections, top_section
from normalize_ckpt.mappings.families import embedding_and_head, family_of
from normalize_ckpt.mappings.names import (
    BESIDE_LM_HEAD,
    OTHER_HEADS,
    embedding_of,
    generates,
    head_of,
)
from normalize_ckpt.model import TIED, Model, Tie
from normalize_ckpt.tensors import Tensor, cast, recipes

SERVE_UNMERGED = "serve the adapter unmerged, or train it without touching the embeddings"


def _flags(model: Model) -> list[bool]:
    """What the levels of a nested config say. An inner class's default yields to the top level."""
    top, *inner = language_sections(top_section(model.config))
    said = [level.config.get(TIED) if TIED in top.config else level.get(TIED) for level in inner]
    flags = [top.get(TIED), *said] if inner else [top.config.get(TIED)]
    return [bool(flag) for flag in flags if flag is not None]


def said_to_be_tied(model: Model) -> bool | None:
    """None where the answer is the default of a config class that we do not know."""
    if (flags := _flags(model)) or not (family := family_of(model)):
        return any(flags) if flags else None  # loaders differ in which level they obey
    return bool(family.defaults.get(TIED))


def find_tie(model: Model) -> None:
    """Give both sides of a tied pair a weight, so that an adapter can change either."""
    if (declared := said_to_be_tied(model)) is False or not generates(model):
        return
    embedding, head = embedding_and_head(model)
    if not embedding and head == HEAD and "model.norm.weight" in model.weights:
        embedding = None if _tall(model) != [head] else EMBEDDING
    if not embedding or any("lm_head." in name for name in model.packed):
        return
    named = BESIDE_LM_HEAD.fullmatch(embedding) and model.model_type not in OTHER_HEADS
    masked = "MaskedLM" in str(model.architecture)
    simple = not model.config.get("is_encoder_decoder") and not masked
    prefix = "language_model." if embedding.startswith("language_model.") else ""
    disputed = head in model.weights and not all(_flags(model))
    certain, separable = (
        (bool(declared) and not disputed) or not head,
        simple and bool(head or named),
    )
    tie = Tie(embedding, head or prefix + HEAD, certain, separable)
    if not (weight := model.weights.get(tie.embedding) or model.weights.get(tie.head)):
        return
    if embedding not in model.weights:
        wrong = f"the tied matrix is stored as {head}, and loaders look for {embedding}"
        done = f"renamed the tied {head} to {embedding}"
        model.log.repair("embedding-restored", wrong, done, tie[:2])
    model.weights.setdefault(tie.embedding, weight)
    model.weights.setdefault(tie.head, weight)
    model.tie = tie


def _tall(model: Model) -> list[str]:
    """The matrices with a row for each token."""
    rows = model.text_config.get("vocab_size")
    return [name for name, w in model.weights.items() if len(w.shape) == 2 and w.shape[0] == rows]


def settle_tie(model: Model) -> None:
    """Afterwards there is a `tie` only if one tensor stands for both sides."""
    adapted = model.replaced | model.unmerged.keys()
    if adapted:
        _refuse_hidden_ties(model, adapted)
    if not (tie := model.tie):
        return
    if _equal(model.weights[tie.embedding], model.weights[tie.head]):
        model.tie = tie if tie.certain else None
        return
    model.tie = None
    if not tie.separable:  # T5 1.1 says that it is tied, and means only that it is not scaled
        if tie.certain and adapted & {tie.embedding, tie.head}:
            raise _inseparable(model, tie.embedding)
        return
    flags = _flags(model)
    _declare(model, False)
    done = f"set {TIED} to false, because {tie.head} differs from the embedding"
    if not tie.certain and not any(flags):
        model.log.note("untied", done, tie[:2])
        return
    wrong = f"{TIED} is true, but {tie.head} differs from the embedding and would be ignored"
    model.log.repair("untied", wrong, done, tie[:2])
    if not family_of(model) and tie.certain:
        message = "an engine that always ties this architecture's embeddings would ignore lm_head"
        model.log.warn("untied-unproved", message, tie[:2])


def _declare(model: Model, tied: bool) -> None:
    for level in language_sections(top_section(model.config)):
        if isinstance(level.config.get(TIED), bool | None):  # anything else is refused
            level.config[TIED] = tied


def align_levels(model: Model) -> None:
    """Each level of a nested config says what the tensors show, whichever a loader obeys."""
    top, *inner = levels = language_sections(top_section(model.config))
    tied, said = bool(model.tie), [level.get(TIED) for level in levels]
    if (
        not inner
        or all(flag in (tied, None) for flag in said)
        or not (head_of(model) and generates(model))
    ):
        return
    stored_once = model.tie and model.weights[model.tie.head] is model.weights[model.tie.embedding]
    inherited = "inherits_tie" in top.declared.traits and inner[-1].get(TIED)
    wrong = f"the LM head is tied, but {TIED} is not true at every level of the config"
    done = f"set {TIED} to {str(tied).lower()} at every level of the config, as the tensors show"
    if stored_once and top.get(TIED) is False and not inherited:
        model.log.repair("tie-aligned", wrong, done, [TIED])
    elif stored_once and inner[-1].config.get(TIED) is False:  # which only transformers 4 obeys
        model.log.repair("config-respelled", wrong, done, [TIED])
    else:
        model.log.note("tie-aligned", done, [TIED])
    written = [level.config[TIED] for level in levels if TIED in level.config]
    if stored_once and written and not any(written):
        message = f"there is no LM head, and only a class's default for {TIED} says that it is tied"
        model.log.warn("tie-aligned", f"{message}; if it was lost, restore it", [TIED])
    _declare(model, tied)


def _equal(embedding: Tensor, head: Tensor) -> bool:
    from normalize_ckpt.compute.compare import same_values  # `inspect` needs no numpy

    if embedding is head or not (embedding.dtype in FLOATS and head.dtype in FLOATS):
        return embedding is head
    # A change that the stored type would round away may survive in the one that is written.
    dtype = DType.F32 if any((*recipes(embedding), *recipes(head))) else embedding.dtype
    return same_values(cast(embedding, dtype), cast(head, dtype))


def _refuse_hidden_ties(model: Model, adapted: set[str]) -> None:
    """Where one stored matrix serves modules that we cannot name, it must stay as it is."""
    tall = _tall(model)
    if not (changed := [name for name in tall if name in adapted]):
        return
    if model.config.get("is_encoder_decoder") and (shared := set(changed) - {head_of(model)}):
        raise _inseparable(model, min(shared))
    if (
        not model.tie
        and generates(model)
        and len(tall) == 1
        and said_to_be_tied(model) is not False
    ):
        raise _inseparable(model, changed[0])


def _inseparable(model: Model, name: str) -> InputError:
    message = f"{model.path}: an adapter changes {name} or what is tied to it"
    return InputError(f"{message}, and {model.architecture} cannot be untied", SERVE_UNMERGED)


def require_head(model: Model) -> None:
    """For any architecture."""
    if generates(model) and model.config.get(TIED) is False and not said_to_be_tied(model):
        named = any("head" in name for name in model.weights)
        if not named and _tall(model) == [embedding_of(model)]:
            raise missing_head(model)


def missing_head(model: Model, head: str = HEAD) -> InputError:
    return InputError(
        f"{model.path} lacks {head}, and {TIED} is not true in its config",
        f"restore it; or, if the embeddings are tied, pass --set {TIED}=true",
        "head-missing",
        [head],
    )
