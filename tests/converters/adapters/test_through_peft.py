"""Adapters that PEFT merges for us."""

import peft
import pytest

from normalize_ckpt import EnvironmentFailure, convert, extras
from tests.support.adapters import LINEAR, adapted
from tests.support.models import TOKENS, distance, edit_json, edit_tensors, load, logits, save_tiny

KINDS = {
    "IA3": ("llama-biased", peft.IA3Config, {"feedforward_modules": ["down_proj"]}),
    "IA3 on Conv1D": (
        "gpt2",
        peft.IA3Config,
        {"target_modules": ["c_attn", "c_proj"], "feedforward_modules": ["c_proj"]},
    ),
    "LoHa": (
        "llama",
        peft.LoHaConfig,
        {"r": 4, "alpha": 9, "rank_pattern": {"layers.1.mlp.up_proj": 2}},
    ),
    "LoKr": ("qwen2", peft.LoKrConfig, {"r": 2, "alpha": 5, "modules_to_save": ["lm_head"]}),
    "OFT": ("llama-biased", peft.OFTConfig, {"oft_block_size": 16}),
}


def prepare(tmp_path, name):
    kind, config, settings = KINDS[name]
    model = load(save_tiny(tmp_path / "base", kind))
    before = logits(model)
    live = adapted(model, tmp_path / "adapter", config(**({"target_modules": LINEAR} | settings)))
    assert distance(logits(live), before) > 1e-3
    return tmp_path / "adapter", logits(live)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.one_in(2)
def test_the_merge_answers_as_the_live_adapter_does(vllm, tmp_path, out, name):
    adapter, expected = prepare(tmp_path, name)
    assert convert(adapter, tmp_path / "hf", dtype="float32").merge.relative_change > 0
    assert distance(logits(load(tmp_path / "hf")), expected) < 1e-4
    convert(adapter, out, dtype="float32", tp=2, max_shard_size="200kB")
    if KINDS[name][0] != "gpt2":
        assert distance(vllm.serve(out, tmp_path / "hf", TOKENS), expected) < 1e-4


def test_refusals(tmp_path, refused, monkeypatch):
    adapter, _ = prepare(tmp_path, "LoHa")
    refused(tmp_path / "base", "only LoRA can be weighted", lora=[(adapter, 0.5)])
    refused(adapter, "does not fit", base=save_tiny(tmp_path / "wider", intermediate_size=256))
    key = "base_model.model.model.layers.0.mlp.up_proj.hada_w1_a"
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors.pop(key))
    refused(adapter, "up_proj.hada_w1_a")
    edit_json(adapter / "adapter_config.json", novelty=3)
    refused(adapter, "novelty")
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    refused(adapter, "peft extra", error=EnvironmentFailure)
