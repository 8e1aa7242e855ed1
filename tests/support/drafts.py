"""Tiny models with draft (MTP) layers, under the names that their vendors publish."""

import re
import shutil

import torch

from tests.support import families
from tests.support.models import edit_json, edit_tensors, read_json, with_tokenizer

NEXTN = "num_nextn_predict_layers"
QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def text_config(folder):
    config = read_json(folder / "config.json")
    return config.get("text_config", config)


def declare(folder, **keys):
    config = read_json(folder / "config.json")
    nested = {"text_config": config["text_config"] | keys} if "text_config" in config else keys
    edit_json(folder / "config.json", **nested)


def _like_last_layer(tensors, having, prefix):
    """New values for the last layer of the language model that has such a tensor."""
    found = (re.match(rf"(?!.*vis).*layers\.(\d+)\.(?={having})", name) for name in tensors)
    layer = max(filter(None, found), key=lambda match: int(match[1]))[0]
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(layer)}
    return {prefix + name.removeprefix(layer): torch.randn_like(t) for name, t in own.items()}


def add_draft(folder):
    """In place, to a plain model."""
    torch.manual_seed(3)
    config = text_config(folder)
    kind, hidden = config["model_type"], config["hidden_size"]

    def modules(prefix, norms, joiner=None):
        shapes = dict.fromkeys(norms, (hidden,)) | (
            {joiner: (hidden, 2 * hidden)} if joiner else {}
        )
        return {f"{prefix}{n}.weight": torch.randn(s).bfloat16() for n, s in shapes.items()}

    def draft(tensors):
        if kind.startswith("qwen"):
            layer = _like_last_layer(tensors, "self_attn", "mtp.layers.0.")
            return layer | modules("mtp.", QWEN, "fc")
        if kind == "nemotron_h":
            return {
                **_like_last_layer(tensors, "mixer.q_proj", "mtp.layers.0."),
                **_like_last_layer(tensors, "mixer.experts", "mtp.layers.1."),
                **modules("mtp.layers.0.", ("enorm", "hnorm"), "eh_proj"),
                **modules("mtp.layers.1.", ("final_layernorm",)),
            }
        if kind == "deepseek_v4":
            layer = _like_last_layer(tensors, "attn", "mtp.0.")
            return {
                **{name: t for name, t in layer.items() if "compressor" not in name},
                **{f"mtp.0.{n}": torch.randn_like(tensors[n]) for n in tensors if "hc_head" in n},
                **{f"mtp.0.{n}_proj.weight": torch.randn(hidden, hidden).bfloat16() for n in "eh"},
                **modules("mtp.0.", ("enorm", "hnorm", "norm")),
            }
        prefix = f"model.layers.{config['num_hidden_layers']}."
        return {
            **_like_last_layer(tensors, "self_attn", prefix),
            **modules(prefix, ("enorm", "hnorm", "shared_head.norm"), "eh_proj"),
            f"{prefix}embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
            f"{prefix}shared_head.head.weight": tensors["lm_head.weight"].clone(),
        }

    edit_tensors(folder / "model.safetensors", lambda tensors: tensors | draft(tensors))
    if kind == "deepseek_v4":
        declare(folder, compress_ratios=[*config["compress_ratios"], 0])
    if kind != "qwen3_next":  # whose published config is silent
        declare(folder, **{"mtp_num_hidden_layers" if "qwen" in kind else NEXTN: 1})
    return folder


def published(folder, kind, **changes):
    return add_draft(with_tokenizer(families.save(folder, kind, **changes)))


def is_draft(folder):
    depth = text_config(folder).get("num_hidden_layers")
    return lambda name: name.startswith(("mtp.", f"model.layers.{depth}."))


def without_draft(source, folder):
    """As transformers saves it: with the same config."""
    drafted = is_draft(shutil.copytree(source, folder))
    edit_tensors(folder / "model.safetensors", lambda ts: {n: ts[n] for n in ts if not drafted(n)})
    return folder
