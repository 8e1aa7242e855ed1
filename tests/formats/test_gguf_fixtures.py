"""GGUF files that llama.cpp's tools made, against their originals and llama.cpp's answers."""

import gguf
import peft
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer

from normalize_ckpt import convert
from tests.support.models import assert_same_tensors, distance, load, logits, read_json, tensors_in
from tests.support.quantized import rewrite_gguf

MODELS = ["llama", "llama3", "granite"]
# llama.cpp quantizes activations too. The fixtures state 0.014, to three decimals: exact
# weights, which ours are tested to be, give 0.01423 on `llama`.
BOUNDS = {"model-bf16.gguf": 0.004, "model-q4_k_m.gguf": 0.0145}


@pytest.mark.parametrize("name", MODELS)
def test_a_bf16_file_gives_back_the_original(gguf_fixtures, out, name):
    original = gguf_fixtures / name / "hf"
    report = convert(gguf_fixtures / name / "model-bf16.gguf", out)
    assert_same_tensors(tensors_in(out), tensors_in(original))
    assert torch.equal(logits(load(out)), logits(load(original)))
    ours, theirs = (AutoConfig.from_pretrained(folder) for folder in (out, original))
    for key in ("rope_parameters", "rms_norm_eps", "max_position_embeddings", "eos_token_id"):
        assert getattr(ours, key) == getattr(theirs, key)
    assert not any(finding.warning for finding in report.findings)


@pytest.mark.parametrize("name", MODELS)
def test_a_q4_k_m_file_gives_gguf_pys_values(gguf_fixtures, out, name):
    convert(source := gguf_fixtures / name / "model-q4_k_m.gguf", out, dtype="float32")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(source).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for key, ours in tensors_in(out).items():
        tensor = stored.pop(names.get_name(key, (".weight", ".bias")))
        if "q_proj" in key or "k_proj" in key:  # interleave the halves of each head of 32
            ours = ours.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
        assert torch.equal(ours, torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    assert stored.keys() <= {"rope_freqs.weight"}


@pytest.mark.parametrize("file", BOUNDS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_are_llama_cpps(vllm, gguf_fixtures, tmp_path, out, name, file):
    recorded = read_json(gguf_fixtures / name / "llamacpp.json")
    ids, expected = recorded["prompt_ids"], torch.tensor(recorded["logits"][file])
    convert(gguf_fixtures / name / file, tmp_path / "hf", dtype="float32")
    assert distance(logits(load(tmp_path / "hf"), ids)[-1], expected) <= BOUNDS[file]
    convert(gguf_fixtures / name / file, out, dtype="float32", tp=2)
    assert distance(vllm.serve(out, tmp_path / "hf", ids)[-1], expected) <= BOUNDS[file]


@pytest.mark.parametrize("name", MODELS)
def test_the_tokenizer_gives_the_recorded_ids(gguf_fixtures, out, name):
    convert(gguf_fixtures / name / "model-q4_k_m.gguf", out)
    original = AutoTokenizer.from_pretrained(gguf_fixtures / name / "hf")
    ours, bare = (
        AutoTokenizer.from_pretrained(out),
        Tokenizer.from_file(str(out / "tokenizer.json")),
    )
    cases = read_json(gguf_fixtures / name / "llamacpp.json")["tokenize"]
    for text, _ in cases:
        ids = original(text).input_ids
        assert ours(text).input_ids == bare.encode(text).ids == ids, text
        assert ours.decode(ids) == original.decode(ids)
    # llama.cpp puts SentencePiece's leading space in more places than transformers does.
    assert sum(ours(text).input_ids != ids for text, ids in cases) == (7 if name == "llama" else 0)
    assert (len(ours), ours.eos_token) == (len(original), original.eos_token)
    chat = [{"role": "user", "content": "hi"}]
    rendered = "<|im_start|>user\nhi<|im_end|>\n"
    assert ours.apply_chat_template(chat, tokenize=False) == rendered


def test_the_qwen2_split_rule(gguf_fixtures, tmp_path, out):
    """On a Llama's weights, since the rule does not depend on them."""
    fields = gguf.GGUFReader(gguf_fixtures / "qwen2" / "model-bf16.gguf").fields
    keys = {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")}
    keys.setdefault("tokenizer.ggml.add_bos_token", False)
    convert(
        rewrite_gguf(gguf_fixtures / "llama3" / "model-bf16.gguf", tmp_path / "m.gguf", keys), out
    )
    ours = AutoTokenizer.from_pretrained(out)
    for text, ids in read_json(gguf_fixtures / "qwen2" / "llamacpp.json")["tokenize"]:
        assert ours(text).input_ids == ids, text


@pytest.mark.parametrize("part", ["llama-q4_k_m-00002-of-00003", "llama-q4_k_m-metafirst-00001-*"])
def test_a_split_file_given_any_part(gguf_fixtures, tmp_path, out, part):
    convert(gguf_fixtures / "llama" / "model-q4_k_m.gguf", tmp_path / "whole")
    convert(next((gguf_fixtures / "split").glob(f"{part}.gguf")), out)
    assert_same_tensors(tensors_in(out), tensors_in(tmp_path / "whole"))


def test_base_supplies_the_config_and_tokenizer(gguf_fixtures, out):
    original = gguf_fixtures / "llama" / "hf"
    convert(gguf_fixtures / "llama" / "model-bf16.gguf", out, base=original)
    assert (out / "tokenizer.model").read_bytes() == (original / "tokenizer.model").read_bytes()
    assert torch.equal(logits(load(out)), logits(load(original)))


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
        ("qwen2/model-bf16.gguf", "architecture qwen2"),
        ("mixtral/model-bf16.gguf", "with experts"),
        ("lora/adapter-f32.gguf", "is an adapter"),
        ("variants/llama-vocab-only-flat-scores.gguf", "only a vocabulary"),
        ("llama", "model-bf16.gguf, model-q4_k_m.gguf"),
    ],
)
def test_refusals(gguf_fixtures, refused, path, words):
    refused(gguf_fixtures / path, words)
