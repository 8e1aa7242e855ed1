"""The sample checkpoints, for tests that need no torch."""

import hashlib

from tests.support import ROOT

MODEL = ROOT / "samples" / "models" / "tiny-llama"
GGUF = ROOT / "samples" / "models" / "tiny-q8_0.gguf"
ADAPTER = ROOT / "samples" / "adapter"
WEIGHTS = "model.safetensors"
IN_PARTS = {"tp": 2, "max_shard_size": "20kB"}


def hashes(folder, pattern="*"):
    """Of what a loader sees."""
    files = {str(file.relative_to(folder)): file for file in folder.rglob(pattern)}
    return {
        name: hashlib.sha256(file.read_bytes()).hexdigest()
        for name, file in files.items()
        if "/." not in f"/{name}" and file.is_file()
    }


def weights(folder):
    found = hashes(folder, "*.safetensors")
    assert found
    return found


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)


def findings(result):
    return {finding.code: finding for finding in result.findings}
