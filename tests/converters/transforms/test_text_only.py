"""--text-only, judged by transformers' logits for the whole model on text."""

import json
import shlex

import pytest
import torch
import transformers

from normalize_ckpt import UsageError, check, convert
from tests.support import adapters, families, quantized, vlms
from tests.support.models import (
    TOKENS,
    assert_same_tensors,
    codes,
    contents,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    read_json,
    tensors_in,
)
from tests.support.vlms import CLIP, EXPERTS, MROPE, QWEN, save_vlm, tiny_vlm

LLAMA, QWEN2, MISTRAL = ({"model_type": kind} for kind in ("llama", "qwen2", "mistral"))
ROPE = {"rope_parameters": MROPE}
PARTIAL = {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
HYBRID = PARTIAL | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
ENCODER = CLIP | {"model_type": "clip_vision_model"}
PIXTRAL = CLIP | {"head_dim": 16, "model_type": "pixtral"}
SAM = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "mlp_dim": 64}
SAM |= {"image_size": 32, "output_channels": 16}
GLM_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
AUDIO = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 96}
CAPPED = vlms.VLMS["gemma4-edge"][0] | {"final_logit_softcapping": 1.0}
# By name: the wrapper's type, its decoder's settings and its tower's, and the class of the result.
KINDS = {
    **{
        kind: (kind, *vlms.VLMS[kind], name)
        for kind, name in {
            "llava": "Llama",
            "gemma3": "Gemma3",
            "qwen2_5_vl": "Qwen2",
            "qwen3_vl_moe": "Qwen3Moe",
            "glm4v": "Glm4",
            "gemma4": "Gemma4",
            "llama4": "Llama4",
        }.items()
    },
    "gemma4-edge": ("gemma4", CAPPED, vlms.GEMMA4, "Gemma4"),
    "llava_next": ("llava_next", MISTRAL, ENCODER, "Mistral"),
    "llava_next_video": ("llava_next_video", LLAMA, ENCODER, "Llama"),
    "llava_onevision": ("llava_onevision", QWEN2, CLIP, "Qwen2"),
    "vipllava": ("vipllava", LLAMA, ENCODER, "Llama"),
    "video_llava": ("video_llava", LLAMA, ENCODER, "Llama"),
    "mistral3": ("mistral3", MISTRAL, PIXTRAL, "Mistral"),
    "ministral3": ("mistral3", {"model_type": "ministral3", "head_dim": 16}, PIXTRAL, "Ministral3"),
    "internvl": ("internvl", {"model_type": "qwen3", "head_dim": 16}, CLIP, "Qwen3"),
    "got_ocr2": ("got_ocr2", QWEN2, SAM, "Qwen2"),
    "idefics3": ("idefics3", LLAMA, CLIP, "Llama"),
    "smolvlm": ("smolvlm", LLAMA, CLIP, "Llama"),
    "qwen2_vl": ("qwen2_vl", ROPE, {"depth": 1, "embed_dim": 64, "hidden_size": 128}, "Qwen2"),
    "qwen3_vl": ("qwen3_vl", ROPE | {"head_dim": 16}, vlms.VLMS["qwen3_vl_moe"][1], "Qwen3"),
    "qwen3_5": ("qwen3_5", HYBRID, QWEN, "Qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe", HYBRID | EXPERTS, QWEN, "Qwen3_5Moe"),
    "glm4v-unsaid": ("glm4v", ROPE, QWEN, "Glm4"),
    "glm4v_moe": ("glm4v_moe", PARTIAL | GLM_EXPERTS, QWEN, "Glm4Moe"),
    "qwen2_audio": ("qwen2_audio", QWEN2, AUDIO, "Qwen2"),
    "voxtral": ("voxtral", LLAMA, CLIP | {"model_type": "voxtral_encoder"}, "Llama"),
}  # fmt: skip
HEARING = ("qwen2_audio", "voxtral")


def whole_model(kind, **outer):
    model_type, text, tower, _ = KINDS[kind]
    if kind not in HEARING:
        return vlms.tiny_wrapper(model_type, text_config=text, vision_config=tower, **outer)
    auto = transformers.AutoModelForSeq2SeqLM
    return vlms.tiny_wrapper(model_type, auto, text_config=text, audio_config=tower)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.one_in(2)
def test_the_language_model_answers_as_the_whole_did(tmp_path, out, kind):
    source = save_vlm(model := whole_model(kind), tmp_path / "in")
    report = convert(source, out, text_only=True)
    assert (
        report.architecture == type(alone := load(out)).__name__ == f"{KINDS[kind][3]}ForCausalLM"
    )
    assert distance(logits(alone), logits(model)) < 1e-5
    config = (out / "config.json").read_text()
    assert not any(word in config for word in ("vision", "audio", "image", "mrope", "text_config"))
    assert not (out / "preprocessor_config.json").exists()
    assert not check(out).findings


@pytest.mark.parametrize(
    "kind",
    [
        "qwen2_5_vl",
        *(
            pytest.param(kind, marks=pytest.mark.engines)
            for kind in ("gemma3", "qwen3_vl_moe", "glm4v", "mistral3")
        ),
    ],
)
def test_vllm_answers_alike(vllm, tmp_path, out, kind):
    source = save_vlm(model := whole_model(kind), tmp_path / "in")
    convert(
        source, out, text_only=True, tp=2, layout="ranks", gpu_arch="sm90", engine_version="0.35"
    )
    assert distance(vllm.serve(out, tokens=TOKENS), logits(model)) < 1e-5


@pytest.mark.parametrize(
    "kind", families.sampled(["kimi_k25", "gemma4-edge", "llama4"], "kimi_k25")
)
def test_a_model_as_its_vendor_publishes_it(vllm, tmp_path, out, kind):
    source = families.save(tmp_path / "in", kind)
    expected = logits(families.reference(source, kind))
    if kind == "kimi_k25":
        (source / "own.py").write_text("raise RuntimeError('it was run')")
        edit_json(source / "config.json", auto_map={"AutoModel": "own.Model"})
    options = {"tp": 2, "layout": "ranks", "gpu_arch": "sm90", "engine_version": "0.35"}
    convert(source, out, text_only=True, dtype="float32", **options)
    assert distance(vllm.serve(out, tokens=TOKENS), expected) < 1e-5


@pytest.mark.parametrize("layout", ["hf", "ranks"])
def test_glm_4v_loads_with_its_tower_and_without(vllm, tmp_path, out, layout):
    published = families.save(tmp_path / "published", "glm-4v")
    source = families.save(tmp_path / "in", "glm-4v")
    edit_json(source / "config.json", architectures=["ChatGLMModel"])
    options = {"tp": 2, "layout": layout, "engine_version": "0.35"}
    assert convert(source, out, **options).architecture == "GLM4VForCausalLM"
    expected = vllm.serve(out, against=published, tokens=TOKENS)
    report = convert(source, out, text_only=True, force=True, **options)
    assert report.architecture == "ChatGLMModel"
    assert not any("vision" in name for name in (*tensors_in(out), *read_json(out / "config.json")))
    assert torch.equal(vllm.serve(out, tokens=TOKENS), expected)


def test_a_flat_config_keeps_what_its_class_assumed(tmp_path, out):
    source = save_vlm(tiny_vlm("qwen2_5_vl", outer={"tie_word_embeddings": True}), tmp_path / "in")
    text = read_json(source / "config.json")["text_config"]
    unsaid = ("model_type", "rope_parameters", "rms_norm_eps", "tie_word_embeddings")
    flat = {key: value for key, value in text.items() if key not in unsaid}
    scaling = {"type": "mrope", "mrope_section": [2, 3, 3]}
    edit_json(source / "config.json", **flat, text_config=..., rope_scaling=scaling)
    convert(source, out, text_only=True)
    expected = logits(load(source, transformers.AutoModelForImageTextToText))
    assert distance(logits(load(out)), expected) < 1e-6
    assert "lm_head.weight" not in tensors_in(out)


def test_yarn_stays_and_the_outer_stop_tokens_count(tmp_path, out):
    yarn = MROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    source = save_vlm(model := tiny_vlm("qwen2_5_vl", rope_parameters=yarn), tmp_path / "in")
    edit_json(source / "config.json", eos_token_id=[2, 106])
    convert(source, out, text_only=True)
    assert distance(logits(alone := load(out)), logits(model)) < 1e-5
    assert alone.config.eos_token_id == [2, 106]


def test_a_missing_head_is_not_taken_for_a_tied_one(tmp_path, refused):
    source = save_vlm(whole_model("llava_next"), tmp_path / "in")
    text = read_json(source / "config.json")["text_config"]
    del text["tie_word_embeddings"]
    edit_json(source / "config.json", tie_word_embeddings=..., text_config=text)
    edit_tensors(source / "model.safetensors", lambda t: t.pop("language_model.lm_head.weight"))
    refused(source, "lacks lm_head.weight", text_only=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llava", {"target_modules": ["q_proj", "down_proj", "linear_1"]}),
        ("gemma3", {"target_modules": ["q_proj", "lm_head"]}),
        ("qwen3_vl_moe", {"target_modules": ["qkv"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_an_adapter_of_the_whole_model_is_merged(tmp_path, out, kind, settings):
    source = save_vlm(model := tiny_vlm(kind), tmp_path / "in")
    plain = logits(model)
    live = adapters.adapted(model, tmp_path / "adapter", adapters.lora(**settings))
    report = convert(source, out, lora=tmp_path / "adapter", text_only=True)
    assert distance(logits(load(out)), logits(live)) < 1e-5 < 0.01 < distance(plain, logits(live))
    assert report.merge.survived == 1
    assert "adapter-tower-dropped" in codes(report)


def quantized_llava(folder, **settings):
    def quantize(tensors):
        for name in [n for n in tensors if n.endswith("_proj.weight") and "language" in n]:
            if "layers.1.mlp" not in name:
                parts = quantized.awq(tensors.pop(name)).items()
                tensors |= {name.removesuffix("weight") + part: t for part, t in parts}

    source = save_vlm(tiny_vlm("llava").half(), folder, save_original_format=False)
    edit_tensors(source / "model.safetensors", quantize)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    edit_json(source / "config.json", quantization_config=awq | settings)
    return source


def test_quantization_settings_follow_the_names(vllm, tmp_path, out):
    plain = ["model.vision_tower", "model.language_model.layers.1.mlp", "language_model.lm_head"]
    source = quantized_llava(tmp_path / "in", modules_to_not_convert=plain)
    convert(source, out, text_only=True)
    settings = read_json(out / "config.json")["quantization_config"]
    assert settings["modules_to_not_convert"] == ["model.layers.1.mlp", "lm_head"]
    vllm.serve(out)
    convert(out, tmp_path / "late", dequantize=True)
    convert(source, tmp_path / "early", dequantize=True, text_only=True)
    assert_same_tensors(tensors_in(tmp_path / "late"), tensors_in(tmp_path / "early"))


def test_a_pattern_that_cannot_be_followed_is_refused(tmp_path, refused):
    source = quantized_llava(tmp_path / "in", modules_to_not_convert=["re:language_model.*1.mlp"])
    refused(source, "re:language_model.*1.mlp", "--dequantize", text_only=True)


def test_the_processors_template_becomes_the_tokenizers(tmp_path, out):
    source = save_vlm(tiny_vlm("llava"), tmp_path / "in")
    template = (
        "{% for p in messages[0].content | selectattr('text') %}USER: {{ p.text }}{% endfor %}"
    )
    (source / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    edit_json(source / "tokenizer_config.json", processor_class="LlavaProcessor")
    assert "template-needs-parts" in codes(convert(source, out, text_only=True))
    tokenizer = transformers.AutoProcessor.from_pretrained(out)
    chat = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "USER: hello"
    assert not (out / "chat_template.json").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_that_needs_parts_is_found_in_any_encoding(tmp_path, out, encoding):
    source = save_vlm(tiny_vlm("llava"), tmp_path / "in")
    template = "{% for p in messages[0].content | selectattr('text') %}{{ p.text }}{% endfor %}"
    (source / "chat_template.jinja").write_text(template, encoding)
    assert "template-needs-parts" in codes(convert(source, out, text_only=True))
    assert (out / "chat_template.jinja").read_bytes() == template.encode()


@pytest.mark.parametrize(
    ("outer", "text", "why"),
    [
        ({"model_type": "paligemma"}, {}, "both directions"),
        ({"model_type": "mllama"}, {}, "cross-attention"),
        ({"model_type": "ovis9"}, {}, "ovis9"),
        ({"auto_map": {"AutoModel": "other/repo--own.Model"}}, {}, "has remote code"),
        ({"architectures": ["LlavaForSequenceClassification"]}, {}, "generates no text"),
        ({}, {"model_type": "granite"}, "granite"),
        ({}, {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
    ],
)
def test_what_is_not_known_to_be_exact_is_refused(tmp_path, refused, outer, text, why):
    config = save_vlm(tiny_vlm("llava"), tmp_path / "in") / "config.json"
    edit_json(config, **outer, text_config=read_json(config)["text_config"] | text)
    refused(config.parent, why, "leave out --text-only", text_only=True)


def test_a_tower_of_an_unknown_class_is_not_half_dropped(base, refused):
    edit_json(
        base / "config.json", architectures=["LlavaLlamaForCausalLM"], model_type="llava_llama"
    )
    tower = {
        f"model.{name}.weight": torch.rand(4, 4) for name in ("vision_tower.a", "mm_projector")
    }
    edit_tensors(base / "model.safetensors", lambda t: t | tower)
    refused(base, "llava_llama", text_only=True)


def test_chameleon_is_refused(tmp_path, refused):
    refused(families.save(tmp_path / "in", "chameleon"), "same vocabulary", text_only=True)


def test_a_text_model_stays_as_it_is_but_for_a_stray_tower(base, tmp_path, out):
    edit_json(base / "config.json", image_aspect_ratio="pad")
    convert(base, tmp_path / "plain")
    convert(base, out, text_only=True)
    ours, expected = contents(out), contents(tmp_path / "plain")
    assert {name for name in ours if ours[name] != expected[name]} == {
        "normalize-ckpt.json",
        "SHA256SUMS",
    }
    edit_tensors(base / "model.safetensors", lambda t: t | {"visual.proj.weight": torch.rand(4, 4)})
    assert "--text-only" in check(base).findings[0].command
    assert "tower-dropped" in codes(convert(base, out, text_only=True, force=True))
    assert_same_tensors(tensors_in(out), tensors_in(tmp_path / "plain"))


def test_check_names_the_flag_for_an_engine_without_the_tower(tmp_path):
    result = check(families.save(tmp_path / "in", "glm-4v"), engine_version="0.4.3")
    [command] = (f.command for f in result.findings if f.code == "vision-unsupported")
    assert "--text-only" in shlex.split(command)


def test_an_unmerged_adapter_has_no_tower_to_drop(refused, adapter):
    refused(adapter, "--text-only", error=UsageError, text_only=True, no_merge=True)
