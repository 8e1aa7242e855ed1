"""GGUF files that llama.cpp's tools made, against their originals and llama.cpp's answers."""

import random
import shutil

import gguf
import peft
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from normalize_ckpt import convert
from normalize_ckpt.kernels.cpu import Cpu
from tests.support.adapters import adapted, lora
from tests.support.models import (
    assert_same_tensors,
    contents,
    distance,
    edit_json,
    load,
    logits,
    read_json,
    tensors_in,
)
from tests.support.quantized import rewrite_gguf

WITH_RANK_FILES = ["llama", "llama3", "granite", "qwen2", "qwen3"]
GPT_OSS = "gpt_oss_mxfp4"
MODELS = [
    *WITH_RANK_FILES,
    *("mixtral", "qwen2_moe", "qwen3_5", "phi3", "gemma3", "glm4", "deepseek_v3", "gpt2", GPT_OSS),
]
BF16, Q4_K_M = "model-bf16.gguf", "model-q4_k_m.gguf"
FILES = [
    (name, file) for name in MODELS for file in (BF16, Q4_K_M) if (name, file) != (GPT_OSS, Q4_K_M)
]
# What the answers depend on, as transformers reads it. A class that lacks one gives None.
SETTINGS = (
    "rope_parameters rms_norm_eps layer_norm_epsilon max_position_embeddings eos_token_id "
    "tie_word_embeddings sliding_window layer_types query_pre_attn_scalar final_logit_softcapping "
    "num_experts_per_tok norm_topk_prob n_group topk_group routed_scaling_factor swiglu_limit"
)
UNSTATED = {"beta_fast": 32, "beta_slow": 1, "partial_rotary_factor": 1}


def bound(name, file):
    """llama.cpp quantizes activations too. The fixtures state 0.014, to three decimals: exact
    weights, which ours are tested to be, give 0.01423 on `llama`.
    """
    return 0.0145 if file == Q4_K_M else 0.011 if name == GPT_OSS else 0.004


def original_tensors(folder):
    """With gpt-oss's experts decoded by transformers. ggml's MXFP4 has no negative zero."""
    tensors = tensors_in(folder)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        parts = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*parts).contiguous() + 0.0
    return tensors


def settings_of(folder):
    config = AutoConfig.from_pretrained(folder)
    found = {key: getattr(config, key, None) for key in SETTINGS.split()}
    rope = UNSTATED | (found["rope_parameters"] or {})
    return found | {"rope_parameters": {key: rope[key] for key in rope.keys() - {"type"}}}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.one_in(2)
def test_a_bf16_file_gives_back_the_original(vllm, gguf_fixtures, out, name):
    original = gguf_fixtures / name / "hf"
    report = convert(gguf_fixtures / name / BF16, out)
    assert_same_tensors(tensors_in(out), original_tensors(original))
    assert settings_of(out) == settings_of(original)
    assert report.architecture == read_json(original / "config.json")["architectures"][0]
    assert not any(finding.warning for finding in report.findings)
    # vLLM keeps the original gpt-oss packed, and cannot load DeepSeek's as transformers saved it.
    vllm.serve(out, None if name in (GPT_OSS, "deepseek_v3") else original)


@pytest.mark.parametrize("name", ["llama", "llama3", "granite"])
def test_a_q4_k_m_file_gives_gguf_pys_values(gguf_fixtures, out, name):
    convert(source := gguf_fixtures / name / Q4_K_M, out, dtype="float32")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for key, ours in tensors_in(out).items():
        tensor = stored.pop(names.get_name(key, (".weight", ".bias")))
        if "q_proj" in key or "k_proj" in key:  # interleave the halves of each head of 32
            ours = ours.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        assert torch.equal(ours, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    assert stored.keys() <= {"rope_freqs.weight"}


@pytest.mark.parametrize(("name", "file"), FILES)
@pytest.mark.one_in(2)
def test_logits_are_llama_cpps(vllm, gguf_fixtures, tmp_path, out, name, file):
    recorded = read_json(gguf_fixtures / name / "llamacpp.json")
    ids, expected = recorded["prompt_ids"], torch.tensor(recorded["logits"][file])
    convert(gguf_fixtures / name / file, whole := tmp_path / "hf", dtype="float32")
    assert distance(logits(load(whole), ids)[-1], expected) <= bound(name, file)
    if name in WITH_RANK_FILES:
        convert(gguf_fixtures / name / file, out, dtype="float32", tp=2)
        assert distance(vllm.serve(out, whole, ids)[-1], expected) <= bound(name, file)
    elif name != "qwen3_5":  # the oracle has no stand-in for linear attention
        assert distance(vllm.serve(whole, None, ids)[-1], expected) <= bound(name, file)


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", "gpt2", "gemma3", GPT_OSS])
def test_rearranged_blocks_do_not_depend_on_bands(monkeypatch, gguf_fixtures, tmp_path, out, name):
    source = gguf_fixtures / name / (BF16 if name == GPT_OSS else Q4_K_M)
    convert(source, tmp_path / "whole")
    monkeypatch.setattr(Cpu, "band_bytes", 9000)
    convert(source, out)
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize("name", MODELS)
def test_the_tokenizer_gives_the_recorded_ids(gguf_fixtures, out, name):
    convert(gguf_fixtures / name / BF16, out)
    original, ours = (AutoTokenizer.from_pretrained(f) for f in (gguf_fixtures / name / "hf", out))
    bare = Tokenizer.from_file(str(out / "tokenizer.json"))
    cases = read_json(gguf_fixtures / name / "llamacpp.json")["tokenize"]
    if name != "phi3":  # the published Phi-3 treats spaces as llama.cpp does, and this one does not
        words = [word for text, _ in cases for word in text.split(" ")] + [" ", "  ", "\n"] * 10
        mixed = ("".join(random.Random(seed).choices(words, k=8)) for seed in range(200))
        cases = [(text, original(text).input_ids) for text in (*dict(cases), *mixed)]
    for text, ids in cases:
        assert ours(text).input_ids == bare.encode(text).ids == ids, text
        assert ours.decode(ids) == original.decode(ids)
    assert (len(ours), ours.eos_token) == (len(original), original.eos_token)
    chat = [{"role": "user", "content": "hi"}]
    rendered = [
        tokenizer.apply_chat_template(chat, tokenize=False) for tokenizer in (ours, original)
    ]
    assert rendered[0] == rendered[1]


def test_flat_scores_give_the_same_merges(gguf_fixtures, tmp_path, out):
    flat = gguf.GGUFReader(gguf_fixtures / "variants" / "llama-vocab-only-flat-scores.gguf").fields
    keys = {key: field.contents() for key, field in flat.items() if key.startswith("tokenizer.")}
    convert(rewrite_gguf(gguf_fixtures / "llama" / BF16, tmp_path / "m.gguf", keys), out)
    original, ours = (AutoTokenizer.from_pretrained(f) for f in (gguf_fixtures / "llama/hf", out))
    texts = [text for text, _ in read_json(gguf_fixtures / "llama" / "llamacpp.json")["tokenize"]]
    assert ours(texts).input_ids == original(texts).input_ids


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gemma3", {"<eos>", "<end_of_turn>"}),
        (GPT_OSS, {"<|im_end|>", "<|endoftext|>", "<|return|>", "<|call|>"}),
    ],
)
def test_generation_stops_at_the_end_of_a_turn(gguf_fixtures, out, name, stops):
    convert(gguf_fixtures / name / BF16, out)
    ids = read_json(out / "generation_config.json")["eos_token_id"]
    assert set(AutoTokenizer.from_pretrained(out).convert_ids_to_tokens(ids)) == stops


def test_what_is_assumed_is_stated(gguf_fixtures, out):
    findings = {f.code: f for f in convert(gguf_fixtures / "gemma3" / BF16, out).findings}
    assert "query_pre_attn_scalar = 32" in findings["config-assumed"].message
    assert "5 sliding_attention then 1 full_attention" in findings["config-assumed"].message
    assert "rope_local_base_freq" not in findings["config-assumed"].subjects


def test_float32_vectors_that_loaders_keep_so_are_not_rounded(gguf_fixtures, tmp_path, out):
    values = torch.tensor([0.1234567, -1.7654321, 2.0000123, 0.3333333])
    tensors = {"blk.0.ssm_a": -values.exp().numpy(), "blk.0.ssm_dt.bias": values.numpy()}
    convert(rewrite_gguf(gguf_fixtures / "qwen3_5" / BF16, tmp_path / "m.gguf", None, tensors), out)
    ours, grouped = tensors_in(out), values[[0, 2, 1, 3]]
    assert torch.equal(ours["model.layers.0.linear_attn.dt_bias"], grouped)
    torch.testing.assert_close(ours["model.layers.0.linear_attn.A_log"], grouped, atol=2e-7, rtol=0)


@pytest.mark.parametrize("part", ["llama-q4_k_m-00002-of-00003", "llama-q4_k_m-metafirst-00001-*"])
def test_a_split_file_given_any_part(gguf_fixtures, tmp_path, out, part):
    convert(gguf_fixtures / "llama" / "model-q4_k_m.gguf", tmp_path / "whole")
    convert(next((gguf_fixtures / "split").glob(f"{part}.gguf")), out)
    assert_same_tensors(tensors_in(out), tensors_in(tmp_path / "whole"))


@pytest.mark.parametrize("name", MODELS)
def test_base_supplies_the_config_and_tokenizer(gguf_fixtures, out, name):
    original = gguf_fixtures / name / "hf"
    report = convert(gguf_fixtures / name / BF16, out, base=original)
    assert (out / "tokenizer.json").read_bytes() == (original / "tokenizer.json").read_bytes()
    assert settings_of(out) == settings_of(original)
    assert_same_tensors(tensors_in(out), original_tensors(original))
    doubts = {found.code for found in report.findings if found.warning or "assumed" in found.code}
    assert doubts <= {"mtp-missing"}  # the base of DeepSeek V3 declares a draft, and has none


def test_what_vllm_needs_and_the_base_lacks_comes_from_the_file(vllm, gguf_fixtures, out):
    folder = gguf_fixtures / "deepseek_v3"
    report = convert(folder / BF16, out, base=folder / "hf")
    assert [f.subjects for f in report.findings if f.code == "config-completed"] == [
        ("topk_method",)
    ]
    vllm.serve(out)


def copy_of(original, folder):
    """Its config and tokenizer, to be changed."""
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(original / name, folder / name)
    return folder


def test_a_vision_model_as_base_gives_its_text_model(gguf_fixtures, tmp_path, out):
    original = gguf_fixtures / "gemma3" / "hf"
    base, text = copy_of(original, tmp_path / "base"), read_json(original / "config.json")
    config = AutoConfig.for_model("gemma3", text_config=text)
    config.architectures = ["Gemma3ForConditionalGeneration"]
    config.save_pretrained(base)
    convert(gguf_fixtures / "gemma3" / BF16, out, base=base)
    assert torch.equal(logits(load(out)), logits(load(original)))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"architectures": ["Qwen2ForCausalLM"]}, "describes Qwen2ForCausalLM"),
        ("mixtral", {"architectures": ["MistralForCausalLM"]}, "holds a MixtralForCausalLM"),
        ("llama", {"num_attention_heads": 4}, "num_attention_heads is 8 in the file and 4"),
        ("llama", {"rms_norm_eps": 1e-6}, "rms_norm_eps is 1e-05 in the file and 1e-06"),
        ("llama", {"rope": {"rope_theta": 1e4}}, "rope_theta is 50000.0"),
        ("llama", {"rope": {"rope_type": "linear", "factor": 2}}, 'rope_type is "default"'),
        ("llama3", {"rope": {"factor": 8}}, "does not fit the base's rope scaling"),
        ("llama3", {"rope": {"rope_type": "default"}}, 'rope_type is "llama3"'),
        ("qwen2", {"rope": {"factor": 2}}, "rope_scaling.factor"),
        ("phi3", {"rope": {"long_factor": [1] * 12}}, "long_factor"),
        ("phi3", {"max_position_embeddings": 2048}, "max_position_embeddings"),
        ("glm4", {"rope": {"partial_rotary_factor": 1}}, "partial_rotary_factor"),
        ("granite", {"residual_multiplier": 1}, "residual_multiplier"),
        ("granite", {"mlp_bias": False}, "mlp_bias"),
        ("gemma3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma3", {"rope": {"sliding_attention": {"rope_theta": 5}}}, "rope_local_base_freq"),
        ("deepseek_v3", {"routed_scaling_factor": 1}, "routed_scaling_factor"),
        ("qwen2_moe", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ("gpt2", {"n_head": 8}, "n_head"),
    ],
)
def test_a_base_that_contradicts_the_file(gguf_fixtures, tmp_path, refused, name, changes, words):
    base, changes = copy_of(gguf_fixtures / name / "hf", tmp_path / "base"), dict(changes)
    if rope := changes.pop("rope", None):
        changes["rope_parameters"] = read_json(base / "config.json")["rope_parameters"] | rope
    edit_json(base / "config.json", **changes)
    refused(gguf_fixtures / name / BF16, BF16, words, base=base)


def test_a_base_with_another_tokenizer(gguf_fixtures, tmp_path, out, refused):
    source = gguf_fixtures / "qwen2" / BF16
    file = copy_of(gguf_fixtures / "qwen2" / "hf", tmp_path / "base") / "tokenizer.json"
    own = file.read_text()
    shutil.copyfile(gguf_fixtures / "llama" / "hf" / "tokenizer.json", file)
    refused(source, "tokenizer.json contradicts", base=file.parent)
    file.write_text(own.replace("<|im_start|>", "<|reserved|>"))
    (warning,) = (f for f in convert(source, out, base=file.parent).findings if f.warning)
    assert (warning.code, "<|im_start|>" in warning.message) == ("tokenizer-differs", True)


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "words"),
    [
        ("glm4", {"glm4.rope.dimension_sections": [2, 3, 3, 0]}, {}, "vision model"),
        ("granite", {"granite.rope.scaling.finetuned": False}, {}, "no rotary embedding"),
        ("qwen3_5", {"qwen35.ssm.group_count": 3}, {}, "does not divide 4"),
        ("qwen3_5", {}, {"blk.0.ssm_a": torch.ones(4).numpy()}, "blk.0.ssm_a has values"),
        ("phi3", {}, {"rope_factors_long.weight": torch.ones(5).numpy()}, "12 values"),
        ("phi3", {}, {"rope_factors_long.weight": None}, "no parameter for rope_factors_short"),
        ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, {}, "takes sigmoid"),
        ("deepseek_v3", {}, {"blk.1.attn_v_b.weight": None}, "blk.1.attn_v_b.weight"),
        ("mixtral", {"llama.expert_count": 2}, {}, "blk.0.ffn_gate_inp.weight is [4, 256]"),
        ("gpt2", {}, {"blk.0.attn_output.bias": None}, "lacks transformer.h.0.attn.c_proj.bias"),
        (GPT_OSS, {"gpt-oss.rope.scaling.type": "none"}, {}, "not yarn"),
    ],
)
def test_files_at_odds_with_their_architecture(
    gguf_fixtures, tmp_path, refused, name, keys, tensors, words
):
    source = rewrite_gguf(gguf_fixtures / name / BF16, tmp_path / "m.gguf", keys, tensors)
    refused(source, "m.gguf", words)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("qwen3_5", {"target_modules": ["in_proj_qkv", "out_proj"]}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
        (GPT_OSS, {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    ],
)
def test_a_peft_adapter_on_rearranged_weights(gguf_fixtures, tmp_path, out, name, targets):
    source, plain, adapter = gguf_fixtures / name / BF16, tmp_path / "plain", tmp_path / "peft"
    convert(source, plain, dtype="float32")
    adapted(load(plain), adapter, lora(**targets))
    convert(source, out, lora=[adapter], dtype="float32")
    live = logits(peft.PeftModel.from_pretrained(load(plain), adapter))
    assert distance(logits(load(out)), live) < 1e-4 < distance(logits(load(plain)), live) / 10


@pytest.mark.parametrize("adapter", ["peft", "adapter-f32.gguf"])
@pytest.mark.parametrize("base", ["hf", "model-bf16.gguf"])
def test_adapters_and_bases_in_either_format(gguf_fixtures, out, base, adapter):
    original, adapters = gguf_fixtures / "llama" / "hf", gguf_fixtures / "lora"
    live = peft.PeftModel.from_pretrained(load(original), adapters / "peft")
    convert(adapters / adapter, out, base=gguf_fixtures / "llama" / base, dtype="float32")
    assert distance(logits(load(out)), logits(live)) < 1e-4


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("lora/adapter-f32.gguf", "is an adapter"),
        ("variants/llama-vocab-only-flat-scores.gguf", "only a vocabulary"),
        ("llama", "model-bf16.gguf, model-q4_k_m.gguf"),
    ],
)
def test_refusals(gguf_fixtures, refused, path, words):
    refused(gguf_fixtures / path, words)


def test_gemma_3_as_ollama_writes_it(gguf_fixtures, tmp_path, out):
    keys = dict.fromkeys(("freq_base", "freq_base_swa", "scaling.type", "scaling.factor"))
    keys |= {"global.freq_base": 1e6, "local.freq_base": 1e4}
    keys = {f"gemma3.rope.{key}": value for key, value in keys.items()}
    keys |= {"gemma3.final_logit_softcapping": 30.0, "gemma3.context_length": 131072}
    tower = {"v.post_layernorm.weight": torch.ones(32).numpy()}
    source = rewrite_gguf(gguf_fixtures / "gemma3" / BF16, tmp_path / "m.gguf", keys, tower)
    assert [f.code for f in convert(source, out).findings if f.warning] == ["vision-dropped"]
    assert torch.equal(logits(load(out)), logits(load(gguf_fixtures / "gemma3" / "hf")))
    convert(source, out, base=gguf_fixtures / "gemma3" / "hf", force=True)


def test_phi_3s_tokenizer_does_not_depend_on_the_files_name(gguf_fixtures, tmp_path, out):
    source = gguf_fixtures / "phi3" / BF16
    convert(source, out)
    convert(rewrite_gguf(source, tmp_path / "m.gguf", {"general.name": "Tuned"}), tmp_path / "b")
    assert read_json(tmp_path / "b" / "tokenizer.json") == read_json(out / "tokenizer.json")
