from normalize_ckpt import convert, inspect
from tests.support import quantized
from tests.support.models import load


def test_inspect(base, adapter, tmp_path, out):
    model = load(base)
    result = inspect(base)
    assert (result.format, result.architecture) == ("safetensors", "LlamaForCausalLM")
    assert (result.values, result.settings["hidden_size"]) == (model.num_parameters(), 128)
    assert result.dtypes == {"bfloat16": 2 * model.num_parameters()}
    assert inspect(adapter).settings["r"] == 4
    assert inspect(convert(base, out, tp=2).destination).format == "rank files"
    assert next(iter(inspect(quantized.save_gguf(tmp_path / "m.gguf")).dtypes)) in ("Q4_K", "Q6_K")
    (base / "config.json").unlink()
    assert inspect(base).values == model.num_parameters()
