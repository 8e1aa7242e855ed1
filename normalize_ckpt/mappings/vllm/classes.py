"""What each series of vLLM's releases makes of each family. Every entry is held against a trace."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeVar

from normalize_ckpt.dtypes import DType
from normalize_ckpt.mappings.architectures import Architecture, Row, Settings
from normalize_ckpt.mappings.families.gemma4 import first_kv_shared
from normalize_ckpt.mappings.families.vision import ENCODER, feature_layers

T = TypeVar("T")
Series = tuple[int, int]
OLDEST_LAYOUT, NEWEST_LAYOUT = (0, 20), (0, 35)
# Rank files that fit all of these need no --gpu-arch. The probe starts as the first.
GPUS = ("sm90", "sm80", "sm100")
STAGE_FILES_SINCE = (0, 32)
# The series in which every class changed.
NO_EXPERT_MAP_SINCE, TOWER_AT_THE_START_SINCE = (0, 27), (0, 34)

# Pairs of a pattern and its replacement, for the stems of names. Weights that end up under one
# name are fused, in the order of their table, and experts are stacked.
Renames = tuple[tuple[str, str], ...]
FUSE: Renames = (
    (r"\.[qkv]_proj\.", ".qkv_proj."),
    (r"\.(gate|up)_proj\.", ".gate_up_proj."),
    (r"\.\{expert\}\.(gate_up_proj|w1|w3)\.", ".w13_"),
    (r"\.\{expert\}\.(down_proj|w2)\.", ".w2_"),
)
FLOAT32 = r"e_score_correction_bias$|\.A_log$"
# How many units a rank's part of an expert is rounded up to, by GPU and model dtype.
Rounding = Callable[[Settings, str, DType], int]


def unrounded(settings: Settings, gpu: str, dtype: DType) -> int:
    return 1


class ModelClass(NamedTuple):
    """One of vLLM's classes. The patterns match the stems of the checkpoint's names.

    `scales` is the attention module of a layer, if it has four constants. Fused weights that are
    `chunked` are cut as one axis. What is `everywhere` is on each stage of a pipeline. What is
    `unsplit` is whole on each rank. The class builds without the weights that are `unused`.

    It agrees with transformers only where the switches that it `assumes` are set so. `ties` says
    whether it can, must or cannot share the head with the embedding. Unless it `reads_head_size`,
    that must be the hidden size over the heads. `objection` tells of any other limit.

    If it `maps_experts`, each rank has a table of those that it holds. It keeps some weights in
    `float32`, and those of some layers under other names, which `by_layer` gives. It reorders the
    rows of those that it `unpairs`, for its own form of RoPE.
    """

    renames: Renames = FUSE
    scales: str = "self_attn.attn"
    chunked: str = "$^"
    everywhere: str = "$^"
    unsplit: str = "$^"
    unused: Callable[[Settings, Row], bool] | None = None
    assumes: tuple[tuple[str, bool], ...] = ()
    ties: Literal["can", "must", "cannot"] = "can"
    reads_head_size: bool = True
    objection: Callable[[Settings], str | None] | None = None
    rounding: Rounding = unrounded
    maps_experts: bool = False
    tower_everywhere: bool = False
    float32: str = FLOAT32
    unpairs: str = "$^"
    by_layer: Callable[[Settings, int], Renames] | None = None

    def renaming(self, *pairs: tuple[str, str]) -> "ModelClass":
        return self._replace(renames=(*self.renames, *pairs))

    def renamed(self, stem: str) -> str:
        for pattern, replacement in self.renames:
            stem = re.sub(pattern, replacement, stem)
        return stem

    def in_layer(self, settings: Settings, layer: int | None) -> "ModelClass":
        more = self.by_layer(settings, layer) if self.by_layer and layer is not None else ()
        return self.renaming(*more) if more else self

    def misfit(self, architecture: Architecture, tied: bool) -> str | None:
        """Why the class would build another model than the checkpoint's, whatever the layout."""
        for key, value in self.assumes:
            if bool(architecture.settings.get(key)) != value:
                return f"matches the checkpoint only if {key} is {str(value).lower()}"
        if self.ties == "must" and not tied:
            return "always ties lm_head, so it cannot load a separate one"
        if not self.reads_head_size and architecture.size("q") != architecture.size("hidden"):
            return "ignores head_dim, and uses hidden_size / num_attention_heads"
        return self.objection(architecture.settings) if self.objection else None


FIRST_RANK_ONLY = r"experts\.down_proj_bias$"  # each rank's sum gets it, so the others have zeros
AT_THE_START = r"embed_tokens|embeddings|\.w[tp]e\."  # of a pipeline; the rest is at its end
ENDS = r"(?!.*\{layer\})"
NO_BIAS = (("attention_bias", False),)

PLAIN = ModelClass()
SPREAD = ModelClass(everywhere=ENDS)
QWEN2 = ModelClass(reads_head_size=False)
PHI3 = ModelClass(assumes=(*NO_BIAS, ("mlp_bias", False)))
CHUNKED = ModelClass(
    chunked=r".*gate_up_proj"
)  # by transformers' plan, which vLLM's back end follows
GEMMA2 = SPREAD._replace(ties="must").renaming(("lm_head", "model.embed_tokens"))
GPT2 = ModelClass((), "attn.attn", everywhere=ENDS, reads_head_size=False)
CHATGLM = ModelClass(
    (
        (r"embedding\.word_embeddings", "embedding"),
        (r"transformer\.output_layer", "lm_head"),
        (r"linear_proj\.(gate_proj|dense_h_to_4h)", "linear_proj.merged_proj"),
    ),
    "self_attention.attn",
    everywhere=r"(?!.*(\{layer\}|\.vision\.))",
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


LLAVA = ModelClass(unused=_beyond_features, objection=_several_features)
SPREAD_TEXT = ModelClass(everywhere=rf"language_model\.{ENDS}")
QWEN2_VL = QWEN2.renaming((r"^(model|lm_head)\.", r"language_model.\1."))


def _for_sm100(settings: Settings, gpu: str, dtype: DType) -> int:
    """FlashInfer's TensorRT kernel is chosen only on 10.x, and for some kinds of routing."""
    sigmoid = settings.get("scoring_func") == "sigmoid"
    biased = settings.get("topk_method") == "noaux_tc"
    known = (sigmoid or not biased) if settings.get("norm_topk_prob") else sigmoid and not biased
    return 128 if gpu in ("sm100", "sm103") and known else 1


def _for_sm90_too(settings: Settings, gpu: str, dtype: DType) -> int:
    return 32 if gpu == "sm90" and dtype is not DType.F32 else _for_sm100(settings, gpu, dtype)


ROUNDINGS = {OLDEST_LAYOUT: unrounded, (0, 31): _for_sm100, (0, 35): _for_sm90_too}
ROUTED = (r"\.experts\.(w13|w2)_", r".experts.routed_experts.\1_")
ROUTER = (r"mlp\.gate\.", "mlp.experts.gate.")
RUNNERS_ROUTER = (r"mlp\.gate\.weight", "mlp.experts.runner.gate.weight")
SHARED = "mlp.experts._shared_experts._layer."


def _moe(
    model_class: ModelClass, names: Mapping[Series, Renames]
) -> dict[Series, ModelClass | None]:
    """With each series' rounding, and the `names` that it adds."""
    names = {OLDEST_LAYOUT: (), **names}
    return {
        series: model_class.renaming(*latest(names, series))._replace(
            rounding=latest(ROUNDINGS, series)
        )
        for series in sorted(names.keys() | ROUNDINGS.keys())
    }


def latest(changes: Mapping[Series, T], series: Series) -> T:
    return changes[max(first for first in changes if first <= series)]


QWEN2_MOE = _moe(
    QWEN2._replace(everywhere=ENDS, assumes=(("qkv_bias", True),)).renaming(
        (r"shared_expert_gate", "shared_expert.expert_gate")
    ),
    {(0, 24): (ROUTED, (r"mlp\.shared_expert\.", SHARED))},
) | {
    (0, 35): ModelClass(rounding=_for_sm90_too).renaming(
        ROUTED,
        ROUTER,
        (r"mlp\.shared_expert_gate\.", f"{SHARED}gate."),
        (r"mlp\.shared_expert\.", f"{SHARED}shared_experts."),
    )
}
QWEN3_MOE = _moe(
    SPREAD._replace(assumes=NO_BIAS), {(0, 21): (RUNNERS_ROUTER,), (0, 24): (ROUTED, ROUTER)}
) | {(0, 35): ModelClass(assumes=NO_BIAS, rounding=_for_sm90_too).renaming(ROUTED, ROUTER)}
ROUTERS_BIAS = (r"gate\.e_score", "experts.e_score")
DEEPSEEK = _moe(
    ModelClass(FUSE[1:], "self_attn.mla_attn.mla_attn", assumes=NO_BIAS, ties="cannot").renaming(
        (r"self_attn\.(o_proj|q_proj|q_b_proj|q_a_layernorm)\.", r"self_attn.mla_attn.\1.")
    ),
    {
        OLDEST_LAYOUT: (ROUTERS_BIAS,),
        (0, 21): (ROUTERS_BIAS, RUNNERS_ROUTER),
        (0, 24): (ROUTED, ROUTER, (r"mlp\.shared_experts\.", SHARED)),
    },
)
LATENT_QUERIES = (r"\.(q_a_proj|kv_a_proj_with_mqa)\.", ".fused_qkv_a_proj.")
GPT_OSS = ModelClass(
    scales="attn.attn", assumes=(("attention_bias", True),), ties="cannot"
).renaming(
    (r"embed_tokens", "embedding"),
    (r"self_attn", "attn"),
    (r"experts\.gate_up_proj", "experts.w13"),
    (r"experts\.down_proj", "experts.w2"),
    (r"\.(w13|w2)$", r".\1_weight"),
)

STACKS: Renames = (
    (r"experts\.gate_up_proj$", "experts.w13_weight"),
    (r"experts\.down_proj$", "experts.w2_weight"),
)
# From transformers' names for the parts of a multimodal model to vLLM's.
UNNESTED: Renames = (
    (r"^model\.(?!language_model)", ""),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head", "language_model.lm_head"),
)
SHARED_EXPERT = (r"\.shared_experts?\.", ".experts._shared_experts._layer.")
BIAS_WITH_EXPERTS = (r"gate\.e_score", "experts.routed_experts.e_score")
DELTA_NET = PLAIN.renaming(
    (r"in_proj_(qkv|z)\.", "in_proj_qkvz."),
    (r"in_proj_[ab]\.", "in_proj_ba."),
    (r"shared_expert_gate", "shared_expert.expert_gate"),
    *STACKS,
)
DELTA_NET_MOE = _moe(
    DELTA_NET, {(0, 21): (RUNNERS_ROUTER,), (0, 24): (ROUTED, ROUTER, SHARED_EXPERT)}
)
WIDE_ROUTER = rf"{FLOAT32}|\.gate\."
GLM_MOE = {(0, 24): (ROUTED, BIAS_WITH_EXPERTS, SHARED_EXPERT)}
MLA = ModelClass(FUSE[1:], "self_attn.mla_attn.mla_attn", assumes=NO_BIAS, ties="cannot").renaming(
    (r"self_attn\.(o_proj|q_proj|q_b_proj|q_a_layernorm)\.", r"self_attn.mla_attn.\1.")
)
SPARSE_MLA = _moe(
    ModelClass(
        FUSE[1:], "self_attn", assumes=NO_BIAS, ties="cannot", float32=rf"{FLOAT32}|indexer\.k_norm"
    ),
    {(0, 24): (ROUTED, ROUTER, SHARED_EXPERT)},
)
MAMBA = (r"A_log$", "A")
NEMOTRON = ModelClass((FUSE[0], *FUSE[3:], MAMBA), "mixer.attn", ties="cannot").renaming(
    (r"^backbone\.embeddings", "model.embed_tokens"),
    (r"^backbone", "model"),
    (r"\.\{expert\}\.up_proj\.", ".w13_"),
)
GRANITE_4 = ModelClass(reads_head_size=False).renaming(
    MAMBA,
    (r"moe\.input_linear\.", "moe.experts.w13_"),
    (r"moe\.output_linear\.", "moe.experts.w2_"),
    (r"router\.layer", "gate"),
)


def _cross_decoder(settings: Settings, layer: int) -> Renames:
    """Gemma 4's layers without keys and values of their own are also in a module that sorts first."""
    if (index := layer - first_kv_shared(settings)) < 0:
        return ()
    return (r"\.layers\.\{layer\}", f".cross_decoder.decoder_layers.{index}"), (
        "qkv_proj",
        "q_proj",
    )


def _shared_keys(settings: Settings, row: Row) -> bool:
    own = row.layer is not None and not row.visual and re.search(r"attn\.[kv]_", row.stem)
    return bool(own) and (row.layer or 0) >= first_kv_shared(settings)


TEXT_ONLY: Renames = tuple(
    (rf"(?<!linear){old}(?!linear\.|input_|output_)", new) for old, new in FUSE
)
GEMMA4 = _moe(
    ModelClass(
        (*TEXT_ONLY, *STACKS),
        everywhere=r"(?!.*(\{layer\}|vision|audio))",
        unused=_shared_keys,
        by_layer=_cross_decoder,
    ),
    {(0, 24): (ROUTED,)},
)
LLAMA4 = _moe(
    ModelClass(unpairs=r"\.[qk]_proj\.weight", assumes=NO_BIAS).renaming(*STACKS),
    {(0, 24): (ROUTED, SHARED_EXPERT)},
)
OLMO = ModelClass(unsplit=r"[qk]_norm")


def _within(
    classes: Mapping[Series, ModelClass | None], *renames: tuple[str, str]
) -> dict[Series, ModelClass | None]:
    return {series: own and own.renaming(*renames) for series, own in classes.items()}


# By model type, and that of the language model if it matters: the series in which each class
# came. None stands for a class whose files no table describes.
CLASSES: Mapping[str, Mapping[Series, ModelClass | None]] = {
    "llama": {OLDEST_LAYOUT: PLAIN},
    "mistral": {OLDEST_LAYOUT: PLAIN},
    "granite": {OLDEST_LAYOUT: PLAIN},
    "qwen2": {OLDEST_LAYOUT: QWEN2, (0, 35): PLAIN},
    "qwen3": {OLDEST_LAYOUT: ModelClass(assumes=NO_BIAS)},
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
    "gemma3": {OLDEST_LAYOUT: SPREAD_TEXT, (0, 35): PLAIN},
    # In between, its state has constants that come from the image processor's settings.
    "qwen2_5_vl": {OLDEST_LAYOUT: QWEN2_VL, (0, 28): None, (0, 33): QWEN2_VL},
    "mixtral": _moe(SPREAD, {(0, 24): (ROUTED,)}),
    "qwen2_moe": QWEN2_MOE,
    "qwen3_moe": QWEN3_MOE,
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "ministral3": {OLDEST_LAYOUT: PLAIN},
    "mistral3": {OLDEST_LAYOUT: PLAIN._replace(unused=_beyond_features)},
    "olmo2": {OLDEST_LAYOUT: OLMO},
    "olmo3": {OLDEST_LAYOUT: OLMO},
    "qwen3_vl": {OLDEST_LAYOUT: ModelClass(assumes=NO_BIAS).renaming(*UNNESTED)},
    "qwen3_vl_moe": _within(QWEN3_MOE, *STACKS, ROUTED, *UNNESTED),
    "qwen3_5_text": {OLDEST_LAYOUT: DELTA_NET},
    "qwen3_5": {OLDEST_LAYOUT: DELTA_NET.renaming(*UNNESTED)},
    "qwen3_next": DELTA_NET_MOE,
    "qwen3_5_moe_text": DELTA_NET_MOE,
    "qwen3_5_moe": _within(DELTA_NET_MOE, *UNNESTED),
    "glm4_moe": _moe(ModelClass(ties="cannot", float32=WIDE_ROUTER), GLM_MOE),
    "glm4_moe_lite": _moe(MLA._replace(float32=WIDE_ROUTER), GLM_MOE),
    "deepseek_v32": SPARSE_MLA,
    "glm_moe_dsa": SPARSE_MLA,
    "kimi_k25": _within(DEEPSEEK, (r"proj\.0\.", "linear_1."), (r"proj\.2\.", "linear_2.")),
    "minimax_m2": _moe(ModelClass(float32=WIDE_ROUTER, ties="cannot"), {(0, 24): (ROUTED,)}),
    "nemotron_h": _moe(NEMOTRON, GLM_MOE),
    "granitemoehybrid": _moe(GRANITE_4, {(0, 24): (ROUTED,)}),
    "llama4_text": LLAMA4,
    "llama4": LLAMA4,
    "gemma4_text": GEMMA4,
    "gemma4": _within(GEMMA4, *UNNESTED),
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
    "olmo2": (0, 20),
    "olmo3": (0, 20),
    **dict.fromkeys(("llama", "phi3", "qwen2", "qwen2_moe"), (0, 35)),
}


def uses_transformers_backend(architecture: Architecture, series: Series) -> bool:
    since = TRANSFORMERS_BACKEND_SINCE.get(architecture.family.model_type)
    return bool(since and series >= since)


def classes_of(architecture: Architecture) -> Mapping[Series, ModelClass | None]:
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
