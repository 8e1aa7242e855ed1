"""Configs and tokenizers, as transformers 4 and 5 read them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

from normalize_ckpt import check, convert
from normalize_ckpt.formats import tokenizer_json
from tests.support import ROOT, unavailable
from tests.support.models import edit_json, load, logits, read_json, save_tiny, with_tokenizer

SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"
OLDER = ROOT / ".tools" / "transformers4"
READER = """
import json, sys, transformers
def read(folder):
    config = transformers.AutoConfig.from_pretrained(folder).to_dict()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        config["special"] = tokenizer.additional_special_tokens
    except Exception as error:
        config["special"] = str(error)
    return config
print(json.dumps([transformers.__version__, *map(read, sys.argv[1:])]))
"""
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LAYERED = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 77.0},
}


def as_transformers_4_reads(*folders):
    if not (OLDER / "ready").exists():
        unavailable("transformers 4 is not installed; `make test` installs it")
    environment = {**os.environ, "PYTHONPATH": str(OLDER), "USE_TORCH": "0"}
    printed = subprocess.check_output([sys.executable, "-c", READER, *folders], env=environment)
    version, *configs = json.loads(printed)
    assert version.startswith("4.")
    return configs


def test_what_transformers_5_saves_is_read_alike_by_4(tmp_path, repaired):
    sources = [
        save_tiny(tmp_path / "llama", rope_parameters=LLAMA3 | {"rope_theta": 5e5}),
        save_tiny(tmp_path / "gemma", "gemma3", rope_parameters=LAYERED),
        save_tiny(tmp_path / "moe", "qwen3-moe"),
        save_tiny(tmp_path / "neox", "neox", rope_parameters={"rope_theta": 5e5}, rotary_pct=0.5),
    ]
    found = ["config-respelled", "tokenizer-respelled"]
    for source in sources:
        edit_json(with_tokenizer(source) / SETTINGS, extra_special_tokens=["<|pad|>"])
        assert not check(source).findings
    outs = [repaired(source, *found, engine_version="0.11") for source in sources]
    before, llama, gemma, moe, neox = as_transformers_4_reads(sources[0], *outs)
    assert (before["rope_theta"], before["rope_scaling"]) == (10000, None)
    assert "TokenizersBackend" in before["special"]
    assert (llama["rope_theta"], llama["rope_scaling"], llama["special"]) == (
        5e5,
        LLAMA3,
        ["<|pad|>"],
    )
    assert (gemma["rope_theta"], gemma["rope_local_base_freq"]) == (5e5, 77)
    assert gemma["rope_scaling"] == {"rope_type": "linear", "factor": 8}
    assert (moe["num_experts"], neox["rotary_emb_base"], neox["rotary_pct"]) == (4, 5e5, 0.5)
    for source, out in zip(sources, outs, strict=True):
        assert torch.equal(logits(load(out)), logits(load(source)))
        tokenizers = [
            transformers.AutoTokenizer.from_pretrained(folder) for folder in (source, out)
        ]
        assert (
            len({(*t("Hi <|pad|> there").input_ids, *t.all_special_ids) for t in tokenizers}) == 1
        )


@pytest.mark.parametrize("spelling", ["Infinity", '{"__float__": "Infinity"}'])
def test_infinity_and_crlf(base, out, spelling):
    text = (base / "config.json").read_text().replace("{", f'{{"limit": [0, {spelling}],', 1)
    (base / "config.json").write_text(text, newline="\r\n")
    convert(base, out)
    assert read_json(out / "config.json")["limit"] == [0, float("inf")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["tokenizer.json", SETTINGS, "chat_template.jinja"])
def test_side_files_as_windows_saves_them(base, repaired, name, encoding):
    def prompt(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}]).input_ids

    expected = prompt(with_tokenizer(base))
    (base / name).write_text((base / name).read_text(), encoding=encoding)
    assert prompt(repaired(base, "reencoded")) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"name": "Zoë"}'.encode("cp1252"), "is not UTF-8"),
        (b'{"a":' * 200 + b"1" + b"}" * 200, "nested more than 100"),
        (b"[" * 1_000_000, "nested more than 100"),
    ],
    ids=["cp1252", "deep", "endless"],
)
def test_json_that_cannot_be_read(base, refused, content, words):
    (base / "config.json").write_bytes(content)
    refused(base, "config.json", words)


@pytest.mark.parametrize("whole_below", [0, 1 << 20])
def test_a_truncated_tokenizer(monkeypatch, base, refused, whole_below):
    monkeypatch.setattr(tokenizer_json, "PARSED_WHOLE_BELOW", whole_below)
    file = with_tokenizer(base) / "tokenizer.json"
    assert tokenizer_json.read_tokens(file).ordinary == len(read_json(file)["model"]["vocab"])
    file.write_text(file.read_text()[:-40])
    refused(base, "tokenizer.json is not valid JSON")


@pytest.mark.parametrize("named", ["Xenova/gpt-4o", "org/model-3.5", "org/model--own.Tokenizer"])
def test_an_auto_map_may_name_another_repository(base, named):
    edit_json(with_tokenizer(base) / "config.json", auto_map={"AutoTokenizer": named})
    assert check(base).findings == ()


def test_what_is_missing_comes_from_the_base_and_is_never_invented(base, tmp_path, out, repaired):
    original = with_tokenizer(shutil.copytree(base, tmp_path / "original"))
    (original / "modeling.py").write_text("raise SystemExit")
    edit_json(base / "config.json", auto_map={"AutoModel": "modeling.Model"})
    found = check(base).findings
    assert [(f.code, "--base" in f.fix) for f in found] == [
        ("tokenizer-missing", True),
        ("remote-code-missing", True),
    ]
    assert not {"tokenizer.json", "chat_template.jinja"} & set(convert(base, out).files)
    out = repaired(base, "files-from-base", base=original)
    template = (original / "chat_template.jinja").read_text()
    assert (out / "chat_template.jinja").read_text() == template
    assert read_json(out / SETTINGS)["chat_template"] == template


def test_a_weights_file_keeps_the_tokenizer_beside_it(base, tmp_path, out):
    (tuned := tmp_path / "tuned").mkdir()
    shutil.copy(base / "model.safetensors", with_tokenizer(tuned))
    (tuned / "notes.txt").write_text("not the model's")
    (base / "tokenizer.json").write_text("{}")
    report = convert(tuned / "model.safetensors", out, base=base)
    assert read_json(out / "tokenizer.json") == read_json(tuned / "tokenizer.json")
    assert "notes.txt" not in report.files


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_an_end_of_turn_that_does_not_stop(base, repaired, has_generation_config):
    edit_json(with_tokenizer(base) / SETTINGS, eos_token="<|pad|>")
    assert check(base).ok  # the generation config has it
    for name in ("config.json", GENERATION):
        edit_json(base / name, eos_token_id=0)
    if not has_generation_config:
        (base / GENERATION).unlink()
    out = repaired(base, "stop-token-added")
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [0, 2]


def test_more_tokens_than_rows(base, tmp_path):
    file = with_tokenizer(base) / "tokenizer.json"
    edit_json(file, added_tokens=[{"id": 300, "content": "<image>"}])
    result = check(base)
    assert (result.ok, result.notes[0].code) == (True, "tokens-beyond-rows")
    (base / "chat_template.jinja").write_text("<image>")
    assert [f.subjects for f in check(base).findings] == [("<image>",)]
    small = with_tokenizer(save_tiny(tmp_path / "small", vocab_size=64))
    assert [f.code for f in check(small).findings] == ["tokens-beyond-rows"]


def test_a_tokenizers_remote_code_is_in_the_command(base, out):
    edit_json(with_tokenizer(base) / SETTINGS, auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    (base / "own.py").write_text("raise SystemExit")
    assert "--trust-remote-code" in convert(base, out).command


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def test_two_spellings_of_rope(tmp_path, out, repaired, refused):
    source = save_tiny(tmp_path / "in", "qwen3", rope_parameters=YARN | {"rope_theta": 1e6})
    expected, file = logits(load(source)), with_tokenizer(source) / "config.json"
    edit_json(file, rope_theta=10000)  # left from before, and ignored
    convert(source, out)
    assert torch.equal(logits(load(out)), expected)
    shutil.rmtree(out)
    plain = {"rope_type": "default", "rope_theta": 1e6}
    edit_json(file, rope_theta=..., rope_parameters=plain, rope_scaling=YARN)  # the usual edit
    assert not torch.equal(logits(load(source)), expected)
    assert torch.equal(logits(load(repaired(source, "rope-theta-restored"))), expected)
    edit_json(file, rope_parameters=YARN | {"rope_theta": 1e6, "factor": 2.0})
    refused(source, "contradicts")


def test_the_bases_templates_and_vocabularies_give_way(base, tmp_path, out):
    original = shutil.copytree(base, tmp_path / "original")
    (original / "chat_template.json").write_text('{"chat_template": "old"}')
    (original / "sentencepiece.bpe.model").write_text("old")
    files = convert(with_tokenizer(base), out, base=original).files
    assert not {"chat_template.json", "sentencepiece.bpe.model"} & set(files)


def test_half_a_tokenizer(base):
    (base / "vocab.json").write_text('{"a": 0}')
    (base / SETTINGS).write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert [finding.code for finding in check(base).findings] == ["tokenizer-missing"]
    (base / "merges.txt").write_text("")
    assert check(base / "config.json").command == f"vllm serve {base} --tensor-parallel-size 1"
