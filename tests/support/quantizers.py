"""Tiny checkpoints made by the real quantizers, and the check that all decoders' tests share."""

from unittest.mock import patch

import torch
import transformers

from normalize_ckpt import convert
from normalize_ckpt.compute.bands import computed
from normalize_ckpt.kernels.cpu import Cpu
from tests.support import ROOT
from tests.support.bands import assert_same_bits
from tests.support.models import load, read_json, save_tiny, tensors_in, tiny


def assert_decodes(source, out, expected, dtype="float32"):
    """Bit for bit, whole and in small bands. transformers must then find all that it needs."""
    assert expected
    for nbytes in (Cpu.band_bytes, 5000):
        folder = out / str(nbytes)
        with patch.object(Cpu, "band_bytes", nbytes), patch.object(computed, "PANEL_BYTES", nbytes):
            report = convert(source, folder, dequantize=True, dtype=dtype)
        ours = tensors_in(folder)
        for name, weight in expected.items():
            assert_same_bits(ours[name], weight.detach())
    assert "quantization_config" not in read_json(folder / "config.json")
    load(folder)
    return report


def save_bnb(folder, kind="llama", changes=None, **settings):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit="load_in_8bit" not in settings, **settings
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_tiny(folder.with_name("plain"), kind, **changes or {}),
        quantization_config=config,
        device_map="cpu",
        dtype="float32",
    )
    for module in model.modules():  # on such a processor it would multiply in bfloat16
        module.support_avx512bf16_for_cpu = False
    model.save_pretrained(folder)
    return model


def save_auto_round(folder, model, form, **settings):
    """Rounds to nearest, which needs no data. Returns the weights as auto-round rounded them."""
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained(ROOT / "samples/models/tiny-llama")
    model.save_pretrained(folder.with_name("plain"))
    quantizer = AutoRound(
        load(folder.with_name("plain")),
        tokenizer,
        iters=0,
        disable_opt_rtn=True,
        amp=False,  # or it would work in bfloat16, on the processors that have it
        device_map="cpu",
        **({"bits": 4, "group_size": 32} | settings),
    )
    rounded = {name: w.clone() for name, w in quantizer.quantize()[0].state_dict().items()}
    quantizer.save_quantized(str(folder), format=form)
    return rounded


def save_compressed(folder, *schemes, dtype=torch.float32, **changes):
    """Each scheme is a preset's name, or the fields of one. Returns the library's own decoding."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct

    model = tiny(dtype=dtype, num_hidden_layers=1, **changes)
    groups = {
        f"group_{i}": ct.preset_name_to_scheme(scheme, ["Linear"])
        if isinstance(scheme, str)
        else ct.QuantizationScheme(**{"targets": ["Linear"]} | scheme)
        for i, scheme in enumerate(schemes)
    }
    config = ct.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    ct.apply_quantization_config(model, config, show_progress=False)
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in layers.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight for name, module in layers.items()}


@torch.no_grad()
def _calibrate(module):
    """From each tile's extremes, as llm-compressor's plainest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, args = module.weight, module.quantization_scheme.weights
    by_row = (1, args.group_size or weight.shape[1])
    block = weight.shape if args.strategy == "tensor" else args.block_structure or by_row
    low, high = (
        sign * torch.max_pool2d(sign * weight[None], tuple(block), ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    second = None
    for name, parameter in module.named_parameters():
        if name.startswith(("input_", "output_")):  # the library leaves these uninitialized
            parameter.fill_(0.5 if name.endswith("scale") else 0)
    if hasattr(module, "weight_global_scale"):
        second = module.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
    found = calculate_qparams(low, high, args, second)
    for parameter, values in zip(
        (module.weight_scale, module.weight_zero_point), found, strict=True
    ):
        parameter.copy_(values.reshape(parameter.shape))
