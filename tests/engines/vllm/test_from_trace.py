"""Rank files and verdicts from the installed vLLM, judged by the oracle."""

import pickle
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from normalize_ckpt import EnvironmentFailure, UsageError, check, convert, diff
from normalize_ckpt.engines import base
from normalize_ckpt.engines.vllm import probe_client
from normalize_ckpt.mappings.vllm.classes import CLASSES
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.pipeline.plan import make_plan
from scripts.coverage.trial import generate, try_architecture
from tests.support import judge, packed
from tests.support.models import (
    assert_same_tensors,
    codes,
    contents,
    edit_json,
    edit_tensors,
    read_json,
    save_tiny,
    with_tokenizer,
)

PYTHON = str(judge.PYTHON)
ASK = {"tp": 2, "engine_python": PYTHON}
SM90 = ASK | {"gpu_arch": "sm90"}
RECORD = "rank-layout.json"


@pytest.fixture(scope="module", autouse=True)
def probe(vllm, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        with probe_client.kept_running(PYTHON):
            yield


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """24 units of each expert on a rank, which sm90 pads to 32 and sm100 to 128."""
    folder = tmp_path_factory.mktemp("experts")
    return with_tokenizer(save_tiny(folder, "qwen3-moe", norm_topk_prob=True))


@pytest.fixture(scope="module")
def untabled(tmp_path_factory):
    generate("OlmoeForCausalLM", folder := tmp_path_factory.mktemp("untabled"))
    return with_tokenizer(folder)


def found(result):
    return [finding.code for finding in result.findings], [doubt.code for doubt in result.skipped]


@pytest.mark.parametrize("name", ["Llama4ForCausalLM", "NemotronHForCausalLM"])
@pytest.mark.engines
def test_a_sample_of_the_coverage(vllm, tmp_path, name):
    result = try_architecture(name, tmp_path, PYTHON, vllm)
    assert (result["result"], result["why"], result.get("agrees", True)) == ("passes", "", True)


@pytest.mark.engines
def test_stages_and_whole_experts_of_a_model_with_no_table(vllm, tmp_path, out):
    """Llama 4's loader picks a rank's experts out of one tensor, by a list of indices."""
    generate("Llama4ForCausalLM", source := tmp_path / "in")
    convert(source, out, layout="ranks", pp=2, ep=True, gpu_arch="sm100", **ASK)
    vllm.serve(out, against=source, sm=100)
    last = load_file(out / "model-pp-1-tp-1-part-0.safetensors")
    stack = last["model.layers.3.feed_forward.experts.routed_experts.w2_weight"]
    assert stack.shape == (2, 128, 256)
    assert diff(source, out).ok


def test_what_vllm_objects_to_is_quoted_plainly(base):
    [finding] = (f for f in check(base, ep=True, **ASK).findings if f.code == "engine-rejects")
    assert "Number of experts" in finding.message
    assert "validation error" not in finding.message


def test_this_shells_choice_of_kernels_does_not_shape_the_files(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("""#!/bin/sh\necho '{"vllm": "'$VLLM_BATCH_INVARIANT$VLLM_PLUGINS'"}'\n""")
    python.chmod(0o755)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")  # with it, sm90 would not pad experts
    monkeypatch.setenv("VLLM_PLUGINS", "own")
    assert probe_client.find_install(str(python)).versions == {"vllm": "own"}


def test_a_trace_gives_what_the_table_does(base, adapter, tmp_path):
    options = {"lora": adapter, "pad_vocab": 128, "dtype": "float16"}
    convert(base, tmp_path / "table", tp=2, **options)
    assert "traced" in codes(convert(base, tmp_path / "trace", **SM90, **options))
    for name in ("model-rank-0-part-0.safetensors", "model-rank-1-part-0.safetensors"):
        assert_same_tensors(*(load_file(tmp_path / way / name) for way in ("trace", "table")))


def test_a_gpu_that_matters_is_never_guessed(vllm, experts, out, refused):
    refused(experts, "depend on the GPU", "--gpu-arch", layout="ranks", **ASK)
    report = convert(experts, out, **ASK)
    assert (report.layout, "layout-fallback" in codes(report)) == ("hf", True)
    convert(experts, out, gpu_arch="sm100", force=True, **ASK)
    vllm.serve(out, against=experts, sm=100)
    with pytest.raises(judge.RejectedError, match="vLLM needs"):
        vllm.serve(out, sm=80)
    assert found(check(out, gpu_arch="sm80")) == (["gpu-mismatch"], [])


def test_a_gpu_that_the_record_does_not_list_is_asked_about(untabled, out):
    report = convert(untabled, out, gpu_arch="l4", **ASK)
    assert (report.layout, read_json(out / RECORD)["gpu_archs"]) == ("ranks", ["sm89"])
    assert found(check(out, gpu_arch="l40s")) == ([], [])
    for gpu in ("sm80", "sm120"):
        assert found(check(out, gpu_arch=gpu)) == ([], ["ranks-unjudged"])
    assert found(check(out, gpu_arch="sm120", engine_python=PYTHON)) == ([], [])


def test_sm120_is_tried_too_but_never_makes_a_job_name_its_gpu(tmp_path, monkeypatch):
    source = packed.quantize(packed.save_plain(tmp_path / "in", "llama"), "fp8-dynamic")
    assert "gpu-specific" not in codes(convert(source, tmp_path / "alike", **ASK))
    assert read_json(tmp_path / "alike" / RECORD)["gpu_archs"] == ["sm80", "sm90", "sm100"]
    monkeypatch.setattr(probe_client, "ALSO_TRIED", "sm70")  # on which vLLM refuses FP8
    report = convert(source, tmp_path / "unlike", **ASK)
    assert (report.layout, "gpu-specific" in codes(report)) == ("ranks", True)


def test_a_vllm_beside_us_is_asked_and_its_answer_kept(experts, out, tmp_path, monkeypatch):
    monkeypatch.delitem(CLASSES, "qwen3_moe")
    convert(experts, out, **SM90)
    monkeypatch.setattr(base, "installed_version", lambda _: (0, 35, 0))
    monkeypatch.setattr(sys, "executable", PYTHON)
    monkeypatch.setitem(probe_client._running, PYTHON, "asking this would fail")
    assert "traced" in codes(convert(experts, tmp_path / "again", tp=2, gpu_arch="sm90"))
    assert contents(tmp_path / "again") == contents(out)
    plan = make_plan(str(experts), Options(parallel=Parallel(2), gpu_arch="sm90"))
    assert pickle.loads(pickle.dumps(plan)).tasks == plan.tasks
    older = convert(experts, tmp_path / "older", tp=2, gpu_arch="sm90", engine_version="0.34")
    assert older.layout == "hf"
    monkeypatch.setattr(sys, "executable", shutil.which("true"))
    assert convert(experts, tmp_path / "broken", tp=2).layout == "hf"


def test_rank_files_are_checked_by_their_record(experts, out):
    convert(experts, out, **SM90)
    assert str(experts.parent) not in (out / RECORD).read_text()
    assert found(check(out)) == found(check(out, engine_python=PYTHON)) == ([], [])
    assert found(check(out, engine_version="0.34")) == (["ranks-wrong"], [])  # it pads no expert
    [tensors] = read_json(out / RECORD)["stages"]
    [stack] = (entry for entry in tensors if entry["name"].endswith("w13_weight"))
    stack["ranks"].reverse()  # as if another release had dealt the halves out the other way
    edit_json(out / RECORD, stages=[tensors])
    assert found(check(out, engine_python=PYTHON)) == (["ranks-wrong"], [])
    edit_tensors(out / "model-rank-1-part-0.safetensors", lambda t: t.pop("model.norm.weight"))
    assert found(check(out)) == (["ranks-wrong"], [])
    stack["ranks"][0]["pieces"][0]["from"][0] += 10**6
    for damage in ({"stages": [tensors]}, {"weights": None}, {"format_version": 2}):
        edit_json(out / RECORD, **damage)
        assert found(check(out))[0] == ["record-invalid"]


def test_a_missing_expert_is_found_where_vllm_would_serve_noise(untabled, tmp_path, refused):
    assert found(check(untabled)) == ([], ["tensors-unjudged"])
    assert found(check(untabled, **ASK)) == ([], [])
    source = shutil.copytree(untabled, tmp_path / "in")
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.pop(name))
    assert found(check(source, **ASK)) == (["engine-rejects"], [])
    refused(source, "layers.1.mlp.experts", "w13_weight", "--layout hf", layout="ranks", **SM90)


def test_a_weight_of_which_vllm_would_take_a_corner_is_refused(untabled, tmp_path, refused):
    source, name = shutil.copytree(untabled, tmp_path / "in"), "model.layers.0.self_attn.o_proj"
    wider = {f"{name}.weight": torch.ones(128, 130, dtype=torch.bfloat16)}
    edit_tensors(source / "model.safetensors", lambda tensors: tensors | wider)
    refused(source, "only part of", name, layout="ranks", **SM90)


def test_remote_code_is_not_run(experts, tmp_path, out):
    source, mark = shutil.copytree(experts, tmp_path / "in"), tmp_path / "ran"
    (source / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    edit_json(source / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    assert convert(source, out, **SM90).layout == "hf"
    assert "engine-unasked" in found(check(source, **ASK))[1]
    assert not mark.exists()


def test_an_interpreter_that_will_not_do(base, refused, tmp_path):
    refused(base, "cannot be run", error=UsageError, engine_python=tmp_path / "nothing")
    refused(base, "has no vLLM", error=UsageError, engine_python=sys.executable)
    refused(base, "no answer", error=EnvironmentFailure, engine_python=shutil.which("true"))
    refused(base, "has vLLM 0.35.0", error=UsageError, engine_version="0.34", **ASK)
