"""Benchmark inputs: Llamas of seeded noise, adapters for them, and quantized forms.

Usage: python -m benchmarks.inputs FOLDER SIZE NAME...
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.safetensors import header_bytes
from normalize_ckpt.layout import Slot
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.model import Model

POOL = np.random.default_rng(0).uniform(-0.04, 0.04, 1 << 22).astype(np.float32)
NOISE = {
    DType.F32: POOL.tobytes(),
    DType.F16: (POOL / 8).astype(np.float16).tobytes(),
    DType.BF16: (POOL.view(np.uint32) >> 16).astype(np.uint16).tobytes(),
    **dict.fromkeys((DType.I32, DType.U8), np.random.default_rng(1).bytes(1 << 24)),
}


class Size(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int = 32008  # not a multiple of 64, so rank files need padding


SIZES = {
    "1.1B": Size(2048, 5632, 22, 32, 4),  # TinyLlama's
    "4B": Size(2048, 5632, 88, 32, 4),
    "11B": Size(4096, 14336, 49, 32, 8),
}


def config_of(size):
    return size._asdict() | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }


def rows_of(size):
    return list(architecture_of(Model(Path(), config_of(size), {})).rows())


def slots_of(config):
    rows = architecture_of(Model(Path(), config, {})).rows()
    return {row.name: Slot(DType.BF16, row.shape) for row in rows}


def projections(size):
    return {r.name.removesuffix(".weight"): r.shape for r in rows_of(size) if "_proj" in r.name}


def save(folder, names, settings, slots, sparse=False):
    folder.mkdir()
    (folder / names[0]).write_text(json.dumps(settings))
    with (folder / names[1]).open("wb") as file:
        file.write(header_bytes(slots))
        if sparse:
            file.truncate(file.tell() + sum(slot.nbytes for slot in slots.values()))
            return
        for slot in slots.values():
            noise = memoryview(slot.constant or NOISE[slot.dtype])
            file.writelines(noise[:left] for left in range(slot.nbytes, 0, -len(noise)))


def base(folder, size, sparse=False):
    config = config_of(size)
    save(folder, ("config.json", "model.safetensors"), config, slots_of(config), sparse)


def quantized(folder, size, settings, parts):
    """`parts` gives the slots of a projection with so many outputs and inputs."""
    slots = {r.name: Slot(DType.BF16, r.shape) for r in rows_of(size) if "_proj" not in r.name}
    for name, shape in projections(size).items():
        slots |= {f"{name}.{part}": slot for part, slot in parts(*shape).items()}
    config = config_of(size) | {"quantization_config": settings}
    save(folder, ("config.json", "model.safetensors"), config, slots)


def gptq_parts(outputs, inputs):
    return {
        "qweight": Slot(DType.I32, (inputs // 8, outputs)),
        "qzeros": Slot(DType.I32, (inputs // 128, outputs // 8)),
        "scales": Slot(DType.F16, (inputs // 128, outputs)),
        "g_idx": holding(DType.I32, np.arange(inputs, dtype=np.int32) // 128),
    }


def act_order_parts(outputs, inputs):
    order = np.random.default_rng(0).permutation(np.arange(inputs, dtype=np.int32) // 128)
    return gptq_parts(outputs, inputs) | {"g_idx": holding(DType.I32, order)}


def awq_parts(outputs, inputs):
    parts = gptq_parts(outputs, inputs) | {"qweight": Slot(DType.I32, (inputs, outputs // 8))}
    del parts["g_idx"]
    return parts


def nf4_parts(outputs, inputs):
    """With double quantization, as QLoRA has it."""
    blocks, sizes = outputs * inputs // 64, {"blocksize": 64, "nested_blocksize": 256}
    state = json.dumps({"shape": [outputs, inputs], "nested_offset": 0.05} | sizes).encode()
    return {
        "weight": Slot(DType.U8, (blocks * 32, 1)),
        "weight.quant_map": Slot(DType.F32, (16,)),
        "weight.absmax": Slot(DType.U8, (blocks,)),
        "weight.nested_quant_map": Slot(DType.F32, (256,)),
        "weight.nested_absmax": Slot(DType.F32, (blocks // 256,)),
        "weight.quant_state.bitsandbytes__nf4": holding(DType.U8, np.frombuffer(state, np.uint8)),
    }


def holding(dtype, values):
    return Slot(dtype, values.shape, constant=values.tobytes())


def adapter(folder, size, rank, dora=False):
    slots = {}
    for name, (outputs, inputs) in projections(size).items():
        shapes = {"A.weight": (rank, inputs), "B.weight": (outputs, rank)}
        for suffix, shape in (shapes | ({"magnitude_vector": (outputs,)} if dora else {})).items():
            slots[f"base_model.model.{name}.lora_{suffix}"] = Slot(DType.F32, shape)
    settings = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": 2 * rank,
        "use_dora": dora,
        "target_modules": sorted({name.rpartition(".")[2] for name in projections(size)}),
    }
    save(folder, ("adapter_config.json", "adapter_model.safetensors"), settings, slots)


def q4_k_m(path, size):
    """Q6_K where llama.cpp's mix has it: the head, and half of the V and down projections."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_block_count(size.num_hidden_layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(size.hidden_size)
    writer.add_feed_forward_length(size.intermediate_size)
    writer.add_head_count(size.num_attention_heads)
    writer.add_head_count_kv(size.num_key_value_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"\u2581{i:x}" for i in range(size.vocab_size - len(special))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(special + words)
    writer.add_token_scores([-float(i) for i in range(size.vocab_size)])
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(words))
    for _, name, _, shape, *_ in rows_of(size):
        if len(shape) == 1:
            writer.add_tensor(name, np.ones(shape, np.float32))
            continue
        _, layer, *rest = name.split(".")
        finer = name == "output.weight" or (
            rest[:1] in (["attn_v"], ["ffn_down"]) and int(layer) % 2
        )
        kind = gguf.GGMLQuantizationType["Q6_K" if finer else "Q4_K"]
        nbytes = gguf.GGML_QUANT_SIZES[kind][1]
        blocks = np.frombuffer(bytearray(rng.bytes(np.prod(shape) // 256 * nbytes)), np.float16)
        scales = blocks.reshape(-1, nbytes // 2)[:, slice(-1, None) if finer else slice(2)]
        scales[:] = rng.uniform(2e-5, 1e-4, scales.shape)
        writer.add_tensor(name, blocks.view(np.uint8).reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MAKERS = {
    "base": base,
    "sparse": partial(base, sparse=True),
    "gptq": partial(quantized, settings=GPTQ, parts=gptq_parts),
    "act-order": partial(quantized, settings=GPTQ | {"desc_act": True}, parts=act_order_parts),
    "awq": partial(quantized, settings=GPTQ | {"quant_method": "awq"}, parts=awq_parts),
    "nf4": partial(quantized, settings={"quant_method": "bitsandbytes"}, parts=nf4_parts),
    "lora16": partial(adapter, rank=16),
    "lora256": partial(adapter, rank=256),
    "dora16": partial(adapter, rank=16, dora=True),
    "q4_k_m.gguf": q4_k_m,
}

if __name__ == "__main__":
    folder, size, *names = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        MAKERS[name](Path(folder, name), SIZES[size])
