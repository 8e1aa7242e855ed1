"""Paths and flags with which an engine would not load a sound output."""

import pytest

from normalize_ckpt import check, convert
from tests.support.findings import planned, refusal, subjects
from tests.support.models import load, logits, save_tiny, with_tokenizer

RELEASE = {"engine_version": "0.35.0"}


@pytest.mark.parametrize("target", ["vllm", "sglang"])
@pytest.mark.parametrize("name", ["run[1]", "run?", "all*/run"])
def test_rank_files_are_refused_a_path_with_a_wildcard(base, tmp_path, target, name):
    out, options = tmp_path / name, {"tp": 2, "target": target}
    assert refusal(with_tokenizer(base), out, **options)[0] == "path-globbed"
    assert "path-globbed" in subjects(convert(base, out, allow="path-globbed", **options).findings)
    assert subjects(check(out, **options).findings) == {"path-globbed": {out.name}}
    assert check(out, allow="path-globbed", **options).ok
    (link := tmp_path / "link").symlink_to(out)
    assert check(link, **options).ok


def test_other_paths_and_targets_are_left_alone(base, tmp_path, monkeypatch):
    assert "path-globbed" not in planned(base, tmp_path / "run[1]", target="hf")
    assert "path-globbed" not in planned(base, tmp_path / "a[" / "b] {c}", tp=2)
    monkeypatch.chdir(base.rename(tmp_path / "run[1]"))
    assert "path-globbed" not in subjects(check(".").findings)


def test_vllm_takes_a_neighbours_weights_in_the_hf_layout_too(base, tmp_path, verdict):
    report = convert(with_tokenizer(base), out := tmp_path / "run[1]")
    assert [f.code for f in report.findings if f.warning] == ["path-globbed"]
    save_tiny(tmp_path / "run1", seed=1)
    assert verdict(out, logits(load(base))) == "is wrong"
    assert "path-globbed" in subjects(check(out).findings)


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("qwen2_5_vl", {"tp": 2}, ["--mm-encoder-tp-mode data", "--language-model-only"]),
        ("qwen2_5_vl", {"layout": "ranks"}, ["--language-model-only"]),
        ("qwen2_5_vl", {"tp": 2, "text_only": True}, []),
        ("qwen2_5_vl", {"tp": 2, "layout": "hf"}, []),
        ("deepseek-v3", {"tp": 2, "gpu_arch": "a100"}, []),  # it has no draft layers
        ("llama", {"tp": 2}, []),
    ],
)
def test_the_flags_that_rank_files_do_not_fit_are_named(family, out, kind, options, named):
    report = convert(family(kind), out, dry_run=True, **RELEASE, **options)
    told = "".join(f.message for f in report.findings if f.code == "serve-flags-unfit")
    flags = ("--mm-encoder-tp-mode data", "--language-model-only", "MTP")
    assert [flag for flag in flags if flag in told] == named
    assert ("--mm-encoder-tp-mode weights" in report.command) == (flags[0] in named)
