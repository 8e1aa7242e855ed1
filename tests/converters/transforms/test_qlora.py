"""--qlora, against an adapter that is live on bitsandbytes' own NF4 layers."""

import pytest

from normalize_ckpt import UsageError
from tests.support.adapters import adapted, lora, merges_to
from tests.support.findings import refusal
from tests.support.models import logits
from tests.support.quantizers import save_bnb


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("llama", ["q_proj", "down_proj"]),
        pytest.param("gpt2", ["c_attn"], marks=pytest.mark.slow),
        pytest.param("qwen2-moe", ["q_proj"], marks=pytest.mark.slow),
    ],
)
def test_it_gives_the_model_that_was_trained(tmp_path, out, kind, targets):
    model = save_bnb(tmp_path / "nf4", kind, bnb_4bit_quant_type="nf4")
    live = adapted(model, tmp_path / "adapter", lora(target_modules=targets))
    options = {"base": tmp_path / "plain", "qlora": True}
    assert "base-rounded" in merges_to(logits(live), tmp_path / "adapter", out, **options)


def test_it_needs_an_adapter_and_a_plain_base(adapter, base, tmp_path, out, refused):
    refused(base, "adapter", error=UsageError, qlora=True)
    save_bnb(tmp_path / "nf4")
    options = {"lora": adapter, "qlora": True, "dequantize": True}
    assert refusal(tmp_path / "nf4", out, **options)[0] == "quantize-unfit"
