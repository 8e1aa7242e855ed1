"""The tests' side of the vLLM oracle."""

import json
import subprocess

import yaml
from safetensors.torch import load_file

from tests.support import ROOT

PYTHON = ROOT / ".venv-vllm" / "bin" / "python"


class RejectedError(AssertionError):
    pass


class Judge:
    def __init__(self, scratch):
        self._logits = scratch / "logits.safetensors"
        command, pipe = [PYTHON, "-m", "tests.oracle"], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)

    def serve(self, folder, against=None, tokens=None, **overrides):
        """Load `folder` with the flags in its own vllm.yaml. Given tokens, return their logits."""
        flags = yaml.safe_load((folder / "vllm.yaml").read_text())
        flags |= {name.replace("_", "-"): value for name, value in overrides.items()}
        job = {"folder": folder, "flags": flags, "against": against, "tokens": tokens}
        line = json.dumps(job | {"logits": self._logits}, default=str)
        print(line, file=self._process.stdin, flush=True)
        if problem := json.loads(self._process.stdout.readline() or '"the oracle died"'):
            raise RejectedError(problem)
        return load_file(self._logits)["logits"].clone() if tokens else None

    def close(self):
        self._process.communicate()
