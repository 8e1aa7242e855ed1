"""--target sglang, as far as it can be tested without SGLang. `make test-sglang` does the rest."""

import json

import pytest
import yaml
from click.testing import CliRunner
from safetensors.torch import load, save

from normalize_ckpt import UsageError, batch, check, convert
from normalize_ckpt.cli import commands
from tests.support import families
from tests.support.models import (
    assert_same_tensors,
    codes,
    edit_json,
    read_json,
    tensors_in,
    with_tokenizer,
)
from tests.support.samples import GGUF

SGLANG = {"target": "sglang"}


def test_the_folder_and_the_launch_line_are_sglangs(base, out):
    (base / "vllm.yaml").write_text("tensor-parallel-size: 8\n")
    report = convert(base, out, **SGLANG, tp=2, pp=2)
    flags = "--tp-size 2 --pp-size 2 --load-format sharded_state --dtype bfloat16"
    assert report.command == f"sglang serve --model-path {out} {flags}"
    assert yaml.safe_load((out / "sglang.yaml").read_text())["pp-size"] == 2
    assert not (out / "vllm.yaml").exists()
    files = sorted(file.name for file in out.glob("model*"))
    assert files == [f"model-rank-{rank}-part-0.safetensors" for rank in range(4)]
    assert read_json(out / "normalize-ckpt.json")["engine_version"] == "1.0.1"


def test_another_engines_file_is_not_carried_over(base, out, tmp_path):
    convert(base, out, **SGLANG)
    convert(out, tmp_path / "again")
    assert [file.name for file in (tmp_path / "again").glob("*.yaml")] == ["vllm.yaml"]


@pytest.mark.parametrize(
    ("version", "layout", "warning"),
    [
        ("0.35.0", "hf", "layout-fallback"),
        ("1.0.1", "ranks", None),
        ("1.0.2", "ranks", "engine-newer"),
    ],
)
def test_the_version_is_sglangs(base, out, version, layout, warning):
    with_tokenizer(base)
    report = convert(base, out, **SGLANG, tp=2, engine_version=version)
    assert report.layout == layout
    assert [f.code for f in report.findings if f.warning] == [warning] * bool(warning)
    skipped = check(base, **SGLANG, engine_version=version).skipped
    assert [finding.code for finding in skipped] == ["engine-unjudged"] * bool(warning)


def test_an_installed_sglang_gives_the_version(base, tmp_path, monkeypatch):
    for name, version in (("sglang", "0.5.9"), ("vllm", "0.30.0")):
        (tmp_path / f"{name}.py").touch()
        (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert check(base, **SGLANG).engine_version == "0.5.9"


@pytest.mark.parametrize("kind", ["gemma2", "deepseek-v3", "gpt-oss", "llava"])
def test_what_is_not_proved_gets_the_hf_layout(tmp_path, out, refused, kind):
    source = families.save(tmp_path / "in", kind)
    refused(source, "SGLang 1.0.1", **SGLANG, tp=2, layout="ranks")
    report = convert(source, out, **SGLANG, tp=2)
    assert (report.layout, "layout-fallback" in codes(report)) == ("hf", True)
    assert report.command.endswith("--tp-size 2")


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("llama-biased", {}, "mlp_bias is false"),
        ("qwen3-moe-sparse", {}, "dense MLP layers"),
        ("gpt2", {"tie_word_embeddings": False}, "always ties lm_head"),
        ("mixtral", {"head_dim": 32}, "ignores head_dim"),
    ],
)
def test_what_sglang_would_get_wrong_is_told(tmp_path, out, refused, kind, changes, words):
    source = families.save(tmp_path / "in", kind, **changes)
    refused(source, words, **SGLANG, layout="ranks")
    assert any(words in f.message for f in convert(source, out, **SGLANG).findings if f.warning)
    assert any(words in p.message for p in check(source, **SGLANG).findings)


@pytest.mark.parametrize(
    ("kind", "changes", "options", "words"),
    [
        ("mixtral", {}, {"tp": 3, "pad_for_tp": True}, "TP 3 does not divide"),
        ("granite", {}, {"pp": 2}, "no pipeline stages"),
        ("deepseek-v3", {"n_routed_experts": 6}, {"tp": 4, "ep": True}, "its 6 experts"),
    ],
)
def test_sizes_that_sglang_cannot_take_are_refused(
    tmp_path, refused, kind, changes, options, words
):
    source = families.save(tmp_path / "in", kind, **changes)
    refused(source, words, **SGLANG, **options)
    sizes = {key: value for key, value in options.items() if key != "pad_for_tp"}
    assert any(words in p.message for p in check(source, **SGLANG, **sizes).findings)


def test_a_head_that_sglang_would_not_tie_is_written_out(tmp_path, out):
    source = families.save(tmp_path / "in", "llama-tied")
    assert "head-written" not in codes(convert(source, tmp_path / "tied", **SGLANG, tp=2))
    assert "head-written" in codes(convert(source, out, **SGLANG, pp=2, layout="hf"))
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
    tensors = tensors_in(out)
    assert tensors["lm_head.weight"].equal(tensors["model.embed_tokens.weight"])


def test_flags_for_vllm_are_refused(base, adapter, refused):
    refused(base, "--engine-python", error=UsageError, **SGLANG, engine_python="python")
    refused(adapter, "--no-merge", error=UsageError, **SGLANG, base=base, no_merge=True)


def test_check_says_what_it_cannot_judge(base):
    assert check(with_tokenizer(base), **SGLANG, tp=2).exit_code == 0
    edit_json(base / "config.json", architectures=["ArceeForCausalLM"])
    result = check(base, **SGLANG)
    assert result.exit_code == 5
    assert "architecture-unjudged" in [finding.code for finding in result.skipped]
    assert "gguf-unjudged" in [finding.code for finding in check(GGUF, **SGLANG).skipped]


def test_check_takes_an_adapter_for_something_to_merge(base, adapter):
    commands = [p.command for p in check(adapter, **SGLANG, base=base).findings if p.repairable]
    assert commands
    assert all("--target sglang" in command and "--no-merge" not in command for command in commands)


@pytest.mark.parametrize(("made", "other"), [("sglang", "vllm"), ("vllm", "sglang")])
def test_rank_files_fit_one_engine(base, out, made, other):
    report = convert(with_tokenizer(base), out, target=made, tp=2, layout="ranks")
    result = check(out, target=made)
    assert (result.exit_code, result.command) == (0, report.command)
    assert [p.code for p in check(out, target=other).findings] == ["engine-mismatch"]


def test_files_that_vllm_saved_beside_an_old_record_are_vllms(base, out):
    convert(with_tokenizer(base), out, tp=2)
    for file in out.glob("*.safetensors"):
        file.write_bytes(save(load(file.read_bytes())))  # without our metadata
    assert [p.code for p in check(out, **SGLANG).findings] == ["engine-mismatch"]


def test_stages_are_not_taken_for_ranks(base, out):
    report = convert(with_tokenizer(base), out, **SGLANG, tp=2, layout="ranks", pp=2)
    assert check(out, **SGLANG).command == report.command
    assert [p.code for p in check(out, **SGLANG, tp=4).findings] == ["tp-mismatch"]
    assert [p.code for p in check(out, **SGLANG, pp=1).findings] == ["pp-mismatch"]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("qwen3-tied", {"tp": 2, "pp": 2}), ("gemma3", {"tp": 4}), ("mixtral", {"tp": 2, "ep": True})],
)
def test_the_way_back(tmp_path, out, kind, sizes):
    source = families.save(tmp_path / "in", kind)
    assert convert(source, out, **SGLANG, **sizes).layout == "ranks"
    convert(out, tmp_path / "back", target="hf")
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors_in(source))


def test_rank_files_without_their_record_are_not_vouched_for(base, out):
    convert(with_tokenizer(base), out, **SGLANG, tp=2, layout="ranks")
    (out / "rank-layout.json").unlink()
    assert [finding.code for finding in check(out, **SGLANG).skipped] == ["ranks-unjudged"]


def test_a_batch_takes_the_target(base, tmp_path):
    job = {"src": str(base), "dst": "served", "target": "sglang", "tp": 2}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in job.items())
    (file := tmp_path / "jobs.toml").write_text("[[job]]\n" + "".join(lines))
    assert batch(file).jobs[0].report.command.startswith("sglang serve")


@pytest.mark.parametrize("kind", ["llama", "gemma2", "deepseek-v3", "mixtral", "llava"])
def test_nothing_is_said_of_vllm(tmp_path, out, kind):
    source = families.save(tmp_path / "in", kind)
    edit_json(source / "config.json", topk_method=...)
    for words in (["check", source], ["convert", source, out], ["check", out]):
        words += ["--target", "sglang", "--tp", "2"]
        said = CliRunner().invoke(commands, list(map(str, words))).output.replace(str(tmp_path), "")
        assert "sglang" in said.lower()
        assert "vllm" not in said.lower()
