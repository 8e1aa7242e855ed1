"""Tiny checkpoints of any family in each format that has a table. Their payloads are random."""

import re

import torch

from tests.support import families
from tests.support.models import edit_json, edit_tensors, with_tokenizer
from tests.support.quantized import awq, gptq, scales, words
from tests.support.vlms import MROPE

# Wide enough that a half of each axis is whole groups and blocks.
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
SIZES |= {"num_key_value_heads": 4, "vocab_size": 320}
EXPERTS = {"moe_intermediate_size": 256}
LATENT = EXPERTS | {"q_lora_rank": 128, "kv_lora_rank": 128, "n_routed_experts": 4}
DELTA_NET = EXPERTS | {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
DELTA_NET |= {"shared_expert_intermediate_size": 512}
NEMOTRON = EXPERTS | {"mamba_num_heads": 8, "mamba_head_dim": 64, "ssm_state_size": 64}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 512}
GRANITE_4 = {"shared_intermediate_size": 512, "mamba_d_state": 128}


def wide_vlm(sections, rotated=1.0):
    rope = MROPE | {"mrope_section": sections, "partial_rotary_factor": rotated}
    return {"rope_parameters": rope, "tower": {"out_hidden_size": 256}}


CHANGES = {
    "qwen2-moe": EXPERTS | {"shared_expert_intermediate_size": 512},
    "qwen3-moe": EXPERTS,
    "qwen3-moe-sparse": EXPERTS,
    "deepseek-v2": LATENT,
    "deepseek-v2-lite": LATENT | {"q_lora_rank": None},
    "deepseek-v3": LATENT,
    **dict.fromkeys(("deepseek-v3.2", "glm-5"), LATENT | {"kv_lora_rank": 512}),
    **dict.fromkeys(("glm-4.7-flash", "kimi_k25"), LATENT),
    "glm-4.5": EXPERTS,
    **dict.fromkeys(("qwen3.5-text", "qwen3-next", "qwen3.5-moe-text"), DELTA_NET),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), DELTA_NET | wide_vlm([2, 3, 3], 0.25)),
    **dict.fromkeys(("nemotron-h", "nemotron-3"), NEMOTRON),
    **dict.fromkeys(("granite-4", "granite-4-dense"), GRANITE_4),
    "llama4": {"intermediate_size_mlp": 512},
    **dict.fromkeys(("gemma4", "gemma4-text"), EXPERTS | {"global_head_dim": 128}),
    "gemma4-edge": {"global_head_dim": 128, "hidden_size_per_layer_input": 128},
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), EXPERTS | wide_vlm([8, 12, 12])),
    "qwen2_5_vl": wide_vlm([8, 12, 12]),
}
LINEAR = (
    r"(?!.*(vis(ion|ual)|audio|router|weights_proj))"
    r"(?!.*norm).*\.layers\.\d+\..*(_proj\w*|\.w[123k]|\.wq_b|\.dense\w*|_key_value|mlp\.\w+_linear)\.weight"
)
EXEMPT = r"(.*lm_head|.*mlp\.gate|.*(vision|visual|audio|projector).*)\.weight"


def tiled(codes, block, name="weight_scale", static=False, dtype=torch.float32, scalar=()):
    """`block` has None for a side that is the whole matrix."""

    def pack(weight):
        tiles = [-(-size // (side or size)) for size, side in zip(weight.shape, block, strict=True)]
        parts = {
            "weight": (weight.float() * 300).clamp(-127, 127).to(codes),
            name: (torch.rand(tiles if any(block) else scalar) / 100 + 1e-3).to(dtype),
        }
        # Projections that are fused see the same inputs.
        return parts | ({"input_scale": torch.full(scalar, 7 / weight.shape[1])} if static else {})

    return pack


def packed(bits, group, zeros=False):
    def pack(weight):
        outputs, inputs = weight.shape
        groups = inputs // (group or inputs)
        return {
            "weight_packed": words(outputs, inputs * bits // 32),
            "weight_scale": scales(outputs, groups).bfloat16(),
            "weight_shape": torch.tensor(weight.shape),
        } | ({"weight_zero_point": words(outputs * bits // 32, groups)} if zeros else {})

    return pack


def gptq_form(bits, group):
    settings = {"bits": bits, "group_size": group or -1, "sym": True, "desc_act": False}
    return lambda w: gptq(w, bits, group or w.shape[1]), {"quant_method": "gptq"} | settings


def fp8_form(activations, block=None):
    settings = {"quant_method": "fp8", "activation_scheme": activations}
    if block:
        return tiled(E4M3, block, "weight_scale_inv"), settings | {"weight_block_size": block}
    return tiled(E4M3, (None, None), static=activations == "static"), settings


def compressed(form, kind, bits, strategy, inputs=None, **more):
    def arguments(**fields):
        return {"type": kind, "num_bits": bits, "symmetric": True, "dynamic": False} | fields

    group = {"targets": ["Linear"], "weights": arguments(strategy=strategy, **more)}
    group["input_activations"] = inputs and arguments(**inputs)
    return {
        "quant_method": "compressed-tensors",
        "format": f"{form}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [
            "lm_head",
            "re:.*gate$",
            "re:.*vis(ion|ual).*",
            "re:.*projector.*",
            "re:.*audio.*",
        ],
    }


E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
TOKEN, STATIC = {"strategy": "token", "dynamic": True}, {"strategy": "tensor"}
GROUPS = {"strategy": "group", "group_size": 128, "dynamic": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
FORMS = {
    "gptq": gptq_form(4, 64),
    "gptq-8": gptq_form(8, 128),
    "gptq-channel": gptq_form(4, None),
    "awq": (lambda weight: awq(weight, 64), AWQ),
    "fp8-static": fp8_form("static"),
    "fp8-dynamic": fp8_form("dynamic"),
    "fp8-block": fp8_form("dynamic", [128, 128]),
    "w4a16": (packed(4, 64), compressed("pack", "int", 4, "group", group_size=64)),
    "w4a16-zeros": (
        packed(4, 64, zeros=True),
        compressed("pack", "int", 4, "group", group_size=64, symmetric=False),
    ),
    "w8a16": (packed(8, None), compressed("pack", "int", 8, "channel")),
    "ct-fp8-channel": (
        tiled(E4M3, (1, None), dtype=BF16),
        compressed("float", "float", 8, "channel", TOKEN),
    ),
    "ct-fp8-tensor": (
        tiled(E4M3, (None, None), static=True, dtype=BF16, scalar=(1,)),
        compressed("float", "float", 8, "tensor", STATIC),
    ),
    "ct-fp8-block": (
        tiled(E4M3, (128, 128), dtype=BF16),
        compressed("float", "float", 8, "block", GROUPS, block_structure=[128, 128]),
    ),
    "w8a8": (
        tiled(torch.int8, (1, None), dtype=BF16),
        compressed("int", "int", 8, "channel", TOKEN),
    ),
    "w8a8-static": (
        tiled(torch.int8, (1, None), static=True, dtype=BF16, scalar=(1,)),
        compressed("int", "int", 8, "channel", STATIC),
    ),
}


def save_plain(folder, kind, **changes):
    return with_tokenizer(families.save(folder, kind, **SIZES | CHANGES.get(kind, {}) | changes))


def quantize(folder, form, plain="$^", apart=False, **settings):
    """In place: the projections of the language model, but for those that match `plain`.

    Stacked experts can be taken `apart` first, as llm-compressor does. FP8 blocks do without.
    """
    pack, usual = FORMS[form] if isinstance(form, str) else form
    torch.manual_seed(0)
    exempt = {}

    def edit(tensors):
        if apart:
            _unstack(tensors)
        for name in [n for n in tensors if re.search(r"experts\.(gate_up|down)_proj$", n)]:
            if form == "fp8-block":
                each = list(map(pack, tensors[name]))
                for part in each[0]:
                    tensors[name + part.removeprefix("weight")] = torch.stack(
                        [e[part] for e in each]
                    )
        for name in [n for n in tensors if re.fullmatch(LINEAR, n) and not re.search(plain, n)]:
            parts = pack(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + part: t for part, t in parts.items()}
        if usual["quant_method"] == "fp8":  # as Qwen lists its routers, and all do their towers
            names = (n for n, t in tensors.items() if t.dim() == 2 and re.fullmatch(EXEMPT, n))
            exempt["modules_to_not_convert"] = [name.removesuffix(".weight") for name in names]

    edit_tensors(folder / "model.safetensors", edit)
    edit_json(folder / "config.json", quantization_config=usual | exempt | settings)
    return folder


def _unstack(tensors):
    for name in [name for name in tensors if name.endswith(".experts.gate_up_proj")]:
        block = name.removesuffix("gate_up_proj")
        both, down = tensors.pop(name), tensors.pop(block + "down_proj")
        if both.shape[2] != SIZES["hidden_size"]:
            both, down = both.mT, down.mT
        for part, stack in zip(("gate", "up", "down"), (*both.chunk(2, 1), down), strict=True):
            tensors |= {
                f"{block}{i}.{part}_proj.weight": t.contiguous() for i, t in enumerate(stack)
            }
