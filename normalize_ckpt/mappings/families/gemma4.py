"""Gemma 4. Its layers of full attention have heads of their own size and number."""

from collections.abc import Mapping
from functools import partial

from normalize_ckpt.mappings.architectures import (
    TOP,
    Family,
    Module,
    Modules,
    Settings,
    Tower,
    alike,
    changed,
)
from normalize_ckpt.mappings.families import moe
from normalize_ckpt.mappings.families.dense import GEMMA2, GEMMA_NORMS, mlp
from normalize_ckpt.mappings.families.vision import nested, vision_language

PER_LAYER, SPARSE = "hidden_size_per_layer_input", "enable_moe_block"
ROUTING = alike({"scale": "hidden", "per_expert_scale": "experts"}, "router.", bare=True) | alike(
    {"router.proj": moe.ROUTER.axes, "pre_feedforward_layernorm_2": "hidden"}
    | {f"post_feedforward_layernorm_{i}": "hidden" for i in (1, 2)}
)
# The small models give each layer an embedding of its own.
LAYER_INPUT = {
    "per_layer_input_gate": "layer_input hidden",
    "per_layer_projection": "hidden layer_input",
    "post_per_layer_input_norm": "hidden",
}
LAYER_EMBEDDINGS = {
    "embed_tokens_per_layer": "layer_vocab layer_inputs",
    "per_layer_model_projection": "layer_outputs hidden",
    "per_layer_projection_norm": "layer_input",
}


def first_kv_shared(settings: Settings) -> int:
    """From this layer on, attention reads the keys and values of an earlier one."""
    layers = settings.number("num_hidden_layers")
    return layers - settings.number("num_kv_shared_layers", layers, least=0)


def is_full(settings: Settings, layer: int) -> bool:
    """transformers makes the last layer so, whatever the list says."""
    kind, last = settings.of_layer("layer_types", layer), settings.number("num_hidden_layers") - 1
    return layer == last or (kind == "full_attention" if kind else not (layer + 1) % 6)


def first_kv_source(settings: Settings) -> int:
    """The earliest layer whose keys and values another reads: each reads the last of its kind."""
    layers, first = settings.number("num_hidden_layers"), first_kv_shared(settings)
    last = {is_full(settings, layer): layer for layer in range(first)}
    return min((last.get(is_full(settings, i), 0) for i in range(first, layers)), default=layers)


def _layer(settings: Settings, layer: int) -> Modules:
    full, shares = is_full(settings, layer), layer >= first_kv_shared(settings)
    q, kv, head = ("full_" * full + axis for axis in ("q", "kv", "head"))
    projections = partial(alike, prefix="self_attn.", bias="attention_bias")
    keys = projections({"k_proj": f"{kv} hidden"}) | {"self_attn.k_norm": Module(head)}
    if not (full and settings.get("attention_k_eq_v")):
        keys |= projections({"v_proj": f"{kv} hidden"})
    return {
        **projections({"q_proj": f"{q} hidden", "o_proj": f"hidden {q}"}),
        "self_attn.q_norm": Module(head),
        **changed(keys, optional=shares),  # Google stores them, and transformers does not
        **mlp(axis="double_ffn" if shares and settings.get("use_double_wide_mlp") else "ffn"),
        **changed(ROUTING | moe.stacks(settings, layer, "experts", moe.OUTPUTS_FIRST), when=SPARSE),
    }


def _of_full_layers(key: str, older: str, settings: Settings) -> object:
    """transformers 5 writes it for each of those layers, and Google once."""
    layers = settings.get("per_layer_config")
    if not isinstance(layers, dict):
        applies = key == "head_dim" or settings.get("attention_k_eq_v")
        return (applies and settings.get(older)) or settings.get(key)
    own = next(iter(layers.values()), None)
    return (isinstance(own, dict) and own.get(key)) or settings.get(key)


TEXT = Family(
    "gemma4_text",
    GEMMA_NORMS | {"layer_scalar": Module("1", bare=True)} | alike(LAYER_INPUT, when=PER_LAYER),
    {**GEMMA2.defaults, "global_head_dim": 512, "num_kv_shared_layers": 0, PER_LAYER: 256}
    | {"vocab_size_per_layer_input": 262144},
    {
        "full_head_dim": partial(_of_full_layers, "head_dim", "global_head_dim"),
        "full_kv_heads": partial(
            _of_full_layers, "num_key_value_heads", "num_global_key_value_heads"
        ),
        "moe_intermediate_size": lambda s: s.get("expert_intermediate_size"),
    },
    {
        "full_q": ("num_attention_heads", "full_head_dim", "attention heads"),
        "full_kv": ("full_kv_heads", "full_head_dim", "key/value heads of full attention"),
        "full_head": ("1", "full_head_dim", "head"),
        "double_ffn": ("2*intermediate_size", "1", "MLP units"),
        "layer_vocab": ("vocab_size_per_layer_input", "1", "vocabulary rows"),
        "layer_input": (PER_LAYER, "1", "units of a layer's embedding"),
        "layer_inputs": ("num_hidden_layers", PER_LAYER, "layers"),
        "layer_outputs": (f"num_hidden_layers*{PER_LAYER}", "1", "units of the layers' embeddings"),
    },
    _layer,
    top=TOP | alike(LAYER_EMBEDDINGS, "model.", when=PER_LAYER),
)


def _clipped(tower: str, shapes: Mapping[str, str], prefix: str) -> dict[str, Module]:
    """Projections that may have bounds for their inputs and outputs."""
    bounds = (
        f"{n}.{side}put_{end}" for n in shapes for side in ("in", "out") for end in ("min", "max")
    )
    return alike({f"{name}.linear": axes for name, axes in shapes.items()}, prefix) | alike(
        dict.fromkeys(bounds, ""), prefix, bare=True, when=f"{tower}.use_clipped_linears"
    )


# vLLM runs transformers' towers whole on each rank, so none of their axes is one that it splits.
VISION = Tower(
    {"model.embed_vision.embedding_projection": Module("hidden vit")}
    | {"model.vision_tower.patch_embedder.input_proj": Module("vit pixels")}
    | {
        "model.vision_tower.patch_embedder.position_embedding_table": Module(
            "2 positions vit", bare=True
        )
    }
    | alike(
        {"bias": "vit", "scale": "vit"},
        "model.vision_tower.std_",
        bare=True,
        when="vision.standardize",
    ),
    alike(dict.fromkeys(GEMMA_NORMS, "vit") | {f"self_attn.{n}_norm": "vit_head" for n in "qk"})
    | _clipped("vision", {"q_proj": "all_q vit", "o_proj": "vit all_q"}, "self_attn.")
    | _clipped("vision", {"k_proj": "all_kv vit", "v_proj": "all_kv vit"}, "self_attn.")
    | _clipped("vision", {"gate_proj": "all_ffn vit", "up_proj": "all_ffn vit"}, "mlp.")
    | _clipped("vision", {"down_proj": "vit all_ffn"}, "mlp."),
    "model.vision_tower.encoder.layers.{layer}.",
    when="outer.vision_config",
)
SQUARE = "audio audio"
AUDIO_MLP = {"ffw_layer_1": "audio_ffn audio", "ffw_layer_2": "audio audio_ffn"}
AUDIO_NORMS = (
    *(f"feed_forward{i}.{side}_layer_norm" for i in (1, 2) for side in ("pre", "post")),
    *("lconv1d.conv_norm", "lconv1d.pre_layer_norm", "norm_out", "norm_pre_attn", "norm_post_attn"),
)
AUDIO = Tower(
    {"model.embed_audio.embedding_projection": Module("hidden heard")}
    | {"model.audio_tower.output_proj": Module("heard audio", bias=True)}
    | alike(
        {"layer0.conv": "first 1 3 3", "layer0.norm": "first", "layer1.conv": "second first 3 3"}
        | {"layer1.norm": "second", "input_proj_linear": "audio subsampled"},
        "model.audio_tower.subsample_conv_projection.",
    ),
    alike(dict.fromkeys(AUDIO_NORMS, "audio"))
    | alike({"lconv1d.depthwise_conv1d": "audio 1 kernel", "self_attn.relative_k_proj": SQUARE})
    | {"self_attn.per_dim_scale": Module("audio_head", bare=True)}
    | _clipped("audio", dict.fromkeys(("q_proj", "k_proj", "v_proj", "post"), SQUARE), "self_attn.")
    | _clipped("audio", {"start": "audio+audio audio", "end": SQUARE}, "lconv1d.linear_")
    | _clipped("audio", AUDIO_MLP, "feed_forward1.")
    | _clipped("audio", AUDIO_MLP, "feed_forward2."),
    "model.audio_tower.layers.{layer}.",
    "audio.num_hidden_layers",
    "outer.audio_config",
)
CHANNELS = "audio.subsampling_conv_channels"
TOWERS = Family(
    "gemma4",
    towers=(VISION, AUDIO),
    defaults={"vision.num_channels": 3, "audio.use_clipped_linears": True},
    derived={
        "audio.head": lambda s: (
            s.number("audio.hidden_size") // s.number("audio.num_attention_heads")
        ),
        "audio.first": lambda s: s.numbers(CHANNELS, 2)[0],
        "audio.second": lambda s: s.numbers(CHANNELS, 2)[1],
        "audio.bands": lambda s: s.number("audio.first") // 4,
    },
    axes={
        name: (size, "1", "units of a tower")
        for name, size in {
            "all_q": "vision.num_attention_heads*vision.head_dim",
            "all_kv": "vision.num_key_value_heads*vision.head_dim",
            "all_ffn": "vision.intermediate_size",
            "vit_head": "vision.head_dim",
            "positions": "vision.position_embedding_size",
            "audio": "audio.hidden_size",
            "audio_ffn": "4*audio.hidden_size",
            "audio_head": "audio.head",
            "heard": "audio.output_proj_dims",
            "first": "audio.first",
            "second": "audio.second",
            "subsampled": "audio.bands*audio.second",
            "kernel": "audio.conv_kernel_size",
        }.items()
    },
)
GEMMA4 = vision_language(nested(TEXT), TOWERS)
