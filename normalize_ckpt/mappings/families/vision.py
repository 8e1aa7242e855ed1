"""Vision-language models: a language model of another family, and a vision tower."""

from functools import partial
from math import prod

from normalize_ckpt.mappings.architectures import (
    Family,
    Module,
    Modules,
    Settings,
    Tower,
    alike,
)
from normalize_ckpt.mappings.families import dense, moe

AXES = {
    "vit": ("vision.hidden_size", "1", "hidden units of the tower"),
    "vit_q": ("vision.num_attention_heads", "vision.head_size", "attention heads of the tower"),
    "vit_ffn": ("vision.intermediate_size", "1", "MLP units of the tower"),
    "colours": ("vision.num_channels", "1", "colours"),
    "patch": ("vision.patch_size", "1", "pixels"),
    "patches": ("vision.patches", "1", "patches"),
    "pixels": ("vision.num_channels*vision.patch_size*vision.patch_size", "1", "values of a patch"),
    "projected": ("hidden_size", "1", "units of the projector"),
    "features": ("vision.features", "vision.hidden_size", "features"),
}
DERIVED = {
    "vision.features": lambda s: len(feature_layers(s)),
    "vision.head_size": lambda s: (
        s.number("vision.hidden_size") // s.number("vision.num_attention_heads")
    ),
    "vision.patches": lambda s: (
        (s.number("vision.image_size") // s.number("vision.patch_size")) ** 2
    ),
}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
# A nested config is saved without the values that its class has by default.
TEXT_DEFAULTS = {
    model_type: dict(zip((*SIZES, "num_attention_heads"), sizes, strict=True))
    for model_type, sizes in {
        "llama": (32000, 4096, 11008, 32, 32),
        "mistral": (32000, 4096, 14336, 32, 32),
        "qwen2": (151936, 4096, 22016, 32, 32),
        "gemma3_text": (262208, 2304, 9216, 26, 8),
    }.items()
}
ENCODER_DEFAULTS = {
    "vision.hidden_size": 768,
    "vision.intermediate_size": 3072,
    "vision.num_hidden_layers": 12,
    "vision.num_attention_heads": 12,
    "vision.num_channels": 3,
    "vision.image_size": 224,
}


biased = partial(alike, bias=True)


def nested(text: Family) -> Family:
    """Under the names that transformers gives a language model inside a multimodal one."""
    old, new = "model.", "model.language_model."
    top = {new + n.removeprefix(old) if n.startswith(old) else n: m for n, m in text.top.items()}
    return text._replace(top=top, prefix=text.prefix.replace(old, new))


def vision_language(text: Family, own: Family) -> Family:
    """`own` has the tower, and the settings and axes that it adds to the language model's."""
    return text._replace(
        model_type=own.model_type,
        language=text.model_type,
        towers=own.towers,
        root=own.root,
        spare=own.spare or text.spare,
        axes={**AXES, **text.axes, **own.axes},
        derived={**DERIVED, **text.derived, **own.derived},
        defaults={**TEXT_DEFAULTS.get(text.model_type, {}), **text.defaults, **own.defaults},
        spellings={**text.spellings, **own.spellings},
    )


GATED_MLP = {"gate_proj": "vit_ffn vit", "up_proj": "vit_ffn vit", "down_proj": "vit vit_ffn"}
ENCODER = "vision_tower.vision_model."
ENCODER_LAYER = biased(
    {
        "layer_norm1": "vit",
        "layer_norm2": "vit",
        "self_attn.q_proj": "vit_q vit",
        "self_attn.k_proj": "vit_q vit",
        "self_attn.v_proj": "vit_q vit",
        "self_attn.out_proj": "vit vit_q",
        "mlp.fc1": "vit_ffn vit",
        "mlp.fc2": "vit vit_ffn",
    }
)
CLIP = biased({"pre_layrnorm": "vit", "post_layernorm": "vit"}, ENCODER) | {
    f"{ENCODER}embeddings.class_embedding": Module("vit", bare=True),
    f"{ENCODER}embeddings.patch_embedding": Module("vit colours patch patch"),
    f"{ENCODER}embeddings.position_embedding": Module("1+patches vit"),
}
SIGLIP = biased(
    {"post_layernorm": "vit", "embeddings.patch_embedding": "vit colours patch patch"}, ENCODER
) | {f"{ENCODER}embeddings.position_embedding": Module("patches vit")}
ENCODERS = {"clip_vision_model": (CLIP, 32), "siglip_vision_model": (SIGLIP, 16)}


def _with_encoder(own: Family, encoder: str, projector: Modules) -> Family:
    top, patch = ENCODERS[encoder]
    return own._replace(
        towers=(Tower({**top, **projector}, ENCODER_LAYER, ENCODER + "encoder.layers.{layer}."),),
        root="language_model.",
        defaults={**ENCODER_DEFAULTS, "vision.patch_size": patch, **own.defaults},
        spare=lambda _: r"vision_tower\.vision_model\.(head\.|embeddings\.position_ids)",
    )


def feature_layers(settings: Settings) -> list[int]:
    """The layers of the tower whose outputs LLaVA joins."""
    layers = settings.get(key := "outer.vision_feature_layer")
    layers = layers if isinstance(layers, list) and layers else [layers]
    if any(type(layer) is not int for layer in layers):
        raise settings.refusal(key, "a layer index or a list of them")
    return list(layers)


def llava(text: Family, encoder: str) -> Family:
    bias = "outer.multimodal_projector_bias"
    projector = {
        "multi_modal_projector.linear_1": Module("projected features", bias=bias),
        "multi_modal_projector.linear_2": Module("hidden projected", bias=bias),
    }
    own = Family(
        "llava",
        defaults={bias: True, "outer.vision_feature_layer": -2},
    )
    return vision_language(text, _with_encoder(own, encoder, projector))


GEMMA3_PROJECTOR = {
    "multi_modal_projector.mm_input_projection_weight": Module("vit hidden", bare=True),
    "multi_modal_projector.mm_soft_emb_norm": Module("vit"),
}
GEMMA3 = vision_language(
    dense.GEMMA3, _with_encoder(Family("gemma3"), "siglip_vision_model", GEMMA3_PROJECTOR)
)

PIXTRAL = Tower(
    alike({"ln_pre": "vit", "patch_conv": "vit colours patch patch"}, "vision_tower.")
    | alike({"norm": "vit", "patch_merger.merging_layer": "vit merged"}, "multi_modal_projector.")
    | alike(
        {"linear_1": "projected features", "linear_2": "hidden projected"},
        "multi_modal_projector.",
        bias="outer.multimodal_projector_bias",
    ),
    alike({"attention_norm": "vit", "ffn_norm": "vit"})
    | alike({f"{name}_proj": "vit_q vit" for name in "qkv"} | {"o_proj": "vit vit_q"}, "attention.")
    | alike(GATED_MLP, "feed_forward."),
    "vision_tower.transformer.layers.{layer}.",
)


def mistral3(text: Family) -> Family:
    own = Family(
        "mistral3",
        towers=(PIXTRAL,),
        root="language_model.",
        defaults={"vision.num_channels": 3, "vision.patch_size": 16}
        | {"outer.spatial_merge_size": 2, "outer.vision_feature_layer": -1},
        axes={
            "merged": (
                "outer.spatial_merge_size*outer.spatial_merge_size",
                "vision.hidden_size",
                "patches",
            )
        },
    )
    return vision_language(text, own)


MOON_VIT = Tower(
    {"vision_tower.patch_embed.pos_emb": Module("rows columns vit")}
    | biased(
        {"patch_embed.proj": "vit 3 patch patch", "encoder.final_layernorm": "vit"}, "vision_tower."
    )
    | biased(
        {"pre_norm": "vit", "proj.0": "merged merged", "proj.2": "hidden merged"}, "mm_projector."
    ),
    biased({"norm0": "vit", "norm1": "vit", "wqkv": "moon_q+moon_q+moon_q vit", "wo": "vit moon_q"})
    | biased({"fc0": "moon_ffn vit", "fc1": "vit moon_ffn"}, "mlp."),
    "vision_tower.encoder.blocks.{layer}.",
)
MOON_SIZES = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "num_hidden_layers": 27,
}
KIMI_K25 = vision_language(
    moe.DEEPSEEK_V3,
    Family(
        "kimi_k25",
        towers=(MOON_VIT,),
        root="language_model.",
        defaults={f"vision.{key}": size for key, size in MOON_SIZES.items()}
        | {"vision.patch_size": 14, "vision.merge_kernel_size": [2, 2]}
        | {"vision.pos_emb_height": 64, "vision.pos_emb_width": 64},
        derived={"vision.merged": lambda s: prod(s.numbers("vision.merge_kernel_size"))},
        spellings={f"vision.{key}": f"vt_{key}" for key in MOON_SIZES}
        | {f"vision.pos_emb_{side}": f"init_pos_emb_{side}" for side in ("height", "width")},
        axes={
            "moon_q": AXES["vit_q"],
            "moon_ffn": AXES["vit_ffn"],
            "merged": ("vision.merged", "vision.hidden_size", "patches"),
            "rows": ("vision.pos_emb_height", "1", "rows of patches"),
            "columns": ("vision.pos_emb_width", "1", "columns of patches"),
        },
    ),
)

GLM_TOWER = "transformer.vision."
GLM_VISION = Family(
    "chatglm",
    towers=(
        Tower(
            {
                f"{GLM_TOWER}boi": Module("1 1 hidden", bare=True),
                f"{GLM_TOWER}eoi": Module("1 1 hidden", bare=True),
                f"{GLM_TOWER}conv": Module("hidden vit 2 2", bias=True),
                f"{GLM_TOWER}patch_embedding.cls_embedding": Module("1 vit", bare=True),
                f"{GLM_TOWER}patch_embedding.position_embedding": Module("patches vit"),
                f"{GLM_TOWER}patch_embedding.proj": Module("vit colours patch patch", bias=True),
                f"{GLM_TOWER}linear_proj.linear_proj": Module("hidden hidden"),
                f"{GLM_TOWER}linear_proj.norm1": Module("hidden", bias=True),
                f"{GLM_TOWER}linear_proj.gate_proj": Module("ffn hidden"),
                f"{GLM_TOWER}linear_proj.dense_h_to_4h": Module("ffn hidden"),
                f"{GLM_TOWER}linear_proj.dense_4h_to_h": Module("hidden ffn"),
            },
            biased(
                {
                    "input_layernorm": "vit",
                    "post_attention_layernorm": "vit",
                    "attention.query_key_value": "vit_q+vit_q+vit_q vit",
                    "attention.dense": "vit vit_q",
                    "mlp.fc1": "vit_ffn vit",
                    "mlp.fc2": "vit vit_ffn",
                }
            ),
            GLM_TOWER + "transformer.layers.{layer}.",
        ),
    ),
    spellings={
        "vision.num_attention_heads": "num_heads",
        "vision.num_channels": "in_channels",
        "vision.patches": "num_positions",
    },
)
GLM_4V = vision_language(dense.CHATGLM, GLM_VISION)

# Its image tokenizer has no layers in the usual sense, and is never split.
CHAMELEON = Family(
    "chameleon",
    {**dense.LLAMA.layer}
    | {
        f"self_attn.{norm}.{end}": Module(f"{axis} head", bare=True)
        for norm, axis in (("q_norm", "heads"), ("k_norm", "kv_heads"))
        for end in ("weight", "bias")
    },
    unlisted=r"model\.vqmodel\.",
)
