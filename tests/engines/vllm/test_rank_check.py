"""Which GPUs rank files fit, whether or not their record lists them."""

from functools import cache

import pytest

from normalize_ckpt import check, convert
from normalize_ckpt.mappings.gpus import ARCHS
from normalize_ckpt.mappings.vllm.classes import CLASSES
from tests.support import families
from tests.support.models import edit_json, read_json, with_tokenizer

RECORD = "rank-layout.json"
RANKS = {"tp": 2, "layout": "ranks", "engine_version": "0.35.0"}
UNPADDED = ["sm80", "sm86", "sm89", "sm120"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda kind: with_tokenizer(families.save(tmp_path_factory.mktemp(kind), kind)))


def verdicts(folder, **options):
    results = {gpu: check(folder, gpu_arch=gpu, **options) for gpu in ARCHS}
    return {gpu: [f.code for f in (*r.findings, *r.skipped)] for gpu, r in results.items()}


def fit_only(gpus):
    return {gpu: [] if gpu in gpus else ["gpu-mismatch"] for gpu in ARCHS}


@pytest.mark.parametrize(
    ("kind", "gpu", "listed", "fitting"),
    [
        ("llama", None, ["sm80", "sm90", "sm100"], ARCHS),
        ("llama", "sm120", list(ARCHS), ARCHS),
        ("deepseek-v3", "sm80", ["sm80"], UNPADDED),
        ("deepseek-v3", "sm90", ["sm90"], ["sm90"]),
        ("deepseek-v3", "sm100", ["sm100"], ["sm100", "sm103"]),
        ("deepseek-v3", "sm103", ["sm100", "sm103"], ["sm100", "sm103"]),
        ("deepseek-v3", "sm120", UNPADDED, UNPADDED),
    ],
)
def test_the_tables_judge_gpus_that_the_record_omits(source, out, kind, gpu, listed, fitting):
    convert(source(kind), out, gpu_arch=gpu, **RANKS)
    assert read_json(out / RECORD)["gpu_archs"] == listed
    assert verdicts(out) == fit_only(fitting)
    assert [found.code for found in check(out).notes] == ["gpu-specific"] * (fitting != ARCHS)


def test_on_another_release_too(source, out):
    convert(source("deepseek-v3"), out, gpu_arch="sm80", **RANKS)
    assert verdicts(out, engine_version="0.34.0") == fit_only([*UNPADDED, "sm90"])
    assert verdicts(out, engine_version="0.30.0") == fit_only(ARCHS)


def test_without_a_table_they_are_not_judged(source, out, monkeypatch):
    convert(source("llama"), out, **RANKS)
    monkeypatch.delitem(CLASSES, "llama")
    listed = {"sm80": [], "sm90": [], "sm100": []}
    assert verdicts(out) == {gpu: ["ranks-unjudged"] for gpu in ARCHS} | listed


def test_nor_by_a_table_that_the_record_contradicts(source, out):
    convert(source("deepseek-v3"), out, gpu_arch="sm80", **RANKS)
    edit_json(out / RECORD, gpu_archs=["sm80", "sm100"])
    assert [found.code for found in check(out, gpu_arch="sm103").skipped] == ["ranks-unjudged"]
