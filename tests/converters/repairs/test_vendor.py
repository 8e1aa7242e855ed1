"""The newer families as trainers save them, against their vendors' form and transformers."""

import shutil
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import save_file

from normalize_ckpt import check, convert
from normalize_ckpt.converters.repairs.config import conform_config
from normalize_ckpt.model import Model
from tests.support import families, fixtures
from tests.support.judge import SLOW, Judge, RejectedError, python_of
from tests.support.models import (
    assert_same_tensors,
    codes,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    read_json,
    tensors_in,
    with_tokenizer,
)

WEIGHTS = "model.safetensors"
RENAMED = ("deepseek-v4", "kimi_k25", "nemotron-3", "granite-4", "minimax-m2")
OTHERS = ("deepseek-v3.2", "glm-5", "glm-4.5", "glm-4.7-flash", "qwen3-next", "nemotron-h")
slow = pytest.mark.slow


def saved(folder, kind, **changes):
    """By save_pretrained."""
    return with_tokenizer(families.save_as_trained(folder, kind, **changes))


def state_dict(folder, kind, **changes):
    """As FSDP, DeepSpeed and torch.save leave it: under the names that it has in memory."""
    saved(folder, kind, **changes)
    tensors = families.tiny(kind, **changes).state_dict()
    if read_json(folder / "config.json").get("tie_word_embeddings"):
        del tensors["lm_head.weight"]
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("kind", [*RENAMED, *(pytest.param(kind, marks=slow) for kind in OTHERS)])
def test_both_of_transformers_forms_become_the_vendors(family, tmp_path, out, kind):
    for save in (saved, state_dict):
        convert(save(tmp_path / save.__name__, kind), out, force=True)
        assert_same_tensors(tensors_in(out), tensors_in(family(kind)))
        assert not check(out).findings
    assert "names-restored" not in codes(convert(family(kind), out, force=True, dry_run=True))


@SLOW
@pytest.mark.parametrize("kind", [*RENAMED, *OTHERS, "deepseek-v2", "gemma4", "llama4", "mistral3"])
def test_check_agrees_with_vllm_on_both_forms(vllm, tmp_path, out, kind):
    for save in (saved, state_dict):
        convert(source := save(tmp_path / save.__name__, kind), out, force=True)
        vllm.serve(out)
        if not check(source).findings:
            vllm.serve(source, against=out)
            continue
        with pytest.raises(RejectedError):
            vllm.serve(source, against=out)


def test_deepseeks_fused_experts_are_a_problem_for_every_release(tmp_path, repaired):
    repaired(state_dict(tmp_path / "in", "deepseek-v2"), "experts-stacked")


def test_nemotrons_latent_experts_and_its_misnamed_embedding(family, tmp_path, out, repaired):
    expected = tensors_in(vendors := family("nemotron-3", moe_latent_size=48))
    convert(state_dict(tmp_path / "in", "nemotron-3", moe_latent_size=48), out)
    assert_same_tensors(tensors_in(out), expected)
    source = with_tokenizer(shutil.copytree(vendors, tmp_path / "saved"))
    edit_tensors(source / WEIGHTS, lambda ts: {n.replace("dings.", "ding."): ts[n] for n in ts})
    assert_same_tensors(tensors_in(repaired(source, "names-restored")), expected)


def test_a_tower_whose_projections_do_not_join_is_refused(tmp_path, refused):
    source, name = state_dict(tmp_path / "in", "kimi_k25"), "model.vision_tower.layers.1.attn."
    edit_tensors(source / WEIGHTS, lambda ts: ts | {f"{name}k_proj.weight": torch.ones(8, 64)})
    refused(source, "vision_tower.encoder.blocks.1.wqkv.weight")


@pytest.mark.parametrize(
    ("kind", "moves"),
    [
        (
            "gemma4-edge",
            {"model.language_model.": "language_model.model.", "model.embed_": "embed_"},
        ),
        ("gemma4-edge", {"model.": ""}),
        pytest.param(
            "llama4",
            {"language_model.model.": "model.language_model.", "vision_m": "model.vision_m"},
            marks=slow,
        ),
    ],
)
def test_prefixes(family, tmp_path, out, kind, moves):
    def moved(name):
        old = next(filter(name.startswith, moves), "")
        return moves.get(old, "") + name.removeprefix(old)

    source = shutil.copytree(family(kind), tmp_path / "in")
    edit_tensors(source / WEIGHTS, lambda ts: {moved(name): ts[name] for name in ts})
    convert(source, out)
    assert_same_tensors(tensors_in(out), tensors_in(family(kind)))


@slow
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "llama4"])
def test_a_multimodal_model_that_was_trained_as_its_language_model(family, tmp_path, out, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(family(kind), dtype="float32")
    model.save_pretrained(tmp_path / "tuned")
    convert(with_tokenizer(tmp_path / "tuned"), out)
    assert not check(out).findings
    assert distance(logits(load(out)), logits(model)) < 1e-6


def conformed(folder, config):
    model = Model(folder, config, {})
    conform_config(model)
    return model.config


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("deepseek-ai--DeepSeek-V3.2", "layer_types topk_method"),
        (
            "deepseek-ai--DeepSeek-V4-Flash",
            "layer_types mlp_layer_types num_hash_layers rope_theta",
        ),
        ("google--gemma-4-31B-it", "global_head_dim num_global_key_value_heads per_layer_config"),
        ("google--gemma-4-E2B-it", "global_head_dim num_global_key_value_heads per_layer_config"),
        (
            "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
            "hybrid_override_pattern num_hidden_layers",
        ),
        ("zai-org--GLM-5.1", "layer_types"),
    ],
)
def test_a_published_config_that_transformers_saved_again(tmp_path, name, keys):
    published = read_json(fixtures("published") / name / "config.json")
    transformers.AutoConfig.for_model(**deepcopy(published)).save_pretrained(tmp_path)
    newer = read_json(tmp_path / "config.json")
    ours = conformed(tmp_path, deepcopy(newer))
    text = [config.get("text_config", config) for config in (ours, published, newer)]
    found, expected, before = ([own.get(key) for key in keys.split()] for own in text)
    assert found == expected != before
    if ratios := published.get("compress_ratios"):
        assert ours["compress_ratios"] == ratios[:-1]  # the last is the draft's
        assert ours["rope_scaling"] == published["rope_scaling"] | {"rope_type": "yarn"}
    transformers.AutoConfig.for_model(**ours).save_pretrained(tmp_path)
    again = read_json(tmp_path / "config.json")
    again, newer = (config.get("text_config", config) for config in (again, newer))
    assert {key: again[key] for key in newer} == newer


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("deepseek_v4", {"mlp_layer_types": ["moe", "hash_moe"]}),
        ("nemotron_h", {"layers_block_type": ["mamba", "other"]}),
        ("nemotron_h", {"layers_block_type": None}),
        ("glm_moe_dsa", {"layer_types": ["indexed_attention", "full_attention"]}),
        (
            "gemma4_text",
            {"layer_types": ["full_attention"] * 2, "per_layer_config": {"1": {"head_dim": 8}}},
        ),
    ],
)
def test_what_the_vendors_keys_cannot_say_stays(tmp_path, model_type, keys):
    config = conformed(tmp_path, {"model_type": model_type, "head_dim": 4} | deepcopy(keys))
    assert {key: config[key] for key in keys} == keys


@SLOW
def test_an_older_release_needs_the_vendors_keys(tmp_path, repaired):
    judge = Judge(tmp_path, python_of("0.31.0"))
    for kind in ("mistral3", "deepseek-v4", "glm-5"):
        source = saved(tmp_path / kind, kind)
        found = [finding.code for finding in check(source, engine_version="0.31").findings]
        assert "config-keys-restored" in found
        out = repaired(source, *found, engine_version="0.31")
        judge.serve(out)
        shutil.copy(source / "config.json", out)
        edit_json(out / "config.json", topk_method="noaux_tc")
        with pytest.raises(RejectedError):
            judge.serve(out)
    judge.close()
