"""The codes that a checkpoint gets when its quantization_config does not fit its tensors."""

from functools import partial

from normalize_ckpt import check
from tests.support import packed, quantized
from tests.support.findings import planned, refusal, subjects
from tests.support.models import edit_json, tensors_in

GPTQ = packed.FORMS["gptq"][1]


def test_no_settings(base, out):
    names = {name for name in tensors_in(base) if "_proj" in name}
    edit_json(packed.quantize(base, "gptq") / "config.json", quantization_config=...)
    assert refusal(base, out) == ("quantization-undeclared", names)


def test_a_method_without_a_decoder(base, out):
    packed.quantize(base, "gptq", quant_method="hqq")
    assert refusal(base, out, dequantize=True) == ("undecodable", {"quantization_config"})


def test_activation_order_that_is_not_declared(base, out):
    packed.quantize(base, (partial(quantized.gptq, group=64, shuffled=True), GPTQ))
    assert planned(base, out, target="hf")["desc-act-set"] == {"desc_act"}


def test_a_quantized_module_that_is_listed_as_plain(base):
    module = "model.layers.0.mlp.down_proj"
    packed.quantize(base, "awq", modules_to_not_convert=[module])
    assert subjects(check(base).findings)["quantization-exempted"] == {module}
