import pytest
import torch
import transformers

from normalize_ckpt import convert
from tests.support.models import TOKENS, distance, load, logits, read_json, save_tiny, tensors_in


@pytest.mark.parametrize("kind", ["llama", "qwen3-tied", "gpt2", "phi"])
def test_a_new_tokens_logit_is_the_mean_of_the_old_ones(tmp_path, out, kind):
    source = save_tiny(tmp_path / "in", kind, dtype=torch.float32)
    convert(source, out, pad_vocab=128)
    before, after = logits(load(source)), logits(load(out))
    assert read_json(out / "config.json")["vocab_size"] == 384
    assert tensors_in(out).keys() == tensors_in(source).keys()
    torch.testing.assert_close(after, torch.cat([before, before.mean(1, True).expand(-1, 84)], 1))


def test_vllm_serves_a_padded_merge(vllm, adapter, tmp_path, out):
    convert(adapter, tmp_path / "plain", dtype="float32")
    convert(adapter, out, dtype="float32", pad_vocab=256, tp=2)
    found = vllm.serve(out, tokens=TOKENS)
    assert found.shape[1] == 512
    assert distance(found[:, :300], logits(load(tmp_path / "plain"))) < 1e-4


def test_other_tensors_of_the_vocabularys_size_are_refused(tmp_path, refused):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 50}
    transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)).save_pretrained(
        tmp_path / "in"
    )
    refused(tmp_path / "in", "final_logits_bias", pad_vocab=64)
