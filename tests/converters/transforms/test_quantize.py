"""--quantize with a scheme, against compressed-tensors' own scales, decoder and presets."""

import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from normalize_ckpt import InputError, UsageError, batch, check, cli, convert, diff
from normalize_ckpt.compute import encoding
from normalize_ckpt.kernels.cpu import Cpu
from tests.support import packed, quantized
from tests.support.adapters import adapted, lora
from tests.support.findings import planned, refusal, subjects
from tests.support.judge import NEWEST
from tests.support.models import (
    assert_same_tensors,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    read_json,
    save_tiny,
    tensors_in,
)
from tests.support.quantizing import ERRORS, KEY, PRESETS, decompressed, levels, save_wide

LAYER = "model.layers.0."
Q, K, V = (f"{LAYER}self_attn.{part}_proj.weight" for part in "qkv")
GATE, UP, DOWN = (f"{LAYER}mlp.{part}_proj.weight" for part in ("gate", "up", "down"))
EVERY_SCHEME = pytest.mark.parametrize("scheme", PRESETS)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    @cache
    def saved(kind="llama", **changes):
        return save_wide(tmp_path_factory.mktemp("wide") / kind, kind, **changes)

    return saved


@pytest.fixture
def source(wide, tmp_path):
    return shutil.copytree(wide(num_hidden_layers=1), tmp_path / "in")


def rewrite(folder, edit):
    edit_tensors(folder / "model.safetensors", edit)


def quantized_in(folder):
    return {name.removesuffix("_scale") for name in tensors_in(folder) if name.endswith("t_scale")}


@EVERY_SCHEME
def test_the_library_decodes_it_with_the_error_that_is_reported(source, out, scheme):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    def with_outliers_and_zeros(tensors):
        tensors[UP][:, 7::16] *= 8
        tensors[DOWN][:128] = 0

    rewrite(source, with_outliers_and_zeros)
    report, before = convert(source, out, quantize=scheme), tensors_in(source)
    errors = {name: distance(w, before[name].float()) for name, w in decompressed(out).items()}
    assert errors.keys() == {name for name in before if "_proj" in name}
    assert errors[Q] == pytest.approx(ERRORS[scheme], rel=0.1)
    assert not decompressed(out)[DOWN][:128].any()
    assert report.rounding.relative_error == pytest.approx(max(errors.values()), rel=0.1)
    assert report.rounding.relative_error == pytest.approx(errors[report.rounding.worst], rel=0.1)
    assert subjects(report.findings)["quantized"] == errors.keys()

    rest = {name: tensor for name, tensor in tensors_in(out).items() if "_proj" not in name}
    assert_same_tensors(rest, {name: w for name, w in before.items() if name not in errors})
    config = QuantizationConfig.model_validate(read_json(out / "config.json")[KEY])
    preset, unread = preset_name_to_scheme(PRESETS[scheme], ["Linear"]), {"observer", "zp_dtype"}
    unread = {"weights": unread, "input_activations": unread}
    assert config.config_groups["group_0"].model_dump(exclude=unread) == preset.model_dump(
        exclude=unread
    )
    assert check(out, deep=True).ok


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["w8a16", "fp8", "nvfp4"])
def test_transformers_runs_it(wide, out, scheme):
    convert(wide(), out, quantize=scheme)
    expected, ours = load(wide(), dtype=torch.bfloat16), load(out, dtype=torch.bfloat16)
    assert distance(logits(ours), logits(expected)) < 8 * ERRORS[scheme]


@pytest.mark.parametrize("scheme", ["fp8-block", "w4a16", "nvfp4"])
def test_the_bytes_do_not_depend_on_bands_threads_or_tp(monkeypatch, source, tmp_path, scheme):
    options = {"quantize": scheme, "engine_version": NEWEST}
    convert(source, tmp_path / "whole", threads=1, **options)
    monkeypatch.setattr(Cpu, "band_bytes", 5000)
    monkeypatch.setattr(encoding, "SCALE_BYTES", 2000)
    convert(source, tmp_path / "bands", threads=3, max_shard_size="70kB", **options)
    assert_same_tensors(tensors_in(tmp_path / "bands"), tensors_in(tmp_path / "whole"))
    convert(source, tmp_path / "ranks", tp=2, **options)
    convert(tmp_path / "whole", tmp_path / "split", tp=2, engine_version=NEWEST)
    assert_same_tensors(*(second_rank(tmp_path / name) for name in ("ranks", "split")))
    assert diff(tmp_path / "ranks", tmp_path / "whole").ok


@pytest.mark.slow
@EVERY_SCHEME
def test_any_processor_gives_the_same_bytes(monkeypatch, source, out, scheme):
    options = {"quantize": scheme, "dtype": "fp16" if scheme.startswith("w") else "bf16"}
    convert(source, out.with_name("native"), **options)
    monkeypatch.setattr(Cpu.__init__, "__defaults__", (True,))  # generic
    convert(source, out, **options)
    assert_same_tensors(tensors_in(out), tensors_in(out.with_name("native")))


def second_rank(folder):
    return {n: t for file in folder.glob("model-rank-1-*") for n, t in load_file(file).items()}


def test_fused_weights_share_a_global_scale(wide, out):
    convert(wide("qwen3.5-moe-text"), out, quantize="nvfp4")
    tensors = tensors_in(out)

    def scales(block, *parts):
        return {tensors[f"model.layers.{block}{p}.weight_global_scale"].item() for p in parts}

    assert len(scales("1.self_attn.", "q_proj", "k_proj", "v_proj")) == 1
    assert len(scales("0.linear_attn.", "in_proj_qkv", "in_proj_z")) == 1
    assert len(scales("0.mlp.shared_expert.", "gate_proj", "up_proj")) == 1
    experts = [scales(f"0.mlp.experts.{e}.", "gate_proj", "up_proj") for e in range(4)]
    assert [len(own) for own in experts] == [1] * 4
    assert len(set().union(*experts)) > 1


def test_it_comes_after_a_merge(source, tmp_path, out):
    config = lora(target_modules=["q_proj", "down_proj"])
    merged = adapted(load(source), tmp_path / "adapter", config).merge_and_unload().state_dict()
    report = convert(tmp_path / "adapter", out, quantize="w8a16")
    assert all(distance(w, merged[name]) < 0.007 for name, w in decompressed(out).items())
    assert report.merge.weights == 2
    assert report.merge.survived > 0.95


@pytest.mark.parametrize("scheme", ["fp8", "w4a16", "mxfp4", "nvfp4"])
def test_padding_gives_what_quantizing_the_padded_model_would(wide, out, scheme):
    source = wide(num_attention_heads=6, num_key_value_heads=3, hidden_size=384)
    options = {"tp": 2, "pad_for_tp": True, "layout": "hf", "pad_vocab": 128}
    convert(source, out.with_name("plain"), **options)
    convert(out.with_name("plain"), out.with_name("later"), quantize=scheme)
    convert(source, out, quantize=scheme, **options)
    assert read_json(out / "config.json") == read_json(out.with_name("later") / "config.json")
    assert read_json(out / "config.json")["num_attention_heads"] == 8
    expected = decompressed(out.with_name("later"))
    torch.testing.assert_close(decompressed(out), expected, rtol=0, atol=0)
    assert check(out, deep=True).ok


def test_a_gguf_file_is_quantized_from_its_exact_values(tmp_path, out):
    source = quantized.save_gguf(tmp_path / "m.gguf", layers=1)
    convert(source, tmp_path / "plain", dtype="float32")
    convert(tmp_path / "plain", tmp_path / "later", quantize="w8a8")
    assert "quantized-twice" in subjects(convert(source, out, quantize="w8a8").findings)
    assert_same_tensors(tensors_in(out), tensors_in(tmp_path / "later"))


@pytest.mark.parametrize("scheme", ["fp8", "w4a16", "mxfp4", "nvfp4"])
def test_a_float16_model_stays_one_if_the_kernels_allow(source, out, scheme):
    convert(source, half := out.with_name("half"), dtype="float16")
    convert(half, out, quantize=scheme)
    halves = {t.dtype for t in tensors_in(out).values() if t.dtype.itemsize == 2}
    assert halves == {torch.bfloat16 if scheme == "mxfp4" else torch.float16}
    error = distance(decompressed(out)[Q], tensors_in(source)[Q].float())
    assert error == pytest.approx(ERRORS[scheme], rel=0.1)


@pytest.mark.parametrize(("scheme", "top"), [("fp8", 126), ("w4a16", 7), ("nvfp4", 7)])
@pytest.mark.parametrize("factor", [2.0**-60, 2.0**40])
def test_tiny_and_huge_weights_keep_their_codes(source, out, scheme, top, factor):
    convert(source, out.with_name("usual"), quantize=scheme)
    rewrite(source, lambda tensors: tensors | {DOWN: tensors[DOWN] * factor})
    convert(source, out, quantize=scheme)
    ours, usual = (levels(tensors_in(f), DOWN, scheme) for f in (out, out.with_name("usual")))
    assert torch.equal(ours, usual)
    assert ours.max() == top


@pytest.mark.parametrize("scheme", ["fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_refused(source, out, scheme, value):
    rewrite(source, lambda tensors: tensors[K][200, 77].fill_(value))
    assert refusal(source, out, quantize=scheme) == ("not-finite", {K})


def test_routers_gates_and_towers_stay(wide, out):
    source = wide("qwen3_5_moe")
    kept = subjects(convert(source, out, quantize="fp8").findings)["precision-kept"]
    assert {name.rpartition(".")[2] for name in kept if "visual" not in name} == {
        *("lm_head", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b")
    }
    assert not any("visual" in name or "embed" in name for name in quantized_in(out))
    assert "model.language_model.layers.0.mlp.experts.3.up_proj.weight" in quantized_in(out)


def test_without_a_table_only_the_usual_projections_are_taken(source, out):
    edit_json(source / "config.json", architectures=["NovelForCausalLM"], model_type="novel")
    odd = f"{LAYER}mixer.mystery"
    rewrite(source, lambda tensors: tensors | {f"{odd}.weight": tensors[Q].clone()})
    assert subjects(convert(source, out, quantize="fp8").findings)["left-unquantized"] == {odd}
    assert quantized_in(out) == {name for name in tensors_in(source) if "_proj" in name}
    assert read_json(out / "config.json")[KEY]["ignore"] == ["lm_head", odd]
    with pytest.raises(InputError, match=r"within a group of 128(.|\n)*fp8, w8a8"):
        convert(source, out.with_name("cut"), quantize="fp8-block", tp=4)


def test_what_is_fused_with_a_spared_weight_is_spared(source, out):
    convert(source, out, quantize="fp8", keep_precision=["*.k_proj", "*.down_proj.weight"])
    assert quantized_in(out) == {GATE, UP, f"{LAYER}self_attn.o_proj.weight"}
    ignored = {f"{name}.weight" for name in read_json(out / "config.json")[KEY]["ignore"]}
    assert ignored == {"lm_head.weight", Q, K, V, DOWN}


def test_narrow_models_get_smaller_groups_or_a_warning(base, out):
    convert(base, out, quantize="w4a16")  # its MLP is 192 wide
    [scheme] = read_json(out / "config.json")[KEY]["config_groups"].values()
    assert scheme["weights"]["group_size"] == 64
    assert len(decompressed(out)) == 14
    left = planned(base, out.with_name("blocks"), quantize="fp8-block")["left-unquantized"]
    assert DOWN.removesuffix(".weight") in left


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quantize": "fp8-block", "tp": 4}, ["groups of 128", "--tp 1 or 2", "fp8, w8a8, "]),
        ({"quantize": "w8a8", "gpu_arch": "b200"}, ["sm100", "fp8, fp8-block, w8a16, w4a16"]),
        ({"quantize": "nvfp4", "engine_version": "0.8.5"}, ["since 0.9", "w8a16 or w4a16"]),
        ({"quantize": "mxfp4", "dtype": "fp16"}, ["bfloat16", "w4a16 or nvfp4"]),
        ({"quantize": "fp8", "keep_precision": "*.dwon_proj"}, ["matches", "dwon_proj"]),
        ({"quantize": "fp8", "keep_precision": "model.*"}, ["no weight is left"]),
    ],
)
def test_a_refusal_names_what_would_work(source, refused, options, words):
    refused(source, *words, **options)


def test_conv1d_layers_are_refused(tmp_path, out):
    assert refusal(save_tiny(tmp_path / "in", "gpt2"), out, quantize="fp8")[0] == "quantize-unfit"


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"quantize": "int4"}, "w4a16"),
        ({"keep_precision": "lm_head"}, "--quantize"),
        ({"quantize": "fp8", "dtype": "fp32"}, "bf16"),
        ({"quantize": "fp8", "no_merge": True}, "--no-merge"),
        ({"quantize": "keep", "dequantize": True}, "--dequantize"),
    ],
)
def test_flags_that_do_not_go_together(base, refused, options, word):
    refused(base, word, error=UsageError, **options)


def test_a_base_that_lies_on_the_levels_would_lose_its_adapter(source, tmp_path, out):
    convert(source, tmp_path / "fp8", quantize="fp8")
    convert(tmp_path / "fp8", tmp_path / "decoded", dequantize=True)
    adapted(load(source), tmp_path / "adapter")
    options = {"quantize": "fp8", "lora": [(tmp_path / "adapter", 0.01)]}
    for base in ("fp8", "decoded"):
        assert refusal(tmp_path / base, out, **options)[0] == "delta-quantized-away"
    assert convert(source, out, **options).merge.survived > 0.8


def test_a_quantized_source_leaves_no_trace_of_its_format(source, out):
    packed.quantize(source, "gptq")
    (source / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    convert(source, out.with_name("plain"), dequantize=True, dtype="float32")
    convert(source, out, quantize="w8a16")
    assert distance(decompressed(out)[Q], tensors_in(out.with_name("plain"))[Q]) < 0.007
    assert not list(out.rglob("quantize_config.json"))
    assert check(out).ok


def test_the_summary_the_manifest_and_a_batch(source, out, capsys):
    assert cli.execute([str(source), str(out), "--quantize", "FP8"]) == 0
    summary = capsys.readouterr().out
    assert "quantized 7 weights to fp8, which takes the model from 1.6 MB to 989." in summary
    assert "the largest relative error is 2.7%" in summary
    jobs = out.with_name("jobs.toml")
    job = '[[job]]\nsrc = "in"\ndst = "out"\nquantize = "fp8"\n'
    jobs.write_text(job)
    assert batch(jobs).jobs[0].report.status == "up-to-date"
    jobs.write_text(f'{job}keep_precision = ["*.mlp"]')
    assert not batch(jobs).ok
