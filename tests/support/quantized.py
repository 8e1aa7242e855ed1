"""Tiny Llamas whose projections hold random quantized payloads."""

import gguf
import numpy as np
import torch

from benchmarks.inputs import Size, q4_k_m
from tests.support.models import edit_json, edit_tensors, save_tiny


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def scales(*shape):
    return (torch.rand(shape) / 100 + 1e-3).half()


def gptq(weight, bits=4, group=32, shuffled=False):
    outputs, inputs = weight.shape
    order = torch.arange(inputs, dtype=torch.int32) // group
    return {
        "qweight": words(inputs * bits // 32, outputs),
        "qzeros": words(inputs // group, outputs * bits // 32),
        "scales": scales(inputs // group, outputs),
        "g_idx": order[torch.randperm(inputs)] if shuffled else order,
    }


def awq(weight, group=32):
    outputs, inputs = weight.shape
    return {
        "qweight": words(inputs, outputs // 8),
        "qzeros": words(inputs // group, outputs // 8),
        "scales": scales(inputs // group, outputs),
    }


def fp8(weight, block=(48, 80), name="weight_scale_inv"):
    tiles = [-(-size // side) for size, side in zip(weight.shape, block, strict=True)]
    codes = (weight.float() * 500).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales(*tiles).float(), "input_scale": torch.ones(())}


def save_quantized(folder, pack, settings, **changes):
    """Returns the parts of each quantized module."""
    layers = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            module = name.removesuffix(".weight")
            layers[module] = pack(tensors.pop(name))
            tensors |= {f"{module}.{part}": tensor for part, tensor in layers[module].items()}

    edit_tensors(save_tiny(folder, **changes) / "model.safetensors", quantize)
    edit_json(folder / "config.json", quantization_config=settings)
    return layers


def save_gguf(path, layers=2, vocabulary=300):
    q4_k_m(path, Size(256, 256, layers, 4, 2, vocabulary))
    return path


def rewrite_gguf(source, path, keys=None, tensors=None):
    """A key or tensor given as None is left out. A tensor is an array, or (bytes, type)."""
    reader, keys, tensors = gguf.GGUFReader(source), dict(keys or {}), dict(tensors or {})
    name = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(path, name)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in (*keys, "general.architecture"):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (
        {t.name: (t.data, t.tensor_type) for t in reader.tensors} | tensors
    ).items():
        if isinstance(tensor, np.ndarray):
            writer.add_tensor(name, tensor)
        elif tensor:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
