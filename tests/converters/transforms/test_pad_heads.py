"""--pad-for-tp, judged by the oracle's float32 logits against those of the original."""

import shlex

import pytest
import torch

from normalize_ckpt import check, convert
from normalize_ckpt.mappings.architectures import Module
from normalize_ckpt.mappings.families import FAMILIES, dense
from tests.support import adapters, families, packed, quantized
from tests.support.judge import Judge, RejectedError, python_of
from tests.support.models import (
    TOKENS,
    codes,
    contents,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    read_json,
    save_tiny,
    tensors_in,
    with_tokenizer,
)

PADDED = {"pad_for_tp": True, "engine_version": "0.35", "gpu_arch": "sm90", "dtype": "float32"}
QWEN_7B = {"num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 448}
# At TP 2: three groups of two heads, and widths that are odd. Latent attention has three heads.
ODD = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
WIDTHS = {"intermediate_size": 75, "moe_intermediate_size": 45}
LATENT = {"num_attention_heads": 3, "num_key_value_heads": 3}
OWN = {"qwen2-moe": {"shared_expert_intermediate_size": 51}, "gpt2": {"n_inner": 75}}
OWN |= {kind: {"intermediate_size_mlp": 51} for kind in ("llama4", "llama4-text")}
OWN |= {kind: {"shared_intermediate_size": 51} for kind in ("granite-4", "granite-4-dense")}
OWN |= {"nemotron-3": {"moe_shared_expert_intermediate_size": 51}}
MLA = ("deepseek", "glm-5", "glm-4.7", "kimi")
FIXED_HEADS = ("gpt2", "qwen2_5_vl", "olmo", "minimax", "gemma4", "granite-4")
OFTEN = ("llama-biased", "phi3", "deepseek-v3", "gpt-oss", "qwen2_5_vl", "qwen3.5-text")


def sweep(kinds):
    return [pytest.param(k, marks=() if k in OFTEN else pytest.mark.engines) for k in kinds]


def save_odd(folder, kind, heads=True):
    changes = WIDTHS | OWN.get(kind, {})
    if heads and not kind.startswith(FIXED_HEADS):
        changes |= ODD | (LATENT if kind.startswith(MLA) else {})
    if kind in families.VISION and kind != "llama4":  # whose tower's width follows from its patches
        changes["tower"] = {"intermediate_size": 53}
        if kind.startswith("qwen3") and "hidden_size" in changes:
            changes["tower"]["out_hidden_size"] = changes["hidden_size"]
    return families.save(folder, kind, **changes)


def answers(folder, kind):
    """transformers' fast kernel for experts takes no odd widths."""
    model = families.reference(folder, kind)
    model.set_experts_implementation("eager")
    return logits(model)


def sizes(folder, *keys):
    return tuple(read_json(folder / "config.json")[key] for key in keys)


def heads(folder):
    return sizes(folder, "num_attention_heads", "num_key_value_heads")


@pytest.mark.parametrize("kind", sweep(k for k in families.KINDS if k not in families.STORED))
@pytest.mark.one_in(2)
def test_each_family_answers_as_before(vllm, tmp_path, out, kind):
    source = save_odd(tmp_path / "in", kind)
    expected = answers(source, kind)
    folder = tmp_path / "hf"
    assert "padded" in codes(convert(source, folder, tp=2, layout="hf", **PADDED))
    assert distance(answers(folder, kind), expected) < 1e-5
    convert(source, out, tp=2, layout="ranks", **PADDED)
    if kind in families.WITHOUT_LOGITS:
        vllm.serve(out, against=folder)
    else:
        assert distance(vllm.serve(out, against=folder, tokens=TOKENS), expected) < 1e-5


@pytest.mark.parametrize(
    ("kind", "grown"),
    [("qwen2", (32, 4)), pytest.param("gpt-oss", (56, 8), marks=pytest.mark.engines)],
)
def test_28_heads_on_8_gpus(vllm, tmp_path, out, kind, grown):
    source = families.save(tmp_path / "in", kind, **QWEN_7B)
    warned = "padding-engine-specific" in codes(convert(source, out, tp=8, **PADDED))
    assert (heads(out), warned) == (grown, kind == "qwen2")
    assert distance(vllm.serve(out, tokens=TOKENS), logits(load(source))) < 1e-5


def test_heads_grow_both_ways_and_the_vocabulary_with_them(vllm, tmp_path, out):
    source = save_tiny(tmp_path / "in", "qwen3", num_attention_heads=10, num_key_value_heads=5)
    convert(source, out, tp=3, **PADDED)
    assert (*heads(out), *sizes(out, "vocab_size")) == (12, 6, 321)
    served, expected = vllm.serve(out, tokens=TOKENS), logits(load(source))
    assert distance(served[:, :300], expected) < 1e-5
    assert torch.allclose(served[:, 300:], expected.mean(1, keepdim=True), atol=1e-5)
    convert(source, out, tp=3, pad_vocab=128, force=True, **PADDED)
    assert sizes(out, "vocab_size") == (384,)


def test_llama_takes_only_heads_that_divide_its_hidden_size(tmp_path, out, refused):
    source = save_tiny(tmp_path / "in", **QWEN_7B)
    convert(source, folder := tmp_path / "padded", tp=8, layout="hf", **PADDED)
    assert heads(folder) == (32, 4)
    words = ("divide the hidden size, 448", "use --tp 1, 2 or 4", "--pad-for-tp with --tp 8 or 16")
    refused(source, *words, tp=3, pad_for_tp=True)


def test_with_whole_experts_only_the_shared_one_calls_for_padding(vllm, tmp_path, out):
    changes = {"moe_intermediate_size": 45, "n_shared_experts": 1}
    source = families.save(tmp_path / "in", "deepseek-v3", **changes)
    convert(source, folder := tmp_path / "hf", tp=2, ep=True, layout="hf", **PADDED)
    assert distance(logits(load(folder)), answers(source, "deepseek-v3")) < 1e-5
    convert(source, out, tp=2, ep=True, **PADDED)
    vllm.serve(out, against=folder)


def test_glm_4v_pads_its_projector_with_its_mlp(vllm, tmp_path, out):
    source = families.save(tmp_path / "in", "glm-4v")

    def narrow(name, tensor):
        if tensor.shape[0] == 768:
            return tensor[:750]
        return tensor[:375] if tensor.shape[0] == 384 else tensor[..., :375].contiguous()

    edit_tensors(source / "model.safetensors", lambda t: {n: narrow(n, w) for n, w in t.items()})
    edit_json(source / "config.json", ffn_hidden_size=375)
    convert(source, out, tp=2, **PADDED)
    expected = vllm.serve(source, tokens=TOKENS, dtype="float32")
    assert distance(vllm.serve(out, tokens=TOKENS), expected) < 1e-5


def test_a_draft_layer_grows_with_the_others(tmp_path, out):
    source = families.save(tmp_path / "in", "deepseek-v3", num_hidden_layers=3)
    edit_json(source / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    head = {"model.layers.2.shared_head.head.weight": torch.rand(300, 128)}
    edit_tensors(source / "model.safetensors", lambda t: t | head)
    convert(source, out, tp=3, layout="hf", **PADDED)
    shapes = {name: tensor.shape for name, tensor in tensors_in(out).items()}
    assert shapes.pop(*head) == shapes["lm_head.weight"] == (321, 128)
    assert all(shapes[n.replace("layers.2", "layers.1")] == s for n, s in shapes.items())
    assert shapes["model.layers.2.self_attn.o_proj.weight"] == (128, 9 * 128)


def test_a_merge_is_measured_and_rounded_as_without_padding(tmp_path, out):
    source = save_tiny(tmp_path / "in", "qwen3", intermediate_size=76)
    dora = adapters.lora(use_dora=True, target_modules=[*adapters.LINEAR, "lm_head"])
    adapters.adapted(load(source), adapter := tmp_path / "adapter", dora)
    for dtype in ("auto", "float16"):
        options = {"lora": adapter, "dtype": dtype, "force": True, "layout": "hf"}
        plain = convert(source, tmp_path / "plain", **options)
        assert convert(source, out, tp=3, pad_for_tp=True, **options).merge == plain.merge
        ours = tensors_in(out)
        for name, weight in tensors_in(tmp_path / "plain").items():
            own = ours[name][:300] if len(weight) == 300 else ours[name]
            assert torch.equal(own[own != 0], weight[weight != 0]), name


def test_decoded_sources_are_padded(tmp_path, out):
    gguf = quantized.save_gguf(tmp_path / "tiny.gguf")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    quantized.save_quantized(gptq := tmp_path / "gptq", quantized.gptq, settings, **ODD)
    for source, tp in ((gguf, 8), (gptq, 2)):
        options = {"dequantize": True, "force": True, "layout": "hf"}
        convert(source, tmp_path / "plain", dtype="float32", **options)
        assert "padded" in codes(convert(source, out, tp=tp, **options, **PADDED))
        assert distance(logits(load(out)), logits(load(tmp_path / "plain"))) < 1e-5


def test_the_cost_is_told_and_check_gives_the_command(tmp_path, out):
    source = with_tokenizer(save_tiny(tmp_path / "in", vocab_size=512, **ODD))
    [problem] = (f for f in check(source, tp=2).findings if f.code == "tp-indivisible")
    assert shlex.split(problem.command)[3:] == ["--tp", "2", "--pad-for-tp"]
    report = convert(source, out, tp=2, layout="hf", pad_for_tp=True)
    before, after = (sum(t.nbytes for t in tensors_in(f).values()) for f in (source, out))
    [told] = (finding.message for finding in report.findings if finding.code == "padded")
    cost = f"adds {(after - before) / 1000:.1f} kB"
    assert (cost in told, cost in problem.fix, "6 attention heads to 8" in told) == (True,) * 3
    assert not check(out, tp=2).findings


def test_a_model_that_divides_stays_as_it_is(base, tmp_path, out):
    convert(base, tmp_path / "plain", tp=2, layout="ranks")
    assert "padded" not in codes(convert(base, out, tp=2, layout="ranks", pad_for_tp=True))
    ours, expected = contents(out), contents(tmp_path / "plain")
    assert all(ours[name] == expected[name] for name in ours if name.startswith(("model", "conf")))


def test_the_release_is_not_guessed_where_older_ones_would_answer_wrongly(tmp_path, out, refused):
    source = save_odd(tmp_path / "in", "qwen2")
    refused(source, "before 0.35 ignores head_dim", "--engine-version", tp=2, pad_for_tp=True)
    options = {"tp": 2, "pad_for_tp": True}
    refused(source, "0.34.0 ignores head_dim", "0.35 or later", engine_version="0.34", **options)
    refused(source, "is not known", engine_version="0.10", **options)
    assert not any(f.repairable for f in check(source, tp=2).findings if f.code == "tp-indivisible")
    report = convert(source, out, engine_version="0.35", **options)
    assert "padding-engine-specific" in codes(report)


FACTORS = dict.fromkeys(("short_factor", "long_factor"), [1.5] * 8)
LONG_ROPE = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4} | FACTORS}


@pytest.mark.parametrize(
    ("kind", "changes", "why"),
    [
        ("gpt2", {}, "ignores head_dim"),
        ("qwen2_5_vl", {}, "ignores head_dim"),
        ("chatglm", {}, "ignores head_dim"),
        ("chameleon", {}, "honours head_dim is not known"),
        ("phi3", LONG_ROPE, "RoPE size"),
        ("neox", {}, "not known to this tool"),
        ("llava", {"hidden_size": 96}, "4 attention heads of the tower cannot be padded"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, refused, kind, changes, why):
    source = families.save(tmp_path / "in", kind, **changes)
    refused(source, why, "use a --tp" if kind == "neox" else "use --tp 1, 2", tp=3, **PADDED)


def test_a_norm_across_heads_is_refused(base, refused, monkeypatch):
    norm = {"self_attn.q_norm": Module("q")}
    monkeypatch.setitem(
        FAMILIES, "LlamaForCausalLM", dense.LLAMA._replace(layer=dense.LLAMA.layer | norm)
    )
    norms = {f"model.layers.{i}.self_attn.q_norm.weight": torch.rand(128) for i in range(2)}
    edit_tensors(base / "model.safetensors", lambda t: t | norms)
    refused(base, "q_norm.weight is a norm across all heads", tp=16, pad_for_tp=True)


# At TP 4: heads in three groups or in two groups of three, and widths of 3 and 5 blocks.
BLOCKS = {"hidden_size": 256, "intermediate_size": 640, "moe_intermediate_size": 384}
BLOCKS |= {"vocab_size": 256}
SIX = BLOCKS | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 128}
QUANTIZED = [
    *(("qwen3", form, SIX) for form in packed.FORMS),
    ("phi3", "awq", SIX),
    ("qwen3-moe", "gptq", SIX | {"num_key_value_heads": 3}),
    ("deepseek-v3", "fp8-block", BLOCKS | LATENT | {"intermediate_size": 704}),
]


@pytest.mark.parametrize(
    ("kind", "form", "changes"), QUANTIZED, ids=[f"{k}-{form}" for k, form, _ in QUANTIZED]
)
@pytest.mark.one_in(3)
def test_quantized_weights_stay_packed(tmp_path, out, kind, form, changes):
    source = packed.quantize(packed.save_plain(tmp_path / "in", kind, **changes), form)
    if form == "gptq-channel":  # the zero point that symmetric codes have
        edit_tensors(
            source / "model.safetensors",
            lambda t: [t[name].fill_(0x77777777) for name in t if name.endswith("qzeros")],
        )
    convert(source, out, tp=4, layout="hf", pad_for_tp=True, engine_version="0.35")
    assert heads(out)[0] % 4 == 0
    assert tensors_in(out).keys() == tensors_in(source).keys()
    for folder in (source, out):
        convert(folder, folder.with_suffix(".plain"), dequantize=True, dtype="float32")
    before, after = (tensors_in(folder.with_suffix(".plain")) for folder in (source, out))
    assert all(torch.equal(after[n][after[n] != 0], w[w != 0]) for n, w in before.items())
    ours, expected = (answers(folder.with_suffix(".plain"), kind) for folder in (out, source))
    assert distance(ours, expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "form", "changes"),
    [
        pytest.param(
            *case,
            id=f"{case[0]}-{case[1]}",
            marks=() if case[0] in ("qwen3-moe", "deepseek-v3") else pytest.mark.engines,
        )
        for case in QUANTIZED
    ],
)
def test_vllm_loads_padded_packed_weights_in_both_layouts(vllm, tmp_path, out, kind, form, changes):
    source = packed.quantize(packed.save_plain(tmp_path / "in", kind, **changes), form)
    options = PADDED | {"tp": 4, "dtype": "auto"}
    assert "padded" in codes(convert(source, tmp_path / "hf", layout="hf", **options))
    convert(source, out, layout="ranks", **options)
    vllm.serve(out, against=tmp_path / "hf")


def test_a_group_that_the_split_would_cut_is_made_whole(vllm, tmp_path, out, refused):
    source = packed.save_plain(tmp_path / "in", "qwen2", intermediate_size=192)
    refused(packed.quantize(source, "awq"), "groups of 64", "pass --pad-for-tp", tp=2)
    with pytest.raises(RejectedError, match=r"not aligned|divisible"):
        vllm.serve(source, tensor_parallel_size=2)
    convert(source, out, tp=2, layout="hf", pad_for_tp=True)
    assert sizes(out, "intermediate_size") == (256,)
    vllm.serve(out)


def test_rows_with_zero_points_of_their_own_get_whole_groups(tmp_path, out):
    source = packed.save_plain(tmp_path / "in", "qwen3", **SIX)
    packed.quantize(source, "gptq-channel", sym=False)
    options = {"target": "hf", "dequantize": True, "dtype": "float32"}
    convert(source, out, tp=4, layout="hf", pad_for_tp=True, engine_version="0.20")
    assert heads(out) == (12, 4)
    for folder in (source, out):
        convert(folder, folder.with_suffix(".plain"), **options)
    ours, expected = (answers(folder.with_suffix(".plain"), "qwen3") for folder in (out, source))
    assert distance(ours, expected) < 1e-4


def test_activation_order_is_refused(tmp_path, refused):
    source = packed.save_plain(tmp_path / "in", "qwen3", **SIX)
    shuffled = (lambda w: quantized.gptq(w, 4, 64, shuffled=True), packed.FORMS["gptq"][1])
    options = {"tp": 4, "pad_for_tp": True, "engine_version": "0.20"}
    refused(packed.quantize(source, shuffled), "activation order", "--dequantize", **options)


@pytest.mark.engines
@pytest.mark.parametrize("release", ["0.28.0", "0.34.0"])
def test_older_releases_answer_as_before(tmp_path, out, release):
    judge = Judge(tmp_path, python_of(release))
    try:
        for kind in (
            "llama-biased",
            "granite",
            "qwen2",
            "qwen3",
            "phi3",
            "glm",
            "gemma3",
            "mixtral",
        ):
            source = save_odd(tmp_path / kind, kind, heads=kind != "qwen2")
            convert(source, out, tp=2, force=True, **PADDED | {"engine_version": release})
            assert distance(judge.serve(out, tokens=TOKENS), answers(source, kind)) < 1e-5, kind
    finally:
        judge.close()
