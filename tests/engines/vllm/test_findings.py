"""The codes that come from vLLM's tables, and from asking it."""

import pytest
import torch

from normalize_ckpt import check, convert
from normalize_ckpt.engines.vllm import probe_client
from scripts.coverage.trial import generate
from tests.support import judge, packed
from tests.support.findings import planned, refusal, subjects
from tests.support.models import assert_same_tensors, edit_json, edit_tensors, save_tiny, tensors_in

WEIGHTS = "model.safetensors"


def test_rank_files_pad_the_vocabulary(base, out):
    assert planned(base, out, tp=2).keys() >= {"split", "vocabulary-padded"}


def test_rank_files_for_the_transformers_backend_disable_remote_code(base, out):
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "org/repo--own.Model"})
    assert "remote-code-shelved" not in planned(base, out, tp=2, engine_version="0.34")
    assert planned(base, out, tp=2, engine_version="0.35")["remote-code-shelved"] == {"auto_map"}


def test_rank_files_whose_padding_depends_on_the_gpu(family, out):
    report = convert(family("qwen3-moe"), out, tp=2, gpu_arch="sm90", engine_version="0.35")
    assert "gpu-specific" in subjects(report.findings)
    assert "gpu-specific" in subjects(check(out).notes)
    assert "gpu-specific" not in subjects(check(out, gpu_arch="sm90").notes)


def test_chameleon_in_a_release_that_cannot_split_it(base):
    names = {"architectures": ["ChameleonForConditionalGeneration"], "model_type": "chameleon"}
    edit_json(base / "config.json", **names)
    assert "engine-bug" in subjects(check(base, tp=2, engine_version="0.6.0").findings)
    assert "engine-bug" not in subjects(check(base, tp=2, engine_version="0.6.6").findings)


def test_an_adapter_that_is_written_for_enable_lora(base, adapter, out):
    names = {name for name in tensors_in(base) if "_proj" in name}
    assert planned(adapter, out, base=base, no_merge=True)["adapter-cleaned"] == names


def test_an_adapter_for_a_model_that_vllm_has_no_class_for(base, adapter):
    edit_json(base / "config.json", architectures=["NovelForCausalLM"], model_type="novel")
    assert subjects(check(adapter, base=base).skipped) == {"lora-unjudged": {"NovelForCausalLM"}}


@pytest.fixture(scope="module")
def python(vllm, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, probe_client.kept_running(str(judge.PYTHON)):
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield str(judge.PYTHON)


@pytest.mark.engines
def test_a_tensor_that_vllm_ignores(base, python):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(base / WEIGHTS, lambda tensors: tensors | {name: torch.ones(8)})
    assert subjects(check(base, engine_python=python).notes)["engine-ignores"] == {name}


def test_a_parameter_that_no_tensor_fills(base, python):
    """vLLM looks for missing weights only in an unquantized model."""
    norm = "model.norm.weight"
    edit_tensors(packed.quantize(base, "fp8-dynamic") / WEIGHTS, lambda tensors: tensors.pop(norm))
    assert f"fills all of {norm}" in objection(base, python)


def objection(folder, python, **options):
    result = check(folder, engine_python=python, **options)
    assert "engine-unasked" not in subjects(result.skipped)
    return " ".join(f.message for f in result.findings if f.code == "engine-rejects")


def in_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.ones(experts, outputs, inputs // 32, 16, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": blocks[..., 0].clone()}


@pytest.fixture
def mxfp4(tmp_path):
    """vLLM pads these experts with zeros, which is also what it leaves in place of a lost one."""
    folder = save_tiny(tmp_path / "in", "gpt-oss", intermediate_size=192)
    edit_tensors(folder / WEIGHTS, in_mxfp4)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def test_padding_is_told_from_missing_experts(mxfp4, python):
    assert not objection(mxfp4, python)
    edit_tensors(mxfp4 / WEIGHTS, lambda ts: {n: ts[n] for n in ts if ".1.mlp.experts" not in n})
    assert "fills all of model.layers.1.mlp.experts" in objection(mxfp4, python)


@pytest.mark.engines
@pytest.mark.parametrize("sizes", [{"tp": 4}, {"tp": 2, "ep": True, "pp": 2}], ids=str)
def test_padding_is_told_from_a_tensor_that_is_too_small(mxfp4, python, sizes):
    assert not objection(mxfp4, python, **sizes)
    name = "model.layers.0.mlp.experts.down_proj_scales"
    edit_tensors(mxfp4 / WEIGHTS, lambda ts: ts | {name: ts[name][:, :-1].clone()})
    assert "w2_weight_scale" in objection(mxfp4, python, **sizes)


@pytest.mark.engines
def test_a_buffer_that_the_other_layers_fill(tmp_path, python):
    generate("Gemma4ForCausalLM", source := tmp_path / "in")
    assert not objection(source, python)
    edit_tensors(source / WEIGHTS, lambda tensors: tensors.pop("model.layers.1.layer_scalar"))
    assert "layers.1.layer_scalar" in objection(source, python)


@pytest.mark.engines
def test_rank_files_never_hold_a_default_in_place_of_a_weight(tmp_path, python, refused):
    source = packed.quantize(packed.save_plain(tmp_path / "in", "neox"), "gptq")
    edit_tensors(source / WEIGHTS, lambda tensors: tensors.pop("gpt_neox.final_layer_norm.bias"))
    options = {"layout": "ranks", "engine_python": python, "gpu_arch": "sm90"}
    refused(source, "fills all of", "final_layer_norm.bias", **options)


def test_of_attention_s_scales_only_those_of_a_calibrated_cache_are_expected(base, python):
    names = [f"model.layers.{i}.self_attn.attn.{side}_scale" for i in (0, 1) for side in "kv"]
    scales = {name: torch.ones(()) for name in names[1:]}
    edit_tensors(packed.quantize(base, "fp8-static") / WEIGHTS, lambda tensors: tensors | scales)
    assert subjects(check(base, engine_python=python).notes)["engine-defaults"] == {names[0]}


def test_rank_files_that_fit_but_have_no_record(base, out, python):
    convert(base, out, tp=2)
    (out / "rank-layout.json").unlink()
    assert subjects(check(out, engine_python=python).notes) == {"ranks-unrecorded": set()}


def test_rank_files_that_hold_the_exponential_of_a_weight(tmp_path, out, python):
    generate("Mamba2ForCausalLM", source := tmp_path / "in")
    convert(
        source, ranks := tmp_path / "ranks", layout="ranks", gpu_arch="sm90", engine_python=python
    )
    convert(ranks, out)
    assert_same_tensors(tensors_in(out), tensors_in(source))
    record = ranks / "rank-layout.json"
    record.write_text(record.read_text().replace('"multiply"', '"add"'))
    assert refusal(ranks, tmp_path / "no") == (
        "ranks-irreversible",
        {"backbone.layers.0.mixer.A_log"},
    )
