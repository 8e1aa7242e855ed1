"""Adapters for the newer families, against live PEFT and vLLM's LoRA manager."""

from contextlib import closing

import peft
import pytest
import torch
import transformers

from normalize_ckpt import check, convert
from tests.support import families
from tests.support.adapters import adapted, lora
from tests.support.judge import SLOW, Judge, python_of
from tests.support.models import distance, load, logits

NEEDS_MERGE = ["lora-needs-merge"]
# The oracle has no stand-in for LoRA on experts and convolutions, which vLLM would wrap too.
WRAPPED = ["qkv_proj", "o_proj", "gate_up_proj", "up_proj"]
FLAGS = {"enable_lora": True, "lora_target_modules": WRAPPED}
QUICK = ("nemotron-3", "kimi_k25")
NEWER = (
    *QUICK, "deepseek-v3.2", "deepseek-v4", "gemma4", "gemma4-edge", "glm-4.5", "glm-4.7-flash",
    "glm-5", "granite-4", "llama4", "minimax-m2", "mistral3", "olmo3", "qwen3-next", "qwen3_5",
    "qwen3_5_moe", "qwen3_vl",
)  # fmt: skip


def everything(model, **settings):
    """But for the modules that PEFT refuses or cannot run: Mamba's output, and subclasses."""
    linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    refused = ("lm_head", "mixer.out_proj", "mamba.out_proj")
    stacks = [name for name, p in model.named_parameters() if p.ndim == 3 and ".experts." in name]
    modules = [name for name in linear if not name.endswith(refused)]
    return lora(**{"target_modules": modules, "target_parameters": stacks or None} | settings)


def assert_merges(base, kind, adapter, out, config):
    """The weights are compared too, since the logits of a text show no tower."""
    model = families.reference(base, kind)
    live = adapted(model, adapter, config(model))
    convert(adapter, out, base=base, dtype="float32")
    ours = families.reference(out, kind)
    assert distance(logits(ours), logits(live)) < 1e-4
    torch.testing.assert_close(ours.state_dict(), live.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    "kind",
    [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in NEWER],
)
def test_a_lora_on_every_projection_and_expert(family, tmp_path, out, kind):
    assert_merges(family(kind), kind, tmp_path / "adapter", out, everything)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("kimi_k25", {"target_modules": ["k_proj"], "use_dora": True}),
        ("kimi_k25", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("nemotron-3", {"target_modules": [], "target_parameters": ["experts.up_proj"]}),
        (
            "deepseek-v4",
            {"target_modules": ["q_a_proj"], "modules_to_save": ["kv_norm", "lm_head"]},
        ),
        ("deepseek-v4", {"target_modules": ["embed_tokens", "lm_head"]}),
    ],
)
def test_other_settings_under_renamed_modules(family, tmp_path, out, kind, settings):
    assert_merges(family(kind), kind, tmp_path / "adapter", out, lambda _: lora(**settings))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek-v4", "nemotron-h", "llama4-text"])
def test_a_grown_vocabulary(family, tmp_path, out, refused, kind):
    model = families.reference(base := family(kind), kind)
    model.resize_token_embeddings(310, mean_resizing=False)
    ends = ["embeddings" if "nemotron" in kind else "embed_tokens", "lm_head"]
    config = everything(model, modules_to_save=ends)
    live = adapted(model, adapter := tmp_path / "adapter", config)
    if kind == "deepseek-v4":  # nothing says which experts the new tokens go to
        refused(adapter, "tid2eid", "[310, 2]", base=base)
        return
    convert(adapter, out, base=base, dtype="float32")
    assert distance(logits(load(out)), logits(live)) < 1e-4


def changes(live):
    layers = (m for m in live.modules() if isinstance(m, peft.tuners.lora.LoraLayer))
    return [layer.get_delta_weight("default").detach() for layer in layers]


def size_of(deltas):
    """It does not depend on how the projections are fused, or on the order of their rows."""
    return float(sum(delta.double().square().sum() for delta in deltas))


@SLOW
@pytest.mark.parametrize(
    ("kind", "alone"),
    [
        *((kind, False) for kind in ("nemotron-3", "granite-4", "olmo3", "minimax-m2")),
        *((kind, False) for kind in ("qwen3-next", "qwen3_5", "gemma4", "llama4", "mistral3")),
        *((kind, True) for kind in ("qwen3_5", "llama4")),
    ],
)
def test_vllm_applies_what_check_says_that_it_does(vllm, family, tmp_path, out, kind, alone):
    """A multimodal model may have been trained as its language model `alone`."""
    base, adapter = family(kind), tmp_path / "adapter"
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(base, dtype="float32") if alone else families.reference(base, kind)
    live = adapted(model, adapter, lora(target_modules=r"(?!.*(vis|expert)).*\.(v|o|up)_proj"))
    result = check(adapter, base=base)
    assert (result.findings, result.skipped) == ((), ())
    convert(adapter, out, base=base, no_merge=True)
    for folder in (adapter, out):
        applied = vllm.tensors(base, adapter=folder, **FLAGS, dtype="float32")
        assert size_of(applied.values()) == pytest.approx(size_of(changes(live)), rel=1e-4)


@SLOW
@pytest.mark.parametrize("module", ["q_proj", "k_proj", "v_proj"])
def test_llama_4_needs_a_merge_for_queries_and_keys(family, tmp_path, verdict, module):
    base, adapter = family("llama4-text"), tmp_path / "adapter"
    expected = logits(adapted(load(base), adapter, lora(target_modules=[module])))
    found = [finding.code for finding in check(adapter, base=base).findings]
    engines = verdict(base, expected, adapter=adapter, **FLAGS)
    assert (found, engines) == (([], "serves") if "v" in module else (NEEDS_MERGE, "is wrong"))


@SLOW
@pytest.mark.parametrize(
    ("version", "found", "copies"), [("0.33.0", NEEDS_MERGE, 1), ("0.34.0", [], 2)]
)
def test_gemma_4s_keys_are_its_values_too(family, tmp_path, version, found, copies):
    base, adapter = family("gemma4-text"), tmp_path / "adapter"
    live = adapted(load(base), adapter, lora(target_modules=["1.self_attn.k_proj"]))
    assert [f.code for f in check(adapter, base=base, engine_version=version).findings] == found
    with closing(Judge(tmp_path, python_of(version))) as judge:
        applied = judge.tensors(base, adapter=adapter, **FLAGS, dtype="float32")
    assert size_of(applied.values()) == pytest.approx(copies * size_of(changes(live)), rel=1e-4)
