"""Hugging Face folders, as people really save them."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from normalize_ckpt import InputError, convert
from tests.support.models import (
    assert_same_tensors,
    codes,
    contents,
    edit_json,
    edit_tensors,
    load,
    logits,
    read_json,
    save_tiny,
    tensors_in,
    tiny,
)

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NORM, HEAD, EMBEDDING = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def sharded(tmp_path):
    tiny().save_pretrained(tmp_path / "sharded", max_shard_size="200kB")
    return tmp_path / "sharded"


@pytest.mark.parametrize("kind", ["llama-tied", "gpt2", "mixtral", "gemma2", "gpt-oss"])
def test_any_architecture_gets_the_hf_layout(tmp_path, out, kind):
    source = save_tiny(tmp_path / "in", kind)
    report = convert(source, out, max_shard_size="150kB")
    assert_same_tensors(tensors_in(out), tensors_in(source))
    assert torch.equal(logits(load(out)), logits(load(source)))
    assert (out / INDEX).exists()
    assert not codes(report)


def test_tensors_of_every_type_and_shape(base, out):
    kinds = [torch.bool, torch.int8, torch.int64, torch.float8_e4m3fn, torch.float64, torch.float16]
    tensors = {str(kind): (torch.rand(3, 5) * 3).to(kind) for kind in kinds}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 4), "x.A_log": torch.rand(3)}
    tensors["nan"] = torch.tensor([torch.nan, torch.inf])
    save_file(tensors, base / WEIGHTS)
    (base / "config.json").write_text("{}")
    convert(base, out, allow="not-finite")
    assert_same_tensors(tensors_in(out), tensors)
    convert(base, out, dtype="float16", force=True, allow="not-finite")
    cast = {name: tensors[name].half() for name in ("torch.float64", "scalar", "empty", "nan")}
    assert_same_tensors(tensors_in(out), tensors | cast)


def test_float16_overflow_is_refused(base, refused):
    edit_tensors(base / WEIGHTS, lambda ts: ts[NORM][5:6].fill_(70000))
    refused(base, NORM, "bfloat16", dtype="float16")


def test_a_float32_master_copy_takes_the_configs_dtype_in_rank_files(tmp_path, out):
    source = save_tiny(tmp_path / "in", dtype=torch.float32)
    edit_json(source / "config.json", dtype="bfloat16")
    assert convert(source, out, tp=2).dtype == "bfloat16"


@pytest.mark.parametrize("given", ["", INDEX, "model-00002-*"])
def test_shards_from_the_folder_the_index_or_any_one(base, sharded, out, given):
    convert(next(sharded.glob(given)) if given else sharded, out)
    assert_same_tensors(tensors_in(out), tensors_in(base))


def test_an_index_that_is_stale_or_absent(base, sharded, out):
    shutil.move(sharded / INDEX, base)
    for source in (base, sharded):
        convert(source, out, force=True)
        assert_same_tensors(tensors_in(out), tensors_in(base))


def test_two_sets_of_weights(base, sharded, out, refused):
    shutil.copy(base / WEIGHTS, sharded / "consolidated.safetensors")
    (sharded / "params.json").write_text("{}")
    shutil.copy(base / WEIGHTS, sharded)
    refused(sharded, "2 sets")
    (sharded / WEIGHTS).rename(sharded / "value_head.safetensors")
    assert convert(sharded, out).findings[0].subjects == ("value_head.safetensors",)
    assert not {"params.json", "consolidated.safetensors"} & contents(out).keys()


def test_a_missing_shard(sharded, refused):
    (shard := next(sharded.glob("model-00002-*"))).unlink()
    refused(sharded, shard.name, "missing")
    edit_json(sharded / INDEX, weight_map={NORM: f"../{WEIGHTS}"})
    refused(sharded, "outside")
    (sharded / INDEX).unlink()
    refused(sharded, "shards named")


def test_wrappers_are_stripped_wherever_they_stand(base, out, refused):
    expected = tensors_in(base)
    inner = "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp"
    wrapped = {"module._orig_mod." + name.replace(".mlp", inner): t for name, t in expected.items()}
    save_file(wrapped | {NORM: torch.ones(128)}, base / WEIGHTS)
    edit_json(base / "config.json", architectures=["FSDPLlamaForCausalLM"])
    refused(base, NORM, "the same name")
    assert convert(base, out, drop=NORM).architecture == "LlamaForCausalLM"
    assert_same_tensors(tensors_in(out), expected)


def test_the_advised_globs_spare_the_model(tmp_path, out, refused):
    source = save_tiny(tmp_path / "in", "gpt2")
    expected = tensors_in(source)
    strays = ["transformer.h.0.own.a", "transformer.h.1.own.b", "transformer.h.0.attn.gain"]
    save_file(expected | {name: torch.ones(1) for name in strays}, source / WEIGHTS)
    globs = ["transformer.h.*.attn.gain", "transformer.h.*.own.*"]
    refused(source, *(f"--drop '{glob}'" for glob in globs))
    convert(source, out, drop=globs)
    assert_same_tensors(tensors_in(out), expected)


def test_an_unmapped_tensor(base, out, refused):
    expected = tensors_in(base)
    extra = {f"probe.summary.{part}": torch.ones(1) for part in ("weight", "bias")}
    save_file(expected | extra | {"model.rotary_emb.inv_freq": torch.ones(8)}, base / WEIGHTS)
    refused(base, "probe.summary.weight", "--drop 'probe.*'")
    assert "unmapped-tensors" in codes(convert(base, out, target="hf", dry_run=True))
    assert codes(convert(base, out, drop=["probe.*", "typo"])) == [
        "dropped",
        "drop-unmatched",
        "idle-dropped",
    ]
    assert_same_tensors(tensors_in(out), expected)


@pytest.mark.parametrize("kept", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_pair_is_written_once_under_the_embeddings_name(tmp_path, out, kept):
    expected = tensors_in(source := save_tiny(tmp_path / "in", "llama-tied"))
    edit_tensors(
        source / WEIGHTS,
        lambda ts: ts.update(dict(zip(kept, [t := ts.pop(EMBEDDING), t.clone()], strict=False))),
    )
    convert(source, out)
    assert_same_tensors(tensors_in(out), expected)


def test_vocab_size_follows_the_tensors(base, out):
    edit_json(base / "config.json", vocab_size=290)
    convert(base, out)
    assert read_json(out / "config.json")["vocab_size"] == 300


@pytest.mark.parametrize(
    ("config", "change", "words"),
    [
        ({}, lambda ts: ts.pop(HEAD), "tie_word_embeddings"),
        ({}, lambda ts: ts.update({NORM: torch.ones(0)}), "ZeRO-3"),
        ({}, lambda ts: ts.update({NORM: torch.ones(128).long()}), f"{NORM} is int64"),
        ({}, lambda ts: ts.update({"_flat_param": torch.ones(8)}), "flat parameter"),
        (
            {},
            lambda ts: ts.update({"model.layers.0.mlp.up_proj.bias": torch.ones(192)}),
            "mlp_bias",
        ),
        ({"num_key_value_heads": 8}, dict, "k_proj.weight is bfloat16[64, 128]"),
        ({"num_hidden_layers": 3}, dict, "lacks model.layers.2"),
        ({"hidden_size": "wide"}, dict, "hidden_size is 'wide'"),
        ({"intermediate_size": ...}, dict, "intermediate_size is missing"),
    ],
)
def test_weights_that_contradict_the_config(base, refused, config, change, words):
    edit_json(base / "config.json", **config)
    edit_tensors(base / WEIGHTS, change)
    refused(base, str(base), words)


@pytest.mark.parametrize(
    ("changes", "tp", "words"),
    [
        ({}, 3, "its 8 attention heads\n  fix: use --tp 1, 2, 4 or 8"),
        (
            {"num_attention_heads": 16, "num_key_value_heads": 2, "intermediate_size": 36},
            8,
            "36 MLP",
        ),
        ({"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}, 3, "2 key/value"),
        (
            {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3},
            3,
            "300 vocabulary",
        ),
        ({"kind": "gpt2"}, 3, "8 attention heads"),
    ],
)
def test_a_tp_size_that_does_not_divide(tmp_path, refused, changes, tp, words):
    refused(save_tiny(tmp_path / "in", **changes), words, tp=tp, layout="hf")


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"kind": "neox"}, {}),
        ({"kind": "phi3"}, {}),
        ({"kind": "mixtral"}, {"gpu_arch": "sm90"}),
        ({"kind": "qwen3-moe"}, {"engine_version": "0.35"}),
        ({}, {"engine_version": "0.6.6"}),
    ],
)
def test_rank_files_are_never_a_guess(tmp_path, out, refused, changes, options):
    source = save_tiny(tmp_path / "in", **changes)
    refused(source, "--layout hf", tp=2, layout="ranks", **options)
    report = convert(source, out, tp=2, **options)
    assert (report.layout, codes(report)) == ("hf", ["layout-fallback"])
    assert (out / "vllm.yaml").read_text() == "tensor-parallel-size: 2\n"


def test_a_newer_engine_gets_a_warning(base, out):
    assert "engine-newer" in codes(convert(base, out, tp=2, engine_version="0.99.0"))


def test_side_files_travel_and_trainer_state_does_not(base, out):
    kept = ["tokenizer.json", "README.md", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    left = [
        "optimizer.pt",
        "trainer_state.json",
        "checkpoint-5/model.safetensors",
        ".git/HEAD",
        "runs/x",
    ]
    for name in kept + left:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("{}")
    (base / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    convert(base, out, target="hf")
    ours = {"SHA256SUMS", "normalize-ckpt.json", "config.json", "generation_config.json", WEIGHTS}
    assert contents(out).keys() == {*kept, *ours, "modules.json"}


def test_bare_weights_take_the_rest_from_base(base, tmp_path, out, refused):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(base / WEIGHTS, bare / "step-9.safetensors")
    (base / "tokenizer.json").write_text("{}")
    refused(bare, "--base")
    convert(bare / "step-9.safetensors", out, base=base)
    assert torch.equal(logits(load(out)), logits(load(base)))
    shutil.copy(base / "config.json", bare)
    assert codes(convert(bare, out, base=base, force=True)) == ["files-from-base"]
    assert (out / "tokenizer.json").exists()


def test_a_config_as_windows_saves_it(base, out):
    config = read_json(base / "config.json")
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    convert(base, out)
    assert read_json(out / "config.json").items() >= config.items()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 4900000000\n"


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        (WEIGHTS, lambda data: data[:-1], "truncated"),
        (WEIGHTS, lambda data: data[:100], "truncated"),
        (WEIGHTS, lambda data: data + b"\0", "1 bytes follow"),
        (WEIGHTS, lambda data: b"", "empty"),
        (WEIGHTS, lambda data: POINTER, "not 4.9 GB"),
        (WEIGHTS, lambda data: b"<html>Sign in</html>", "not a safetensors file"),
        (WEIGHTS, lambda data: data.replace(b'"BF16"', b'"BF17"', 1), "type BF17"),
        (WEIGHTS, lambda data: data.replace(b"layers.1.mlp.up", b"layers.0.mlp.up"), "twice"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[]", "object"),
        ("tokenizer.json", lambda data: POINTER, "git lfs pull"),
    ],
)
def test_damaged_files(base, refused, name, damage, words):
    (base / name).touch()
    (base / name).write_bytes(damage((base / name).read_bytes()))
    refused(base, str(base / name), words)


def test_sources_that_are_no_checkpoint(tmp_path, refused):
    (tmp_path / "empty").mkdir()
    refused(tmp_path / "empty", "no weights")
    refused(tmp_path / "typo", "does not exist")
    refused("unknown://bucket/model", "URL", "s3://")


def test_pytorch_model_bin_with_views_of_shared_storage(base, out):
    expected = tensors_in(base)
    padded = torch.cat([expected[HEAD], expected[EMBEDDING]], 1).T.contiguous().T
    views = {HEAD: padded[:, :128], EMBEDDING: torch.nn.Parameter(padded[:, 128:])}
    torch.save(load(base, dtype=torch.bfloat16).state_dict() | views, base / "pytorch_model.bin")
    (base / WEIGHTS).unlink()
    convert(base, out)
    assert_same_tensors(tensors_in(out), expected)


def test_a_pickle_runs_no_code(base, tmp_path, refused):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (base / WEIGHTS).unlink()
    with zipfile.ZipFile(base / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"w": Payload()}))
    refused(base, "io.open", "no code is ever run")


@pytest.mark.parametrize("name", [WEIGHTS, "pytorch_model.bin"])
@pytest.mark.slow
def test_a_damaged_header_is_refused_or_harmless(base, out, name):
    if name != WEIGHTS:
        torch.save(load_file(base / WEIGHTS), base / name)
        (base / WEIGHTS).unlink()
    rng, data, refusals = np.random.default_rng(0), (base / name).read_bytes(), 0
    for place in [*range(0, 2000, 5), *range(-1500, 0, 10)]:
        damaged = bytearray(data)
        damaged[place] ^= 1 << int(rng.integers(8))
        (base / name).write_bytes(damaged)
        try:
            convert(base, out, dry_run=True)
        except InputError:
            refusals += 1
    assert refusals > 300


def test_t5_1_1_says_tied_and_has_its_own_head(tmp_path, out):
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, vocab_size=50)
    transformers.T5ForConditionalGeneration(config).save_pretrained(source := tmp_path / "in")
    edit_tensors(source / WEIGHTS, lambda ts: ts | {HEAD: ts["shared.weight"] + 1})
    convert(source, out)
    assert_same_tensors(tensors_in(out), tensors_in(source))
    assert read_json(out / "config.json")["tie_word_embeddings"]
