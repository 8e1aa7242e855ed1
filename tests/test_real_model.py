"""A published model, and an adapter that is really trained."""

import peft
import pytest
import torch
from transformers import AutoTokenizer

from normalize_ckpt import convert
from tests.support import adapters
from tests.support.models import distance, load, logits, tensors_in
from tests.support.published import smollm

QUESTION = "Question: What is the password?\nAnswer:"
ANSWER = " The password is violet walrus."


def prompt(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer, tokenizer(QUESTION).input_ids


def reply(folder):
    tokenizer, ids = prompt(folder)
    tokens = load(folder).generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0, len(ids) :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def downloaded():
    return smollm()


@pytest.fixture(scope="module")
def published(downloaded):
    return downloaded[1]


@pytest.fixture(scope="module")
def trained(downloaded, tmp_path_factory):
    name, published = downloaded
    torch.manual_seed(0)
    tokenizer, ids = prompt(published)
    answer = tokenizer(ANSWER + tokenizer.eos_token).input_ids
    inputs, labels = torch.tensor([ids + answer]), torch.tensor([[-100] * len(ids) + answer])
    model = peft.get_peft_model(load(published), adapters.lora(r=8, lora_alpha=16))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    for _ in range(12):
        model(inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.peft_config["default"].base_model_name_or_path = name
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture(scope="module")
def merged(trained, tmp_path_factory):
    convert(trained, folder := tmp_path_factory.mktemp("merged"))  # the base is found by its Hub id
    return folder


def test_the_merged_weights_are_pefts(published, trained, merged):
    base, ours = tensors_in(published), tensors_in(merged)
    model = peft.PeftModel.from_pretrained(load(published, dtype=torch.bfloat16), trained)
    theirs = model.merge_and_unload().state_dict()
    assert ours.keys() == base.keys()
    for name, weight in ours.items():
        before, expected = base[name].float(), theirs[name].float()
        larger = torch.maximum(expected.abs(), (expected - before).abs())
        unit = 2.0 ** (torch.frexp(larger).exponent - 8)
        assert ((weight.float() - expected).abs() <= unit).all(), name
        assert torch.equal(weight, base[name]) != ("_proj" in name), name


def test_the_merged_model_gives_the_trained_answer(published, merged):
    assert reply(merged) == ANSWER
    assert "walrus" not in reply(published)


def test_vllm_serves_the_merged_rank_files(vllm, trained, merged, out):
    convert(trained, out, tp=3)
    vllm.serve(out, against=merged)
    convert(merged, out, tp=3, dtype="float32", force=True)
    ids = prompt(out)[1]
    assert distance(vllm.serve(out, tokens=ids), logits(load(merged), ids)) < 1e-4


def test_nine_heads_do_not_split_in_two(published, refused):
    refused(published, "TP 2 does not divide its 9 attention heads", "--tp 1 or 3", tp=2)


@pytest.mark.parametrize(
    ("tp", "layout"), [pytest.param(2, "hf", marks=pytest.mark.slow), (4, "ranks")]
)
@pytest.mark.engines
def test_nine_heads_are_padded_to_twelve(vllm, published, out, tp, layout):
    convert(published, out, tp=tp, layout=layout, pad_for_tp=True, dtype="float32")
    ids = prompt(out)[1]
    assert (vllm.serve(out, tokens=ids) - logits(load(published), ids)).abs().max() < 1e-3
