"""The tests' side of the vLLM oracle."""

import json
import os
import subprocess

import pytest
import yaml

from normalize_ckpt.mappings.gpus import ARCHS
from tests.support import ROOT

PYTHON = ROOT / ".venv-vllm" / "bin" / "python"
NEWEST = "0.35.0"
OLDER = os.environ.get("ENGINES", "0.34.0").split()
OTHER_GPUS = [gpu for gpu in ARCHS if gpu not in ("sm90", "sm100")]
SLOW = pytest.mark.engines
ONLY_NEWEST = pytest.mark.parametrize("release", [NEWEST], indirect=True)


def python_of(release):
    """An older one is what `make .tools/vllm-RELEASE/ready` leaves."""
    return str(PYTHON if release == NEWEST else ROOT / ".tools" / f"vllm-{release}" / "python")


def fell_back(folder):
    manifest = folder / "normalize-ckpt.json"
    findings = json.loads(manifest.read_text())["findings"] if manifest.exists() else []
    return "layout-fallback" in [finding["code"] for finding in findings]


class RejectedError(AssertionError):
    pass


class Judge:
    def __init__(self, scratch, python=PYTHON):
        self._logits = scratch / "logits.safetensors"
        command, pipe = [python, "-m", "tests.oracle"], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)

    def serve(
        self,
        folder,
        against=None,
        tokens=None,
        adapter=None,
        save=None,
        fallback=False,
        exact=False,
        within=None,
        **overrides,
    ):
        """Load `folder` with the flags in vllm.yaml, if any. Given tokens, return their logits.

        A job that fell back to the hf layout would pass for rank files, since the default loader
        would be compared with itself. So a test that expects such a `fallback` must say so.
        """
        if fell_back(folder) != fallback:
            pytest.fail(f"{folder} {'did not fall' if fallback else 'fell'} back to the hf layout")
        file = (adapter or folder) / "vllm.yaml"
        flags = yaml.safe_load(file.read_text()) if file.exists() else {}
        flags |= {name.replace("_", "-"): value for name, value in overrides.items()}
        job = {"folder": folder, "flags": flags, "against": against, "tokens": tokens}
        job |= {"adapter": adapter, "save": save, "exact": exact, "logits": self._logits}
        job |= {"within": within}
        line = json.dumps(job, default=str)
        print(line, file=self._process.stdin, flush=True)
        if problem := json.loads(self._process.stdout.readline() or '"the oracle died"'):
            raise RejectedError(problem)
        from safetensors.torch import load_file

        return load_file(self._logits)["logits"].clone() if tokens else None

    def draft(self, folder, **settings):
        """Loads the model and its MTP draft model. Returns the draft's parameters on rank 0."""
        mtp = {"method": "mtp", "num_speculative_tokens": 1}
        return self.tensors(folder, speculative_config=mtp | settings)

    def tensors(self, folder, **job):
        """Those that a job without a prompt leaves, such as an adapter's change to each layer."""
        from safetensors.torch import load_file

        self.serve(folder, **job)
        return {name: value.clone() for name, value in load_file(self._logits).items()}

    def objection(self, folder):
        """Why vLLM rejects the config or the generation config, or None."""
        job = {"folder": str(folder), "config_only": True}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.communicate()
