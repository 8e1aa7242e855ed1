"""One model as Phi-3, with fused projections, and as Llama. Each takes the other's adapters."""

from contextlib import closing

import peft
import pytest
import torch

from normalize_ckpt import convert
from tests.support.adapters import WEIGHTS, adapted, lora, merges_to
from tests.support.judge import Judge, python_of
from tests.support.models import (
    TOKENS,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    save_tiny,
    tensors_in,
)

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
CASES = {
    "apart": ("llama", {}),
    "some apart": (
        "llama",
        {"target_modules": ["k_proj", "up_proj"], "rank_pattern": {"k_proj": 2}},
    ),
    "DoRA apart": ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_dora": True}),
    "fused": ("phi3", {"target_modules": list(FUSED), "alpha_pattern": {"qkv_proj": 20}}),
    "DoRA fused": ("phi3", {"target_modules": list(FUSED), "use_dora": True}),
}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    weights = tensors_in(save_tiny(folder / "llama", rms_norm_eps=1e-5))

    def fuse(tensors):
        for name in tensors:
            leaf = name.split(".")[-2]
            parts = (weights[name.replace(leaf, part)] for part in FUSED.get(leaf, [leaf]))
            tensors[name] = torch.cat(list(parts))

    edit_tensors(save_tiny(folder / "phi3", "phi3") / "model.safetensors", fuse)
    return folder


def prepare(twins, tmp_path, case):
    """The adapter, the other base, and the live adapter's logits."""
    kind, settings = CASES[case]
    live = adapted(load(twins / kind), tmp_path / "adapter", lora(**settings))
    return tmp_path / "adapter", twins / ("phi3" if kind == "llama" else "llama"), logits(live)


@pytest.mark.parametrize("case", CASES)
def test_each_change_goes_to_its_rows(twins, tmp_path, out, refused, case):
    adapter, base, expected = prepare(twins, tmp_path, case)
    if "DoRA" in case:
        refused(adapter, "DoRA", base=base, no_merge=True)
    assert "adapter-refitted" in merges_to(expected, adapter, out, base=base)


@pytest.mark.engines
def test_vllm_serves_a_fused_adapter_once_it_is_split(twins, tmp_path, repaired, verdict):
    adapter, base, expected = prepare(twins, tmp_path, "fused")
    cleaned = repaired(adapter, "lora-not-applied", base=base)
    assert verdict(base, expected, adapter=cleaned) == "serves"


@pytest.mark.engines
def test_the_newest_vllm_ignores_a_lora_on_phi3s_qkv(twins, tmp_path, out, refused, verdict):
    adapter, base, expected = prepare(twins, tmp_path, "some apart")
    refused(adapter, "qkv_proj", "ignores it", base=base, no_merge=True)
    convert(adapter, out, base=base, no_merge=True, engine_version="0.34")
    assert distance(logits(peft.PeftModel.from_pretrained(load(base), out)), expected) < 1e-4
    assert verdict(base, expected, adapter=out) == "is wrong"


@pytest.mark.engines
def test_an_older_vllm_serves_it(twins, tmp_path, out):
    adapter, base, expected = prepare(twins, tmp_path, "some apart")
    convert(adapter, out, base=base, no_merge=True, engine_version="0.34")
    with closing(Judge(tmp_path, python_of("0.34.0"))) as judge:
        found = judge.serve(base, tokens=TOKENS, adapter=out, dtype="float32")
    assert distance(found, expected) < 1e-4


@pytest.mark.engines
def test_vllm_wants_glm4s_gate_and_up_apart(tmp_path, repaired, verdict):
    base, adapter = save_tiny(tmp_path / "base", "glm4"), tmp_path / "adapter"
    expected = logits(adapted(load(base), adapter, lora(target_modules=["gate_up_proj", "q_proj"])))
    cleaned = repaired(adapter, "lora-not-applied", base=base)
    assert verdict(base, expected, adapter=cleaned) == "serves"


def test_refusals(twins, tmp_path, refused):
    adapter, base, _ = prepare(twins, tmp_path, "apart")
    deeper = save_tiny(tmp_path / "deeper", "phi3", num_hidden_layers=3)
    refused(adapter, "nothing for model.layers.2", base=deeper)
    edit_json(deeper / "config.json", model_type="novel", architectures=["NovelForCausalLM"])
    refused(adapter, "order of rows", base=deeper)
    refused(adapter, "outputs", base=save_tiny(tmp_path / "mha", "phi3", num_key_value_heads=8))
    stem = "base_model.model.model.layers.0.mlp.gate_up_proj.lora_"
    both = {f"{stem}A.weight": torch.ones(4, 128), f"{stem}B.weight": torch.ones(384, 4)}
    edit_tensors(adapter / WEIGHTS, lambda tensors: tensors | both)
    refused(adapter, "the same rows", base=base)
