"""Architectures, as tables of shapes in named axes."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from normalize_ckpt.errors import InputError
from normalize_ckpt.layout import Shape
from normalize_ckpt.model import Config, Model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LAYER = "model.layers.{}."
MOST_LAYERS = 10_000  # and experts: a damaged config must not make an endless table

# An axis is so many units of some width. Both are config keys or numbers, or sums of them.
COMMON_AXES = {
    "hidden": ("hidden_size", "1", "hidden units"),
    "q": ("num_attention_heads", "head_dim", "attention heads"),
    "kv": ("num_key_value_heads", "head_dim", "key/value heads"),
    "head": ("1", "head_dim", "head"),
    "ffn": ("intermediate_size", "1", "MLP units"),
    "vocab": ("vocab_size", "1", "vocabulary rows"),
}


class Module(NamedTuple):
    """`bias` is True, False, or the config key that switches it on. It has the first axis.

    `q+kv` is one axis after the other. A name with `{}` stands for each expert. The names of a
    `bare` parameter take no `.weight`.
    """

    axes: str
    gguf: str
    bias: bool | str = False
    bare: bool = False


Modules = Mapping[str, Module]
TOP = {
    "model.embed_tokens": Module("vocab hidden", "token_embd"),
    "model.norm": Module("hidden", "output_norm"),
    "lm_head": Module("vocab hidden", "output"),
}


class Family(NamedTuple):
    """`kv_heads` and `head_dim` are the defaults of its config class, where they are constants.

    `varying` gives the modules that only some layers have. `spellings` has its own names for
    config keys.
    """

    model_type: str
    layer: Modules
    kv_heads: int | None = None
    head_dim: int | None = None
    axes: Mapping[str, tuple[str, str, str]] = {}
    varying: Callable[[Config, int], Modules] | None = None
    spellings: Mapping[str, str] = {}
    top: Modules = TOP
    prefix: str = LAYER


NORMS = {
    "input_layernorm": Module("hidden", "attn_norm"),
    "post_attention_layernorm": Module("hidden", "ffn_norm"),
}
QK_NORMS = {
    "self_attn.q_norm": Module("head", "attn_q_norm"),
    "self_attn.k_norm": Module("head", "attn_k_norm"),
}


def attention(bias: bool | str = False, output_bias: bool | str = False) -> dict[str, Module]:
    return {
        "self_attn.q_proj": Module("q hidden", "attn_q", bias),
        "self_attn.k_proj": Module("kv hidden", "attn_k", bias),
        "self_attn.v_proj": Module("kv hidden", "attn_v", bias),
        "self_attn.o_proj": Module("hidden q", "attn_output", output_bias),
    }


def mlp(
    name: str = "mlp", axis: str = "ffn", suffix: str = "", bias: bool | str = False
) -> dict[str, Module]:
    return {
        f"{name}.gate_proj": Module(f"{axis} hidden", f"ffn_gate{suffix}", bias),
        f"{name}.up_proj": Module(f"{axis} hidden", f"ffn_up{suffix}", bias),
        f"{name}.down_proj": Module(f"hidden {axis}", f"ffn_down{suffix}", bias),
    }


ATTENTION = attention("attention_bias", "attention_bias")
LLAMA = NORMS | ATTENTION | mlp(bias="mlp_bias")
FAMILIES = {
    "LlamaForCausalLM": Family("llama", LLAMA),
    "MistralForCausalLM": Family("mistral", LLAMA, kv_heads=8),
    "GraniteForCausalLM": Family("granite", LLAMA),
    "Qwen2ForCausalLM": Family("qwen2", NORMS | attention(True) | mlp(), kv_heads=32),
    "Qwen3ForCausalLM": Family("qwen3", NORMS | ATTENTION | mlp() | QK_NORMS, 32, 128),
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
        self._defaults: dict[str, int] = {}
        self.layers = self._number("num_hidden_layers", MOST_LAYERS)
        hidden, heads = self._number("hidden_size"), self._number("num_attention_heads")
        null = model.config.get("num_key_value_heads", 0) is None
        self._defaults["num_key_value_heads"] = heads if null else family.kv_heads or heads
        self._defaults["head_dim"] = family.head_dim or hidden // heads
        spelled = (module.axes for *_, modules in self._places() for module in modules.values())
        used = {*COMMON_AXES, *" ".join(spelled).replace("+", " ").split()}
        self.axes = {
            name: Axis(self._sum(units), self._sum(width), noun)
            for name, (units, width, noun) in {**COMMON_AXES, **family.axes}.items()
            if name in used
        }

    def size(self, axis: str) -> int:
        return sum(int(a) if a.isdigit() else self.axes[a].size for a in axis.split("+"))

    def rows(self, every_bias: bool = False) -> Iterator[Row]:
        """With `every_bias`, also the biases that this config switches off."""
        for prefix, block, modules in self._places():
            for name, (spelling, gguf, bias, bare) in modules.items():
                axes, end = tuple(spelling.split()), "" if bare else ".weight"
                shape = tuple(map(self.size, axes))
                for i in range(self._number("num_experts", MOST_LAYERS) if "{}" in name else 1):
                    yield Row(
                        prefix + name.format(i) + end, block + gguf.format(i) + end, axes, shape
                    )
                if bias is True or (bias and (every_bias or self._model.config.get(bias))):
                    yield Row(f"{prefix}{name}.bias", f"{block}{gguf}.bias", axes[:1], shape[:1])

    def switches(self) -> dict[str, str]:
        """The config key that switches each optional bias on, by its GGUF name."""
        return {
            f"{block}{module.gguf}.bias": module.bias
            for _, block, modules in self._places()
            for module in modules.values()
            if isinstance(module.bias, str)
        }

    def _places(self) -> Iterator[tuple[str, str, Modules]]:
        """Groups of modules, with what their names start with here and in GGUF."""
        family = self.family
        yield "", "", family.top
        for i in range(self.layers):
            varying = family.varying(self._model.config, i) if family.varying else {}
            yield family.prefix.format(i), f"blk.{i}.", {**family.layer, **varying}

    def _sum(self, keys: str) -> int:
        return sum(int(key) if key.isdigit() else self._number(key) for key in keys.split("+"))

    def _number(self, key: str, most: int | None = None) -> int:
        config = self._model.config
        own = self.family.spellings.get(key, key)
        spelled = own if own in config or key not in config else key
        value = self._defaults.get(key) if config.get(spelled) is None else config[spelled]
        if type(value) is not int or not 1 <= value <= (most or value):
            found = f"is {config[spelled]!r}" if spelled in config else "is missing"
            message = f"{self._model.path}: {spelled} {found} in the config"
            raise InputError(message, "set it to the model's value, a positive whole number")
        return value


def architecture_of(model: Model) -> Architecture | None:
    """For the families that have rank files, and whose every checkpoint is held to its table."""
    family = FAMILIES.get(model.architecture or "")
    return Architecture(family, model) if family else None
