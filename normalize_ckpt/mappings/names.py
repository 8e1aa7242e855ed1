"""Rules about tensor names that hold across architectures."""

import re

from normalize_ckpt.mappings.vendors import vendor_name
from normalize_ckpt.model import Model

# Segments that DDP, torch.compile, FSDP and activation checkpointing put into names.
WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"}
)
# Segments that come and go with the class that loaded a model, and with transformers' version.
CONTAINERS = frozenset(
    {"model", "language_model", "transformer", "vision_model", "thinker", "backbone"}
)
LIKE_A_DECODER = "vision_model.model."  # Llama 4's tower, whose layers have the same names
# Mixtral's names on disk, and in transformers' memory.
MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
SYNONYMS = MIXTRAL | {"embed_out": "lm_head", "proj_out": "lm_head"}

EMBEDDINGS = re.compile(
    r"(?:^|\.)(shared|embed_tokens|wte|word_embeddings?|embed_in|(?:tok_)?embeddings|tokens_embed)"
    r"\.weight$"
)
# The embeddings whose tied head is called lm_head, but for the model types that follow.
BESIDE_LM_HEAD = re.compile(
    r"((model|language_model|text_model|decoder)\.)*embed_tokens\.weight"
    r"|(transformer\.)?(wte|word_embeddings|tokens_embed)\.weight|backbone\.embeddings\.weight"
)
OTHER_HEADS = ("trocr", "whisper", "modernbert-decoder")
WITH_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")
VALUE_HEAD = re.compile(r"(v_head|value_head)\.")
HEADS = re.compile(r"(?:^|\.)(lm_head|embed_out)\.weight$")
LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|layer|h)\.(\d+)\.")
# Loaders keep these in float32 whatever the model's dtype, and rounding them changes answers.
KEEP_FLOAT32 = re.compile(r"(?:^|\.)(e_score_correction_bias|A_log|dt_bias|inv_freq)$")
INDICES = ".tid2eid"  # the one weight that holds integers: each token's experts in DeepSeek V4
CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "btlm", "jais")
CONV1D_MODULES = (".c_attn", ".q_attn", ".c_proj", ".c_fc", ".c_fc2")
ROPE_CACHE = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


def unwrapped(name: str) -> str:
    *path, last = name.split(".")
    if WRAPPERS.isdisjoint(path):
        return name
    return ".".join([*(segment for segment in path if segment not in WRAPPERS), last])


def canonical_name(name: str, model_type: str) -> str:
    """What is left of a name when everything that varies between savers is taken away."""
    segments = vendor_name(name, model_type).replace(LIKE_A_DECODER, "vision.").split(".")
    kept = (s for s in segments if s not in CONTAINERS and s != model_type)
    return ".".join(SYNONYMS.get(segment, segment) for segment in kept)


def is_conv1d(model: Model, module: str) -> bool:
    """Whether the weight is stored as [in, out]. Shapes cannot tell when it is square."""
    return model.config.get("model_type") in CONV1D_TYPES and module.endswith(CONV1D_MODULES)


def _if_renamed(model: Model, usual: str) -> str | None:
    own = vendor_name(usual, model.model_type)
    return own if own != usual and own in model.weights else None


def embedding_of(model: Model) -> str | None:
    """The name of the token embedding, where there is no doubt. A draft layer may have its own."""
    if own := _if_renamed(model, "model.embed_tokens.weight"):
        return own
    named = (name for name in model.weights if "layers." not in name)
    found = [m for n in named if (m := EMBEDDINGS.search(n)) and not LAYER_NUMBER.search(n)]
    found = [m for m in found if not m.string.startswith("mtp.")]
    best = [m for m in found if m[1] == "shared"] or [m for m in found if m[1] != "embeddings"]
    return (best or found)[0].string if len(best or found) == 1 else None


def head_of(model: Model) -> str | None:
    if model.tie:
        return model.tie.head
    named = (name for name in model.weights if "lm_head" in name or "embed_out" in name)
    return next(filter(HEADS.search, named), _if_renamed(model, "lm_head.weight"))


def generates(model: Model) -> bool:
    """Whether it needs a language head. An embedding model may keep a generator's class name."""
    return (model.architecture or "").endswith(WITH_HEAD) and not is_pooled(model)


def is_causal(model: Model) -> bool:
    """Whether it continues a prompt in the tokenizer's own tokens, unlike a model of speech."""
    writes_text = (model.architecture or "").endswith(("ForCausalLM", "LMHeadModel"))
    decoder_only = generates(model) and not model.config.get("is_encoder_decoder")
    return decoder_only and (writes_text or bool(model.config.get("vision_config")))


def is_pooled(model: Model) -> bool:
    return "modules.json" in model.files


def natural(name: str) -> list[str]:
    """Puts layer 2 before layer 10."""
    return [word.zfill(9) if word.isdigit() else word for word in re.split(r"(\d+)", name)]
