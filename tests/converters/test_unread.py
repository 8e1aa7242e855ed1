"""A source that is not read is called what it is."""

import pytest

from normalize_ckpt import convert
from tests.support.findings import refusal


@pytest.mark.parametrize(
    ("name", "called"),
    [
        ("model.nemo", "NeMo"),
        ("_CHECKPOINT_METADATA", "Orbax"),
        ("flax_model.msgpack", "Flax"),
        ("tf_model.h5", "TensorFlow"),
        ("adapters.npz", "MLX"),
        ("rank0.safetensors", "TensorRT-LLM"),
        ("model.onnx", "ONNX"),
        ("openvino_model.bin", "OpenVINO"),
        ("params_shard_0.bin", "MLC"),
        ("ggml-model-q4_0.bin", "GGML"),
        ("model.tar.gz", "archive"),
    ],
)
def test_a_format_is_named_unless_the_weights_are_there_too(base, out, refused, name, called):
    (base / name).write_bytes(b"weights of another kind")
    assert convert(base, out, dry_run=True).ok
    (base / "model.safetensors").unlink()
    for source in (base, base / name):
        refused(source, called, name)
        assert refusal(source, out) == ("format-unsupported", {name})
