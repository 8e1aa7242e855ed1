"""Tinker's adapters, judged by its cookbook's merge. The service itself cannot be run."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from normalize_ckpt import convert
from tests.support import families, writers
from tests.support.adapters import CONFIG, WEIGHTS, merges_to
from tests.support.findings import refusal
from tests.support.models import (
    edit_tensors,
    load,
    logits,
    read_json,
    tensors_in,
    with_tokenizer,
)

RANK = 4
RESPELLED = {
    r"^(model\.language_model|language_model\.model|backbone)\.": "model.",
    r".*lm_head": "model.unembed_tokens",
}
LINEAR = re.compile(r"model\.(unembed_tokens|layers\..*(?<!kv_b)_proj(_z|_qkv|_with_mqa)?)\.weight")
# The projections that Tinker trains in the place of a fused one, and their rows.
APART = {
    "in_proj_qkv": {"in_proj_q": 64, "in_proj_k": 64, "in_proj_v": 192},
    "in_proj": {"gate_proj": 256, "x_proj": 256},
}
slow = pytest.mark.slow


def shapes_of(base, kind):
    """Of each module's A and B. The experts share the factor on the hidden side."""
    config, shapes = read_json(base / "config.json"), {}
    text = config.get("text_config", config)
    hidden, width = text["hidden_size"], text.get("moe_intermediate_size") or 0
    width = width or text["intermediate_size"]
    count = text.get("n_routed_experts") or text.get("num_local_experts") or text.get("num_experts")
    for name, tensor in tensors_in(base).items():
        for pattern, spelling in RESPELLED.items():
            name = re.sub(pattern, spelling, name)
        name = name.replace(".self_attn.", ".attn.") if kind == "gpt-oss" else name
        block, is_expert, _ = name.partition(".experts.")
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        if is_expert:
            into = (1, RANK, hidden), (count, width, RANK)
            shapes[f"{block}.experts.w1"] = into
            shapes[f"{block}.experts.w2"] = (count, RANK, width), (1, hidden, RANK)
            shapes[f"{block}.experts.w3"] = ((0,), (0,)) if "nemotron" in kind else into
        elif LINEAR.fullmatch(name):
            for own, rows in APART.get(leaf, {leaf: len(tensor)}).items():
                shapes[f"{parent}.{own}"] = (RANK, tensor.shape[1]), (rows, RANK)
    shapes["model.unembed_tokens"] = (RANK, hidden), (text["vocab_size"], RANK)
    return shapes


def save_adapter(folder, shapes):
    folder.mkdir()
    torch.manual_seed(0)
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": 0.05 * torch.randn(shape)
        for name, pair in shapes.items()
        for side, shape in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / WEIGHTS)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": 10, "target_modules": "all-linear"}
    (folder / CONFIG).write_text(json.dumps(settings | {"base_model_name_or_path": None}))
    return folder


def by_the_cookbook(base, adapter, out):
    paths = {"base_model": base, "adapter_path": adapter, "output_path": out}
    writers.module("tinker_cookbook.weights").build_hf_model(
        **{k: str(v) for k, v in paths.items()}
    )
    return out


def save_base(folder, kind):
    """In float32, so that rounding hides nothing."""
    file = with_tokenizer(families.save(folder, kind)) / "model.safetensors"
    edit_tensors(file, lambda tensors: {name: t.float() for name, t in tensors.items()})
    return folder


@pytest.mark.parametrize(
    "kind",
    [
        *("qwen3-moe", "gpt-oss", "qwen3_5_moe", "nemotron-3"),
        *(
            pytest.param(kind, marks=slow)
            for kind in ("llama", "qwen3", "deepseek-v3", "qwen3_5", "qwen3_vl_moe", "kimi_k25")
        ),
    ],
)
def test_a_merge_is_the_cookbooks(kind, tmp_path, out):
    base = save_base(tmp_path / "base", kind)
    adapter = save_adapter(tmp_path / "adapter", shapes_of(base, kind))
    theirs = tensors_in(by_the_cookbook(base, adapter, tmp_path / "theirs"))
    convert(adapter, out, base=base, dtype="float32")
    torch.testing.assert_close(tensors_in(out), theirs, rtol=0, atol=1e-6)
    changed = [name for name, t in tensors_in(base).items() if not torch.equal(t, theirs[name])]
    assert len(changed) >= 10


def test_a_tied_head_is_changed_alone(tmp_path, out):
    """The cookbook changes the embedding too."""
    base = save_base(tmp_path / "base", "qwen3-tied")
    adapter = save_adapter(tmp_path / "adapter", shapes_of(base, "qwen3-tied"))
    theirs = tensors_in(by_the_cookbook(base, adapter, tmp_path / "theirs"))
    convert(adapter, out, base=base, dtype="float32")
    embedding = "model.embed_tokens.weight"
    expected = {"lm_head.weight": theirs[embedding], embedding: tensors_in(base)[embedding]}
    torch.testing.assert_close(tensors_in(out), theirs | expected, rtol=0, atol=1e-6)
    assert read_json(out / "config.json")["tie_word_embeddings"] is False


def test_vllm_serves_the_cleaned_adapter(tmp_path, repaired, verdict):
    base = save_base(tmp_path / "base", "qwen3")
    adapter = save_adapter(tmp_path / "adapter", shapes_of(base, "qwen3"))
    expected = logits(load(by_the_cookbook(base, adapter, tmp_path / "theirs")))
    clean = repaired(adapter, "lora-unreadable", base=base)
    assert verdict(base, expected, adapter=clean) == "serves"


def test_cleaned_factors_of_experts_make_the_same_change(tmp_path, out):
    base = save_base(tmp_path / "base", "qwen3-moe")
    adapter = save_adapter(tmp_path / "adapter", shapes_of(base, "qwen3-moe"))
    expected = logits(load(by_the_cookbook(base, adapter, tmp_path / "theirs")))
    convert(adapter, clean := tmp_path / "clean", base=base, no_merge=True)
    merges_to(expected, clean, out, base=base)


@pytest.mark.parametrize(
    ("kind", "module", "pair"),
    [
        ("qwen3-moe", "mlp.experts.w1", ((1, RANK, 128), (3, 48, RANK))),
        ("qwen3-moe", "mlp.experts.w1", ((1, RANK, 128), (5, 48, RANK))),
        ("qwen3-moe", "mlp.experts.w1", ((2, RANK, 128), (4, 48, RANK))),
        ("qwen3-moe", "mlp.experts.w1", ((1, RANK, 128), (4, 40, RANK))),
        ("qwen3-moe", "mlp.experts.w1", ((RANK, 128), (48, RANK))),
        ("gpt-oss", "mlp.experts.w3", ((1, RANK, 128), (4, 64, RANK))),
        ("qwen3.5-text", "linear_attn.in_proj_k", ((RANK, 128), (64, RANK))),
    ],
)
def test_factors_that_do_not_fit_are_refused(family, tmp_path, out, kind, module, pair):
    adapter = save_adapter(tmp_path / "adapter", {f"model.layers.0.{module}": pair})
    assert refusal(adapter, out, base=family(kind))[0] == "adapter-unusable"
