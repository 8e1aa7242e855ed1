"""Real models, from the Hugging Face Hub."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support import unavailable

OTHER_FORMATS = ["*.bin", "*.h5", "*.msgpack", "*.ot", "*.tflite"]
OTHER_FOLDERS = ["onnx/*", "openvino/*", "coreml/*", "runs/*"]
# Of one shape. Mirrors of the Hub carry one, both or neither.
SMOLLM = ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
NOT_CARRIED = (403, 404)


def _snapshot(name):
    return Path(snapshot_download(name, ignore_patterns=OTHER_FORMATS + OTHER_FOLDERS))


def download(name):
    try:
        return _snapshot(name)
    except OSError as error:
        return unavailable(f"{name} cannot be downloaded: {error}")


def smollm():
    """The id and the folder of a SmolLM2-135M."""
    for name in SMOLLM:
        try:
            return name, _snapshot(name)
        except OSError as error:
            response = getattr(error.__cause__ or error, "response", None)
            if getattr(response, "status_code", None) not in NOT_CARRIED:
                unavailable(f"{name} cannot be downloaded: {error}")
    return pytest.skip(f"NOT RUN: this mirror of the Hub has neither {' nor '.join(SMOLLM)}")
