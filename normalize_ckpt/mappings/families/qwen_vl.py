"""Qwen's vision-language models."""

from normalize_ckpt.mappings.architectures import Family, Module, Modules, Settings, Tower, alike
from normalize_ckpt.mappings.families import dense, hybrid, moe
from normalize_ckpt.mappings.families.vision import GATED_MLP, biased, nested, vision_language

PATCHES = "vit colours frames patch patch"
ATTENTION = biased({"qkv": "vit_q+vit_q+vit_q vit", "proj": "vit vit_q"}, "attn.")
VISION = Family(
    "qwen2_5_vl",
    towers=(
        Tower(
            alike({"patch_embed.proj": PATCHES, "merger.ln_q": "vit"}, "visual.")
            | biased({"0": "merging merged", "2": "hidden merging"}, "visual.merger.mlp."),
            alike({"norm1": "vit", "norm2": "vit"}) | ATTENTION | biased(GATED_MLP, "mlp."),
            "visual.blocks.{layer}.",
            "vision.depth",
        ),
    ),
    defaults={
        "num_key_value_heads": 8,
        "vision.hidden_size": 3584,
        "vision.intermediate_size": 3420,
        "vision.depth": 32,
        "vision.num_attention_heads": 16,
        "vision.num_channels": 3,
        "vision.patch_size": 14,
        "vision.spatial_merge_size": 2,
        "vision.temporal_patch_size": 2,
    },
    derived={
        "vision.merged": lambda s: (
            s.number("vision.hidden_size") * s.number("vision.spatial_merge_size") ** 2
        )
    },
    spellings={"vision.num_attention_heads": "num_heads", "vision.num_channels": "in_channels"},
    axes={
        "positions": ("vision.num_position_embeddings", "1", "positions"),
        "frames": ("vision.temporal_patch_size", "1", "frames"),
        "merged": ("vision.merged", "1", "merged features"),
        "merging": ("vision.merged", "1", "units of the projector"),
    },
)
QWEN2_5_VL = vision_language(dense.QWEN2, VISION)

MERGER = biased({"linear_fc1": "merging merged", "linear_fc2": "hidden merging"})
TOWER = Tower(
    biased({"patch_embed.proj": PATCHES, "merger.norm": "vit"}, "model.visual.")
    | {f"model.visual.merger.{name}": module for name, module in MERGER.items()}
    | {"model.visual.pos_embed": Module("positions vit")},
    biased({"norm1": "vit", "norm2": "vit"})
    | ATTENTION
    | biased({"linear_fc1": "vit_ffn vit", "linear_fc2": "vit vit_ffn"}, "mlp."),
    "model.visual.blocks.{layer}.",
    "vision.depth",
)
# These merge the outputs of some inner blocks, for the language model's first layers.
DEEPSTACK = Tower(
    {},
    MERGER | biased({"norm": "merged"}),
    "model.visual.deepstack_merger_list.{layer}.",
    "vision.taps",
)
TAPPED = "vision.deepstack_visual_indexes"


def _qwen3(model_type: str, text: Family, tapped: list[int]) -> Family:
    own = VISION._replace(
        model_type=model_type,
        towers=(TOWER, DEEPSTACK),
        defaults={key: size for key, size in VISION.defaults.items() if key.startswith("vision.")}
        | {"vision.hidden_size": 1152, "vision.intermediate_size": 4304, "vision.depth": 27}
        | {"vision.patch_size": 16, "vision.num_position_embeddings": 2304, TAPPED: tapped},
        derived={**VISION.derived, "vision.taps": lambda s: len(s.numbers(TAPPED))},
    )
    return vision_language(nested(text), own)


def _stacked_or_dense(settings: Settings, layer: int) -> Modules:
    if not moe.is_sparse(settings, layer):
        return dense.mlp()
    return {"mlp.gate": moe.ROUTER} | moe.stacks(settings, layer, "mlp.experts", moe.INPUTS_FIRST)


MOE_TEXT = moe.QWEN3_MOE._replace(
    varying=_stacked_or_dense,
    defaults=dense.heads(16) | {"decoder_sparse_step": 1, "norm_topk_prob": True},
)
QWEN3_VL = _qwen3("qwen3_vl", dense.QWEN3, [8, 16, 24])
QWEN3_VL_MOE = _qwen3("qwen3_vl_moe", MOE_TEXT, [8, 16, 24])
QWEN3_5 = _qwen3("qwen3_5", hybrid.QWEN3_5, [])
QWEN3_5_MOE = _qwen3("qwen3_5_moe", hybrid.QWEN3_5_MOE, [])
