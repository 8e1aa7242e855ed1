"""The codes of `diff`."""

import pytest

from normalize_ckpt import convert, diff
from tests.support.findings import subjects


def test_a_tensor_that_one_side_lacks(base, family):
    biased = family("llama", mlp_bias=True)
    names = {f"model.layers.{i}.mlp.{p}_proj.bias" for i in (0, 1) for p in ("gate", "up", "down")}
    assert subjects(diff(biased, base).findings) == {"only-in-a": names}
    assert subjects(diff(base, biased).findings) == {"only-in-b": names}


@pytest.mark.parametrize(("logits", "code"), [(False, "shapes-differ"), (True, "logits-unlike")])
def test_vocabularies_of_two_sizes(base, out, logits, code):
    convert(base, out, pad_vocab=128)
    result = diff(base, out, logits=logits)
    assert (result.ok, list(subjects(result.findings))) == (False, [code])
