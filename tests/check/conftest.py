import shlex

import pytest

from normalize_ckpt import check, cli
from tests.support.judge import RejectedError
from tests.support.models import TOKENS, distance

WRONG = 0.02  # of float32 logits; a right answer is within 1e-4


@pytest.fixture
def repaired():
    """Sees `check` name just these problems, runs the command that it gives, and checks again."""

    def repair(source, *codes, **options):
        findings = check(source, **options).findings
        assert sorted(finding.code for finding in findings) == sorted(codes), findings
        assert all(finding.repairable and finding.subjects for finding in findings), findings
        [command] = {finding.command for finding in findings}
        _, _, out, *_ = words = shlex.split(command)
        assert cli.execute([*words[1:], "--quiet"]) == 0
        kept = {
            key: value for key, value in options.items() if key != "base" or "--no-merge" in words
        }
        again = check(out, **kept)
        assert not again.findings
        return again.source

    return repair


@pytest.fixture
def verdict(vllm):
    """What vLLM makes of a folder whose logits should be `expected`."""

    def judge(folder, expected, **flags):
        try:
            found = vllm.serve(folder, tokens=TOKENS, dtype="float32", **flags)
        except RejectedError:
            return "rejects"
        error = distance(found, expected)
        return "serves" if error < 1e-4 else f"is off by {error}" if error < WRONG else "is wrong"

    return judge
