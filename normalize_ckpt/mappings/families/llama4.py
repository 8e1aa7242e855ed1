"""Llama 4."""

from normalize_ckpt.mappings.architectures import Family, Module, Modules, Settings, Tower, alike
from normalize_ckpt.mappings.families import moe
from normalize_ckpt.mappings.families.dense import ATTENTION, NORMS, heads, mlp
from normalize_ckpt.mappings.families.vision import biased, vision_language

SHARED = {"feed_forward.router": moe.ROUTER} | mlp("feed_forward.shared_expert", "shared")


def _feed_forward(settings: Settings, layer: int) -> Modules:
    if (layer + 1) % settings.number("interleave_moe_layer_step"):
        return mlp("feed_forward")
    return SHARED | moe.stacks(settings, layer, "feed_forward.experts", moe.INPUTS_FIRST)


TEXT = Family(
    "llama4_text",
    NORMS | ATTENTION,
    heads(8, 128) | {"interleave_moe_layer_step": 1, "scoring_func": "sigmoid"},
    axes=moe.WIDE_EXPERTS
    | {
        "shared": ("intermediate_size", "1", "units of the shared expert"),
        "ffn": ("intermediate_size_mlp", "1", "MLP units"),
    },
    varying=_feed_forward,
    spellings=moe.LOCAL_EXPERTS,
)
TOWER = Tower(
    {"multi_modal_projector.linear_1": Module("projected seen")}
    | {"vision_model.patch_embedding.linear": Module("vit_q pixels")}
    | alike(
        {"class_embedding": "vit", "positional_embedding_vlm": "1+patches vit"},
        "vision_model.",
        bare=True,
    )
    | biased({"layernorm_pre": "vit", "layernorm_post": "vit"}, "vision_model.")
    | alike(
        {"fc1": "merging merged", "fc2": "adapted merging"}, "vision_model.vision_adapter.mlp."
    ),
    biased({"input_layernorm": "vit", "post_attention_layernorm": "vit"})
    | biased(
        {f"{name}_proj": "vit_q vit" for name in "qkv"} | {"o_proj": "vit vit_q"}, "self_attn."
    )
    | biased({"fc1": "vit_ffn vit", "fc2": "vit vit_ffn"}, "mlp."),
    "vision_model.model.layers.{layer}.",
)
VISION = Family(
    "llama4",
    towers=(TOWER,),
    root="language_model.",
    defaults={"vision.num_channels": 3, "vision.patch_size": 14},
    axes={
        "merged": ("vision.intermediate_size", "1", "merged features"),
        "merging": ("vision.projector_input_dim", "1", "units of the projector"),
        "adapted": ("vision.projector_output_dim", "1", "features"),
        "seen": ("vision.vision_output_dim", "1", "features"),
    },
)
LLAMA4 = vision_language(TEXT, VISION)
