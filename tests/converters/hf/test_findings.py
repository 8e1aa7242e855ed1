"""The codes that a folder gets for the files in it."""

import shutil

from normalize_ckpt import check
from tests.support.findings import refusal, subjects

WEIGHTS = "model.safetensors"


def test_a_folder_without_weights(base, out):
    (base / WEIGHTS).unlink()
    assert refusal(base, out) == ("weights-missing", set())


def test_a_file_in_place_of_a_folder(base):
    assert subjects(check(base / WEIGHTS).findings)["not-a-folder"] == {WEIGHTS}


def test_consolidated_weights_that_cannot_be_compared(base):
    shutil.copy(base / WEIGHTS, base / "consolidated.safetensors")  # under the wrong names
    assert subjects(check(base).skipped) == {"format-unjudged": set()}


def test_a_base_that_is_no_folder_has_no_code_of_its_own(base, out):
    assert refusal(base, out, base=base / WEIGHTS) == ("refused", set())
