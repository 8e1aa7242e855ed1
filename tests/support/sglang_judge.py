"""The tests' side of the SGLang oracle."""

import json
import os
import shlex
import subprocess

from tests.support import ROOT
from tests.support.judge import PYTHON, RejectedError

WHEEL = ROOT / ".tools" / "sglang-1.0.1"


class Judge:
    def __init__(self, scratch, sm):
        command, pipe = [PYTHON, "-m", "tests.oracle_sglang", str(sm)], subprocess.PIPE
        env = os.environ | {"PYTHONPATH": str(WHEEL), "SGLANG_CACHE_DIR": str(scratch)}
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=env
        )

    def start(self, *words):
        """As `sglang serve` with these words: its `settings`, and the tensors of its `ranks`."""
        print(json.dumps(list(map(str, words))), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"problem": "the oracle died"}')
        if "problem" in answer:
            raise RejectedError(answer["problem"])
        return answer

    def serve(self, command, against=None):
        """Run a launch line. The default loader must make the very same tensors of `against`."""
        program, verb, *words = shlex.split(command)
        assert (program, verb) == ("sglang", "serve")
        answer = self.start(*words)
        tensors = [pair for rank in answer["ranks"] for pair in rank.items()]
        filled = {name for name, description in tensors if "zeros" not in description}
        if blank := sorted(dict(tensors).keys() - filled):
            raise RejectedError(f"nothing was loaded into {blank[:8]}")
        if against:  # of two values, the last counts
            expected = self.start(*words, "--model-path", against, "--load-format", "auto")
            for ours, theirs in zip(answer["ranks"], expected["ranks"], strict=True):
                if bad := sorted({name for name, _ in ours.items() ^ theirs.items()}):
                    raise RejectedError(f"tensors differ from the default loader's: {bad[:8]}")
        return answer

    def close(self):
        self._process.communicate()
