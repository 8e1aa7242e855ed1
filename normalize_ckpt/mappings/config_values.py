"""The values that a key of a config may have, by the kind of key."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from normalize_ckpt.dtypes import DTYPE_NAMES, FLOATS
from normalize_ckpt.findings import one_of

NOUNS = {
    "int": "a whole number", "float": "a number with a decimal point", "bool": "true or false",
    "str": "a string", "dict": "an object", "list": "a list", "null": "null",
    "list[int]": "a list of whole numbers", "list[float]": "a list of numbers",
    "list[str]": "a list of strings", "list[bool]": "a list of true or false",
}  # fmt: skip
ACTIVATIONS = (
    "gelu", "gelu_10", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_python", "gelu_python_tanh",
    "gelu_pytorch_tanh", "hardswish", "laplace", "leaky_relu", "linear", "mish", "prelu",
    "quick_gelu", "relu", "relu2", "relu6", "sigmoid", "silu", "sqrtsoftplus", "swish", "tanh",
    "xielu",
)  # fmt: skip
CACHES = (
    "dynamic", "static", "offloaded", "offloaded_static", "quantized", "paged", "sliding_window",
    "hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked",
)  # fmt: skip
DTYPES = (*(dtype.label for dtype in FLOATS), "half", "float", "double")
# The keys that each type of RoPE needs. transformers fills in original_max_position_embeddings.
ROPE_TYPES = {
    **dict.fromkeys(("default", "proportional", "axial", "xdrope"), ()),
    **dict.fromkeys(("linear", "dynamic", "yarn", "deepseek_yarn"), ("factor",)),
    **dict.fromkeys(("longrope", "su"), ("short_factor", "long_factor")),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "mrope": ("mrope_section",),
}
# Only the classes of certain families know the other types.
COMMON_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
OWN_ROPE_TYPES = {"phi3": ("default", "longrope", "su", "yarn")}
ROPE_SETTINGS = (
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings",
    "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
    "mrope_interleaved", *(key for keys in ROPE_TYPES.values() for key in keys),
)  # fmt: skip
OLD_ROPE_TYPES = {"su": "longrope", "mrope": "default"}
# Training and bookkeeping: no answer of the model depends on these, so a bad one can be removed.
IDLE = re.compile(
    r".*(dropout|pdrop|aux_loss_coef)|initializer_(range|factor)|use_cache|pretraining_tp"
    r"|output_router_logits|cache_implementation|summary_.*|use_return_dict|compile_config"
)
# vLLM takes the length of the context from any of these.
LENGTHS = (
    "max_position_embeddings", "max_seq_len", "seq_length", "model_max_length", "seq_len",
    "max_target_positions", "max_sequence_length", "max_seq_length",
)  # fmt: skip
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
GENERATED = (
    *TOKEN_IDS,
    "bad_words_ids", "begin_suppress_tokens", "cache_implementation", "do_sample", "early_stopping",
    "epsilon_cutoff", "eta_cutoff", "forced_bos_token_id", "forced_eos_token_id",
    "frequency_penalty", "length_penalty", "max_length", "max_new_tokens", "min_length",
    "min_new_tokens", "min_p", "no_repeat_ngram_size", "num_beams", "num_return_sequences",
    "presence_penalty", "repetition_penalty", "stop_strings", "suppress_tokens", "temperature",
    "top_k", "top_p", "typical_p",
)  # fmt: skip


class Kind(NamedTuple):
    """The JSON `types` of a value, and a test of each number or name in it."""

    types: Sequence[str] = ()
    wanted: str = ""
    holds: Callable[[Any], bool] = lambda _: True

    def accepts(self, value: Any) -> bool:
        if self.types and not any(_has_type(value, name) for name in self.types):
            return False
        items = value if isinstance(value, list) else [value]
        return all(self.holds(item) for item in items if type(item) in (int, float, str))

    def certain(self, value: Any) -> list[Any]:
        """The one right way to write what this wrong value means, or nothing."""
        nothing = [None] if not value and "dict" in self.types else []
        return list(filter(self.accepts, (*readings(value), *nothing)))[:1]

    def __str__(self) -> str:
        nouns = (NOUNS.get(name, name.lstrip("=")) for name in self.types if name != "null")
        return self.wanted or one_of(nouns)


def _has_type(value: Any, name: str) -> bool:
    if name.startswith("list[") and isinstance(value, list):
        return all(_has_type(item, name[5:-1]) for item in value)
    if name == "float" and isinstance(value, dict):
        return "__float__" in value  # transformers 5 writes infinity so
    return name in ("null" if value is None else type(value).__name__, f"={value}")


def readings(value: Any) -> Iterator[Any]:
    """Other ways to write the same thing."""
    match value:
        case bool():
            pass
        case int() | float() if abs(value) < 2**53:
            yield from [int(value), float(value)] if value == int(value) else ()
            yield from [bool(value)] if value in (0, 1) else ()
        case str():
            text = value.strip().lower().removeprefix("torch.")
            with suppress(ValueError, RecursionError):
                parsed = json.loads("null" if text == "none" else text)
                yield from (
                    [parsed, *readings(parsed)] if isinstance(parsed, int | float | None) else ()
                )
                return
            yield from ([value], DTYPE_NAMES[text].label if text in DTYPE_NAMES else text)
        case list():
            yield from value if len(value) == 1 else ()
            for kind in (int, float):
                each = [[r for r in readings(item) if type(r) is kind] for item in value]
                yield from [[found[0] for found in each]] if all(each) else ()


def _number(types: str, wanted: str, holds: Callable[[float], bool]) -> Kind:
    return Kind(types.split(), wanted, lambda n: isinstance(n, str) or (holds(n) and n < math.inf))


def _name(names: Collection[str], wanted: str) -> Kind:
    return Kind(("str", "null"), wanted, names.__contains__)


def _plain(types: str) -> Kind:
    return Kind(types.split())


COUNT = _number("int null", "a whole number of at least 1", lambda n: n >= 1)
SIZE = _number("int null", "a whole number of at least 0", lambda n: n >= 0)
POSITIVE = _number("float int null", "a number above 0", lambda n: n > 0)
NOT_NEGATIVE = _number("float int null", "a number of at least 0", lambda n: n >= 0)
FRACTION = _number("float int null", "a number from 0 to 1", lambda n: 0 <= n <= 1)
ACTIVATION = _name(ACTIVATIONS, "transformers' name for the activation, such as silu")
PENALTY = _number("float int null", "a number from -2 to 2", lambda n: -2 <= n <= 2)
NEVER = Kind(("absent",), "left out")
CACHE = _name(CACHES, "the name of one of transformers' caches")
Kinds = dict[str, Kind]  # by a pattern for the keys; the first that matches applies

# Where transformers' class declares a key, its types take the place of these.
CONFIG_KINDS: Kinds = {
    "hidden_size|vocab_size|num_(hidden_layers|attention_heads|key_value_heads|heads)|depth"
    "|n_(embd|head|layer|positions|inner)"
    "|decoder_sparse_step|mm_tokens_per_image|no_rope_layer_interval": COUNT,
    "max_position_embeddings": COUNT._replace(types=("int", "float", "null")),
    "|".join(LENGTHS): _plain("int float null"),
    "(image|patch|temporal_patch)_size": COUNT._replace(types=("int", "list[int]", "null")),
    "sliding_window_pattern": COUNT._replace(types=("int", "str", "null")),
    r"(?!qk_head)(\w+_)?((intermediate|hidden)_size|(head|kernel)_dim|lora_rank|(key|value)_heads)"
    "|(n_routed|n_shared|num_local|num)_experts|(num|in)_channels"
    "|num_position_embeddings|first_k_dense_replace|rotary_dim": SIZE,
    "rope_theta|rope_local_base_freq|query_pre_attn_scalar|pixel_shuffle_ratio": POSITIVE,
    "(rms|layer)_norm_eps(ilon)?": NOT_NEGATIVE,
    r"partial_rotary_factor|initializer_range|\w+_pdrop": FRACTION,
    "dtype|torch_dtype": _name(DTYPES, "bfloat16, float16 or float32"),
    "cache_implementation": CACHE,
    "architectures": _plain("list[str] null"),
    "layer_types|mlp_layer_types": _plain("list[str] null"),
    "rope_parameters|rope_scaling|quantization_config|id2label": _plain("dict null"),
    "model_type": _plain("str"),
    "num_labels": _plain("int"),
    "use_return_dict": NEVER,
    "tie_word_embeddings|is_encoder_decoder": _plain("bool null"),
}
ROPE_KINDS: Kinds = {
    "rope_type|type": _name(ROPE_TYPES, "a type of RoPE, such as default, yarn or llama3")._replace(
        types=("str",)
    ),
    "rope_theta": POSITIVE,
    "factor": POSITIVE,
    "(low|high)_freq_factor": POSITIVE._replace(types=("float", "int")),
    "original_max_position_embeddings": POSITIVE._replace(types=("int", "float")),
    "partial_rotary_factor": FRACTION._replace(types=("float", "int")),
    "beta_(fast|slow)|attention_factor|mscale(_all_dim)?": NOT_NEGATIVE,
    "(short|long)_factor": POSITIVE._replace(types=("list",), wanted="a list of numbers above 0"),
    "mrope_section": SIZE._replace(types=("list[int]",), wanted="a list of whole numbers"),
    "(full|sliding)_attention": _plain("dict null"),
}
GENERATION_KINDS: Kinds = {
    "temperature": NOT_NEGATIVE,
    "top_p|min_p": FRACTION,
    "(presence|frequency)_penalty": _plain("float int null"),
    "top_k": _number("int null", "a whole number of at least -1", lambda n: n >= -1),
    "repetition_penalty": POSITIVE,
    "max_new_tokens": COUNT,
    "pad_token_id|num_beams|num_return_sequences": _plain("int null"),
    "(bos|eos)_token_id": _plain("int list[int] null"),
    "(begin_)?suppress_tokens": _plain("list[int] null"),
    "do_sample": _plain("bool null"),
    "early_stopping": _plain("bool =never null"),
    "cache_implementation": CACHE,
    "compile_config": Kind(("null",), "left out"),
}
# The narrower ranges of a server, which takes these values for a request that has none of its own.
SERVED_KINDS: Kinds = {
    "temperature": _number("float int null", "a number from 0 to 2", lambda n: 0 <= n <= 2),
    "top_p": _number("float int null", "a number above 0 and at most 1", lambda n: 0 < n <= 1),
    "(presence|frequency)_penalty": PENALTY,
}


def kind_of(key: str, kinds: Kinds) -> Kind:
    return next((kind for pattern, kind in kinds.items() if re.fullmatch(pattern, key)), Kind())
