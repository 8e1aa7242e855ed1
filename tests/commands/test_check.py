"""Each fault: `check` names it, vLLM agrees, and the command that `check` gives repairs it."""

import json
import os
import shutil
from collections import OrderedDict

import pytest
import torch
import transformers
from safetensors.torch import save_file

from normalize_ckpt import UsageError, check, convert
from tests.support.consolidated import PARAMS, as_the_vendor_has_it
from tests.support.models import (
    SIZES,
    assert_same_tensors,
    codes,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    randomize,
    read_json,
    save_tiny,
    tensors_in,
    tiny,
    with_tokenizer,
)
from tests.support.vlms import save_vlm, tiny_vlm

WEIGHTS, CONFIG, INDEX = "model.safetensors", "config.json", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def renamed(rule):
    return lambda folder: edit_tensors(
        folder / WEIGHTS, lambda ts: {rule(n): t for n, t in ts.items()}
    )


def added(**shapes):
    extra = {name.replace("__", "."): torch.ones(shape) for name, shape in shapes.items()}
    return lambda folder: edit_tensors(folder / WEIGHTS, lambda ts: ts | extra)


def configured(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def encoded(encoding):
    return lambda f: (f / CONFIG).write_text(json.dumps(read_json(f / CONFIG)), encoding=encoding)


def surplus_head(folder):
    edit_tensors(folder / WEIGHTS, lambda ts: ts | {HEAD: ts[EMBEDDING].clone()})


def stale_index(folder):
    (folder / INDEX).write_text(
        json.dumps({"weight_map": {HEAD: "model-00001-of-00030.safetensors"}})
    )
    tensors = tensors_in(folder)
    (folder / WEIGHTS).unlink()
    save_file({HEAD: tensors.pop(HEAD)}, folder / "model-00000-of-00002.safetensors")
    save_file(tensors, folder / "model-00001-of-00002.safetensors")


def stray(folder):
    save_file({"state.0.exp_avg": torch.ones(3)}, folder / "optimizer.safetensors")


def pickled(name, wrap=OrderedDict):
    def change(folder):
        torch.save(wrap(tensors_in(folder)), folder / name)
        (folder / WEIGHTS).unlink()

    return change


def prefixed(prefix):
    return renamed(lambda name: prefix + name)


def respelled(old, new):
    return renamed(lambda name: name.replace(old, new))


WRAPPED, MOVED, REJECTS = "wrappers-stripped", "prefixes-restored", "rejects"
# The model, the damage, the code that `check` gives (None: it is no fault), and vLLM's verdict.
FAULTS = {
    "wrappers": ("llama", prefixed("module._orig_mod."), WRAPPED, REJECTS),
    "mid-key": ("qwen3", respelled(".mlp", "._checkpoint_wrapped_module.mlp"), WRAPPED, REJECTS),
    "TRL's prefix": ("llama", prefixed("pretrained_model."), WRAPPED, REJECTS),
    "value head": ("llama", added(v_head__summary__weight=(1, 128)), "value-head-dropped", REJECTS),
    "an unknown tensor": ("qwen3", added(probe__weight=(1,)), "unmapped-tensors", REJECTS),
    "rotary buffer": ("llama", added(model__rotary_emb__inv_freq=(8,)), None, "serves"),
    "text part of a VLM": ("gemma2", respelled("model.", "model.language_model."), MOVED, REJECTS),
    "no prefix": ("qwen3-tied", respelled("model.", ""), MOVED, REJECTS),
    "surplus head": ("llama-tied", surplus_head, None, "serves"),
    "head alone": ("qwen3-tied", respelled(EMBEDDING, HEAD), "embedding-restored", "is wrong"),
    "tied by mistake": ("qwen3", configured(tie_word_embeddings=True), None, "serves"),
    "vocab_size": ("qwen3", configured(vocab_size=290), "vocab-size-set", REJECTS),
    "vocab_size, no table": ("gemma2", configured(vocab_size=290), "vocab-size-set", REJECTS),
    "BOM": ("llama", encoded("utf-8-sig"), "reencoded", REJECTS),
    "UTF-16": ("llama", encoded("utf-16"), "reencoded", REJECTS),
    "stale index": ("llama", stale_index, "index-stale", REJECTS),
    "optimizer": ("llama", stray, "stray-weights", REJECTS),
    ".pth": ("llama", pickled("final.pth"), "format-converted", REJECTS),
    ".bin": ("llama", pickled("pytorch_model.bin"), None, "serves"),
    "a nested state dict": (
        "llama",
        pickled("pytorch_model.bin", lambda tensors: {"state_dict": tensors, "step": 5}),
        "format-converted",
        REJECTS,
    ),
    # vLLM leaves these biases as it finds the memory, which the oracle has zeroed.
    "idle bias flag": ("mistral", configured(attention_bias=True), "config-completed", "serves"),
    # Only since 0.7.2, and only where transformers' own class can stand in.
    "FSDP class": (
        "qwen3",
        configured(architectures=["FSDPQwen3ForCausalLM"]),
        "architecture-renamed",
        "serves",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.one_in(2)
def test_a_fault_is_named_and_repaired(tmp_path, out, repaired, verdict, name):
    kind, damage, code, engines = FAULTS[name]
    source = with_tokenizer(save_tiny(tmp_path / "in", kind))
    original, expected = tensors_in(source), logits(load(source))
    damage(source)
    assert verdict(source, expected) == engines
    if code:
        out = repaired(source, code)
    else:
        assert check(source).ok
        convert(source, out)
    assert_same_tensors(tensors_in(out), original)
    assert torch.equal(logits(load(out)), expected)
    assert verdict(out, expected) == "serves"


@pytest.mark.parametrize(
    ("kind", "published", "found", "engines"),
    [
        ("llava", True, ["vision-level-added"], "rejects"),
        ("gemma3", False, ["vision-level-added"], "rejects"),
        ("qwen2_5_vl", False, [], "serves"),
        ("glm4v", True, ["config-completed"], "is wrong"),
        ("qwen3_vl_moe", True, ["experts-turned", "config-completed"], "rejects"),
    ],
)
def test_vlms_as_transformers_saves_them(
    tmp_path, out, repaired, verdict, kind, published, found, engines
):
    model = tiny_vlm(kind)
    source, expected = (
        save_vlm(model, tmp_path / "in", save_original_format=published),
        logits(model),
    )
    flags = {"language_model_only": kind not in ("llava", "gemma3")}
    assert verdict(source, expected, **flags) == engines
    out = repaired(source, *found) if found else convert(source, out).destination
    assert check(source).exit_code == bool(found)
    assert verdict(out, expected, **flags) == "serves"
    assert distance(logits(load(out, type(model))), expected) < 1e-6


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
def test_nested_names_stop_only_an_older_engine(tmp_path, repaired, kind):
    model = tiny_vlm(kind)
    source = save_vlm(model, tmp_path / "in", save_original_format=False)
    found = [f.code for f in check(source, engine_version="0.8.5").findings]
    assert "vlm-names-nested" in found
    ours = tensors_in(repaired(source, *found, engine_version="0.8.5"))
    published = tensors_in(save_vlm(model, tmp_path / "published"))
    assert_same_tensors({n.replace(".vision_model", ""): t for n, t in ours.items()}, published)


@pytest.mark.parametrize(
    ("kind", "found", "engines"),
    [("mixtral", "experts-renamed", "rejects"), ("qwen3-moe", None, "serves")],
)
def test_fused_experts(tmp_path, repaired, verdict, kind, found, engines):
    model = tiny(kind, torch.float32)
    model.save_pretrained(source := tmp_path / "in", save_original_format=False)
    model.save_pretrained(tmp_path / "published")
    assert verdict(with_tokenizer(source), logits(model)) == engines
    assert [finding.code for finding in check(source).findings] == [found] * bool(found)
    older = [found or "experts-split"]
    out = repaired(source, *older, engine_version="0.24")
    assert_same_tensors(tensors_in(out), tensors_in(tmp_path / "published"))
    assert verdict(out, logits(model)) == "serves"


def test_deepseek_needs_what_transformers_leaves_unsaid(tmp_path, repaired, verdict):
    sizes = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    sizes |= {"moe_intermediate_size": 64, "first_k_dense_replace": 1, "num_key_value_heads": 8}
    config = transformers.DeepseekV3Config(**SIZES | sizes, q_lora_rank=48, kv_lora_rank=40)
    model = transformers.DeepseekV3ForCausalLM(config).eval()
    randomize(model.named_parameters())
    model.save_pretrained(source := tmp_path / "in")
    assert verdict(with_tokenizer(source), logits(model)) != "serves"
    assert verdict(repaired(source, "config-completed"), logits(model)) == "serves"


def test_a_head_that_differs_stops_only_an_older_engine(base, repaired):
    edit_json(with_tokenizer(base) / CONFIG, tie_word_embeddings=True)
    out = repaired(base, "untied", engine_version="0.28")
    assert read_json(out / CONFIG)["tie_word_embeddings"] is False


def test_a_reward_models_head_is_kept(base, out):
    added(v_head__weight=(1, 128), score__weight=(1, 128))(base)
    edit_json(base / CONFIG, architectures=["InternLM2ForRewardModel"])
    convert(base, out)
    assert {"v_head.weight", "score.weight"} <= tensors_in(out).keys()


def test_rename(base, out, refused):
    expected = tensors_in(base)
    renamed(lambda name: f"policy.{name}".replace("policy.lm_head", "output"))(base)
    assert "--rename" in check(base).findings[1].fix
    refused(base, "the same name", rename={"policy.model.norm": "x", "output": "x"})
    report = convert(base, out, rename=["policy.=", ("output", "lm_head"), "typo=x"])
    assert codes(report) == ["renamed", "rename-unmatched"]
    assert_same_tensors(tensors_in(out), expected)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 4900000000\n"


def test_every_bad_file_and_every_other_problem_at_once(tmp_path, refused):
    tiny().save_pretrained(source := tmp_path / "in", max_shard_size="150kB")
    first, second, third, *_ = sorted(with_tokenizer(source).glob("model-*"))
    first.write_bytes(POINTER)
    second.write_bytes(second.read_bytes()[:-9])
    third.unlink()
    (source / "figure.png").write_bytes(POINTER)
    (source / "modeling.py").symlink_to("gone")
    (source / "generation_config.json").write_text("{")
    result = check(source, tp=3)
    assert [(f.code, *f.subjects) for f in result.findings] == [
        ("lfs-pointer", first.name),
        ("file-truncated", second.name),
        ("file-missing", third.name),
        ("json-invalid", "generation_config.json"),
        ("file-missing", "modeling.py"),
        ("tp-indivisible", "attention heads"),
    ]
    assert not any(finding.repairable or finding.command for finding in result.findings)
    assert "still being written" in result.findings[1].fix
    assert [finding.code for finding in result.skipped] == ["tensors-unjudged"]
    refused(source, first.name, "4 more")


def without(*names):
    return lambda f: edit_tensors(
        f / WEIGHTS, lambda ts: {n: t for n, t in ts.items() if not n.startswith(names)}
    )


BEYOND_REPAIR = {
    "LFS pointer": ("llama", lambda f: (f / WEIGHTS).write_bytes(POINTER), "lfs-pointer"),
    "truncated": ("llama", lambda f: os.truncate(f / WEIGHTS, 9999), "file-truncated"),
    "no head": ("qwen3", without(HEAD), "head-missing"),
    "no head, no table": ("mixtral", without(HEAD), "head-missing"),
    "no layer, no table": ("gemma2", without("model.layers.1."), "tensor-missing"),
    "placeholders": ("qwen3", added(model__norm__weight=(0,)), "placeholders"),
    "prefix tuning": ("llama", added(model__prefix_encoder__weight=(4,)), "prefix-tuned"),
    "the same values": ("llama", added(module__model__norm__weight=(128,)), "names-collide"),
}


@pytest.mark.parametrize("name", BEYOND_REPAIR)
def test_a_fault_beyond_repair(tmp_path, refused, verdict, name):
    kind, damage, code = BEYOND_REPAIR[name]
    expected = logits(load(source := with_tokenizer(save_tiny(tmp_path / "in", kind))))
    damage(source)
    [finding] = check(source).findings
    assert (finding.code, finding.repairable) == (code, False)
    assert verdict(source, expected) == ("is wrong" if code == "head-missing" else "rejects")
    refused(source, finding.message)


def test_consolidated_weights_from_before_the_training(tmp_path, repaired, verdict):
    source = with_tokenizer(save_tiny(tmp_path / "in", "mistral", num_key_value_heads=2))
    save_file(as_the_vendor_has_it(source), source / "consolidated.safetensors")
    (source / "params.json").write_text(json.dumps(PARAMS["mistral"] | {"rope_theta": 1e4}))
    assert check(source).ok  # as the vendor ships it
    edit_tensors(source / WEIGHTS, lambda ts: ts["model.layers.1.mlp.up_proj.weight"].neg_())
    expected = logits(load(source))
    assert verdict(source, expected) == "is wrong"
    assert verdict(repaired(source, "consolidated-differs"), expected) == "serves"


def test_a_training_runs_folder(base, tmp_path, refused):
    for step in (1000, 900):
        shutil.copytree(base, tmp_path / "run" / f"checkpoint-{step}")
    [finding] = check(tmp_path / "run").findings
    assert finding.code == "several-checkpoints"
    refused(tmp_path / "run", "checkpoint-900, checkpoint-1000")


def test_a_checkpoint_that_is_still_being_written(base, refused):
    (with_tokenizer(base) / WEIGHTS).rename(base / ".tmpAb3xYz")
    assert [finding.code for finding in check(base).findings] == ["still-being-written"]
    refused(base, "wait")


def test_the_hubs_cache(base, tmp_path, out):
    repository = tmp_path / "models--org--name"
    for folder in ("blobs", "refs", "snapshots/c0ffee"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text("c0ffee")
    for i, file in enumerate(with_tokenizer(base).iterdir()):
        shutil.copy(file, repository / "blobs" / str(i))
        (repository / "snapshots" / "c0ffee" / file.name).symlink_to(f"../../blobs/{i}")
    assert check(repository).ok
    convert(repository, out)
    assert not any(file.is_symlink() for file in out.iterdir())
    assert_same_tensors(tensors_in(out), tensors_in(base))


def test_what_lies_beside_the_weights(base, out):
    for name in ("optimizer.pt", "sparse_linear.pt", "tf_model.h5", "speech/model.safetensors"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("x")
    (base / "sampler.py").write_text("")
    assert check(with_tokenizer(base)).ok
    found = {finding.code: finding.subjects for finding in convert(base, out).findings}
    assert found["files-left-out"] == ("sparse_linear.pt", "speech")
    assert found["training-state-left-out"] == ("optimizer.pt",)
    assert (out / "sampler.py").exists()


def test_a_stray_file_is_not_taken_for_the_model(base, out):
    expected = tensors_in(base)
    torch.save(expected, base / "pytorch_model.bin")
    (base / WEIGHTS).unlink()
    save_file({"weight": torch.ones(1)}, base / "projector.safetensors")
    assert "files-left-out" in codes(convert(base, out))
    assert_same_tensors(tensors_in(out), expected)


def test_weights_that_the_config_names(base, out):
    expected = tensors_in(base)
    (base / WEIGHTS).rename(base / "tuned.safetensors")
    save_file({name: t * 2 for name, t in expected.items()}, base / WEIGHTS)
    edit_json(base / CONFIG, transformers_weights="tuned.safetensors")
    convert(base, out)
    assert_same_tensors(load(out, dtype=torch.bfloat16).state_dict(), expected)


def test_an_embedding_model_with_a_generators_class_name(base, out):
    edit_tensors(
        base / WEIGHTS, lambda ts: {n.removeprefix("model."): t for n, t in ts.items() if n != HEAD}
    )
    (base / "modules.json").write_text('[{"path": ""}]')
    assert not check(with_tokenizer(base)).findings
    assert convert(base, out, tp=2).layout == "hf"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_deep_finds_a_value_that_is_not_finite(tmp_path, dtype, value):
    source = with_tokenizer(save_tiny(tmp_path / "in", dtype=dtype))
    assert check(source, deep=True).ok
    edit_tensors(source / WEIGHTS, lambda ts: ts[HEAD][299, 127:].fill_(value))
    assert check(source).ok
    assert [(f.code, f.subjects) for f in check(source, deep=True).findings] == [
        ("not-finite", (HEAD,))
    ]


def test_float16(base, tmp_path, repaired, refused):
    edit_json(with_tokenizer(base) / CONFIG, dtype="float16")
    edit_tensors(base / WEIGHTS, lambda ts: ts[HEAD][0, :1].fill_(-65536))
    repaired(base, "float16-overflow", deep=True)
    gemma = with_tokenizer(save_tiny(tmp_path / "gemma", "gemma2", dtype=torch.float16))
    assert [note.code for note in check(gemma).notes] == ["float16-unstable"]
    assert "float16-unstable" in [f.code for f in check(gemma, engine_version="0.6.6").findings]
    refused(gemma, "overflows in float16", dtype="float16")


def test_rank_files(base, out):
    convert(with_tokenizer(base), out, tp=4, layout="ranks")
    result = check(out)
    assert (result.ok, result.tp, "sharded_state" in result.command) == (True, 4, True)
    assert result.bytes_per_gpu == check(base, tp=4).bytes_per_gpu
    assert [finding.code for finding in check(out, tp=2).findings] == ["tp-mismatch"]
    for rank in (3, 1):
        (out / f"model-rank-{rank}-part-0.safetensors").unlink()
        assert [finding.code for finding in check(out).findings] == ["file-missing"]


@pytest.mark.parametrize(
    "kind", ["gemma2", "gemma3", "mixtral", "qwen2-moe", "qwen3-moe", "gpt-oss"]
)
def test_every_family_is_held_to_its_table(tmp_path, refused, kind):
    source = with_tokenizer(save_tiny(tmp_path / "in", kind))
    assert check(source).ok
    added(model__extra=(1,))(source)
    assert [finding.code for finding in check(source).findings] == ["unmapped-tensors"]
    respelled("down_proj" if kind != "mixtral" else "w2", "down_projs.0")(source)
    refused(source, "lacks model.layers.0.")


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "llama"},
        {"model_type": ...},
        {"layer_types": ["full_attention"] * 3},
        {"pad_token_id": 300},
        {"rms_norm_eps": "1e-6"},
        {"dtype": "bf16"},
        {"hidden_act": "swiglu"},
    ],
    ids=str,
)
@pytest.mark.one_in(3)
def test_a_field_that_no_shape_bears_out(tmp_path, verdict, changes):
    expected = logits(load(source := with_tokenizer(save_tiny(tmp_path / "in", "qwen2"))))
    edit_json(source / CONFIG, **changes)
    assert [(f.code, *f.subjects) for f in check(source).findings] == [("config-invalid", *changes)]
    assert verdict(source, expected) != "serves"


def test_dropping_trained_layers_is_never_offered_as_a_repair(base):
    edit_json(with_tokenizer(base) / CONFIG, num_hidden_layers=1)
    [finding] = check(base).findings
    assert (finding.repairable, "num_hidden_layers" in finding.fix) == (False, True)


def test_a_model_that_is_published_with_its_adapters(base, out):
    added(model__layers__0__mlp__up_proj__lora_A__vision__weight=(2, 128))(base)
    edit_json(base / CONFIG, architectures=["Phi4MMForCausalLM"], model_type="phi4mm")
    convert(base, out)
    assert_same_tensors(tensors_in(out), tensors_in(base))


def test_allow_makes_an_unrepairable_problem_a_note(base):
    assert "tokenizer-missing" in [problem.code for problem in check(base).findings]
    result = check(base, allow="tokenizer-missing")
    assert "tokenizer-missing" not in [problem.code for problem in result.findings]
    assert "tokenizer-missing" in [note.code for note in result.notes]
    with pytest.raises(UsageError, match="cannot get past file-truncated"):
        check(base, allow="file-truncated")
    with pytest.raises(UsageError, match="did you mean not-finite"):
        check(base, allow="non-finite")
