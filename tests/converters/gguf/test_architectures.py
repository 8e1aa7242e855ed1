"""GGUF files of our own making, against their originals and what llama.cpp made of them."""

import json
import shutil
import struct
from functools import cache
from itertools import accumulate

import gguf
import numpy as np
import peft
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from normalize_ckpt import convert
from normalize_ckpt.converters.gguf.files import models_in
from normalize_ckpt.mappings.gguf.split_rules import SPLIT_RULES
from normalize_ckpt.mappings.gguf.tokenizer import Vocabulary
from tests.support import gguf_files
from tests.support.adapters import adapted, lora
from tests.support.gguf_files import CASES, KEPT_LOGITS, TEXT, answers
from tests.support.models import (
    assert_same_tensors,
    distance,
    edit_json,
    load,
    logits,
    read_json,
    tensors_in,
)
from tests.support.quantized import rewrite_gguf

# Unlike the publishers' patterns, llama.cpp's for these cut at combining marks.
BY_CASE = ("gpt-4o", "llama4", "minimax-m2", "tekken", "pixtral", "kimi-k2")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return cache(lambda case: gguf_files.save_case(tmp_path_factory.mktemp(case), case))


def stored_in(file):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.one_in(2)
def test_the_original_comes_back_with_llama_cpps_logits(vllm, pair, out, case):
    (original, file), ids = pair(case), answers()["prompt"]
    report = convert(file, out, dtype="float32")
    assert_same_tensors(tensors_in(out), tensors_in(original))
    assert not any(finding.warning for finding in report.findings)
    ours, expected = logits(load(out), ids), torch.tensor(answers()[case])
    assert distance(ours, logits(load(original), ids)) < 1e-6
    # llama.cpp looks GELU up in a table of float16 values.
    bound = 2e-3 if "gemma" in case else 1e-4
    assert distance(ours[-1, :KEPT_LOGITS], expected) < bound
    if read_json(out / "config.json")["num_hidden_layers"] == 2:
        assert distance(vllm.serve(out, None, ids)[-1, :KEPT_LOGITS], expected) < bound


@pytest.mark.parametrize("case", ["qwen3moe", "gemma2", "deepseek-v2"])
def test_a_base_without_a_tokenizer_takes_the_files(pair, out, case):
    original, file = pair(case)
    convert(file, out, base=original)
    assert distance(logits(load(out)), logits(load(original))) < 1e-6
    assert AutoTokenizer.from_pretrained(out)("cab").tokens() == ["c", "ab"]


def test_a_base_supplies_what_gguf_does_not_record(pair, tmp_path, out):
    original, file = pair("gemma2")
    edit_json(
        shutil.copytree(original, base := tmp_path / "base") / "config.json",
        query_pre_attn_scalar=4,
    )
    convert(file, out, base=base)
    assert torch.equal(logits(load(out)), logits(load(base)))
    assert distance(logits(load(out)), logits(load(original))) > 0.01


def test_an_unknown_split_rule_needs_a_base(pair, tmp_path, out, refused):
    convert(pair("gemma2")[1], base := tmp_path / "base")
    source = rewrite_gguf(pair("gemma2")[1], tmp_path / "m.gguf", {"tokenizer.ggml.pre": "new"})
    refused(source, "tokenizer.ggml.pre is new", "--base")
    convert(source, out, base=base)
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()


def test_experts_stored_one_by_one_and_sizes_known_only_from_shapes(pair, tmp_path, out):
    (original, file), tensors = pair("qwen3moe"), {}
    for name, stack in stored_in(file).items():
        if "_exps" in name:
            tensors[name] = None
            tensors |= {name.replace("_exps", f".{i}"): expert for i, expert in enumerate(stack)}
    convert(rewrite_gguf(file, tmp_path / "a.gguf", tensors=tensors), out)
    keys = {"qwen3moe.expert_feed_forward_length": None}
    convert(rewrite_gguf(file, tmp_path / "b.gguf", keys), tmp_path / "b")
    for folder in (out, tmp_path / "b"):
        assert_same_tensors(tensors_in(folder), tensors_in(original))


def test_a_layer_for_speculative_decoding_is_dropped(pair, tmp_path, out):
    original, file = pair("deepseek-v2")
    keys = {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    extra = dict.fromkeys(("blk.2.attn_norm.weight", "blk.2.nextn.enorm.weight"), np.ones(64, "f"))
    report = convert(rewrite_gguf(file, tmp_path / "m.gguf", keys, extra), out)
    assert_same_tensors(tensors_in(out), tensors_in(original))
    assert [f.subjects for f in report.findings if f.code == "mtp-dropped"] == [tuple(extra)]


@pytest.mark.parametrize("target", ["vllm", "hf"])
def test_a_tensor_without_a_place_is_refused_for_every_target(pair, tmp_path, refused, target):
    extra = {"blk.1.attn_v.scale": np.ones(3, "f")}
    source = rewrite_gguf(pair("gemma2")[1], tmp_path / "m.gguf", tensors=extra)
    refused(source, "m.gguf", "no parameter for blk.1.attn_v.scale", target=target)


def test_an_f16_file_with_float32_routers_is_float16(pair, tmp_path, out):
    file = pair("qwen3moe")[1]
    matrices = {n: t for n, t in stored_in(file).items() if t.ndim > 1 and "gate_inp" not in n}
    halves = {name: tensor.astype("float16") for name, tensor in matrices.items()}
    assert convert(rewrite_gguf(file, tmp_path / "m.gguf", tensors=halves), out).dtype == "float16"


def test_vllm_serves_an_f16_gemma_although_it_refuses_float16(vllm, pair, tmp_path, out):
    original, file = pair("gemma2")
    halves = {name: t.astype("float16") for name, t in stored_in(file).items() if t.ndim > 1}
    assert convert(rewrite_gguf(file, tmp_path / "m.gguf", tensors=halves), out).dtype == "float16"
    ids = answers()["prompt"]
    assert distance(vllm.serve(out, None, ids), logits(load(original), ids)) < 0.1


def test_a_head_that_repeats_the_embedding_stays_tied(pair, tmp_path, out):
    original, file = pair("gemma2")
    head = {"output.weight": stored_in(file)["token_embd.weight"]}
    convert(rewrite_gguf(file, tmp_path / "m.gguf", tensors=head), out)
    assert_same_tensors(tensors_in(out), tensors_in(original))
    assert read_json(out / "config.json")["tie_word_embeddings"]


def test_an_adapter_is_added_after_a_matrix_is_scaled(pair, tmp_path, out):
    original, file = pair("qwen3moe-scaled")
    adapted(load(original), tmp_path / "peft", lora(target_modules=["v_proj"]))
    convert(file, out, lora=[tmp_path / "peft"])
    live = peft.PeftModel.from_pretrained(load(original), tmp_path / "peft")
    assert distance(logits(load(out)), logits(live)) < 1e-4


def save_adapter(path, architecture, tensors):
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 12.0}
    return gguf_files.write(path, architecture, keys, tensors)


def test_a_gguf_adapter_on_a_family_without_rank_files(pair, tmp_path, out):
    original, file = pair("gemma2")
    config = lora(r=4, lora_alpha=12, target_modules=["q_proj", "down_proj"])
    adapted(load(original), tmp_path / "peft", config)
    live = peft.PeftModel.from_pretrained(load(original), tmp_path / "peft")
    names, factors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA2, 2), {}
    for key, factor in peft.get_peft_model_state_dict(live).items():
        module, _, side = key.removeprefix("base_model.model.").partition(".lora_")
        factors[f"{names.get_name(module)}.weight.lora_{side[0].lower()}"] = factor.numpy()
    convert(file, out, lora=[save_adapter(tmp_path / "a.gguf", "gemma2", factors)])
    assert distance(logits(load(out)), logits(live)) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "name", "words"),
    [
        ("llama", "blk.0.attn_q.weight.lora_a", "is for the GGUF architecture llama"),
        ("gemma2", "blk.0.attn_norm.weight", "llama.cpp rearranged blk.0.attn_norm.weight"),
    ],
)
def test_gguf_adapters_that_would_merge_wrongly(pair, tmp_path, refused, architecture, name, words):
    adapter = save_adapter(tmp_path / "a.gguf", architecture, {name: np.ones(64, "f")})
    refused(pair("gemma2")[1], "a.gguf", words, lora=[adapter])


@pytest.fixture(scope="module")
def telling():
    return gguf_files.telling_vocabulary()


@pytest.mark.parametrize("pre", SPLIT_RULES)
def test_split_rules_cut_where_llama_cpp_does(telling, pre):
    content = Vocabulary("m.gguf", gguf_files.byte_pairs(*telling, pre)).tokenizer()
    ours = [len(word) for word in Tokenizer.from_str(json.dumps(content)).encode(TEXT).tokens]
    # Pixtral's tokenizer is Tekken, as builds of llama.cpp later than the recorded one agree.
    theirs = answers()[f"word lengths of {pre.replace('pixtral', 'tekken')}"].split()
    ours, theirs = (set(accumulate(map(int, lengths))) for lengths in (ours, theirs))
    if pre in BY_CASE:
        start = TEXT.index("\u0928")
        theirs -= set(range(start + 1, start + len(TEXT[start:].split()[0].encode())))
    if pre == "kimi-k2":  # its publisher's pattern also cuts before a capital
        theirs.add(TEXT.index("Phone"))
    assert ours == theirs


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_any_alignment(pair, tmp_path, out, alignment):
    original, file = pair("gemma2")
    reader, writer = gguf.GGUFReader(file), gguf.GGUFWriter(tmp_path / "m.gguf", "gemma2")
    writer.add_custom_alignment(alignment)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    convert(tmp_path / "m.gguf", out)
    assert_same_tensors(tensors_in(out), tensors_in(original))


def test_a_big_endian_file_is_named(tmp_path, refused):
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack(">IQQ", 3, 0, 0))
    refused(tmp_path / "m.gguf", "m.gguf is big-endian")


def test_the_models_of_a_folder_are_told_by_content(pair, tmp_path):
    vision = tmp_path / "m.mmproj-f16.gguf"
    gguf_files.write(vision, "clip", {}, {"v.position_embd.weight": np.ones(4, "f")})
    assert models_in(tmp_path) == [vision]
    gguf_files.write(tmp_path / "vocabulary.gguf", "llama", {}, {})
    (tmp_path / "F32").mkdir()
    model = shutil.copyfile(pair("gemma2")[1], tmp_path / "F32" / "m.gguf")
    assert models_in(tmp_path) == [model]
    (cut := tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:9000])
    assert models_in(tmp_path) == [model, cut]
