"""A config that vLLM, transformers 4 and transformers 5 all read alike."""

from contextlib import suppress
from operator import itemgetter
from typing import Any

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.vendor_configs import REVERSALS
from normalize_ckpt.model import DTYPE_KEYS, Config, Model

ROPE = "rope_parameters"
ROPE_OWN_KEYS = ("rope_theta", "partial_rotary_factor")  # transformers 4 has them at the top level
# Where RoPE differs by the kind of layer: transformers 4's key for each kind's theta.
GEMMA_THETAS = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
BERT_THETAS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
LAYER_THETAS = {
    "gemma3_text": GEMMA_THETAS,
    "gemma3n_text": GEMMA_THETAS,
    "modernbert": BERT_THETAS,
    "modernbert-decoder": BERT_THETAS,
    "olmo3": {"full_attention": "rope_theta"},
}
# The model types whose config class has that by default.
THETA_IS_10000 = ("llama", "mistral", "granite", "qwen2", "qwen3", "gemma", "gemma2", "phi3")
# By model type: the key of transformers 5, and that of 4.
EXPERT_COUNT = {"num_local_experts": "num_experts"}
NEOX_ROPE = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
OLD_KEYS = {
    "qwen3_moe": EXPERT_COUNT,
    "qwen3_vl_moe_text": EXPERT_COUNT,
    "qwen3_omni_moe_text": EXPERT_COUNT,
    "gpt_neox": NEOX_ROPE,
    "gpt_neox_japanese": NEOX_ROPE,
}


def _dense_layers(config: Config) -> int | None:
    """vLLM knows only dense layers that come first."""
    kinds = config["mlp_layer_types"]
    dense = int(kinds.count("dense"))
    return dense if kinds[:dense] == ["dense"] * dense else None


def _head_size(config: Config) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _rope_dim(config: Config) -> int:
    return int(config["head_dim"] * config[ROPE].get("partial_rotary_factor", 1))


UNTOLD = (LookupError, TypeError, AttributeError, ArithmeticError, ValueError)  # by the config
BIASED_ROUTER = {"topk_method": "noaux_tc"}
SIGMOID_ROUTER = BIASED_ROUTER | {"scoring_func": "sigmoid"}
# What transformers takes for granted and vLLM does not, by model type. A function derives it.
IMPLIED: dict[str, Config] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa"), SIGMOID_ROUTER),
    "deepseek_v4": BIASED_ROUTER,
    "glm4_moe": {"head_dim": _head_size},
    "glm4v_moe": {"head_dim": _head_size},
    "hy_v3": {
        "first_k_dense_replace": _dense_layers,
        "expert_hidden_dim": itemgetter("moe_intermediate_size"),
        "route_norm": True,
        "qk_norm": True,
    },
    "glm4_moe_lite": {"first_k_dense_replace": _dense_layers},
    "lfm2": dict.fromkeys(("conv_dim", "block_dim"), itemgetter("hidden_size")),
    "minimax_m2": {"rotary_dim": _rope_dim, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe": {"norm_topk_prob": True},
}
IMPLIED_BIAS = ("glm4v", "glm4v_text")


def conform_config(model: Model) -> None:
    _restore_vendor_keys(model)
    needed: list[str] = []
    harmless: list[str] = []
    for config in _configs(model.config):
        _reconcile_rope(model, config)
        for key, value in config.items():
            if (bare := _bare_floats(value)) != value:
                config[key] = bare
                needed.append(key)
        default = config.get("model_type") in THETA_IS_10000
        rope = _older_rope(config)
        for key, value in (rope | _older_keys(config | rope)).items():
            if config.get(key) is None or (key in ROPE_OWN_KEYS and config[key] != value):
                config[key] = value
                idle = key in DTYPE_KEYS or (default and (key, value) == ("rope_theta", 10000))
                (harmless if idle else needed).append(key)
    keys = list(dict.fromkeys(needed + harmless))
    done = f"set {some(keys)} in config.json for compatibility with transformers 4"
    if needed:
        wrong = f"transformers 4 would miss or misread {some(dict.fromkeys(needed))} in config.json"
        model.log.repair("config-respelled", wrong, done, keys)
    elif set(keys) - set(DTYPE_KEYS):
        model.log.note("config-respelled", done, keys)
    _complete(model)


def _configs(config: Config) -> list[Config]:
    nested = (v for key, v in config.items() if key.endswith("_config") and isinstance(v, dict))
    return [config, *(c for inner in nested if "model_type" in inner for c in _configs(inner))]


def _restore_vendor_keys(model: Model) -> None:
    keys = []
    for config in _configs(model.config):
        for reversal in REVERSALS.get(str(config.get("model_type")), ()):
            changes: Config = {}
            with suppress(*UNTOLD):
                changes = reversal(config)
            keys += [key for key in changes if key in config and config[key] != changes[key]]
            config |= changes
            for key in (key for key in changes if changes[key] is ...):
                del config[key]
    if keys:
        wrong = f"only a recent transformers reads {some(keys)} as config.json has it"
        done = f"converted {some(keys)} in config.json to the vendor's form"
        model.log.repair("config-keys-restored", wrong, done, keys)


def _bare_floats(value: Any) -> Any:
    """transformers 5 wraps the floats that JSON lacks; both versions read them bare."""
    match value:
        case {"__float__": "Infinity" | "-Infinity" | "NaN" as text}:
            return float(text)
        case list():
            return list(map(_bare_floats, value))
    return value


def _reconcile_rope(model: Model, config: Config) -> None:
    """In transformers 5, a `rope_scaling` replaces all of `rope_parameters`, theta included."""
    rope, scaling = config.get(ROPE), config.get("rope_scaling")
    if not (isinstance(rope, dict) and isinstance(scaling, dict) and "rope_theta" in rope):
        return
    theta, own = scaling.get("rope_theta", config.get("rope_theta")), _scaling_of(rope)
    if theta not in (None, rope["rope_theta"]) or (own and own != _scaling_of(scaling)):
        message = f"{model.path}: {ROPE} contradicts rope_scaling or rope_theta in the config"
        fix = "say which is right, with --set rope_theta=VALUE or --set rope_scaling=JSON"
        raise InputError(message, fix, "rope-contradicts", [ROPE, "rope_scaling"])
    if not own:
        config[ROPE] = {k: v for k, v in rope.items() if k in ROPE_OWN_KEYS} | scaling
    if theta is None:
        config["rope_theta"] = theta = rope["rope_theta"]
        wrong = f"rope_scaling overrides {ROPE}, so loaders would lose rope_theta {theta}"
        model.log.repair("rope-theta-restored", wrong, f"set rope_theta to {theta}", ["rope_theta"])


def _scaling_of(rope: Config) -> Config:
    """Empty for RoPE without scaling."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    rest = {k: v for k, v in rope.items() if k not in (*ROPE_OWN_KEYS, "rope_type", "type")}
    return rest | {"rope_type": kind} if kind not in ("default", "mrope") else rest


def _older_rope(config: Config) -> Config:
    if not isinstance(rope := config.get(ROPE), dict):
        return {}
    thetas = {}
    if all(isinstance(inner, dict) or inner is None for inner in rope.values()):
        keys = LAYER_THETAS.get(str(config.get("model_type")))
        if not keys or not all(rope.get(kind) for kind in keys):  # new in transformers 5
            return {}
        thetas = {key: rope[kind].get("rope_theta") for kind, key in keys.items()}
        rope = {k: v for k, v in rope["full_attention"].items() if k != "rope_theta"}
    older = thetas | {key: rope.get(key) for key in ROPE_OWN_KEYS if key not in thetas}
    scaling = {key: value for key, value in rope.items() if key not in ROPE_OWN_KEYS}
    if _scaling_of(rope):
        older["rope_scaling"] = scaling
    return {key: value for key, value in older.items() if value is not None}


def _older_keys(config: Config) -> Config:
    pairs = OLD_KEYS.get(str(config.get("model_type")), {}) | dict([DTYPE_KEYS])
    return {old: config[new] for new, old in pairs.items() if config.get(new) is not None}


def _complete(model: Model) -> None:
    config = model.text_config
    implied: Config = {}
    kinds = (model.model_type, str(config.get("model_type")))
    for key, value in (pair for kind in kinds for pair in IMPLIED.get(kind, {}).items()):
        with suppress(*UNTOLD):
            implied[key] = value(config) if callable(value) else value
    if model.model_type in IMPLIED_BIAS and any("q_proj.bias" in name for name in model.weights):
        implied["attention_bias"] = True
    if keys := [key for key in implied if key not in config and implied[key] is not None]:
        config |= {key: implied[key] for key in keys}
        wrong = f"the config lacks {some(keys)}, for which an engine may lack transformers' default"
        model.log.repair("config-completed", wrong, f"added {some(keys)} to the config", keys)
