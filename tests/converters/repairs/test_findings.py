"""The codes that configs, names and side files get."""

import shutil

import torch

from normalize_ckpt import check
from tests.support import vlms
from tests.support.findings import planned, refusal, subjects
from tests.support.models import edit_json, edit_tensors


def test_two_thetas(base, out):
    edit_json(base / "config.json", rope_scaling={"rope_type": "default"}, rope_theta=5e5)
    assert refusal(base, out) == ("rope-contradicts", {"rope_parameters", "rope_scaling"})


def test_flat_parameters(base, out):
    name = "model.layers.0._fsdp_wrapped_module._flat_param"
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | {name: torch.ones(8)})
    assert refusal(base, out) == ("flat-parameters", {name})


def test_a_head_that_is_untied_in_a_family_without_a_table(base, out):
    edit_json(base / "config.json", tie_word_embeddings=True)
    assert planned(base, out).keys() & {"untied", "untied-unproved"} == {"untied"}
    edit_json(base / "config.json", architectures=["NovelForCausalLM"], model_type="novel")
    assert planned(base, out)["untied-unproved"] == {"model.embed_tokens.weight", "lm_head.weight"}


def test_a_vision_language_model_without_a_processor(family, tmp_path):
    source = shutil.copytree(family("llava"), tmp_path / "in")
    (source / "preprocessor_config.json").unlink()
    assert subjects(check(source).findings) == {"processor-missing": {"preprocessor_config.json"}}


def test_square_stacks_of_experts(tmp_path, out):
    model = vlms.tiny_vlm("qwen3_vl_moe", moe_intermediate_size=64)
    names = {f"model.language_model.layers.{i}.mlp.experts.gate_up_proj" for i in (0, 1)}
    assert planned(vlms.save_vlm(model, tmp_path / "in"), out)["experts-square"] == names
