"""Rank files that stay quantized, held against the engine's trace and its default loader."""

import shutil
from contextlib import closing
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from normalize_ckpt import check, convert
from normalize_ckpt.converters.load import Request
from normalize_ckpt.converters.quantized.listing import list_modules
from normalize_ckpt.engines.vllm.engine import Vllm
from normalize_ckpt.engines.vllm.from_tables import layout_from_tables
from normalize_ckpt.engines.vllm.from_trace import layout_from_trace
from normalize_ckpt.mappings.release import parse_version
from normalize_ckpt.mappings.vllm.tables import NoRanksError
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.pipeline.examine import examine
from tests.support import families, judge, packed
from tests.support.judge import (
    NEWEST,
    OLDER,
    ONLY_NEWEST,
    OTHER_GPUS,
    SLOW,
    RejectedError,
    python_of,
)
from tests.support.models import codes, edit_json, edit_tensors, read_json
from tests.support.quantizers import save_compressed

KEY = "quantization_config"
RANKS = {"layout": "ranks", "engine_version": NEWEST}
WITH_EXPERTS = [form for form in packed.FORMS if form != "w8a8-static"]  # which vLLM lacks
USUAL = ["gptq", "awq", "fp8-static", "fp8-block", "w4a16", "ct-fp8-channel", "w8a8"]
FURTHER = ["phi3", "mixtral", "qwen2-moe", "qwen3-moe"]
# The forms whose experts get no rank files on older releases.
EXPERTS_SINCE = {"gptq": (0, 30), "w4a16": (0, 31)}


def has_rank_files(release, kind, form):
    return kind not in families.MOE_KINDS or parse_version(release) >= EXPERTS_SINCE.get(form, ())


def slow(*values):
    return pytest.param(*values, marks=SLOW)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    made = {}

    def saved(kind, **changes):
        if (key := repr((kind, changes))) not in made:
            made[key] = packed.save_plain(tmp_path_factory.mktemp("plain") / kind, kind, **changes)
        return made[key]

    return saved


@pytest.fixture
def quantized(plain, tmp_path):
    def saved(kind, form, sizes=None, **settings):
        folder = shutil.copytree(plain(kind, **sizes or {}), tmp_path / f"{kind}-{form}")
        return packed.quantize(folder, form, **settings)

    return saved


def rewrite(source, edit):
    edit_tensors(source / "model.safetensors", edit)


def problems(source, **options):
    return {problem.code: problem for problem in check(source, **options).findings}


@pytest.mark.parametrize(
    ("kind", "form", "ep", "gpu"),
    [
        *(("deepseek-v3", form, False, "sm100") for form in USUAL),
        ("phi3", "fp8-dynamic", False, "sm100"),
        ("deepseek-v3", "ct-fp8-block", False, "sm89"),
        *(slow("llama", form, False, "sm100") for form in packed.FORMS),
        *(slow(kind, form, False, "sm100") for kind in FURTHER for form in USUAL),
        *(slow("deepseek-v3", form, True, "sm100") for form in USUAL),
    ],
)
@SLOW
def test_a_table_is_what_the_engine_does(release, quantized, kind, form, ep, gpu):
    if (release, kind, form) == ("0.20.0", "phi3", "fp8-block"):
        pytest.skip("its default loader cuts the scales of a fused QKV as if they were rows")
    engine = Vllm(parse_version(release))
    options = Options(Request(strict=True), parallel=Parallel(2, ep=ep), gpu_arch=gpu)
    model = examine(str(quantized(kind, form)), options, engine)
    model.log.refusals.raise_any()
    list_modules(model)
    if not has_rank_files(release, kind, form):
        with pytest.raises(NoRanksError, match="experts in this form"):
            layout_from_tables(model, options, engine.release)
        return
    table = layout_from_tables(model, options, engine.release).trace
    assert table.differences(layout_from_trace(model, options, python_of(release)).trace) == []


@SLOW
@ONLY_NEWEST
@pytest.mark.parametrize(
    ("kind", "form"), [*product(["llama"], packed.FORMS), *product(["deepseek-v3"], USUAL)]
)
@pytest.mark.parametrize("gpu", OTHER_GPUS)
def test_it_is_the_same_on_each_gpu(release, quantized, kind, form, gpu):
    test_a_table_is_what_the_engine_does(release, quantized, kind, form, False, gpu)


@pytest.mark.parametrize("form", packed.FORMS)
@pytest.mark.one_in(2)
def test_each_format_loads_as_its_source_would(vllm, quantized, out, form):
    source = quantized("qwen3-moe" if form in WITH_EXPERTS else "qwen3", form)
    assert not check(source, tp=2).skipped
    convert(source, out, tp=2, **RANKS)
    assert not problems(out, engine_version=NEWEST)
    vllm.serve(out, against=source)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("deepseek-v3", "fp8-block"),
        *(slow("deepseek-v3", form) for form in WITH_EXPERTS if form != "fp8-block"),
    ],
)
def test_experts_on_each_gpu_and_in_each_arrangement(vllm, quantized, out, kind, form):
    source = quantized(kind, form, {"first_k_dense_replace": 0})
    convert(source, out, tp=2, **RANKS)
    for sm in (80, 90, 100):
        vllm.serve(out, against=source, sm=sm)
    convert(source, out, tp=2, pp=2, ep=True, force=True, **RANKS)
    vllm.serve(out, against=source)


TEXT = "llama-tied llama-biased mistral granite qwen2 phi3 glm gemma2 gemma3 chatglm glm-4v"
OTHERS = "mixtral qwen2-moe deepseek-v2-lite llava qwen2_5_vl gemma3-vision"


@SLOW
@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *product(OTHERS.split(), ["gptq", "awq", "fp8-block", "w4a16"]),
        *product(TEXT.split(), ["gptq", "fp8-static"]),
        *product(["glm4"], ["awq", "fp8-static", "w4a16"]),
    ],
)
def test_each_family_in_stages(vllm, quantized, out, kind, form):
    source = quantized(kind, form)
    convert(source, out, tp=2, pp=2, **RANKS)
    vllm.serve(out, against=source)


NARROW = r"in_proj_b?a?\.|mixer\.in_proj"  # too narrow for a group or block on each rank
RECENT = "olmo3 glm-4.5 glm-5 minimax-m2 qwen3-next qwen3_5_moe qwen3_vl_moe nemotron-3 gemma4"
RECENT += " gemma4-edge llama4 kimi_k25"
QUICK = {("glm-5", "fp8-block"), ("qwen3_5_moe", "awq"), ("qwen3_vl_moe", "fp8-block")}


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        pair if pair in QUICK else slow(*pair)
        for pair in product(RECENT.split(), ["awq", "fp8-block", "fp8-static", "w4a16"])
    ],
)
def test_hybrids_stacks_and_indexers(vllm, quantized, tmp_path, out, kind, form):
    source = quantized(kind, form, plain=NARROW, apart=form != "fp8-block")
    assert not check(source, tp=2).skipped
    convert(source, listed := tmp_path / "listed")
    convert(source, out, tp=2, **RANKS)
    vllm.serve(out, against=listed)


def test_experts_whose_shards_split_a_block(vllm, quantized, out):
    """As MiniMax M2's do at TP 8."""
    source = quantized("minimax-m2", "fp8-block", {"intermediate_size": 384})
    convert(source, out, tp=2, **RANKS)
    vllm.serve(out, against=source)


def test_an_fp8_indexer_gets_no_rank_files_where_vllm_decodes_it(quantized, refused):
    source = quantized("glm-5", "fp8-block")
    assert not problems(source, engine_version="0.34").keys() - {"config-respelled"}
    refused(source, "indexer.wk", "decodes", tp=2, layout="ranks", engine_version="0.34")


def test_a_form_on_which_vllm_has_failed_is_not_vouched_for(vllm, quantized):
    source = quantized("mistral3", "fp8-block")
    assert [doubt.code for doubt in check(source).skipped] == ["tensors-unjudged"]
    with pytest.raises(RejectedError, match="weight_scale"):
        vllm.serve(source)


@SLOW
@pytest.mark.parametrize("older", sorted({"0.20.0", "0.28.0", "0.34.0"} & {*OLDER}))
def test_an_older_release_loads_its_files(tmp_path, quantized, older):
    with closing(judge.Judge(tmp_path, python_of(older))) as vllm:
        for kind, form in ((kind, form) for kind in ("llama", "deepseek-v3") for form in USUAL):
            source, out = quantized(kind, form), tmp_path / f"out-{kind}-{form}"
            layout = convert(source, out, tp=2, engine_version=older).layout
            assert (layout == "ranks") == has_rank_files(older, kind, form), (kind, form)
            if layout == "ranks":
                vllm.serve(out, against=source)


@pytest.mark.parametrize("form", ["gptq", "fp8-static", slow("awq"), slow("w4a16")])
def test_in_float16(vllm, quantized, out, form):
    source = quantized("qwen3-moe", form)
    convert(source, out, tp=4, dtype="float16", **RANKS)
    vllm.serve(out, against=source)


@SLOW
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "W8A8"])
def test_what_the_quantizer_itself_saves(vllm, tmp_path, out, preset):
    save_compressed(source := tmp_path / "in", preset, dtype=torch.bfloat16, **packed.SIZES)
    convert(source, out, tp=2, **RANKS)
    vllm.serve(out, against=source)


@SLOW
@pytest.mark.parametrize("form", ["fp8-static", "ct-fp8-channel", "w8a8", "w8a16"])
def test_no_gpu_rounds_quantized_experts(vllm, quantized, out, form):
    source = quantized("mixtral", form, {"intermediate_size": 160})
    convert(source, out, tp=2, **RANKS)
    for sm in (80, 90, 100):
        vllm.serve(out, against=source, sm=sm)


def test_the_release_is_asked_for_only_where_it_matters(quantized, refused, out):
    for form in ("gptq", "w4a16"):
        refused(quantized("qwen3", form), "--engine-version", tp=2, layout="ranks")
    assert convert(quantized("qwen3", "awq"), out, tp=2).layout == "ranks"


def test_gptq_does_not_load_without_the_list_of_its_modules(vllm, quantized, out):
    source = quantized("qwen3", "gptq")
    assert "modules-listed" in codes(convert(source, out, tp=2, **RANKS))
    edit_json(out / "config.json", **{KEY: read_json(source / "config.json")[KEY]})
    with pytest.raises(RejectedError, match="unexpected"):
        vllm.serve(out)


@pytest.mark.parametrize("form", ["gptq", "awq", "fp8-block", "w4a16"])
def test_a_partly_quantized_model(vllm, quantized, out, form):
    names = [f"model.layers.1.{name}" for name in ("mlp.gate_proj", "mlp.up_proj")]
    settings = {
        "fp8-block": {"modules_to_not_convert": ["lm_head", *names]},
        "w4a16": {"ignore": ["lm_head", r"re:.*1\.mlp\.(gate|up)_proj"]},
    }
    source = quantized("qwen3", form, plain="|".join(names), **settings.get(form, {}))
    convert(source, out, tp=2, **RANKS)
    vllm.serve(out, against=source)


@pytest.mark.parametrize(
    ("form", "shape", "ends"),
    [
        ("fp8-static", (), "attn.k_scale v_proj.v_scale q_proj.output_scale prob_output_scale"),
        ("ct-fp8-tensor", (1,), "k_scale v_scale q_scale"),
        slow("fp8-static", (), "kv_scale attn.q_scale attn.prob_scale"),
        slow("fp8-static", (), "k_cache.scale v_cache.scale q.scale"),
        slow("fp8-static", (), "k_proj.output_scale v_proj.output_scale"),
        slow("ct-fp8-tensor", (1,), "k_proj.k_scale attn.v_scale k_zero_point"),
    ],
)
def test_the_scales_of_the_cache_are_kept(vllm, quantized, out, form, shape, ends):
    source = quantized("qwen3", form)
    names = [f"model.layers.{i}.self_attn.{end}" for i in range(2) for end in ends.split()]
    rewrite(source, lambda t: t.update({n: torch.rand(shape) + 2 for n in names}))
    convert(source, out, tp=2, **RANKS)
    vllm.serve(out, against=source)


@pytest.mark.parametrize("tp", [2, slow(4)])
def test_blocks_of_experts_are_refined_as_vllm_refines_them(vllm, quantized, out, tp):
    source = quantized("qwen3-moe", "fp8-block", {"moe_intermediate_size": 384, "head_dim": 128})
    convert(source, out, tp=tp, **RANKS)
    vllm.serve(out, against=source)
    assert "tp-indivisible" in problems(source, tp=2, engine_version="0.28")
    assert not problems(source, tp=2, ep=True, engine_version="0.28")


def test_a_draft_layer_is_left_out(vllm, quantized, out):
    source = quantized("deepseek-v3", "fp8-block", {"num_hidden_layers": 3})
    edit_json(source / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    assert "unused-left-out" in codes(convert(source, out, tp=2, **RANKS))
    vllm.serve(out, against=source)


@pytest.mark.parametrize("release", [NEWEST], indirect=True)
def test_the_engine_traces_a_family_that_has_no_table(vllm, release, quantized, out):
    source = quantized("neox", "gptq")
    options = {"layout": "ranks", "engine_python": python_of(release), "gpu_arch": "sm90"}
    assert "traced" in codes(convert(source, out, tp=2, **options))
    vllm.serve(out, against=source)


@pytest.mark.parametrize("form", ["fp8-block", "awq", "gptq-8", slow("w4a16")])
def test_a_size_that_cuts_a_group_is_refused(vllm, quantized, refused, form):
    width = 384 if form in ("gptq-8", "fp8-block") else 192
    source = quantized("qwen3", form, {"intermediate_size": width})
    for layout in ("hf", "ranks"):
        refused(source, f"{width} MLP units", f"{width // 2} wide", tp=2, layout=layout)
    diagnosis = check(source, tp=2)
    assert (diagnosis.tp_sizes, diagnosis.findings[0].code) == ((1,), "tp-indivisible")
    if form != "gptq-8":  # of which vLLM drops the groups that are left over, without a word
        with pytest.raises(RejectedError):
            vllm.serve(source, tensor_parallel_size=2)


def test_fused_parts_that_disagree(vllm, quantized, refused):
    source = quantized("qwen3", "gptq", plain=r"1\.self_attn\.k_proj")
    refused(source, "layers.1.self_attn.k_proj", "only one is quantized", "--dequantize", tp=2)
    with pytest.raises(RejectedError, match="some but not all"):
        vllm.serve(source)


def test_a_plain_router_that_the_config_does_not_exempt(vllm, quantized, tmp_path, out):
    source = quantized("qwen3-moe", "fp8-block", modules_to_not_convert=[])
    routers = tuple(f"model.layers.{i}.mlp.gate" for i in range(2))
    assert problems(source)["modules-listed"].subjects == routers
    convert(source, mended := tmp_path / "mended")
    assert not problems(mended)
    convert(source, out, tp=2, **RANKS)
    vllm.serve(out, against=mended)


@pytest.mark.parametrize("kind", ["glm4", slow("qwen3-moe-sparse")])
def test_gptq_mlps_that_vllm_would_take_for_plain(vllm, quantized, tmp_path, out, kind):
    source = quantized(kind, "gptq")
    assert list(problems(source)) == ["modules-listed"]
    with pytest.raises(RejectedError):
        vllm.serve(source)
    convert(source, mended := tmp_path / "mended")
    assert not problems(mended)
    convert(source, out, tp=2, **RANKS)
    vllm.serve(out, against=mended)


def quantize_head(tensors):
    parts = packed.FORMS["w4a16"][0](tensors.pop("lm_head.weight"))
    tensors |= {f"lm_head.{name}": part for name, part in parts.items()}


UNPROVED = {
    "head": ("w4a16", {"ignore": []}, {}, "lm_head.weight_packed"),
    "bits by layer": ("gptq", {"dynamic": {"+:.*0.*": {"bits": 4}}}, {}, "this form of gptq"),
    "exempted": ("fp8-block", {"ignored_layers": ["model.layers.0.mlp.down_proj"]}, {}, "exempts"),
    "cache by head": ("w8a8", {"kv_cache_scheme": {"strategy": "attn_head"}}, {}, "kv_cache"),
    "float32": ("awq", {}, {"dtype": "float32"}, "float32"),
    "method": ("fp8-dynamic", {"quant_method": "fbgemm_fp8"}, {}, "fbgemm_fp8"),
}


@pytest.mark.parametrize("case", UNPROVED)
def test_what_is_unproved_gets_the_hf_layout(quantized, refused, out, case):
    form, settings, options, words = UNPROVED[case]
    source = quantized("qwen3", form, **settings)
    if case == "head":
        rewrite(source, quantize_head)
    refused(source, words, tp=2, **RANKS | options)
    report = convert(source, out, tp=2, engine_version=NEWEST, **options)
    assert (report.layout, "layout-fallback" in codes(report)) == ("hf", True)
    assert read_json(out / "config.json")[KEY] == read_json(source / "config.json")[KEY]


DOWN = "model.layers.1.mlp.down_proj."


@pytest.mark.parametrize(
    ("form", "part", "value", "code"),
    [
        ("gptq", "qzeros", None, "tensor-missing"),
        ("fp8-static", "input_scale", None, "tensor-missing"),
        ("fp8-block", "weight_scale_inv", torch.rand(4, 2), "shape-wrong"),
        ("awq", "qweight", torch.rand(512, 32), "shape-wrong"),
        ("w4a16", "weight_offset", torch.rand(256), "unmapped-tensors"),
    ],
)
def test_components_are_held_to_the_table(quantized, form, part, value, code):
    source, name = quantized("qwen3", form), DOWN + part
    rewrite(source, lambda t: t.pop(name) if value is None else t.update({name: value}))
    assert {code: p.subjects for code, p in problems(source).items()} == {code: (name,)}


def test_the_bytes_on_a_gpu_are_those_of_its_files(quantized, out):
    source = quantized("deepseek-v3", "fp8-block")
    convert(source, out, tp=2, **RANKS)
    held = load_file(out / "model-rank-0-part-0.safetensors").values()
    assert check(source, tp=2).bytes_per_gpu == sum(tensor.nbytes for tensor in held)
