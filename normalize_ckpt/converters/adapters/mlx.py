"""mlx-lm's adapters: LoRA, DoRA, or the whole weights of the layers that were trained."""

from pathlib import Path

from normalize_ckpt.converters.adapters.adapter import Adapter
from normalize_ckpt.converters.adapters.settings import AdapterSettings
from normalize_ckpt.converters.adapters.targets import Targets
from normalize_ckpt.converters.trainers import mlx
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import shown
from normalize_ckpt.mappings.names import LAYER_NUMBER, embedding_of
from normalize_ckpt.model import Config, Model
from normalize_ckpt.tensors import Tensor, transposed

SETTINGS = {"lora_parameters", "fine_tune_type"}
KINDS = ("lora", "dora", "full")
PARAMETERS = ("rank", "scale", "dropout", "keys", "alpha")
ROLES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
AS_TRAINED = "set it to the value used in training"


def settings_of(path: Path, fields: Config) -> AdapterSettings:
    """The file has every option of the run, but mlx-lm applies an adapter by only these."""
    kind = fields.get("fine_tune_type", "dora" if fields.get("use_dora") else "lora")
    if kind not in KINDS:
        raise InputError(f"{path}: MLX's fine_tune_type is {shown(kind)}", AS_TRAINED)
    own = {"base_model_name_or_path": fields.get("model"), "use_dora": kind == "dora"}
    if kind == "full":
        return AdapterSettings(path, own, "MLX")
    lora = given if isinstance(given := fields.get("lora_parameters"), dict) else {}
    rank, scale = lora.get("rank"), lora.get("scale")
    if (
        type(rank) is not int
        or not isinstance(scale, int | float)
        or not 0 < abs(scale * rank) < 1e38
    ):
        message = f"{path}: MLX's lora_parameters have rank {shown(rank)} and scale {shown(scale)}"
        raise InputError(message, "set them to the numbers used in training")
    if lora.get("alpha", rank) != rank and "fine_tune_type" not in fields:
        raise InputError(
            f"{path} has an alpha: mlx-lm 0.14.1 and older multiply the scale by alpha / rank, "
            "and newer releases do not",
            "remove alpha, and for an older release multiply the scale so yourself",
        )
    others = {f"lora_parameters.{key}": v for key, v in lora.items() if key not in PARAMETERS}
    settings = AdapterSettings(path, own | {"r": rank, "lora_alpha": rank * scale} | others, "MLX")
    if not lora.get("keys"):
        settings.last_layers = fields.get("num_layers", fields.get("lora_layers"))
    return settings


def is_own(adapter: Adapter, model: Model) -> bool:
    named = any(key.endswith((".lora_a", ".lora_b")) for key in adapter.keys)
    if (
        named or adapter.path.name.endswith("adapters.safetensors")
    ) and not adapter.settings.trainer:
        message = (
            f"{adapter.path} is an MLX adapter, but {adapter.settings.path} has no lora_parameters"
        )
        raise InputError(message, "use the config that mlx-lm saved with it")
    return bool(adapter.settings.trainer)


def as_peft(adapter: Adapter, model: Model, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Factors are the transposes of PEFT's, but for those of experts and of an embedding."""
    if not mlx.is_known(model):
        fix = "merge it with `mlx_lm.fuse --dequantize`, and compare that model with the base"
        mlx.refuse_unknown(model, adapter.path, "an MLX adapter", fix, ())
    _require_last_layers(adapter, model)
    targets, result, whole = Targets(model, adapter), dict[str, Tensor](), {}
    embedding = embedding_of(model)
    for key, tensor in tensors.items():
        module, _, role = key.rpartition(".")
        if role not in ROLES:
            whole[key] = tensor
            continue
        modules = [mlx.plain_name(module)]
        if embedding and targets.find(f"{modules[0]}.weight") == embedding:
            role = {"lora_a": "lora_b", "lora_b": "lora_a"}.get(role, role)
            if model.tie and model.tie.certain:  # it runs the adapted embedding as the head
                modules.append(model.tie.head.removesuffix(".weight"))
        elif len(tensor.shape) == 2:
            tensor = transposed(tensor)
        result |= {f"{name}.{ROLES[role]}": tensor for name in modules}
    return result | (mlx.restored(model, whole) if whole and mlx.is_known(model) else whole)


def _require_last_layers(adapter: Adapter, model: Model) -> None:
    """An adapter for a shallower model of the same width fits in every other way."""
    count, depth = adapter.settings.last_layers, model.text_config.get("num_hidden_layers")
    layers = [int(match[1]) for key in adapter.keys if (match := LAYER_NUMBER.search(key))]
    if type(count) is int and type(depth) is int and layers and min(layers) < depth - count < depth:
        why = (
            f"it is for the last {count} layers, but has layer {min(layers)} of the base's {depth}"
        )
        raise Targets(model, adapter).refusal(why)
