"""Rank files, judged by vLLM's own loader and by transformers' logits."""

import pytest
import torch

from normalize_ckpt import check, convert
from tests.support import families, models
from tests.support.families import sampled
from tests.support.judge import RejectedError
from tests.support.models import TOKENS, distance, edit_json, edit_tensors, load, logits, save_tiny

KINDS = [kind for kind in families.KINDS if kind != "chameleon"]
STAGED = [kind for kind in KINDS if kind not in ("gemma4-edge", "mistral3")]
QUICK = """
    llama-tied llama-biased qwen3 phi3 gemma3 gpt2 glm-4v llava mixtral deepseek-v3 gpt-oss
    olmo3 llama4 qwen3_5_moe nemotron-3"""
NEWEST = {"engine_version": "0.35.0", "gpu_arch": "sm90"}
RANKS = {"layout": "ranks"} | NEWEST


@pytest.mark.parametrize("tp", sampled([1, 2, 4], 2))
@pytest.mark.parametrize("kind", sampled(KINDS, *QUICK.split()))
@pytest.mark.one_in(2)
def test_vllm_loads_the_parameters_that_it_would_build_itself(vllm, family, out, kind, tp):
    source, options = family(kind), {"tp": tp} | RANKS
    convert(source, out, max_shard_size="100kB", **options)
    vllm.serve(out, against=source)
    if kind in families.WITHOUT_LOGITS:
        return
    convert(source, out, dtype="float32", force=True, **options)
    expected = logits(families.reference(source, kind))
    assert distance(vllm.serve(out, tokens=TOKENS), expected) < 1e-5


@pytest.mark.parametrize("kind", sampled(STAGED, "llama-tied", "gemma2", "llava", "deepseek-v3"))
def test_pipeline_stages(vllm, family, out, kind):
    source = family(kind, **families.deeper(kind))
    report = convert(source, out, tp=2, pp=2, **RANKS)
    assert "model-pp-1-tp-0-part-0.safetensors" in report.files
    assert "--pipeline-parallel-size 2" in report.command
    vllm.serve(out, against=source)


@pytest.mark.parametrize("tp", sampled([2, 4], 2))
@pytest.mark.parametrize("kind", sampled(families.MOE_KINDS, "mixtral", "deepseek-v3", "gpt-oss"))
def test_whole_experts(vllm, family, out, kind, tp):
    report = convert(family(kind), out, tp=tp, ep=True, **RANKS)
    assert "--enable-expert-parallel" in report.command
    vllm.serve(out, against=family(kind))


@pytest.mark.parametrize("sm", sampled([80, 86, 89, 100, 103, 120], 80, 100))
@pytest.mark.parametrize("kind", sampled(families.MOE_KINDS, "deepseek-v2", "deepseek-v3"))
def test_experts_on_other_gpus(vllm, family, out, kind, sm):
    convert(family(kind), out, tp=2, **RANKS | {"gpu_arch": f"sm{sm}"})
    vllm.serve(out, against=family(kind), sm=sm)


@pytest.mark.parametrize("layout", ["hf", "ranks"])
def test_a_class_that_cannot_tie_gets_its_head(vllm, family, out, layout):
    source = family("deepseek-v3", tie_word_embeddings=True)
    report = convert(source, out, tp=2, layout=layout, dtype="float32", **NEWEST)
    assert "head-written" in models.codes(report)
    assert distance(vllm.serve(out, tokens=TOKENS), logits(load(source))) < 1e-5


@pytest.mark.parametrize(
    ("stored", "options"),
    [(torch.float16, {}), (torch.float32, {}), (torch.bfloat16, {"dtype": "float16"})],
)
def test_other_dtypes(vllm, tmp_path, out, stored, options):
    source = save_tiny(tmp_path / "in", dtype=stored)
    report = convert(source, out, tp=2, layout="ranks", **options)
    assert report.dtype == options.get("dtype", str(stored).removeprefix("torch."))
    vllm.serve(out, against=source)


def test_a_rank_may_hold_nothing_but_padding(vllm, tmp_path, out):
    source = save_tiny(tmp_path / "in", vocab_size=65)
    convert(source, out, tp=8, layout="ranks")
    vllm.serve(out, against=source)


def test_a_head_that_left_its_tie_is_served(vllm, base, out):
    expected = logits(load(base))
    edit_json(base / "config.json", tie_word_embeddings=True)
    report = convert(base, out, tp=2, layout="ranks", dtype="float32")
    assert "untied" in [finding.code for finding in report.findings]
    assert distance(vllm.serve(out, tokens=TOKENS), expected) < 1e-5


def test_a_config_class_of_its_own_does_not_decide_the_split(vllm, tmp_path, out):
    source = families.save(tmp_path / "in", "phi3")
    named = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    expected = logits(load(source))
    (source / "own.py").write_text("raise RuntimeError('it was run')")
    edit_json(source / "config.json", auto_map=named)
    report = convert(source, out, tp=2, dtype="float32", **RANKS)
    assert "--trust-remote-code" not in report.command
    assert distance(vllm.serve(out, tokens=TOKENS, trust_remote_code=True), expected) < 1e-5
    assert "--trust-remote-code" in convert(out, tmp_path / "back").command
    assert models.read_json(tmp_path / "back" / "config.json")["auto_map"] == named


OWN_MODEL = """
import torch
from transformers import LlamaModel

class Model(LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.layers:
            layer.mlp.act_fn = torch.nn.Tanh()
"""


def test_a_model_class_of_its_own_is_not_swapped_for_the_stock_one(vllm, base, out, refused):
    stock = logits(load(base))
    (base / "own.py").write_text(OWN_MODEL)
    edit_json(base / "config.json", auto_map={"AutoModel": "own.Model"})
    refused(base, "auto_map", "--layout hf", tp=2, layout="ranks")
    refused(base, "auto_map", tp=16, pad_for_tp=True, layout="hf")
    report = convert(base, out, tp=2, dtype="float32")
    assert (report.layout, "--trust-remote-code" in report.command) == ("hf", True)
    assert (
        distance(vllm.serve(out, tokens=TOKENS, trust_remote_code=True, fallback=True), stock) > 0.1
    )
    convert(base, out, tp=2, layout="ranks", engine_version="0.34", force=True)  # its own class
    assert "ranks-unjudged" in [doubt.code for doubt in check(out, **NEWEST).skipped]


@pytest.mark.parametrize(("kind", "layout"), [("qwen3", "ranks"), ("llama", "hf")])
def test_a_model_type_of_its_own_stays_readable(vllm, tmp_path, out, kind, layout):
    source, stock = save_tiny(tmp_path / "in", kind), f"{kind.title()}Config"
    code = f"from transformers import {stock}\nclass Config({stock}):\n    model_type = 'own'\n"
    (source / "own.py").write_text(code)
    edit_json(source / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    report = convert(source, out, tp=2)
    assert (report.layout, "--trust-remote-code" in report.command) == (layout, True)
    if layout == "ranks":
        vllm.serve(out, against=source, trust_remote_code=True)


def test_a_model_that_overflows_in_float16_gets_bfloat16(vllm, tmp_path, out):
    source = save_tiny(tmp_path / "in", "glm4", dtype=torch.float16)
    report = convert(source, out, tp=2, layout="ranks")
    assert (report.dtype, "float16-unstable" in models.codes(report)) == ("bfloat16", False)
    vllm.serve(out, against=source)


def test_the_hf_layout_is_served_at_its_tp_size(vllm, base, out):
    convert(base, out, tp=2, layout="hf", dtype="float32", max_shard_size="100kB")
    assert distance(vllm.serve(out, tokens=TOKENS), logits(load(base))) < 1e-5


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda t: t["model.norm.weight"].view(torch.int16)[0].bitwise_xor_(1), "differ"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"][:-1]}), "vLLM needs"),
        (lambda t: t.pop("model.layers.0.self_attn.attn._k_scale"), "Missing"),
    ],
)
def test_the_judge_can_say_no(vllm, base, out, damage, complaint):
    convert(base, out, tp=2, layout="ranks")
    edit_tensors(out / "model-rank-1-part-0.safetensors", damage)
    with pytest.raises(RejectedError, match=complaint):
        vllm.serve(out, against=base)


def test_the_judge_does_not_take_a_fallback_for_rank_files(vllm, family, out):
    convert(family("phi3"), out, tp=2)  # its rank files depend on the release
    with pytest.raises(pytest.fail.Exception, match="fell back"):
        vllm.serve(out, against=family("phi3"))
