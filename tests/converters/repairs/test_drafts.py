"""Draft (MTP) layers, judged by the loader of vLLM's draft model."""

import json
import lzma
import shutil

import pytest
import torch

from normalize_ckpt import check, convert
from normalize_ckpt.converters.repairs.draft_gaps import gaps_in
from normalize_ckpt.dtypes import DType
from normalize_ckpt.mappings.drafts import draft_names, drafts_of
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Gathered
from tests.support import adapters, drafts, fixtures, packed
from tests.support.drafts import NEXTN, declare, text_config, without_draft
from tests.support.findings import planned, subjects
from tests.support.judge import RejectedError
from tests.support.models import (
    assert_same_tensors,
    codes,
    edit_tensors,
    load,
    read_json,
    tensors_in,
)

WEIGHTS, DRAFT = "model.safetensors", "model.layers.2."
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
RANKS = {"tp": 2, "gpu_arch": "sm90", "engine_version": "0.35"}
slow = pytest.mark.engines


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return drafts.add_draft(packed.save_plain(tmp_path_factory.mktemp("whole"), "deepseek-v3"))


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@pytest.fixture
def tuned(whole, tmp_path):
    return without_draft(whole, tmp_path / "tuned")


def draft_in(folder):
    return {n: t for n, t in tensors_in(folder).items() if drafts.is_draft(folder)(n)}


def mtp_codes(report):
    return [code for code in codes(report) if code.startswith("mtp-")]


def test_a_whole_draft_is_kept_without_a_word(whole, out):
    assert (check(whole).ok, check(whole).notes) == (True, ())
    assert not mtp_codes(convert(whole, out))
    assert_same_tensors(tensors_in(out), tensors_in(whole))


def test_a_lost_draft_is_a_note_and_its_declaration_is_cleared(tuned, out):
    result = check(tuned)
    assert (result.ok, subjects(result.notes)) == (True, {"mtp-missing": {NEXTN}})
    assert mtp_codes(convert(tuned, out)) == ["mtp-missing", "mtp-cleared"]
    assert (text_config(out)[NEXTN], check(out).notes) == (0, ())


def test_a_full_fine_tune_gets_the_draft_of_its_base_and_its_own_vocabulary(
    vllm, whole, tmp_path, out
):
    model = load(without_draft(whole, tmp_path / "plain"), dtype=torch.bfloat16)
    model.resize_token_embeddings(330, mean_resizing=False)
    model.save_pretrained(tuned := tmp_path / "tuned")
    report = convert(tuned, out, base=whole, pad_vocab=64)
    assert mtp_codes(report) == ["mtp-missing", "mtp-restored", "mtp-ends-copied"]
    ours, draft = tensors_in(out), vllm.draft(out)
    assert ours[HEAD].shape == (384, 256)
    assert torch.equal(draft[EMBEDDING], ours[EMBEDDING])
    assert torch.equal(draft[f"{DRAFT}shared_head.head.weight"], ours[HEAD])
    assert torch.equal(draft[f"{DRAFT}eh_proj.weight"], draft_in(whole)[f"{DRAFT}eh_proj.weight"])
    sources = read_json(out / "normalize-ckpt.json")["sources"]
    assert WEIGHTS in sources[1]["files"]


@slow
@pytest.mark.parametrize(
    "kind",
    [
        *("deepseek-v3", "deepseek-v3.2", "deepseek-v4", "glm-4.5", "glm-4.7-flash", "glm-5"),
        *("qwen3-next", "qwen3.5-text", "qwen3.5-moe-text", "qwen3_5", "qwen3_5_moe", "nemotron-3"),
    ],
)
def test_vllm_loads_a_restored_draft_as_it_does_the_vendors(vllm, tmp_path, out, kind):
    vendors = drafts.published(tmp_path / "vendors", kind)
    tuned = without_draft(vendors, tmp_path / "tuned")
    assert not mtp_codes(convert(vendors, out, dry_run=True))
    assert "mtp-restored" in codes(convert(tuned, out, base=vendors))
    assert_same_tensors(vllm.draft(out), vllm.draft(vendors))
    with pytest.raises(RejectedError, match="loading the draft"):
        vllm.draft(tuned)
    convert(tuned, out, force=True)
    vllm.serve(out)


@slow
def test_text_only_keeps_the_draft(vllm, tmp_path, out):
    vendors = drafts.published(tmp_path / "vendors", "qwen3_5")
    expected = vllm.draft(vendors)
    for source in (vendors, without_draft(vendors, tmp_path / "tuned")):
        convert(source, out, base=vendors, text_only=True, force=True)
        assert "vision_config" not in read_json(out / "config.json")
        assert_same_tensors(vllm.draft(out), expected)


def test_a_quantized_base_is_decoded_unless_the_model_is_quantized_alike(copy, tuned, tmp_path):
    base = packed.quantize(copy, "fp8-block", plain="eh_proj")
    convert(base, tmp_path / "decoded", dequantize=True)
    convert(tuned, tmp_path / "plain", base=base)
    assert_same_tensors(draft_in(tmp_path / "plain"), draft_in(tmp_path / "decoded"))
    assert "quantization_config" not in text_config(tmp_path / "plain")
    convert(packed.quantize(tuned, "fp8-block"), tmp_path / "alike", base=base)
    assert_same_tensors(draft_in(tmp_path / "alike"), draft_in(base))
    assert (check(tmp_path / "alike").ok, check(tmp_path / "alike").notes) == (True, ())


@slow
@pytest.mark.parametrize("form", ["fp8-block", "w4a16", "gptq", "awq"])
@pytest.mark.parametrize("kind", ["deepseek", "qwen"])
def test_a_quantized_model_exempts_a_plain_draft(vllm, whole, tmp_path, out, form, kind):
    if kind == "qwen":
        whole = drafts.published(
            tmp_path / "vendors", "qwen3.5-text", intermediate_size=256, head_dim=128
        )
    tuned = packed.quantize(without_draft(whole, tmp_path / "tuned"), form, plain="linear_attn")
    if kind == "qwen" and form in ("fp8-block", "w4a16"):
        settings = text_config(tuned)["quantization_config"]
        listed = settings["ignore" if form == "w4a16" else "modules_to_not_convert"]
        listed += [n.removesuffix(".weight") for n in tensors_in(tuned) if "linear_attn" in n]
        declare(tuned, quantization_config=settings)
    assert "mtp-restored" in codes(convert(tuned, out, base=whole))
    ours, expected = vllm.draft(out), vllm.draft(whole)
    assert_same_tensors({name: ours[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("enorm.weight", None),
        ("mlp.experts.3.up_proj.weight", None),
        ("mlp.gate.e_score_correction_bias", None),
        ("self_attn.o_proj.weight", torch.ones(256, 8)),
        ("eh_proj.weight", torch.ones(256, 256)),
    ],
)
def test_a_damaged_draft_is_replaced_or_dropped(whole, copy, out, name, tensor):
    edit_tensors(copy / WEIGHTS, lambda ts: ts.pop(DRAFT + name))
    if tensor is not None:
        edit_tensors(copy / WEIGHTS, lambda ts: ts | {DRAFT + name: tensor})
    assert any(gap.endswith(name) for gap in subjects(check(copy).notes)["mtp-missing"])
    convert(copy, out)
    assert (draft_in(out), text_config(out)[NEXTN]) == ({}, 0)
    convert(copy, out, base=whole, force=True)
    assert_same_tensors(draft_in(out), draft_in(whole))


def test_a_draft_of_an_unknown_form_is_left_alone(copy, out):
    renamed = {f"{DRAFT}eh_proj.weight": f"{DRAFT}main_proj.weight"}
    edit_tensors(copy / WEIGHTS, lambda ts: {renamed.get(name, name): ts[name] for name in ts})
    assert not mtp_codes(convert(copy, out))
    assert_same_tensors(draft_in(out), draft_in(copy))


def test_a_base_that_cannot_give_the_draft_says_why(whole, copy, tuned, tmp_path, out):
    def why(base, **options):
        found = convert(tuned, out, base=base, dry_run=True, **options).findings
        assert "mtp-cleared" in subjects(found)
        return next(finding.message for finding in found if finding.code == "mtp-missing")

    assert "has none either" in why(without_draft(whole, tmp_path / "none"))
    assert "--drop leaves out" in why(whole, drop=f"{DRAFT}*")
    edit_tensors(copy / WEIGHTS, lambda ts: ts | {f"{DRAFT}hnorm.weight": torch.ones(64)})
    assert f"do not fit it, in {DRAFT}hnorm" in why(copy)
    (copy / WEIGHTS).unlink()
    assert "cannot give them" in why(copy)


def test_a_cleared_declaration_is_respected_until_it_is_set_again(whole, tuned, out):
    declare(tuned, **{NEXTN: 0})
    assert "mtp-restored" not in planned(tuned, out, base=whole)
    assert "mtp-restored" in planned(tuned, out, base=whole, set={NEXTN: 1})


def test_a_draft_follows_a_model_that_is_less_deep(tmp_path, tuned, out):
    base = packed.save_plain(tmp_path / "deeper", "deepseek-v3", num_hidden_layers=3)
    convert(tuned, out, base=drafts.add_draft(base))
    name = "mlp.experts.1.down_proj.weight"
    assert torch.equal(tensors_in(out)[DRAFT + name], tensors_in(base)[f"model.layers.3.{name}"])


@pytest.mark.parametrize(("declared", "ok"), [(..., False), (0, False), (3, True)])
def test_the_config_comes_to_declare_the_layers_that_are_there(copy, out, declared, ok):
    kinds = ["full_attention"] * (5 if declared == 3 else 2)
    declare(copy, **{NEXTN: declared}, layer_types=kinds)
    assert check(copy).ok == ok
    assert "mtp-declared" in codes(convert(copy, out))
    assert (text_config(out)[NEXTN], check(out).ok) == (1, True)


def test_a_layer_of_the_model_is_not_taken_for_a_draft(tuned, out):
    declare(tuned, num_hidden_layers=1)
    assert subjects(check(tuned).findings) == {"mtp-ambiguous": {"model.layers.1"}}
    convert(tuned, out)
    assert tensors_in(out).keys() == tensors_in(tuned).keys()


def test_a_merge_keeps_the_draft_and_its_copies_follow(whole, tuned, tmp_path, out):
    config = adapters.lora(target_modules=["o_proj"], modules_to_save=["lm_head"])
    adapters.adapted(load(tuned), tmp_path / "adapter", config)
    assert mtp_codes(convert(tmp_path / "adapter", out, base=whole)) == ["mtp-ends-copied"]
    head = {f"{DRAFT}shared_head.head.weight": tensors_in(out)[HEAD]}
    assert not torch.equal(*head.values(), tensors_in(whole)[HEAD])
    assert_same_tensors(draft_in(out), draft_in(whole) | head)


def test_rank_files_lack_the_draft_and_resharding_restores_it(whole, tmp_path, out):
    found = planned(whole, out, **RANKS, layout="ranks")
    assert any("MTP" in f.message for f in convert(whole, out, **RANKS, dry_run=True).findings)
    assert found["unused-left-out"] == draft_in(whole).keys()
    assert "serve-flags-unfit" in found
    convert(whole, ranks := tmp_path / "ranks", **RANKS)
    assert "mtp-cleared" in planned(ranks, out)
    assert "weights-absent" not in codes(convert(ranks, out, base=whole))
    assert draft_in(out).keys() == draft_in(whole).keys()


@slow
def test_rank_files_take_their_draft_from_another_folder(vllm, whole, out):
    convert(whole, out, **RANKS)
    with pytest.raises(RejectedError, match="loading the draft"):
        vllm.draft(out)
    draft = vllm.draft(out, model=str(whole), draft_load_config={"load_format": "auto"})
    assert torch.equal(draft[f"{DRAFT}enorm.weight"], draft_in(whole)[f"{DRAFT}enorm.weight"])


def test_minimax_is_switched_off_too(family, out):
    published = family("minimax-m2", num_mtp_modules=3, use_mtp=True)
    assert subjects(check(published).notes)["mtp-missing"] == {"num_mtp_modules"}
    convert(published, out)
    assert (text_config(out)["num_mtp_modules"], text_config(out)["use_mtp"]) == (0, False)


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("Qwen--Qwen3.5-35B-A3B", 785),  # its draft's experts are apart, and its own are fused
        ("zai-org--GLM-4.7-Flash", 212),
        pytest.param("Qwen--Qwen3-Next-80B-A3B-Instruct", 1553, marks=pytest.mark.slow),
        pytest.param("deepseek-ai--DeepSeek-V4-Flash", 797, marks=pytest.mark.slow),
        pytest.param("deepseek-ai--DeepSeek-V3.2", 793, marks=pytest.mark.slow),
        pytest.param("zai-org--GLM-5.1", 791, marks=pytest.mark.slow),
    ],
)
def test_the_published_drafts_are_whole_and_each_tensor_counts(name, tensors):
    folder = fixtures("published") / name
    listed = json.loads(lzma.decompress((folder / "tensors.json.xz").read_bytes()))
    plain = [entry for entry in listed.items() if not entry[0].endswith((".scale", "_scale_inv"))]
    weights = {n: Gathered(DType[dtype], tuple(shape)) for n, (dtype, shape) in plain}
    model = Model(folder, read_json(folder / "config.json"), weights)
    names = draft_names(model)
    assert (len(names), gaps_in(model, drafts_of(model))) == (tensors, [])
    del weights[lost := next(n for n in names if ".experts.7." in n and n.endswith("weight"))]
    assert gaps_in(model, drafts_of(model)) == [lost]
