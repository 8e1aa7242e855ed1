"""What each series of vLLM's releases makes of each family. Every entry is held against a trace."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.mappings.architectures import Architecture, Row, Settings
from normalize_ckpt.mappings.families.vision import ENCODER, feature_layers

Series = tuple[int, int]
OLDEST, NEWEST = (0, 20), (0, 35)
GPUS = ("sm90", "sm80", "sm100")  # the probe starts as the first
STAGE_FILES_SINCE = (0, 32)

# Pairs of a pattern and its replacement, for the stems of names. Weights that end up under one
# name are fused, in the order of their table, and experts are stacked.
Renames = tuple[tuple[str, str], ...]
FUSE: Renames = (
    (r"\.[qkv]_proj\.", ".qkv_proj."),
    (r"\.(gate|up)_proj\.", ".gate_up_proj."),
    (r"\.\{expert\}\.(gate_up_proj|w1|w3)\.", ".w13_"),
    (r"\.\{expert\}\.(down_proj|w2)\.", ".w2_"),
)
# How many units a rank's part of an expert is rounded up to, by GPU and model dtype.
Rounding = Callable[[Settings, str, DType], int]


def unrounded(settings: Settings, gpu: str, dtype: DType) -> int:
    return 1


class Scheme(NamedTuple):
    """One of vLLM's classes. The patterns match the stems of the checkpoint's names.

    `scales` is the attention module of a layer, which has four constants. Fused weights that are
    `chunked` are cut as one axis. What is `everywhere` is on each stage of a pipeline. `absent`
    weights have no place in the class, and it builds without those that are `unused`. `ties` says
    whether it can, or must, share the head with the embedding. Unless it `reads_head_size`, that
    must be the hidden size over the heads.
    """

    renames: Renames = FUSE
    scales: str = "self_attn.attn"
    chunked: str = "$^"
    everywhere: str = "$^"
    absent: str = "$^"
    unused: Callable[[Settings, Row], bool] | None = None
    ties: str = "can"
    reads_head_size: bool = True
    rounding: Rounding = unrounded

    def renaming(self, *pairs: tuple[str, str]) -> "Scheme":
        return self._replace(renames=(*self.renames, *pairs))


FLOAT32 = r"e_score_correction_bias$"
FIRST_RANK_ONLY = r"experts\.down_proj_bias$"  # each rank's sum gets it, so the others have zeros
AT_THE_START = r"embed_tokens|word_embeddings|\.w[tp]e\."  # of a pipeline; the rest is at its end
ENDS = r"(?!.*\{layer\})"

PLAIN = Scheme()
GPT2 = Scheme((), "attn.attn", everywhere=ENDS)
CHATGLM = Scheme(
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
    depth = settings.number("vision.num_hidden_layers")
    built = max(n if n >= 0 else depth + n + 1 for n in feature_layers(settings))
    return row.stem.startswith(f"{ENCODER}post_layernorm") or (
        row.visual and (row.layer or 0) >= built and row.layer is not None
    )


def _flashinfer(settings: Settings, gpu: str, dtype: DType) -> int:
    """sm90's kernel takes 16-bit types. sm100's takes only some kinds of routing."""
    if gpu == "sm90":
        return 1 if dtype is DType.F32 else 32
    sigmoid, biased = (
        settings.get("scoring_func") == "sigmoid",
        settings.get("topk_method") == "noaux_tc",
    )
    routed = (sigmoid or not biased) if settings.get("norm_topk_prob") else sigmoid and not biased
    return 128 if gpu == "sm100" and routed else 1


ROUTED = (r"\.experts\.(w13|w2)_", r".experts.routed_experts.\1_")
ROUTER = (r"mlp\.gate\.", "mlp.experts.gate.")
SHARED = "mlp.experts._shared_experts._layer."
MIXTURE = Scheme(rounding=_flashinfer).renaming(ROUTED)
QWEN2_MOE = MIXTURE.renaming(
    ROUTER,
    (r"mlp\.shared_expert_gate\.", f"{SHARED}gate."),
    (r"mlp\.shared_expert\.", f"{SHARED}shared_experts."),
)
DEEPSEEK = MIXTURE._replace(renames=FUSE[1:], scales="self_attn.mla_attn.mla_attn").renaming(
    ROUTED,
    ROUTER,
    (r"mlp\.shared_experts\.", SHARED),
    (r"self_attn\.(o_proj|q_proj|q_b_proj|q_a_layernorm)\.", r"self_attn.mla_attn.\1."),
)
LATENT_QUERIES = (r"\.(q_a_proj|kv_a_proj_with_mqa)\.", ".fused_qkv_a_proj.")
GPT_OSS = Scheme(scales="attn.attn").renaming(
    (r"embed_tokens", "embedding"),
    (r"self_attn", "attn"),
    (r"experts\.gate_up_proj", "experts.w13"),
    (r"experts\.down_proj", "experts.w2"),
    (r"\.(w13|w2)$", r".\1_weight"),
    ROUTED,
)

# By model type: the first series of each scheme. None is a class whose files are not known.
SCHEMES: Mapping[str, Mapping[Series, Scheme | None]] = {
    "llama": {OLDEST: PLAIN},
    "mistral": {OLDEST: PLAIN},
    "granite": {OLDEST: PLAIN},
    "qwen2": {OLDEST: PLAIN},
    "qwen3": {OLDEST: Scheme(absent=r".*o_proj\.bias")},
    "phi3": {OLDEST: PLAIN, (0, 35): Scheme(chunked=r".*gate_up_proj")},
    "glm": {OLDEST: PLAIN, (0, 35): Scheme(chunked=r".*gate_up_proj")},
    "glm4": {OLDEST: PLAIN},
    "gemma2": {
        OLDEST: Scheme(everywhere=ENDS, ties="must").renaming(("lm_head", "model.embed_tokens"))
    },
    "gemma3_text": {OLDEST: PLAIN},
    "gpt2": {OLDEST: GPT2},
    "chatglm": {OLDEST: CHATGLM},
    "chameleon": {OLDEST: Scheme(everywhere=ENDS), (0, 29): None},
    "llava": {OLDEST: Scheme(unused=_beyond_features)},
    "gemma3": {OLDEST: PLAIN},
    "qwen2_5_vl": {OLDEST: PLAIN.renaming((r"^(model|lm_head)\.", r"language_model.\1."))},
    "mixtral": {OLDEST: MIXTURE._replace(everywhere=ENDS)},
    "qwen2_moe": {OLDEST: QWEN2_MOE},
    "qwen3_moe": {OLDEST: MIXTURE.renaming(ROUTER)},
    "deepseek_v2": {OLDEST: DEEPSEEK},
    "deepseek_v3": {OLDEST: DEEPSEEK},
    "gpt_oss": {OLDEST: GPT_OSS},
}


def schemes_of(architecture: Architecture) -> Mapping[Series, Scheme | None]:
    return SCHEMES.get(architecture.family.model_type, {})


def scheme_of(architecture: Architecture, series: Series) -> Scheme | None:
    """A series after the newest known is taken for that."""
    schemes = schemes_of(architecture)
    first = max((first for first in schemes if first <= series), default=None)
    scheme = schemes[first] if first else None
    return scheme.renaming(LATENT_QUERIES) if scheme and "q_rank" in architecture.axes else scheme
