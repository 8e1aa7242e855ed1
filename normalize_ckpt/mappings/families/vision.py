"""Families that see: a language model of another family, and a tower."""

from collections.abc import Mapping

from normalize_ckpt.mappings.architectures import Family, Module, Modules, Settings, Tower
from normalize_ckpt.mappings.families import dense

AXES = {
    "seen": ("vision.hidden_size", "1", "hidden units of the tower"),
    "seen_q": ("vision.num_attention_heads", "vision.head_size", "attention heads of the tower"),
    "seen_ffn": ("vision.intermediate_size", "1", "MLP units of the tower"),
    "colours": ("vision.num_channels", "1", "colours"),
    "patch": ("vision.patch_size", "1", "pixels"),
    "patches": ("vision.patches", "1", "patches"),
}
DERIVED = {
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


def biased(modules: Mapping[str, str], prefix: str = "") -> dict[str, Module]:
    return {prefix + name: Module(axes, bias=True) for name, axes in modules.items()}


def seeing(text: Family, own: Family) -> Family:
    """`own` has the tower, and the settings and axes that it adds to the language model's."""
    return text._replace(
        model_type=own.model_type,
        language=text.model_type,
        tower=own.tower,
        root=own.root,
        spare=own.spare or text.spare,
        axes={**AXES, **text.axes, **own.axes},
        derived={**DERIVED, **text.derived, **own.derived},
        defaults={**TEXT_DEFAULTS.get(text.model_type, {}), **text.defaults, **own.defaults},
        spellings={**text.spellings, **own.spellings},
    )


ENCODER = "vision_tower.vision_model."
ENCODER_LAYER = biased(
    {
        "layer_norm1": "seen",
        "layer_norm2": "seen",
        "self_attn.q_proj": "seen_q seen",
        "self_attn.k_proj": "seen_q seen",
        "self_attn.v_proj": "seen_q seen",
        "self_attn.out_proj": "seen seen_q",
        "mlp.fc1": "seen_ffn seen",
        "mlp.fc2": "seen seen_ffn",
    }
)
CLIP = biased({"pre_layrnorm": "seen", "post_layernorm": "seen"}, ENCODER) | {
    f"{ENCODER}embeddings.class_embedding": Module("seen", bare=True),
    f"{ENCODER}embeddings.patch_embedding": Module("seen colours patch patch"),
    f"{ENCODER}embeddings.position_embedding": Module("1+patches seen"),
}
SIGLIP = biased(
    {"post_layernorm": "seen", "embeddings.patch_embedding": "seen colours patch patch"}, ENCODER
) | {f"{ENCODER}embeddings.position_embedding": Module("patches seen")}
ENCODERS = {"clip_vision_model": (CLIP, 32), "siglip_vision_model": (SIGLIP, 16)}


def _with_encoder(own: Family, encoder: str, projector: Modules) -> Family:
    top, patch = ENCODERS[encoder]
    return own._replace(
        tower=Tower({**top, **projector}, ENCODER_LAYER, ENCODER + "encoder.layers.{layer}."),
        root="language_model.",
        defaults={**ENCODER_DEFAULTS, "vision.patch_size": patch, **own.defaults},
        spare=lambda _: r"vision_tower\.vision_model\.(head\.|embeddings\.position_ids)",
    )


def feature_layers(settings: Settings) -> list[int]:
    """The layers of the tower whose outputs LLaVA joins."""
    layers = settings.get(key := "outer.vision_feature_layer")
    layers = layers if isinstance(layers, list) and layers else [layers]
    if any(type(layer) is not int for layer in layers):
        raise settings.refusal(key, "the number of a layer, or a list of them")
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
        derived={"vision.features": lambda s: len(feature_layers(s))},
        axes={
            "projected": ("hidden_size", "1", "units of the projector"),
            "features": ("vision.features", "vision.hidden_size", "features"),
        },
    )
    return seeing(text, _with_encoder(own, encoder, projector))


GEMMA3_PROJECTOR = {
    "multi_modal_projector.mm_input_projection_weight": Module("seen hidden", bare=True),
    "multi_modal_projector.mm_soft_emb_norm": Module("seen"),
}
GEMMA3 = seeing(
    dense.GEMMA3, _with_encoder(Family("gemma3"), "siglip_vision_model", GEMMA3_PROJECTOR)
)

QWEN_EYES = Family(
    "qwen2_5_vl",
    tower=Tower(
        {
            "visual.patch_embed.proj": Module("seen colours frames patch patch"),
            "visual.merger.ln_q": Module("seen"),
        }
        | biased({"0": "merging merged", "2": "hidden merging"}, "visual.merger.mlp."),
        {"norm1": Module("seen"), "norm2": Module("seen")}
        | biased({"qkv": "seen_q+seen_q+seen_q seen", "proj": "seen seen_q"}, "attn.")
        | biased({"gate_proj": "seen_ffn seen", "up_proj": "seen_ffn seen"}, "mlp.")
        | biased({"down_proj": "seen seen_ffn"}, "mlp."),
        "visual.blocks.{layer}.",
        "vision.depth",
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
        "frames": ("vision.temporal_patch_size", "1", "frames"),
        "merged": ("vision.merged", "1", "merged features"),
        "merging": ("vision.merged", "1", "units of the projector"),
    },
)
QWEN2_5_VL = seeing(dense.QWEN2, QWEN_EYES)

GLM_TOWER = "transformer.vision."
GLM_EYES = Family(
    "chatglm",
    tower=Tower(
        {
            f"{GLM_TOWER}boi": Module("1 1 hidden", bare=True),
            f"{GLM_TOWER}eoi": Module("1 1 hidden", bare=True),
            f"{GLM_TOWER}conv": Module("hidden seen 2 2", bias=True),
            f"{GLM_TOWER}patch_embedding.cls_embedding": Module("1 seen", bare=True),
            f"{GLM_TOWER}patch_embedding.position_embedding": Module("patches seen"),
            f"{GLM_TOWER}patch_embedding.proj": Module("seen colours patch patch", bias=True),
            f"{GLM_TOWER}linear_proj.linear_proj": Module("hidden hidden"),
            f"{GLM_TOWER}linear_proj.norm1": Module("hidden", bias=True),
            f"{GLM_TOWER}linear_proj.gate_proj": Module("ffn hidden"),
            f"{GLM_TOWER}linear_proj.dense_h_to_4h": Module("ffn hidden"),
            f"{GLM_TOWER}linear_proj.dense_4h_to_h": Module("hidden ffn"),
        },
        biased(
            {
                "input_layernorm": "seen",
                "post_attention_layernorm": "seen",
                "attention.query_key_value": "seen_q+seen_q+seen_q seen",
                "attention.dense": "seen seen_q",
                "mlp.fc1": "seen_ffn seen",
                "mlp.fc2": "seen seen_ffn",
            }
        ),
        GLM_TOWER + "transformer.layers.{layer}.",
    ),
    spellings={
        "vision.num_attention_heads": "num_heads",
        "vision.num_channels": "in_channels",
        "vision.patches": "num_positions",
    },
)
GLM_4V = seeing(dense.CHATGLM, GLM_EYES)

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
