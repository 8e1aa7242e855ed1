"""Checkpoints that megatron-core saved at TP 2 and EP 2, judged by its own logits."""

import argparse
import dataclasses
import json
import pickle
import re
import shutil
from functools import partial

import pytest
import torch
import yaml
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from normalize_ckpt import check, convert, diff, inspect
from normalize_ckpt.mappings.megatron import FAMILIES
from tests.fixtures.megatron.make import KINDS, TOKENS
from tests.support import ROOT
from tests.support.findings import planned, refusal
from tests.support.models import (
    assert_same_tensors,
    codes,
    distance,
    edit_json,
    load,
    logits,
    read_json,
    tensors_in,
)
from tests.test_structure import loaded_by

FIXTURES = ROOT / "tests" / "fixtures" / "megatron"
RELEASE = {"engine_version": "0.35", "gpu_arch": "sm90"}
STEP, TRACKER, CONFIG = "iter_0000010", "latest_checkpointed_iteration.txt", "config.json"


def config_in(folder, kind="qwen2", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    edit_json(shutil.copy(FIXTURES / f"{kind}.json", folder / CONFIG), **changes)
    return folder


def error_of(folder, kind):
    return distance(logits(load(folder), TOKENS), torch.load(FIXTURES / f"{kind}.pt"))


@pytest.fixture
def run(tmp_path):
    """It has its settings in common.pt, and a config beside its steps."""
    return config_in(shutil.copytree(FIXTURES / "qwen2", tmp_path / "run"))


def edit_arguments(step, **changes):
    common = torch.load(step / "common.pt", weights_only=False)
    common["args"] = argparse.Namespace(**vars(common["args"]) | changes) if changes else None
    torch.save(common, step / "common.pt")


def rename(step, pattern, new):
    """Gives tensors the keys that other writers, or other layers, have."""
    index = pickle.loads((step / ".metadata").read_bytes())
    named = partial(re.sub, pattern, new)
    index.state_dict_metadata = {named(key): v for key, v in index.state_dict_metadata.items()}
    places = index.storage_data.items()
    index.storage_data = {dataclasses.replace(at, fqn=named(at.fqn)): v for at, v in places}
    (step / ".metadata").write_bytes(pickle.dumps(index))


def test_each_family_that_is_read_is_tested():
    assert KINDS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_megatrons(kind, tmp_path, out):
    """The optimizer's state is NaN, and the vocabulary's padding is random."""
    base = config_in(tmp_path / "base", kind)
    report = convert(FIXTURES / kind, out, base=base, target="hf", dtype="float32")
    assert error_of(out, kind) < 1e-4
    assert {"format-converted", "padding-removed"} <= set(codes(report))
    assert not [f for f in report.findings if f.warning and f.code != "tokenizer-missing"]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.slow
def test_vllm_gives_them_from_rank_files(kind, tmp_path, out, vllm):
    base = config_in(tmp_path / "base", kind)
    convert(FIXTURES / kind, out, base=base, tp=2, dtype="float32", **RELEASE)
    found = vllm.serve(out, tokens=TOKENS, dtype="float32")
    assert distance(found, torch.load(FIXTURES / f"{kind}.pt")) < 1e-4


@pytest.mark.parametrize(
    ("shards", "config", "sources"),
    [
        (STEP, ".", [".", STEP]),
        ("release", "release", [".", "release"]),
        (f"checkpoint-10/{STEP}", "checkpoint-10", ["checkpoint-10"]),
        (
            "global_step_10/actor/dist_ckpt",
            "global_step_10/actor/huggingface",
            [".", "global_step_10"],
        ),
        (
            "actor/model/dist_ckpt",
            "actor/model/huggingface",
            [".", "actor", "actor/model/dist_ckpt"],
        ),
        ("weights", ".", [".", "weights"]),
    ],
)
def test_each_writers_folders(run, tmp_path, out, shards, config, sources):
    convert(run, expected := tmp_path / "expected")
    shutil.copytree(run / STEP, (root := tmp_path / "root") / shards)
    config_in(root / config)
    for source in sources:
        convert(root / source, out, force=True)
        assert_same_tensors(tensors_in(out), tensors_in(expected))


@pytest.mark.parametrize(
    ("pattern", "new"),
    [
        (r"^(?=decoder|embedding|output)", "module."),  # NeMo's
        ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),  # as Transformer Engine fuses them
        (r"\.(q|kv)_layernorm\.", r".linear_\1_up_proj.layer_norm_"),
    ],
)
def test_other_names_for_the_same_tensors(tmp_path, out, pattern, new):
    run = config_in(shutil.copytree(FIXTURES / "deepseek_v3", tmp_path / "run"), "deepseek_v3")
    before = inspect(run, tensors=True).tensor_list
    rename(run / STEP, pattern, new)
    assert inspect(run, tensors=True).tensor_list != before
    convert(run, out, target="hf", dtype="float32")
    assert error_of(out, "deepseek_v3") < 1e-4


@pytest.mark.parametrize(
    ("key", "called"),
    [
        ("model.module.decoder.final_layernorm.weight", "fsdp_dtensor"),
        ("decoder.layers.mlp.linear_fc1.adapter.linear_in.weight", "LoRA"),
        ("decoder.final_norm.weight", "HybridModel"),
        ("vision_model.ln.weight", "vision tower"),
        ("decoder.layers.0.mlp.scale", "no place"),
    ],
)
def test_tensors_that_are_not_read_are_called_what_they_are(run, refused, key, called):
    rename(run / STEP, r"^optimizer\..*", key)
    refused(run, called, target="hf")


def test_mtp_layers_are_left_out_with_a_warning(run, out):
    rename(run / STEP, r"^optimizer\..*", key := "mtp.layers.0.enorm.weight")
    assert planned(run, out)["weights-absent"] == {key}


def test_a_step_without_its_model_gives_the_export_beside_it(run, tmp_path, out):
    convert(run, (actor := tmp_path / "actor") / "model" / "huggingface")
    rename(shutil.copytree(run / STEP, actor / "optimizer" / "dist_ckpt"), "^", "optimizer.")
    convert(actor, out)
    assert_same_tensors(tensors_in(out), tensors_in(actor / "model" / "huggingface"))
    shutil.rmtree(actor / "model")
    assert refusal(actor, tmp_path / "again")[0] == "weights-missing"


def test_the_tracker_chooses_among_steps(run, out):
    shutil.copytree(run / STEP, run / "iter_0000020")
    (run / "iter_0000020" / "__0_0.distcp").unlink()
    assert convert(run, out, dry_run=True).ok
    for latest, code in (("20\n", "shard-missing"), ("30", "file-missing")):
        (run / TRACKER).write_text(latest)
        assert refusal(run, out)[0] == code
    (run / TRACKER).unlink()
    assert refusal(run, out)[0] == "several-weight-sets"


def test_safetensors_beside_the_shards_are_the_model(run, tmp_path, out):
    convert(run, exported := tmp_path / "exported", dtype="float32")
    shutil.copytree(run / STEP, exported / STEP)
    assert inspect(exported).format != inspect(run).format
    assert "format-converted" not in planned(exported, out)


def test_each_command_takes_it_without_torch(run, out):
    description = inspect(run)
    assert description.format == "a Megatron-Core checkpoint"
    assert description.settings["num_query_groups"] == 4
    assert "format-converted" in [finding.code for finding in check(run).findings]
    assert "torch" not in loaded_by(run, out, "--tp", "2")
    assert diff(run, out).ok


def test_a_tokenizer_in_the_step_is_taken(run, out):
    words = Tokenizer(WordLevel({"a": 0, "b": 1}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(run / STEP / "tokenizer")
    convert(run, out, target="hf")
    assert read_json(out / "tokenizer.json")["model"]["vocab"] == {"a": 0, "b": 1}


def test_without_a_config_the_base_that_bridge_recorded_is_named(run, refused):
    (run / CONFIG).unlink()
    refused(run, "Megatron", "config")
    (run / STEP / "run_config.yaml").write_text(yaml.dump({"model": {"hf_model_id": "a/b"}}))
    assert "--base a/b" in check(run).findings[0].fix


def test_heads_that_fit_every_shape_are_held_against_the_settings(run, out):
    edit_json(run / CONFIG, num_attention_heads=4, num_key_value_heads=2, head_dim=16)
    assert refusal(run, out) == ("config-mismatch", {"num_attention_heads"})
    edit_arguments(run / STEP)
    assert "settings-unrecorded" in planned(run, out)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("run_config.yaml", lambda settings: yaml.dump({"model": settings})),
        ("context/model.yaml", lambda settings: yaml.dump({"config": settings})),
        ("transformer_config.json", json.dumps),
    ],
)
def test_each_writers_settings_are_read(run, out, name, write):
    edit_arguments(run / STEP)
    (file := run / STEP / name).parent.mkdir(exist_ok=True)
    file.write_text(write({"num_attention_heads": 8, "num_query_groups": 4}))
    assert "settings-unrecorded" not in planned(run, out)
    file.write_text(write({"num_attention_heads": 8, "num_query_groups": 2}))
    assert refusal(run, out) == ("config-mismatch", {"num_key_value_heads"})
    file.write_text("{[")
    assert refusal(run, out)[0] in ("file-damaged", "json-invalid")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"rope_theta": 1e4}),
        ("llama", {"rms_norm_eps": 1e-6}),
        ("qwen2_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"num_experts_per_tok": 1}),
        ("deepseek_v3", {"routed_scaling_factor": 1.0}),
        ("glm4_moe", {"partial_rotary_factor": 1.0}),
    ],
)
def test_settings_that_no_shape_shows(kind, changes, tmp_path, out):
    options = {"base": config_in(tmp_path / "base", kind, **changes), "target": "hf"}
    assert refusal(FIXTURES / kind, out, **options) == ("settings-differ", set(changes))
    convert(FIXTURES / kind, out, allow=["settings-differ"], **options)
    assert read_json(out / CONFIG).items() >= changes.items()


@pytest.mark.parametrize(
    "changes", [{"rotary_interleaved": True}, {"normalization": "LayerNorm"}, {"swiglu": False}]
)
def test_settings_that_no_config_has(run, out, changes):
    edit_arguments(run / STEP, **changes)
    assert refusal(run, out) == ("settings-differ", set(changes))


@pytest.mark.parametrize(
    ("kind", "changes", "code"),
    [
        ("qwen3", {"model_type": "llama"}, "settings-differ"),  # which has no norms of Q and K
        ("qwen2", {"model_type": "llama"}, "settings-differ"),  # and here no biases
        ("llama", {"model_type": "qwen3"}, "tensor-missing"),
        ("llama", {"tie_word_embeddings": False, "vocab_size": 30}, "settings-differ"),
        ("llama", {"num_hidden_layers": 3}, "config-mismatch"),
        ("llama", {"intermediate_size": 48}, "shape-wrong"),
        ("mixtral", {"num_local_experts": 2, "num_experts": 2}, "config-mismatch"),
        ("qwen2", {"tie_word_embeddings": False}, "head-missing"),
        ("llama", {"model_type": "olmo2"}, "family-unread"),
        ("llama", {"model_type": "phi"}, "family-unread"),
    ],
)
def test_another_models_config_is_refused(kind, changes, code, tmp_path, out):
    base = config_in(tmp_path / "base", kind, **changes)
    assert refusal(FIXTURES / kind, out, base=base, target="hf")[0] == code


def test_a_head_that_was_trained_apart_is_untied(tmp_path, out):
    base = config_in(tmp_path / "base", "llama", tie_word_embeddings=True)
    convert(FIXTURES / "llama", out, base=base, dtype="float32")
    assert error_of(out, "llama") < 1e-4


def test_a_wrappers_config_gives_its_language_model(tmp_path, out):
    text = read_json(FIXTURES / "qwen3_5_text.json")
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}}
    (base := tmp_path / "base").mkdir()
    classes = {"architectures": ["Qwen3_5ForConditionalGeneration"]}
    (base / CONFIG).write_text(json.dumps(config | classes))
    report = convert(FIXTURES / "qwen3_5_text", out, base=base, target="hf", dtype="float32")
    assert "tower-dropped" in codes(report)
    assert error_of(out, "qwen3_5_text") < 1e-4


def test_other_formats_are_refused_by_name(run, refused):
    edit_json(run / STEP / "metadata.json", sharded_backend="zarr")
    refused(run, "Megatron's zarr")
    shutil.rmtree(run / STEP)
    (run / STEP / "mp_rank_00").mkdir(parents=True)
    (run / STEP / "mp_rank_00" / "model_optim_rng.pt").write_text("weights")
    for source in (run, run / STEP, run / STEP / "mp_rank_00"):
        refused(source, "Megatron's older format")


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp", "common.pt"])
def test_a_file_that_is_cut_short_is_named(run, refused, name):
    file = run / STEP / name
    file.write_bytes(file.read_bytes()[:1000])
    refused(run, name)


def test_a_changed_weight_fails_its_crc(run, tmp_path, out):
    convert(run, tmp_path / "sound")
    row = tensors_in(tmp_path / "sound")["model.layers.1.self_attn.v_proj.weight"][0]
    stored = row.view(torch.uint8).numpy().tobytes()
    for file in (run / STEP).glob("*.distcp"):
        file.write_bytes(file.read_bytes().replace(stored, stored[2:] + stored[:2]))
    assert refusal(run, out)[0] == "file-changed"
