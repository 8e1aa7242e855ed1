"""What each series of vLLM's releases makes of each family. Every entry is held against a trace."""

import re
from collections.abc import Mapping
from functools import partial

from normalize_ckpt.mappings.architectures import Architecture, Row, Settings
from normalize_ckpt.mappings.families.gemma4 import first_kv_shared, first_kv_source
from normalize_ckpt.mappings.families.moe import borrows_index
from normalize_ckpt.mappings.families.vision import ENCODER, feature_layers
from normalize_ckpt.mappings.vllm.experts import (
    ONLY_EXPERTS,
    ROUTED,
    ROUTER,
    SHARED,
    SHARED_EXPERT,
    STACKS,
    WITH_BIAS,
    WITH_BOTH,
    WITH_ROUTER,
    for_sm90_too,
    moe,
)
from normalize_ckpt.mappings.vllm.model_class import (
    ENDS,
    FLOAT32,
    FLOAT32_ROUTER,
    FUSE,
    NO_BIAS,
    OLDEST_LAYOUT,
    Classes,
    ModelClass,
    Renames,
    Series,
    latest,
    renaming,
)

# The series in which every class changed.
NO_EXPERT_MAP_SINCE, TOWER_AT_THE_START_SINCE = (0, 27), (0, 34)
KV_SHARED_SKIPPED_SINCE = (0, 30)  # before, Gemma 4 has K and V in layers that never read them

PLAIN = ModelClass()
SPREAD = ModelClass(everywhere=ENDS)
QWEN2 = ModelClass(reads_head_size=False)
PHI3 = ModelClass(assumes=(*NO_BIAS, ("mlp_bias", False)))
CHUNKED = ModelClass(chunked=r".*gate_up_proj")  # as the plan of the Transformers backend says
GEMMA2 = SPREAD._replace(ties="must").renaming(("lm_head", "model.embed_tokens"))
GPT2 = ModelClass((), "attn.attn", everywhere=ENDS, reads_head_size=False)
CHATGLM = ModelClass(
    (
        (r"embedding\.word_embeddings", "embedding"),
        (r"transformer\.output_layer", "lm_head"),
        (r"linear_proj\.(gate_proj|dense_h_to_4h)", "linear_proj.merged_proj"),
    ),
    "self_attention.attn",
    everywhere=ENDS,
    reads_head_size=False,
)


def _beyond_features(settings: Settings, row: Row) -> bool:
    """LLaVA's tower ends with the deepest layer whose output is taken."""
    if row.visual and row.layer is not None:
        depth = settings.number("vision.num_hidden_layers")
        return row.layer >= max(n if n >= 0 else depth + n + 1 for n in feature_layers(settings))
    return row.stem.startswith(f"{ENCODER}post_layernorm")


def _several_features(settings: Settings) -> str | None:
    several = len(feature_layers(settings)) > 1
    return "has a projector for only one vision_feature_layer" if several else None


def _never(settings: Settings, layers: range) -> bool:
    return False


MISTRAL3 = ModelClass(unused=_beyond_features)
LLAVA = ModelClass(unused=_beyond_features, objection=_several_features)
QWEN2_VL = QWEN2.renaming((r"^(model|lm_head)\.", r"language_model.\1."))
# From transformers' names for the parts of a multimodal model to vLLM's.
UNNESTED: Renames = (
    (r"^model\.(?!language_model)", ""),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head", "language_model.lm_head"),
)
OLMO = ModelClass(unsplit=r"[qk]_norm")
OLMO_NATIVE = OLMO._replace(assumes=NO_BIAS)
OLMO_UNSCALED = OLMO._replace(scales="")  # the Transformers backend first kept attention aside

EXPERT_GATE = (r"shared_expert_gate", "shared_expert.expert_gate")
QWEN2_MOE = moe(
    QWEN2._replace(everywhere=ENDS, assumes=(("qkv_bias", True),)).renaming(EXPERT_GATE),
    {(0, 24): (ROUTED, SHARED_EXPERT)},
) | {
    (0, 35): ModelClass(rounding=for_sm90_too).renaming(
        ROUTED,
        ROUTER,
        (r"mlp\.shared_expert_gate\.", f"{SHARED}gate."),
        (r"mlp\.shared_expert\.", f"{SHARED}shared_experts."),
    )
}
QWEN3 = ModelClass(assumes=NO_BIAS).renaming(*STACKS)
QWEN3_MOE = moe({OLDEST_LAYOUT: QWEN3._replace(everywhere=ENDS), (0, 35): QWEN3}, WITH_ROUTER)
GPT_OSS = ModelClass(
    scales="attn.attn", assumes=(("attention_bias", True),), ties="cannot"
).renaming(
    (r"embed_tokens", "embedding"),
    (r"self_attn", "attn"),
    (r"experts\.gate_up_proj", "experts.w13"),
    (r"experts\.down_proj", "experts.w2"),
    (r"\.(w13|w2)$", r".\1_weight"),
)
WIDE_ROUTER = ModelClass(ties="cannot", float32=FLOAT32_ROUTER)
MINIMAX = moe(WIDE_ROUTER, ONLY_EXPERTS)
MINIMAX |= {(0, 31): WIDE_ROUTER.renaming(ROUTED), (0, 32): MINIMAX[0, 31]}  # rounds a series later
LLAMA4 = moe(
    ModelClass(unpairs=r"\.[qk]_proj\.weight", assumes=NO_BIAS).renaming(*STACKS),
    {(0, 24): (ROUTED, SHARED_EXPERT)},
)

LATENT_QUERIES = (r"\.(q_a_proj|kv_a_proj_with_mqa)\.", ".fused_qkv_a_proj.")
MLA = ModelClass(FUSE[1:], "self_attn.mla_attn.mla_attn", assumes=NO_BIAS, ties="cannot").renaming(
    (r"self_attn\.(o_proj|q_proj|q_b_proj|q_a_layernorm)\.", r"self_attn.mla_attn.\1.")
)
DEEPSEEK = moe(MLA, WITH_BOTH)
INDEXER_KEYS = (r"\.(wk|weights_proj)\.", ".wk_weights_proj.")
INDEXED = MLA._replace(float32=rf"{FLOAT32}|indexer\.k_norm")
SPARSE_MLA = INDEXED._replace(renames=FUSE[1:], scales="self_attn")


def _lacks_indexer(reads_frequency: bool, settings: Settings) -> str | None:
    for i in range(settings.number("num_hidden_layers")):
        if borrows_index(settings, i) and not (
            reads_frequency and borrows_index(settings, i, False)
        ):
            return f"needs an indexer in layer {i}, which shares an earlier layer's"
    return None


ALL_INDEXED, BY_FREQUENCY = partial(_lacks_indexer, False), partial(_lacks_indexer, True)
DEEPSEEK_V32 = moe(
    {
        OLDEST_LAYOUT: INDEXED.renaming(INDEXER_KEYS)._replace(objection=ALL_INDEXED),
        (0, 24): INDEXED.renaming(INDEXER_KEYS)._replace(objection=BY_FREQUENCY),
        (0, 29): SPARSE_MLA.renaming(INDEXER_KEYS)._replace(objection=BY_FREQUENCY),
        (0, 34): SPARSE_MLA.renaming(INDEXER_KEYS),
        (0, 35): SPARSE_MLA,
    },
    WITH_BOTH,
)

DELTA_NET = ModelClass(assumes=NO_BIAS).renaming(
    (r"in_proj_(qkv|z)\.", "in_proj_qkvz."),
    (r"in_proj_[ab]\.", "in_proj_ba."),
    EXPERT_GATE,
    *STACKS,
)
QWEN3_5 = {OLDEST_LAYOUT: DELTA_NET._replace(everywhere=".*embed_tokens"), (0, 35): DELTA_NET}
UNTIED_DELTA_NET = DELTA_NET._replace(ties="cannot")
QWEN3_NEXT = {
    OLDEST_LAYOUT: UNTIED_DELTA_NET._replace(everywhere=".*(embed_tokens|lm_head)"),
    (0, 35): UNTIED_DELTA_NET,
}
MAMBA_BIASES = (("use_conv_bias", True), ("use_bias", False))
MAMBA = (r"A_log$", "A")
NEMOTRON = ModelClass(
    (FUSE[0], *FUSE[3:], MAMBA),
    "mixer.attn",
    assumes=(*MAMBA_BIASES, ("mlp_bias", False)),
    ties="cannot",
    wide_router=("sm80", "sm86", "sm89", "sm120"),  # which have no kernel that widens it
).renaming(
    (r"^backbone\.embeddings", "model.embed_tokens"),
    (r"^backbone", "model"),
    (r"\.\{expert\}\.up_proj\.", ".w13_"),
)
LATENT_ENDS = (
    ("fc1_latent_proj", "experts.routed_input_transform"),
    ("fc2_latent_proj", "experts.routed_output_transform"),
)
NEMOTRON_NAMES = {
    **WITH_BIAS,
    (0, 21): (
        *WITH_BIAS[OLDEST_LAYOUT],
        *LATENT_ENDS,
        (r"experts\.routed", "experts.runner.routed"),
    ),
    (0, 24): (*WITH_BIAS[0, 24], *LATENT_ENDS),
}
GRANITE_4 = ModelClass(assumes=MAMBA_BIASES, reads_head_size=False).renaming(
    MAMBA,
    (r"moe\.input_linear\.", "moe.experts.w13_"),
    (r"moe\.output_linear\.", "moe.experts.w2_"),
    (r"router\.layer", "gate"),
)
GRANITE_4_UNSTAGED = GRANITE_4._replace(takes=_never)


def _has_experts(settings: Settings, layers: range) -> bool:
    return layers.stop > settings.number("first_k_dense_replace", least=0)


def _cross_decoder(settings: Settings, layer: int) -> Renames:
    """Gemma 4's KV-shared layers are also in a module whose name sorts first."""
    index = layer - first_kv_shared(settings)
    return ((r"\.layers\.\{layer\}", f".cross_decoder.decoder_layers.{index}"),) * (index >= 0)


def _without_keys(settings: Settings, layer: int) -> Renames:
    moved = _cross_decoder(settings, layer)
    return moved and (*moved, ("qkv_proj", "q_proj"))


def _shared_keys(settings: Settings, row: Row) -> bool:
    own = row.layer is not None and not row.visual and re.search(r"attn\.[kv]_", row.stem)
    return bool(own) and (row.layer or 0) >= first_kv_shared(settings)


# Its towers are transformers' own, and fuse nothing.
FUSE_TEXT = tuple((rf"(?<!linear){old}(?!linear\.|(?:in|out)put_m)", new) for old, new in FUSE)
GEMMA4_NOW = ModelClass(
    (*FUSE_TEXT, *STACKS),
    everywhere=ENDS,
    unused=_shared_keys,
    by_layer=_without_keys,
    takes=lambda settings, layers: layers.start <= first_kv_source(settings),
)
GEMMA4_MOE = GEMMA4_NOW.renaming((r"\.experts\.", ".moe.experts."), ("router.per_", "moe.per_"))
GEMMA4 = moe(
    {
        OLDEST_LAYOUT: None,
        (0, 28): GEMMA4_MOE._replace(unused=None, by_layer=_cross_decoder),
        KV_SHARED_SKIPPED_SINCE: GEMMA4_MOE,
        (0, 31): GEMMA4_NOW,
    },
    ONLY_EXPERTS,
)

# By model type, and that of the language model if it matters: the series in which each class
# came. None stands for a class whose files no table describes.
CLASSES: Mapping[str, Classes] = {
    "llama": {OLDEST_LAYOUT: PLAIN},
    "mistral": {OLDEST_LAYOUT: PLAIN},
    "ministral3": {OLDEST_LAYOUT: PLAIN},
    "olmo2": {OLDEST_LAYOUT: OLMO_NATIVE, (0, 26): OLMO_UNSCALED, (0, 30): OLMO},
    "olmo3": {OLDEST_LAYOUT: None, (0, 26): OLMO_NATIVE, (0, 29): OLMO_UNSCALED, (0, 30): OLMO},
    "granite": {OLDEST_LAYOUT: PLAIN},
    "qwen2": {OLDEST_LAYOUT: QWEN2, (0, 35): PLAIN},
    "qwen3": {OLDEST_LAYOUT: QWEN3},
    "phi3": {OLDEST_LAYOUT: PHI3, (0, 35): CHUNKED},
    "glm": {OLDEST_LAYOUT: PLAIN, (0, 32): CHUNKED},
    "glm4": {OLDEST_LAYOUT: PLAIN},
    "gemma2": {OLDEST_LAYOUT: GEMMA2},
    "gemma3_text": {OLDEST_LAYOUT: SPREAD, (0, 35): PLAIN},
    "gpt2": {OLDEST_LAYOUT: GPT2},
    "chatglm": {OLDEST_LAYOUT: CHATGLM},
    "chameleon": {OLDEST_LAYOUT: SPREAD._replace(reads_head_size=False), (0, 29): None},
    "llava": {OLDEST_LAYOUT: LLAVA},
    "llava qwen2": {OLDEST_LAYOUT: LLAVA._replace(reads_head_size=False)},
    "gemma3": {OLDEST_LAYOUT: SPREAD, (0, 35): PLAIN},
    # In between, its state has constants that come from the image processor's settings.
    "qwen2_5_vl": {OLDEST_LAYOUT: QWEN2_VL, (0, 28): None, (0, 33): QWEN2_VL},
    "qwen3_vl": {OLDEST_LAYOUT: QWEN3.renaming(*UNNESTED)},
    "mistral3": {
        OLDEST_LAYOUT: MISTRAL3,
        # A stage without its tower fails to skip the tower's RoPE table.
        TOWER_AT_THE_START_SINCE: MISTRAL3._replace(takes=_never),
    },
    "mixtral": moe(SPREAD, ONLY_EXPERTS),
    "minimax_m2": MINIMAX,
    "qwen2_moe": QWEN2_MOE,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_vl_moe": renaming(QWEN3_MOE, *UNNESTED),
    "glm4_moe": moe(WIDE_ROUTER._replace(takes=_has_experts), WITH_BIAS),
    "glm4_moe_lite": moe(MLA._replace(float32=FLOAT32_ROUTER, takes=_has_experts), WITH_BIAS),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), DEEPSEEK),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), DEEPSEEK_V32),
    "kimi_k25": renaming(DEEPSEEK, (r"proj\.0\.", "linear_1."), (r"proj\.2\.", "linear_2.")),
    **dict.fromkeys(("llama4", "llama4_text"), LLAMA4),
    "gemma4_text": GEMMA4,
    "gemma4": renaming(GEMMA4, *UNNESTED),
    "qwen3_next": moe(QWEN3_NEXT, WITH_ROUTER),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": renaming(QWEN3_5, *UNNESTED),
    "qwen3_5_moe_text": moe(QWEN3_5, WITH_ROUTER),
    "qwen3_5_moe": renaming(moe(QWEN3_5, WITH_ROUTER), *UNNESTED),
    "nemotron_h": moe(
        {OLDEST_LAYOUT: NEMOTRON._replace(everywhere=ENDS), (0, 35): NEMOTRON}, NEMOTRON_NAMES
    ),
    "granitemoehybrid": moe(
        {OLDEST_LAYOUT: None, (0, 26): GRANITE_4_UNSTAGED, (0, 35): GRANITE_4}, ONLY_EXPERTS
    ),
    "gpt_oss": {
        OLDEST_LAYOUT: GPT_OSS,
        (0, 24): None,  # which cannot load it unquantized, so there is nothing to compare with
        (0, 25): GPT_OSS._replace(everywhere=ENDS).renaming(ROUTED),
        (0, 35): GPT_OSS.renaming(ROUTED),
    },
}


# The series since which vLLM builds a family from transformers' class, by model type.
TRANSFORMERS_BACKEND_SINCE = {
    "glm": (0, 32),
    "olmo2": (0, 26),
    "olmo3": (0, 29),
    **dict.fromkeys(("llama", "phi3", "qwen2", "qwen2_moe"), (0, 35)),
}


def uses_transformers_backend(architecture: Architecture, series: Series) -> bool:
    since = TRANSFORMERS_BACKEND_SINCE.get(architecture.family.model_type)
    return bool(since and series >= since)


def classes_of(architecture: Architecture) -> Classes:
    family = architecture.family
    return CLASSES.get(f"{family.model_type} {family.language}", CLASSES.get(family.model_type, {}))


def class_of(architecture: Architecture, series: Series) -> ModelClass | None:
    """A series after the newest known is taken for that."""
    classes = classes_of(architecture)
    if not classes or series < OLDEST_LAYOUT or not (model_class := latest(classes, series)):
        return None
    family = architecture.family
    model_class = model_class._replace(
        maps_experts="experts" in architecture.axes and series < NO_EXPERT_MAP_SINCE,
        tower_everywhere=bool(family.towers or family.unlisted)
        and series < TOWER_AT_THE_START_SINCE,
    )
    return model_class.renaming(LATENT_QUERIES) if "q_rank" in architecture.axes else model_class


def turning_points(architecture: Architecture) -> set[Series]:
    """The series in which its class may differ from the one before."""
    return {*classes_of(architecture), NO_EXPERT_MAP_SINCE, TOWER_AT_THE_START_SINCE}
