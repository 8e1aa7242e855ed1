"""Adapters as other trainers save them, against the live PEFT adapter that they are made from."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from normalize_ckpt import check
from tests.support.adapters import CONFIG, WEIGHTS, adapted, lora, merges_to
from tests.support.consolidated import SPELLINGS
from tests.support.models import edit_json, edit_tensors, load, logits, save_tiny, with_tokenizer

TORCHTUNE = {
    "^model.": "", "lm_head": "output", "self_attn": "attn", "o_proj": "output_proj",
    "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "lora_A": "lora_a", "lora_B": "lora_b",
    "lora_magnitude_vector": "magnitude",
}  # fmt: skip


def respelled(adapter, spellings, paired=True):
    """Takes the tensors out of the folder. `paired` rows of Q and K are in Meta's order."""
    tensors = {}
    for name, tensor in load_file(adapter / WEIGHTS).items():
        if paired and re.search("[qk]_proj.lora_(B|magnitude)", name):
            tensor = tensor.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        name = name.removeprefix("base_model.model.")
        for pattern, spelling in spellings.items():
            name = re.sub(pattern, spelling, name)
        tensors[name] = tensor.clone()
    (adapter / WEIGHTS).unlink()
    return tensors


def test_mistral_finetune(base, tmp_path, out, refused):
    expected = logits(adapted(load(base), adapter := tmp_path / "adapter"))
    save_file(respelled(adapter, SPELLINGS), file := adapter / "lora.safetensors")
    (adapter / CONFIG).unlink()
    (adapter / "tekken.json").write_text("{}")
    settings = {"enable": True, "rank": 4, "dropout": 0.0, "scaling": 1.5}
    (adapter / "params.json").write_text(json.dumps({"dim": 128, "lora": settings}))
    refused(adapter, "--base")
    refused(adapter, "layers.2", base=save_tiny(tmp_path / "deeper", num_hidden_layers=3))
    assert "adapter-renamed" in merges_to(expected, adapter, out, base=with_tokenizer(base))
    assert (out / "tokenizer.json").exists()
    merges_to(expected, base, out, lora=[file])
    assert "--no-merge" in check(adapter, base=base).findings[0].command


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("llama", "adapter_model.pt", {"target_modules": ["q_proj", "k_proj", "lm_head"]}),
        ("llama", "adapter_0.pt", {"use_dora": True}),
        ("qwen2", "adapter_model.pt", {}),
    ],
)
def test_torchtune(tmp_path, out, kind, file, settings):
    base, adapter = save_tiny(tmp_path / "base", kind), tmp_path / "adapter"
    live = adapted(load(base), adapter, lora(**settings), save_embedding_layers=False)
    exported = load_file(adapter / WEIGHTS)
    exported = {name: tensor.flip(0) for name, tensor in exported.items()}
    torch.save(respelled(adapter, TORCHTUNE, paired=kind == "llama"), adapter / file)
    if kind == "qwen2":  # its export to PEFT has rows in another order
        save_file(exported, adapter / WEIGHTS)
    (adapter / CONFIG).write_text(json.dumps({"r": 4, "lora_alpha": 6, "peft_type": "LORA"}))
    merges_to(logits(live), adapter, out, base=base)


def test_an_order_of_rows_that_is_not_known(adapter, tmp_path, refused):
    torch.save(respelled(adapter, TORCHTUNE), adapter / "adapter_0.pt")
    refused(adapter, "order of the Q and K rows", base=save_tiny(tmp_path / "other", "granite"))
    (adapter / "adapter_1.pt").touch()
    refused(adapter, "2 adapters")


@pytest.mark.parametrize(
    ("prefix", "code"),
    [
        ("base_model.model.base_model.model.", "adapter-renamed"),
        ("pretrained_model.base_model.model.", "adapter-renamed"),
        ("policy.base_model.model.", "adapter-prefix-removed"),
        ("base_model.model.net.llm.", "adapter-prefix-removed"),
    ],
)
def test_prefixes(base, tmp_path, out, prefix, code):
    key = "model.layers.0.mlp.up_proj"
    settings = lora(modules_to_save=["norm"], alpha_pattern={f"^{key}": 30})
    expected = logits(adapted(load(base), adapter := tmp_path / "adapter", settings))
    edit_tensors(
        adapter / WEIGHTS,
        lambda tensors: {n.replace("base_model.model.", prefix): t for n, t in tensors.items()},
    )
    edit_json(adapter / CONFIG, alpha_pattern={prefix.removeprefix("base_model.model.") + key: 30})
    assert code in merges_to(expected, adapter, out)
