"""Mistral's and Meta's own files. vLLM's loader for them is the judge of names and row order."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

from normalize_ckpt import convert
from normalize_ckpt.converters.trainers import read_checkpoint
from tests.support.consolidated import PARAMS, as_the_vendor_has_it
from tests.support.models import (
    TOKENS,
    assert_same_tensors,
    distance,
    edit_json,
    load,
    logits,
    read_json,
    save_tiny,
    tensors_in,
)
from tests.support.readers import refusal, values_of

CHANGES = {"mistral": {"num_key_value_heads": 2}}


@pytest.fixture
def vendor(tmp_path):
    """Gives a folder with params.json, its tensors, and the same model as transformers saves it."""

    def make(kind, single=True):
        settings = {"rms_norm_eps": 1e-5, "rope_theta": 5000.0, **CHANGES.get(kind, {})}
        original = save_tiny(tmp_path / "original", kind, **settings)
        (folder := tmp_path / "vendor").mkdir()
        (folder / "params.json").write_text(json.dumps(PARAMS[kind]))
        tensors = as_the_vendor_has_it(original)
        if single:
            save_file(tensors, folder / "consolidated.safetensors")
        return folder, tensors, original

    return make


def save_parts(folder, tensors, parts, embedding_axis=0):
    def part_of(name, tensor, rank):
        if tensor.dim() == 1:
            return tensor
        axis = embedding_axis if "tok_" in name else int(name.endswith(("wo.weight", "w2.weight")))
        count = min(parts, 4) if name.endswith(("wk.weight", "wv.weight")) else parts
        return tensor.tensor_split(count, axis)[rank * count // parts].clone()

    for rank in range(parts):
        part = {name: part_of(name, tensor, rank) for name, tensor in tensors.items()}
        torch.save(part | {"rope.freqs": torch.ones(8)}, folder / f"consolidated.{rank:02}.pth")


def read(folder, config=None):
    return values_of(read_checkpoint(folder, config).tensors)


@pytest.mark.parametrize("kind", PARAMS)
def test_names_rows_and_config_come_back(vendor, out, kind):
    folder, _, original = vendor(kind)
    convert(folder, out)
    assert_same_tensors(tensors_in(out), tensors_in(original))
    assert torch.equal(logits(load(out)), logits(load(original)))
    assert not (out / "params.json").exists()


def test_vllm_makes_the_same_model_of_mistrals_files(vllm, vendor, out):
    folder, *_ = vendor("mistral")
    convert(folder, out, dtype="float32")
    (folder / "vllm.yaml").write_text("{config-format: mistral, load-format: mistral}")
    theirs = vllm.serve(folder, tokens=TOKENS, dtype="float32")
    assert distance(logits(load(out)), theirs) < 1e-5


@pytest.mark.parametrize(("parts", "embedding_axis"), [(1, 0), (2, 0), (2, 1), (8, 1)])
def test_metas_model_parallel_parts(vendor, parts, embedding_axis):
    folder, tensors, original = vendor("llama", single=False)
    for saved in (tensors, expected := tensors_in(original)):  # 8 must divide the vocabulary
        for name, tensor in saved.items():
            saved[name] = tensor[:296] if len(tensor) == 300 else tensor
    save_parts(folder, tensors, parts, embedding_axis)
    assert_same_tensors(read(folder), expected)
    assert read_checkpoint(folder, None).config["vocab_size"] == 296


@pytest.mark.parametrize("rank", [0, 3])
def test_a_missing_part_is_named(vendor, rank):
    folder, tensors, _ = vendor("llama", single=False)
    save_parts(folder, tensors, 4)
    (file := folder / f"consolidated.{rank:02}.pth").unlink()
    error = refusal(read, folder)
    assert (error.code, error.subjects) == ("shard-missing", (file.name,))


def test_files_that_each_hold_some_weights(vendor):
    folder, tensors, original = vendor("mistral", single=False)
    files = [folder / f"consolidated-0000{n}-of-00002.safetensors" for n in (1, 2)]
    for n, file in enumerate(files):
        save_file(dict(list(tensors.items())[n::2]), file)
    assert_same_tensors(read(folder), tensors_in(original))
    files[1].unlink()
    assert refusal(read, folder).subjects == (files[1].name,)
    torch.save(tensors, folder / "consolidated.00.pth")
    assert refusal(read, folder).code == "several-weight-sets"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchtitans_llama_has_metas_names(vendor, tmp_path, out):
    _, tensors, original = vendor("llama", single=False)
    masters = {name: tensor.float() for name, tensor in tensors.items()}
    state = masters | {"freqs_cis": torch.ones(4, 8), "train_state": {"step": torch.tensor(5)}}
    dcp.save(state, checkpoint_id=tmp_path / "step-5")
    convert(tmp_path / "step-5", out, base=original)
    assert_same_tensors(tensors_in(out), tensors_in(original))


def assumed(checkpoint):
    warnings = [finding for finding in checkpoint.findings if finding.warning]
    assert all(str(checkpoint.config[w.subjects[0]]) in w.message for w in warnings)
    return {w.subjects[0]: checkpoint.config[w.subjects[0]] for w in warnings}


def test_what_is_assumed_is_said(vendor):
    folder, *_ = vendor("mistral")
    assert assumed(read_checkpoint(folder, None)) == {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(**read_checkpoint(folder, None).config)
    assert config.sliding_window is None
    edit_json(folder / "params.json", rope_theta=..., sliding_window=64)
    assert assumed(read_checkpoint(folder, None))["rope_theta"] == 10_000


def test_llama_3_scaling_is_assumed(vendor):
    folder, *_ = vendor("llama")
    edit_json(folder / "params.json", use_scaled_rope=True)
    checkpoint = read_checkpoint(folder, None)
    assert assumed(checkpoint)["max_position_embeddings"] == 131_072
    rope = transformers.AutoConfig.for_model(**checkpoint.config).rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("llama3", 8, 5000)


def test_a_given_config_is_used_if_it_fits(vendor):
    folder, _, original = vendor("mistral")
    config = read_json(original / "config.json")
    edit_json(folder / "params.json", yarn={"factor": 4})
    assert read_checkpoint(folder, config).config is None
    assert not assumed(read_checkpoint(folder, config))
    other = read_checkpoint(folder, config | {"rope_parameters": {"rope_theta": 1e6}})
    assert [f.subjects for f in other.findings if f.warning] == [("rope_theta",)]
    regrouped = config | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 16}
    assert refusal(read, folder, regrouped).code == "config-mismatch"
    assert refusal(read, folder, config | {"model_type": "qwen2"}).code == "format-unsupported"
    (folder / "params.json").unlink()
    assert_same_tensors(read(folder, config), tensors_in(original))
    assert refusal(read, folder).code == "config-missing"


def test_what_is_not_understood_is_refused(vendor):
    folder, tensors, _ = vendor("mistral")
    for subject, change in {
        "yarn": {"yarn": {"factor": 4}},
        "activation": {"activation": "gelu"},
        "sliding_window": {"sliding_window": [None, 64]},
        "moe.routed_scale": {"moe": PARAMS["mixtral"]["moe"] | {"routed_scale": 2}},
        "n_heads": {"n_heads": None},
        "layers.0.attention.wk.weight": {"n_kv_heads": 4},
    }.items():
        (folder / "params.json").write_text(json.dumps(PARAMS["mistral"] | change))
        assert refusal(read, folder).subjects == (subject,)
    extra = {"vision_encoder.ln_pre.weight": torch.ones(4)}
    save_file(tensors | extra, folder / "consolidated.safetensors")
    assert refusal(read, folder).subjects == (*extra,)
