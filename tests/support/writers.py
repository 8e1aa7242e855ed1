"""mlx-lm and Tinker's cookbook, which write the sources or judge what is made of them."""

import json
import shutil
import sys
from functools import cache
from importlib import import_module
from unittest.mock import MagicMock, patch

import numpy as np
import torch

from tests.support import ROOT, families, models, unavailable
from tests.support.models import TOKENS, edit_json, edit_tensors, read_json

FOLDER = ROOT / ".tools" / "writers"
UNTABLED = (
    "gemma", "smollm3", "cohere", "cohere2", "starcoder2", "stablelm", "exaone4", "ernie4_5",
    "helium", "seed_oss", "nemotron", "hunyuan_v1_dense", "olmoe",
)  # fmt: skip
GLOBAL_HEADS = {"global_head_dim": 32, "num_global_key_value_heads": 2, "vocab_size": 300}
EVERY_OTHER = {"full_attention_interval": 2}
# Each kind, and the keys that its vendor's config has and that mlx-lm does not do without.
MLX_KINDS = {
    **{kind: {} for kind in UNTABLED},
    **{kind: {} for kind in ("llama-tied", "mistral", "ministral3", "qwen2", "qwen3", "gemma2")},
    **{kind: {} for kind in ("phi", "phi3", "glm", "glm4", "granite", "olmo2")},
    **{kind: {} for kind in ("qwen2-moe", "qwen3-moe", "mixtral", "glm-4.5", "glm-4.7-flash")},
    **{kind: {} for kind in ("deepseek-v3", "deepseek-v3.2", "gpt-oss", "nemotron-3")},
    **{kind: {} for kind in ("mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")},
    **{kind: {} for kind in ("llama4", "kimi_k25")},
    "gemma3": {"sliding_window_pattern": 2},
    "gemma3-vision": {"vocab_size": 300},
    "deepseek-v2": {"rope_scaling": {"type": "yarn", "factor": 1.0}},
    "glm-5": {"moe_layer_freq": 1},
    "olmo3": {"rope_theta": 5e5},
    "exaone4": {"sliding_window_pattern": "LLLG"},
    "gpt2": {"n_ctx": 128},
    "minimax-m2": {"shared_intermediate_size": 0},
    **dict.fromkeys(("qwen3-next", "qwen3_5", "qwen3_5_moe"), EVERY_OTHER),
    **dict.fromkeys(("gemma4-text", "gemma4"), GLOBAL_HEADS),
    "gemma4-edge": {"global_head_dim": 32, "vocab_size": 300},
}


@cache
def module(name):
    if not (FOLDER / "ready").exists():
        unavailable("mlx-lm and Tinker's cookbook are not installed; `make test` installs them")
    sys.path += [str(FOLDER)] * (str(FOLDER) not in sys.path)
    import_module("mlx.core").disable_compile()  # which would call a C++ compiler
    sys.modules.setdefault("tinker", MagicMock())  # the service's client, which no merge needs
    return import_module(name)


def model_type_of(kind):
    return models.KINDS[kind][0] if kind in models.KINDS else kind.partition("-")[0]


def save_for_mlx(folder, kind):
    """In float32, and in the published form that mlx-lm takes."""
    if kind in UNTABLED:
        experts = models.EXPERTS if "moe" in kind else {"head_dim": 16}
        with patch.dict(models.KINDS, {kind: (kind, experts)}):
            models.save_tiny(folder, kind)
    else:
        deeper = {"num_hidden_layers": 4} if kind == "llama4" else {}  # the least that it runs
        families.save(folder, kind, **deeper)
    root = "transformer." * (kind == "gpt2")
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {name.removeprefix(root): t.float() for name, t in tensors.items()},
    )
    return readable(folder, dtype="float32", **MLX_KINDS[kind])


def readable(folder, **keys):
    """mlx-lm reads RoPE's settings where transformers 4 wrote them."""
    config = read_json(folder / "config.json")
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    rope |= {"truncate": True} if "truncate" in rope else {}  # it knows no other YaRN
    scaled = rope.get("rope_type", "default") != "default"
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text |= {"rope_scaling": rope if scaled else None} if "rope_type" in rope else {}
    text |= keys
    config |= keys
    if "tie_word_embeddings" in config:
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    edit_json(folder / "config.json", **config)
    return folder


def to_torch(array):
    return torch.from_numpy(np.array(array))


def mlx_load(folder):
    """The live model, in float32, and its config."""
    model, config = module("mlx_lm.utils").load_model(folder)
    model.set_dtype(module("mlx.core").float32)
    return model, config


def mlx_logits(model):
    return to_torch(model(module("mlx.core").array([TOKENS]))[0])


def mlx_convert(source, folder, *quantization, **more):
    """The steps of `mlx_lm.convert`, but for the tokenizer. `quantization` is a group and bits."""
    utils = module("mlx_lm.utils")
    config = read_json(source / "config.json")
    if config["model_type"] == "gpt_oss":  # it takes only experts that are in its own order
        source = _with_outputs_first(source, folder.with_name("turned"))
    model, config = utils.load_model(source)
    if quantization:
        model, config = utils.quantize_model(model, config, *quantization, **more)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    return folder


def _with_outputs_first(source, folder):
    def turn(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            tensors[f"{name}.weight"] = tensors.pop(name).mT.contiguous()

    edit_tensors(shutil.copytree(source, folder) / "model.safetensors", turn)
    return folder


def mlx_adapted(base, folder, kind="lora", layers=1, **parameters):
    """Saves an adapter as `mlx_lm.lora` does, with random values. Gives the live one's logits."""
    mx, tuner, trees = map(module, ("mlx.core", "mlx_lm.tuner.utils", "mlx.utils"))
    parameters = {"rank": 4, "scale": 2.5, "dropout": 0.0} | parameters
    model, _ = mlx_load(base)
    model.freeze()
    if kind == "full":
        for layer in model.layers[-layers:]:
            layer.unfreeze()
    else:
        tuner.linear_to_lora_layers(model, layers, parameters, use_dora=kind == "dora")
    mx.random.seed(0)
    trained = trees.tree_flatten(model.trainable_parameters())
    folder.mkdir()
    noisy = {name: value + 0.05 * mx.random.normal(value.shape) for name, value in trained}
    mx.save_safetensors(str(folder / "adapters.safetensors"), noisy)
    (config := folder / "adapter_config.json").write_text(json.dumps(_defaults()))
    own = {"fine_tune_type": kind, "lora_parameters": None if kind == "full" else parameters}
    edit_json(config, model=str(base), num_layers=layers, **own)
    return mlx_logits(tuner.load_adapters(mlx_load(base)[0], folder).eval())


def _defaults():
    return module("mlx_lm.lora").CONFIG_DEFAULTS
