"""How many threads a job gets, and what --max-memory counts."""

import re

import pytest

from normalize_ckpt import UsageError, convert
from normalize_ckpt.pipeline.write import resources
from normalize_ckpt.sizes import parse_size


def needed(source, out):
    with pytest.raises(UsageError, match="--max-memory is too small") as refusal:
        convert(source, out, max_memory="1MB", dry_run=True)
    return parse_size(re.search("needs (.*)", refusal.value.message)[1])


def test_the_plan_counts_and_the_size_in_the_refusal_is_enough(monkeypatch, base, out):
    small = needed(base, out)
    assert convert(base, out, max_memory=small, dry_run=True).status == "planned"
    monkeypatch.setattr(resources, "OBJECT_BYTES", 10_000_000)  # as if it had many more tensors
    assert needed(base, out) > small + 100_000_000
    with pytest.raises(UsageError):
        convert(base, out, max_memory=small)
    assert not out.exists()
