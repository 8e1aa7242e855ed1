"""mlx-lm and Tinker's cookbook, which write the sources or judge what is made of them."""

import json
import sys
from functools import cache
from importlib import import_module

import numpy as np
import torch

from tests.support import ROOT, unavailable
from tests.support.models import TOKENS, edit_json

FOLDER = ROOT / ".tools" / "writers"


@cache
def module(name):
    if not (FOLDER / "ready").exists():
        unavailable("mlx-lm and Tinker's cookbook are not installed; `make test` installs them")
    sys.path += [str(FOLDER)] * (str(FOLDER) not in sys.path)
    import_module("mlx.core").disable_compile()  # which would call a C++ compiler
    return import_module(name)


def mlx_load(folder):
    """The live model, in float32, and its config."""
    model, config = module("mlx_lm.utils").load_model(folder)
    model.set_dtype(module("mlx.core").float32)
    return model, config


def mlx_logits(model):
    return torch.from_numpy(np.array(model(module("mlx.core").array([TOKENS]))[0]))


def mlx_convert(source, folder, *quantization, **more):
    """The steps of `mlx_lm.convert`, but for the tokenizer. `quantization` is a group and bits."""
    utils = module("mlx_lm.utils")
    model, config = utils.load_model(source)
    if quantization:
        model, config = utils.quantize_model(model, config, *quantization, **more)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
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
