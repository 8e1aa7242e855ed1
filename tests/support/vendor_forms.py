"""Where a vendor's checkpoint differs from what transformers 5 saves, by model type."""

import re

import torch

from tests.support.models import edit_json, edit_tensors, read_json

SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
LETTERS = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
RATIOS = {"sliding": 0, "compressed": 4, "heavily": 128}


def _plain_rope(config):
    return {"rope_parameters": config["rope_parameters"] | {"rope_type": "default"}}


def _global_heads(config):
    full = config | next(iter(config.pop("per_layer_config").values()), {})
    heads = full["num_key_value_heads"] if config["attention_k_eq_v"] else None
    return {"global_head_dim": full["head_dim"], "num_global_key_value_heads": heads}


KEYS = {
    "gemma4_text": _global_heads,
    "granitemoehybrid": lambda c: {
        "layer_types": ["mamba" if "linear" in kind else "attention" for kind in c["layer_types"]]
    },
    "deepseek_v3": lambda c: SIGMOID,
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), lambda c: SIGMOID | {"layer_types": ...}),
    **dict.fromkeys(("pixtral", "gemma4_vision"), _plain_rope),
    "glm4_moe_lite": lambda c: {"topk_method": "noaux_tc"},
    "qwen3_moe": lambda c: {"num_experts": c["num_local_experts"]},
    "qwen3_vl_moe_text": lambda c: {"num_experts": c["num_local_experts"], "norm_topk_prob": True},
    "minimax_m2": lambda c: {
        "rotary_dim": c["head_dim"],
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "nemotron_h": lambda c: {
        "hybrid_override_pattern": "".join(map(LETTERS.get, c["layers_block_type"])),
        "num_hidden_layers": len(c.pop("layers_block_type")),
        "mtp_layers_block_type": ...,
    },
    "deepseek_v4": lambda c: {
        "compress_ratios": [RATIOS[kind.partition("_")[0]] for kind in c.pop("layer_types")],
        "num_hash_layers": c.pop("mlp_layer_types").count("hash_moe"),
        "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 0,
        "rope_parameters": c["rope_parameters"]["main"],
    },
    "kimi_k25": lambda c: {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "vision_config": c["vision_config"] | {"text_hidden_size": c["text_config"]["hidden_size"]},
    },
    "kimi_k25_vision": lambda c: {
        **{
            f"vt_{key}": c[key]
            for key in c
            if key.endswith(("n_size", "e_size", "heads", "layers"))
        },
        "mm_hidden_size": c["hidden_size"],
    },
}
LEVEL = {r"^vision_tower\.(?!vision_model\.)": r"\g<0>vision_model."}
NAMES = {
    "llava": LEVEL,
    "gemma3": LEVEL,
    "kimi_k25": {r"^model\.": "", r"encoder\.patch_": "patch_", r"model\.blocks": "model.layers"},
    "deepseek_v4": {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc_": "hc_head_",
        r"attn\.norm": "attn.kv_norm",
    },
}


def restore(folder):
    config = read_json(folder / "config.json")
    for part in (config.get("text_config"), config.get("vision_config"), config):
        if part and (added := KEYS.get(part.get("model_type"))):
            part |= added(part)
    (folder / "config.json").write_text("{}")
    edit_json(folder / "config.json", **config)
    edit_tensors(folder / "model.safetensors", lambda t: _restored(t, config["model_type"]))
    return folder


def _restored(tensors, model_type):
    for old, new in NAMES.get(model_type, {}).items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    if model_type == "qwen3_5_moe":
        _stack_experts(tensors)
    if model_type == "qwen3_vl_moe":
        tensors |= {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}
    return tensors


def _stack_experts(tensors):
    for first in [name for name in tensors if name.endswith(".0.down_proj.weight")]:
        block = first.removesuffix(".0.down_proj.weight")
        experts = range(len(tensors[block.removesuffix("experts") + "gate.weight"]))
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.{i}.{part}_proj.weight") for i in experts])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{block}.gate_up_proj": torch.cat([gate, up], 1), f"{block}.down_proj": down}
