"""Each family's table judges every tensor of a model that transformers made."""

import json
import lzma
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from normalize_ckpt import check, convert, diff
from normalize_ckpt.mappings import architectures
from normalize_ckpt.model import Model
from scripts.draft_family import draft
from tests.support import families, fixtures, packed
from tests.support.findings import refusal, subjects
from tests.support.judge import ONLY_NEWEST, SLOW, python_of
from tests.support.models import (
    TOKENS,
    assert_same_tensors,
    codes,
    distance,
    edit_json,
    edit_tensors,
    logits,
    read_json,
    tensors_in,
    with_tokenizer,
)

NEWEST = {"engine_version": "0.35", "gpu_arch": "sm90"}
RANKS = {"layout": "ranks"} | NEWEST
WEIGHTS = "model.safetensors"


@pytest.fixture
def own(family, tmp_path):
    return lambda kind, **changes: with_tokenizer(
        shutil.copytree(family(kind, **changes), tmp_path / kind)
    )


def problems(folder, **options):
    result = check(folder, **NEWEST | options)
    assert not result.skipped
    return {
        code: of for code, of in subjects(result.findings).items() if code != "config-respelled"
    }


@pytest.mark.parametrize("kind", [*families.RECENT, *families.WITHOUT_RANKS])
def test_a_missing_extra_or_misshapen_tensor_is_found(own, kind):
    source = own(kind)
    healthy = tensors_in(source)
    assert not problems(source, tp=2)
    # One of each shape. The head and the embedding are tied in some.
    names = {t.shape: n for n, t in sorted(healthy.items()) if t.dim() and re.search(r"\.\d\.", n)}
    gone, widened = list(names.values())[::2], list(names.values())[1::2]
    extra = gone[0].rpartition(".")[0] + ".extra.weight"
    damaged = {name: tensor for name, tensor in healthy.items() if name not in gone}
    damaged |= {name: torch.cat([healthy[name]] * 2, -1) for name in widened}
    edit_tensors(source / WEIGHTS, lambda _: damaged | {extra: torch.ones(3)})
    found = problems(source)
    assert (found["tensor-missing"], found["shape-wrong"]) == ({*gone}, {*widened})
    assert found["unmapped-tensors"] == {extra}


@pytest.mark.parametrize("kind", families.RECENT)
@pytest.mark.one_in(4)
def test_resharding_gives_the_rank_files_of_the_original(own, tmp_path, out, kind):
    source = own(kind)
    convert(source, two := tmp_path / "two", tp=2, **RANKS)
    assert not problems(two)
    files = (convert(each, tmp_path / f"4{each.name}", tp=4, **RANKS) for each in (source, two))
    direct, resharded = (sorted(r.destination.glob("*.safetensors")) for r in files)
    assert [f.read_bytes() for f in direct] == [f.read_bytes() for f in resharded] != []
    convert(two, out)
    assert_same_tensors(tensors_in(out), tensors_in(source))


# transformers saves this one's experts apart, and they come back in its vendor's stacks.
SAVED = [kind for kind in families.RECENT if kind != "qwen3.5-moe-text"]


@pytest.mark.parametrize("kind", families.sampled(SAVED, "nemotron-3"))
def test_what_vllm_saved_comes_back(vllm, own, tmp_path, out, kind):
    source = own(kind)
    shutil.copytree(source, saved := tmp_path / "saved", ignore=shutil.ignore_patterns(WEIGHTS))
    vllm.serve(source, save=saved, tensor_parallel_size=2, moe_backend="triton")
    convert(saved, out, source_engine="0.35:triton")
    ours, theirs = tensors_in(out), tensors_in(source)
    assert ours.keys() == theirs.keys()
    assert all(torch.allclose(ours[n].float(), t.float(), 0, 2e-7) for n, t in theirs.items())


def with_shared_keys(source):
    """As Google stores Gemma 4's KV-shared layers."""

    def add(tensors):
        for name in [n for n in tensors if re.search(r"language_model.layers.[01].*\.[kv]_", n)]:
            later = re.sub(r"\d", lambda digit: str(int(digit[0]) + 2), name)
            tensors[later] = torch.randn_like(tensors[name])

    edit_tensors(source / WEIGHTS, add)
    return source


def test_kv_shared_layers_with_and_without_their_keys(vllm, own, out, tmp_path):
    source = own("gemma4-edge")
    assert len(problems(source, engine_version="0.29")["unread-added"]) == 6
    convert(source, repaired := tmp_path / "repaired", engine_version="0.29")
    assert tensors_in(repaired).keys() == tensors_in(with_shared_keys(source)).keys()
    assert "unread-added" not in problems(source, engine_version="0.29")
    assert not problems(source)
    assert "unused-left-out" in codes(convert(source, out, tp=2, dtype="float32", **RANKS))
    expected = logits(families.reference(repaired, "gemma4-edge"))
    assert distance(vllm.serve(out, against=source, tokens=TOKENS), expected) < 1e-5


@pytest.mark.parametrize(
    ("kind", "options", "code"),
    [
        ("olmo3", {"tp": 8}, "tp-indivisible"),  # which would replicate KV heads
        ("nemotron-3", {"tp": 8}, "tp-indivisible"),  # four Mamba groups
        ("deepseek-v4", {"tp": 8}, "tp-indivisible"),
        ("gemma4-edge", {"pp": 2}, "engine-bug"),
        ("mistral3", {"pp": 2}, "engine-bug"),
        ("glm-4.5", {"pp": 2}, "engine-bug"),  # the first stage would have no experts
        ("granite-4", {"pp": 2, "engine_version": "0.34"}, "engine-bug"),
    ],
)
def test_sizes_that_vllm_cannot_serve(own, kind, options, code):
    assert code in problems(own(kind), **options)


@SLOW
def test_a_stage_may_hold_the_kv_shared_layers_with_their_sources(vllm, family, out):
    kinds = ["sliding_attention", "full_attention"] * 4
    source = family("gemma4-edge", num_hidden_layers=8, layer_types=kinds)
    convert(source, out, tp=2, pp=2, **RANKS)
    vllm.serve(out, against=source)


@pytest.mark.parametrize("kind", ["gemma4-edge", "deepseek-v4"])
def test_a_vocabulary_with_other_tables_is_not_padded(family, out, kind):
    assert refusal(family(kind), out, pad_vocab=128)[0] == "vocabulary-unpaddable"


@pytest.mark.parametrize("kind", ["mistral3", "ministral3"])
def test_fp8_scales_as_transformers_names_them(vllm, tmp_path, out, kind):
    """Devstral 2 is published so, with a list of exemptions that vLLM takes to the letter."""
    usual = packed.quantize(packed.save_plain(tmp_path / "usual", kind), "fp8-static")
    source = shutil.copytree(usual, tmp_path / "in")
    spell = {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}
    names = {n: re.sub("|".join(spell), lambda m: spell[m[0]], n) for n in tensors_in(usual)}
    edit_tensors(source / WEIGHTS, lambda tensors: {names[n]: t for n, t in tensors.items()})
    settings = read_json(source / "config.json")["quantization_config"]
    settings["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector"]
    edit_json(source / "config.json", quantization_config=settings)
    expected = "modules-listed" if kind == "mistral3" else "scales-renamed"
    assert problems(source).keys() == {expected}
    convert(source, out, tp=2, **RANKS)
    vllm.serve(out, against=usual)
    convert(source, out, force=True)
    assert not problems(out)
    assert diff(usual if kind == "ministral3" else source, out).ok


@ONLY_NEWEST
@pytest.mark.parametrize("kind", ["qwen3-next", "qwen3_vl", "phi3"])
@SLOW
def test_the_draft_of_a_table_lists_the_models_tensors(release, family, kind):
    source, scope = family(kind, num_attention_heads=16), vars(architectures).copy()
    exec(text := draft(source, python_of(release)), scope)
    model = Model(source, read_json(source / "config.json"), {})
    rows = architectures.Architecture(scope["FAMILY"], model).rows()
    assert {row.name: row.shape for row in rows} == {
        name: tensor.shape for name, tensor in tensors_in(source).items()
    }
    assert re.search(r"o_proj': Module\('hidden q'\)", text)


# Its tower is not exempt in the way that vLLM reads the list, which `convert` repairs.
FAULTY = {"mistralai--Devstral-Small-2-24B-Instruct-2512"}
KERNEL_DEPENDENT = {"openai--gpt-oss-20b", "deepseek-ai--DeepSeek-V4-Flash"}


@pytest.mark.slow
def test_published_models():
    runner, tool = fixtures("published") / "run.py", Path(sys.executable).parent / "normalize-ckpt"
    lines = subprocess.run([sys.executable, runner, tool], capture_output=True, text=True).stdout
    rows = re.findall(r"(\S+) +tp \d +check (\d).* ranks (\S+)", lines)
    assert len(rows) == len(list(runner.parent.glob("*/config.json")))
    assert {name for name, code, _ in rows if code != "0"} == FAULTY
    assert {name for name, _, ranks in rows if ranks != "yes"} == KERNEL_DEPENDENT


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("openai--gpt-oss-20b", "layers.5.mlp.experts"),
        ("deepseek-ai--DeepSeek-V4-Flash", "layers.5.ffn.experts.7.w2.scale"),
    ],
)
@pytest.mark.one_in(2)
def test_four_bit_experts_as_published(tmp_path, name, part):
    folder = shutil.copytree(fixtures("published") / name, tmp_path / "list")
    tensors = json.loads(lzma.decompress((folder / "tensors.json.xz").read_bytes()))
    gone = {tensor for tensor in tensors if part in tensor and "bias" not in tensor}
    kept = {tensor: header for tensor, header in tensors.items() if tensor not in gone}
    (folder / "tensors.json.xz").write_bytes(lzma.compress(json.dumps(kept).encode(), preset=0))
    (model := tmp_path / "model").mkdir()
    runner = fixtures("published") / "run.py"
    subprocess.run([sys.executable, runner, "--write", folder, model], check=True)
    [(code, names)] = problems(model, tp=8).items()
    assert code == "tensor-missing"
    assert names and all(part in name for name in names)
