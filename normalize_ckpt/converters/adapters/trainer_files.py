"""The files of adapters that PEFT did not save."""

import re
from pathlib import Path

from normalize_ckpt.converters.adapters.settings import AdapterSettings
from normalize_ckpt.converters.adapters.trainer_names import META_ORDER
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.mappings.files import ADAPTER_CONFIG, TRAINING, WEIGHTS
from normalize_ckpt.model import Model

PARAMS, TORCHTUNE, MLX = "params.json", "adapter_model.pt", "adapters.safetensors"
# Those of mistral-finetune, torchtune and MLX.
NAMES = re.compile(r"lora\.safetensors|adapter_(model|\d+)\.pt|(\d+_)?adapters\.safetensors")


def holds_only_adapters(folder: Path) -> bool:
    names = [f.name for f in folder.iterdir() if WEIGHTS.fullmatch(f.name)]
    names = [name for name in names if not TRAINING.fullmatch(name) and name[0] != "."]
    return bool(names) and all(map(NAMES.fullmatch, names))


def weights_in(folder: Path) -> Path | None:
    found = sorted(file for file in folder.iterdir() if NAMES.fullmatch(file.name))
    if len(found) > 1 and folder / MLX not in found:
        names = [file.name for file in found]
        message = f"{folder} holds {len(found)} adapters: {some(names, 8)}"
        fix = f"give the one that you mean, such as {found[-1]}"
        raise InputError(message, fix, "several-weight-sets", names)
    return found[-1] if found else None


def as_trained(path: Path, model: Model) -> Path:
    """torchtune's copy for PEFT has the rows of Q and K reordered, even where they need not be."""
    if META_ORDER.get(model.model_type) is not False or not (path / TORCHTUNE).exists():
        return path
    message = (
        f"read {TORCHTUNE}, since torchtune's export to PEFT reorders the rows of Q and K, which "
        f"is wrong for {model.model_type}"
    )
    model.log.note("adapter-renamed", message, [TORCHTUNE])
    return path / TORCHTUNE


def settings_in(folder: Path) -> AdapterSettings | None:
    """For a folder with no config of PEFT's. mistral-finetune gives the scale itself."""
    if any(folder.glob(f"*{MLX}")):
        message = f"{folder} has an MLX adapter but no {ADAPTER_CONFIG}, so its scale is unknown"
        fix = 'create it as in training, such as {"lora_parameters": {"rank": 8, "scale": 20.0}}'
        raise InputError(message, fix)
    lora = read_object(folder / PARAMS).get("lora") if (folder / PARAMS).exists() else None
    if not isinstance(lora, dict):
        return None
    rank, scaling = lora.get("rank"), lora.get("scaling")
    if type(rank) is not int or not isinstance(scaling, int | float) or not scaling:
        message = f"{folder / PARAMS}: lora.rank is {rank!r}, and lora.scaling is {scaling!r}"
        raise InputError(message, "set them to the numbers used in training")
    known = ("rank", "scaling", "enable", "dropout")
    others = {f"lora.{key}": value for key, value in lora.items() if key not in known}
    return AdapterSettings(folder / PARAMS, {"r": rank, "lora_alpha": rank * scaling} | others)
