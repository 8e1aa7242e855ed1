"""mlx-lm's adapters, judged by the logits of its own live, unmerged adapter."""

import pytest

from normalize_ckpt import check, convert, inspect
from tests.support import families, writers
from tests.support.adapters import CONFIG, merges_to
from tests.support.findings import planned, refusal
from tests.support.models import edit_json, edit_tensors, save_tiny, with_tokenizer

WEIGHTS = "adapters.safetensors"
ENDS = {"keys": ["model.embed_tokens", "lm_head", "self_attn.v_proj"]}
slow = pytest.mark.slow


@pytest.fixture
def trained(base, tmp_path):
    """The adapter's folder, and its logits."""
    return tmp_path / "mlx", writers.mlx_adapted(writers.readable(base), tmp_path / "mlx")


@pytest.mark.parametrize(
    ("kind", "tuning", "parameters"),
    [
        *(("llama-tied", tuning, {}) for tuning in ("lora", "dora", "full")),
        ("llama-tied", "lora", ENDS),
        ("qwen2", "dora", ENDS),
        ("qwen3-moe", "lora", {}),
        *(
            pytest.param(kind, "lora", {}, marks=slow)
            for kind in (
                *("mixtral", "qwen2-moe", "gpt-oss", "gemma3", "phi3", "gpt2", "glm-4.5"),
                *("qwen3-next", "qwen3_5", "qwen3_5_moe", "nemotron-3", "deepseek-v3"),
                *("qwen3_vl_moe", "gemma4-text", "gemma4", "gemma4-edge", "llama4", "kimi_k25"),
            )
        ),
        pytest.param("gemma3", "lora", ENDS, marks=slow),
        *(
            pytest.param(kind, "full", {}, marks=slow)
            for kind in ("deepseek-v3", "qwen3-next", "gpt-oss", "gpt2", "qwen3_5", "qwen3_5_moe")
        ),
    ],
)
def test_a_merge_gives_the_live_logits(kind, tuning, parameters, tmp_path, out):
    """On the base that it was trained on, and on the one that this was made from."""
    original = writers.save_for_mlx(tmp_path / "original", kind)
    base = writers.mlx_convert(original, tmp_path / "base")
    expected = writers.mlx_adapted(base, adapter := tmp_path / "mlx", tuning, 2, **parameters)
    assert "adapter-renamed" in merges_to(expected, adapter, out)
    merges_to(expected, original, out, lora=[adapter], text_only=kind in families.VISION)


@pytest.mark.parametrize("tuning", ["lora", "dora"])
def test_a_quantized_base_is_decoded_first(base, tmp_path, out, tuning):
    quantized = writers.mlx_convert(writers.readable(base), tmp_path / "q", 64, 4)
    merges_to(writers.mlx_adapted(quantized, tmp_path / "mlx", tuning), tmp_path / "mlx", out)


def test_one_step_is_chosen_by_its_file(trained, out):
    adapter, expected = trained
    step = adapter / f"0000100_{WEIGHTS}"
    step.write_bytes((adapter / WEIGHTS).read_bytes())
    merges_to(expected, adapter, out)
    edit_tensors(adapter / WEIGHTS, lambda tensors: {n: 2 * t for n, t in tensors.items()})
    merges_to(expected, step, out)
    assert inspect(adapter).format == "MLX adapter"


def test_vllm_serves_the_cleaned_adapter(trained, base, repaired, verdict):
    adapter, expected = trained
    clean = repaired(adapter, "lora-unreadable", base=with_tokenizer(base))
    assert verdict(base, expected, adapter=clean) == "serves"


def test_cleaning_says_that_the_base_needs_converting_too(base, tmp_path, out):
    quantized = writers.mlx_convert(writers.readable(base), tmp_path / "q", 64, 4)
    writers.mlx_adapted(quantized, adapter := tmp_path / "mlx")
    assert "lora-base-unloadable" in planned(adapter, out, no_merge=True)


@pytest.mark.parametrize("tuning", ["dora", "full"])
def test_what_is_no_plain_lora_needs_a_merge(base, tmp_path, out, tuning):
    writers.mlx_adapted(writers.readable(base), adapter := tmp_path / "mlx", tuning)
    assert refusal(adapter, out, no_merge=True)[0] == "lora-needs-merge"


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"fine_tune_type": "qlora"}, "fine_tune_type"),
        ({"lora_parameters": {"rank": 4}}, "scale"),
        ({"lora_parameters": {"rank": 8, "scale": 2.5}}, "rank"),
        ({"lora_parameters": {"rank": 4, "scale": 2.5, "gain": 2}}, "gain"),
        ({"lora_parameters": {"rank": 4, "scale": 2, "alpha": 8}, "fine_tune_type": ...}, "alpha"),
        ({"lora_parameters": ..., "fine_tune_type": ...}, "MLX"),
        ({"fine_tune_type": "dora"}, "dora"),
    ],
)
def test_settings_that_leave_the_change_in_doubt(trained, base, refused, changes, word):
    edit_json(trained[0] / CONFIG, **changes)
    refused(trained[0], word, base=base)


def test_without_its_config_it_is_still_named(trained, base, refused):
    (trained[0] / CONFIG).unlink()
    refused(base, "MLX adapter", lora=[trained[0]])
    assert any("MLX adapter" in finding.message for finding in check(trained[0]).findings)


def test_a_deeper_base_of_the_same_width_is_refused(trained, tmp_path, refused):
    refused(trained[0], "last 1 layers", base=save_tiny(tmp_path / "deep", num_hidden_layers=3))


def test_a_base_of_another_family_is_refused_by_name(trained, base, out):
    edit_json(base / "config.json", model_type="ergo", architectures=["ErgoForCausalLM"])
    assert refusal(trained[0], out, target="hf") == ("family-unread", {"ergo"})
    assert convert(trained[0], out, target="hf", allow=["family-unread"]).ok
