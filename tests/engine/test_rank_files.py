"""Rank files, judged by vLLM's own loader and by transformers' logits."""

import pytest
import torch

from normalize_ckpt import convert
from tests.support import models
from tests.support.judge import RejectedError
from tests.support.models import TOKENS, distance, edit_json, edit_tensors, load, logits, save_tiny

KINDS = [
    kind
    for kind in models.KINDS
    if models.KINDS[kind][0] in ("llama", "mistral", "granite", "qwen2", "qwen3")
]


@pytest.mark.parametrize("tp", [1, 2, 4])
@pytest.mark.parametrize("kind", KINDS)
def test_vllm_loads_the_parameters_that_it_would_build_itself(vllm, tmp_path, out, kind, tp):
    source = save_tiny(tmp_path / "in", kind)
    convert(source, out, tp=tp, layout="ranks", max_shard_size="100kB")
    expected = logits(load(source))
    assert distance(vllm.serve(out, against=source, tokens=TOKENS), expected) < 0.04  # bfloat16
    convert(source, out, tp=tp, layout="ranks", dtype="float32", force=True)
    assert distance(vllm.serve(out, tokens=TOKENS), expected) < 1e-5


@pytest.mark.parametrize(
    ("stored", "options"),
    [(torch.float16, {}), (torch.float32, {}), (torch.bfloat16, {"dtype": "float16"})],
)
def test_other_dtypes(vllm, tmp_path, out, stored, options):
    source = save_tiny(tmp_path / "in", dtype=stored)
    report = convert(source, out, tp=2, **options)
    assert report.dtype == options.get("dtype", str(stored).removeprefix("torch."))
    vllm.serve(out, against=source)


def test_a_rank_may_hold_nothing_but_padding(vllm, tmp_path, out):
    source = save_tiny(tmp_path / "in", vocab_size=65)
    convert(source, out, tp=8)
    vllm.serve(out, against=source)


def test_a_head_that_left_its_tie_is_served(vllm, base, out):
    expected = logits(load(base))
    edit_json(base / "config.json", tie_word_embeddings=True)
    report = convert(base, out, tp=2, dtype="float32")
    assert "untied" in [finding.code for finding in report.findings]
    assert distance(vllm.serve(out, tokens=TOKENS), expected) < 1e-5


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
    convert(base, out, tp=2)
    edit_tensors(out / "model-rank-1-part-0.safetensors", damage)
    with pytest.raises(RejectedError, match=complaint):
        vllm.serve(out, against=base)
