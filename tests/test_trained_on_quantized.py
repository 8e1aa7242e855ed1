"""Adapters that are trained here on a quantized SmolLM2. Run it with -s for the figures."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from normalize_ckpt import convert
from normalize_ckpt.evaluation.texts import PROSE
from tests.support.adapters import lora
from tests.support.models import load, logits
from tests.support.published import smollm

pytestmark = pytest.mark.slow
STEPS, WINDOW, HELD_OUT = 30, 48, 96


@pytest.fixture(scope="module")
def published():
    return smollm()[1]


@pytest.fixture
def train(published, tmp_path):
    """Teaches a model to shout. Gives the KL of any job's output from it, on unseen text."""
    tokens = AutoTokenizer.from_pretrained(published)(PROSE.upper().replace(" ", "  ")).input_ids
    seen, unseen = torch.tensor(tokens[:-HELD_OUT]), tokens[-HELD_OUT:]

    def trained(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, lora(r=8, lora_alpha=16))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-4)
        for start in torch.randint(len(seen) - WINDOW, [STEPS]):
            model(ids := seen[None, start : start + WINDOW], labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(tmp_path / "adapter")
        live = logits(model.eval(), unseen).log_softmax(-1)

        def divergence(base, *adapters, **options):
            out = tmp_path / "out"
            report = convert(base, out, lora=adapters, force=True, **options)
            convert(out, out.with_name("plain"), dequantize=True, dtype="float32", force=True)
            ours = logits(load(out.with_name("plain")), unseen).log_softmax(-1)
            kl = float((live.exp() * (live - ours)).sum(-1).mean())
            print(
                f"\n{len(adapters)} adapter, {options}: KL {kl:.4f}", report.merge, report.rounding
            )
            return kl

        return divergence

    return trained


@pytest.mark.parametrize("scheme", ["fp8", "w4a16"])
def test_keep_is_ten_times_closer_than_no_adapter(published, train, tmp_path, scheme):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    convert(published, base, quantize=scheme)
    convert(base, tmp_path / "decoded", dequantize=True, dtype="float32")
    divergence = train(load(tmp_path / "decoded"))
    kept = divergence(base, adapter, quantize="keep")
    assert 10 * kept < divergence(base)
    assert kept < divergence(base, adapter, quantize=scheme, allow="delta-quantized-away")
    assert divergence(base, adapter, dequantize=True) < kept


def test_qlora_is_closer_than_merging_into_the_original(published, train, tmp_path):
    """With double quantization, as in the paper, though --qlora leaves that out."""
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    options = {"quantization_config": config, "device_map": "cpu", "dtype": "float32"}
    divergence = train(AutoModelForCausalLM.from_pretrained(published, **options))
    adapter = tmp_path / "adapter"
    assert 10 * divergence(published, adapter, qlora=True) < divergence(published, adapter)
