"""Architectures, as tables of shapes in named axes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from normalize_ckpt.errors import InputError
from normalize_ckpt.layout import Shape
from normalize_ckpt.model import Model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER = "model.layers.{}."
MOST_LAYERS = 10_000  # a damaged config must not make an endless table


class Module(NamedTuple):
    """`bias` is True, False, or the config key that switches it on. It has the first axis."""

    axes: str
    gguf: str
    bias: bool | str = False


class Family(NamedTuple):
    """`kv_heads` and `head_dim` are the defaults of its config class, where they are constants."""

    model_type: str
    layer: Mapping[str, Module]
    kv_heads: int | None = None
    head_dim: int | None = None


TOP = {
    "model.embed_tokens": Module("vocab hidden", "token_embd"),
    "model.norm": Module("hidden", "output_norm"),
    "lm_head": Module("vocab hidden", "output"),
}
LLAMA = {
    "input_layernorm": Module("hidden", "attn_norm"),
    "self_attn.q_proj": Module("q hidden", "attn_q", "attention_bias"),
    "self_attn.k_proj": Module("kv hidden", "attn_k", "attention_bias"),
    "self_attn.v_proj": Module("kv hidden", "attn_v", "attention_bias"),
    "self_attn.o_proj": Module("hidden q", "attn_output", "attention_bias"),
    "post_attention_layernorm": Module("hidden", "ffn_norm"),
    "mlp.gate_proj": Module("ffn hidden", "ffn_gate", "mlp_bias"),
    "mlp.up_proj": Module("ffn hidden", "ffn_up", "mlp_bias"),
    "mlp.down_proj": Module("hidden ffn", "ffn_down", "mlp_bias"),
}


def _biased(bias: bool | str, *projections: str) -> dict[str, Module]:
    """Llama's layer, with a bias on these projections alone."""
    names = {f"self_attn.{projection}_proj" for projection in projections}
    return {name: row._replace(bias=name in names and bias) for name, row in LLAMA.items()}


QK_NORMS = {
    "self_attn.q_norm": Module("head", "attn_q_norm"),
    "self_attn.k_norm": Module("head", "attn_k_norm"),
}
FAMILIES = {
    "LlamaForCausalLM": Family("llama", LLAMA),
    "MistralForCausalLM": Family("mistral", LLAMA, kv_heads=8),
    "GraniteForCausalLM": Family("granite", LLAMA),
    "Qwen2ForCausalLM": Family("qwen2", _biased(True, *"qkv"), kv_heads=32),
    "Qwen3ForCausalLM": Family("qwen3", _biased("attention_bias", *"qkvo") | QK_NORMS, 32, 128),
}


class Axis(NamedTuple):
    """`units` things, each `width` long, that a split may not cut."""

    units: int
    width: int
    noun: str

    @property
    def size(self) -> int:
        return self.units * self.width


class Row(NamedTuple):
    """One weight that a config calls for."""

    name: str
    gguf: str
    axes: tuple[str, ...]
    shape: Shape


class Architecture:
    """A family's table, with the sizes of one config."""

    def __init__(self, family: Family, model: Model) -> None:
        self.family, self._model = family, model
        self.layers = self._number("num_hidden_layers")
        hidden, heads = self._number("hidden_size"), self._number("num_attention_heads")
        null = model.config.get("num_key_value_heads", 0) is None
        kv_heads = self._number("num_key_value_heads", heads if null else family.kv_heads or heads)
        head_dim = self._number("head_dim", family.head_dim or hidden // heads)
        self.axes = {
            "hidden": Axis(hidden, 1, "hidden units"),
            "q": Axis(heads, head_dim, "attention heads"),
            "kv": Axis(kv_heads, head_dim, "key/value heads"),
            "head": Axis(1, head_dim, "head"),
            "ffn": Axis(self._number("intermediate_size"), 1, "MLP units"),
            "vocab": Axis(self._number("vocab_size"), 1, "vocabulary rows"),
        }
        if self.layers > MOST_LAYERS:
            raise self._invalid("num_hidden_layers")

    def rows(self, every_bias: bool = False) -> Iterator[Row]:
        """With `every_bias`, also the biases that this config switches off."""
        places = [("", "", TOP)]
        layers = ((LAYER.format(i), f"blk.{i}.", self.family.layer) for i in range(self.layers))
        for prefix, block, modules in (*places, *layers):
            for name, (spelling, gguf, bias) in modules.items():
                axes = tuple(spelling.split())
                shape = tuple(self.axes[axis].size for axis in axes)
                yield Row(f"{prefix}{name}.weight", f"{block}{gguf}.weight", axes, shape)
                if bias is True or (bias and (every_bias or self._model.config.get(bias))):
                    yield Row(f"{prefix}{name}.bias", f"{block}{gguf}.bias", axes[:1], shape[:1])

    def _number(self, key: str, default: int | None = None) -> int:
        value = self._model.config.get(key)
        value = default if value is None else value
        if type(value) is not int or value < 1:
            raise self._invalid(key)
        return value

    def _invalid(self, key: str) -> InputError:
        found = f"is {self._model.config[key]!r}" if key in self._model.config else "is missing"
        message = f"{self._model.path}: {key} {found} in the config"
        return InputError(message, "set it to the model's value, a positive whole number")


def architecture_of(model: Model) -> Architecture | None:
    family = FAMILIES.get(model.architecture or "")
    return Architecture(family, model) if family else None
