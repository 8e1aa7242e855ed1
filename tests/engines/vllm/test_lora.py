"""Adapters for --enable-lora, judged by what vLLM's LoRA manager really applies."""

import pytest
import torch

from normalize_ckpt import UsageError, check, convert
from tests.support.adapters import LINEAR, adapted, lora
from tests.support.models import edit_json, edit_tensors, load, logits, save_tiny

WEIGHTS = "adapter_model.safetensors"
ON = {"enable_lora": True}
UNEVEN = {"rank_pattern": {"q_proj": 9}, "alpha_pattern": {"up_proj": 1}, "use_rslora": True}


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({}, "--max-lora-rank 8"),
        (UNEVEN, "--max-lora-rank 16"),
        ({"target_modules": ["embed_tokens", "lm_head"]}, "--enable-lora-embedding-modules"),
    ],
)
def test_an_adapter_that_serves_and_its_cleaned_form(base, tmp_path, out, verdict, settings, flags):
    expected = logits(adapted(load(base), adapter := tmp_path / "adapter", lora(**settings)))
    result = check(adapter, base=base)
    assert (result.ok, flags in result.command) == (True, True)
    embeddings = {"enable_lora_embedding_modules": "embedding" in flags}
    assert verdict(base, expected, adapter=adapter, **ON, **embeddings) == "serves"
    assert flags in convert(adapter, out, no_merge=True).command
    assert verdict(base, expected, adapter=out) == "serves"


@pytest.mark.parametrize(
    ("old", "new", "code", "engines"),
    [
        ("model.layers", "model.language_model.layers", "lora-not-applied", "is wrong"),
        (".mlp", "._orig_mod.mlp", "lora-not-applied", "is wrong"),
        (".weight", ".default.weight", "lora-unreadable", "rejects"),
    ],
)
def test_names_that_vllm_cannot_use(base, tmp_path, repaired, verdict, old, new, code, engines):
    expected = logits(adapted(load(base), adapter := tmp_path / "adapter"))
    edit_tensors(adapter / WEIGHTS, lambda ts: {n.replace(old, new): t for n, t in ts.items()})
    assert verdict(base, expected, adapter=adapter, **ON) == engines
    assert verdict(base, expected, adapter=repaired(adapter, code, base=base)) == "serves"


def test_scales_that_an_older_engine_ignores(base, tmp_path, repaired):
    adapted(load(base), adapter := tmp_path / "adapter", lora(**UNEVEN))
    repaired(adapter, "lora-misscaled", base=base, engine_version="0.30")


def test_a_field_that_vllm_rejects_though_it_changes_nothing(base, tmp_path, repaired, verdict):
    expected = logits(adapted(load(base), adapter := tmp_path / "adapter"))
    edit_json(adapter / "adapter_config.json", bias="all")
    assert verdict(base, expected, adapter=adapter, **ON) == "rejects"
    assert (
        verdict(base, expected, adapter=repaired(adapter, "lora-unreadable", base=base)) == "serves"
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"lora_bias": True},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [5]},
    ],
)
def test_what_only_a_merge_can_serve(tmp_path, refused, verdict, settings):
    base = save_tiny(tmp_path / "base", "llama-biased")
    expected = logits(adapted(load(base), adapter := tmp_path / "adapter", lora(**settings)))
    [finding] = check(adapter, base=base).findings
    assert (finding.code, "--no-merge" in finding.command) == ("lora-needs-merge", False)
    assert verdict(base, expected, adapter=adapter, **ON) == "rejects"
    refused(adapter, "leave out --no-merge", no_merge=True)


def test_weighted_adapters_become_one(base, adapter, tmp_path, out, verdict):
    adapted(load(base), tmp_path / "b", lora(r=2, target_modules=LINEAR[:2]), seed=2)
    both = [(adapter, 0.5), (tmp_path / "b", -2)]
    convert(base, out, lora=both, dtype="float32")
    expected = logits(load(out))
    convert(base, out, lora=both, no_merge=True, force=True)
    assert not (out / "config.json").exists()
    assert verdict(base, expected, adapter=out) == "serves"


def test_peft_reads_the_cleaned_form_of_conv1d_factors(tmp_path, out):
    import peft

    base = save_tiny(tmp_path / "base", "gpt2")
    live = adapted(load(base), tmp_path / "a", lora(target_modules=["c_attn"], fan_in_fan_out=True))
    edit_json(base / "config.json", architectures=["GPT2Novel"])  # vLLM's own has no LoRA
    convert(tmp_path / "a", out, no_merge=True)
    torch.testing.assert_close(
        logits(peft.PeftModel.from_pretrained(load(base), out)), logits(live)
    )


def test_the_tp_size_must_divide_the_base(base, adapter):
    assert [f.code for f in check(adapter, base=base, tp=3).findings] == ["tp-indivisible"]


def test_no_merge_needs_an_adapter(base, refused):
    refused(base, "needs an adapter", error=UsageError, no_merge=True)
