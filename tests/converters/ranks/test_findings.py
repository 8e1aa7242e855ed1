"""The codes that rank files get as a source."""

from normalize_ckpt import convert
from tests.support.findings import planned, refusal
from tests.support.models import edit_json


def unrecorded(source, tmp_path):
    """vLLM saves the same files, without a record."""
    folder = convert(source, tmp_path / "ranks", tp=2, engine_version="0.35").destination
    (folder / "rank-layout.json").unlink()
    return folder


def test_files_of_another_dtype_than_the_config_says(base, tmp_path, out):
    folder = unrecorded(base, tmp_path)
    edit_json(folder / "config.json", dtype="float32", torch_dtype="float32")
    assert planned(folder, out).keys() >= {"ranks-joined", "dtype-declared"}


def test_files_of_a_model_without_a_table(base, tmp_path, out):
    folder = unrecorded(base, tmp_path)
    edit_json(folder / "config.json", architectures=["NovelForCausalLM"], model_type="novel")
    assert refusal(folder, out) == ("ranks-unknown", set())


def test_files_that_releases_fill_in_different_orders(family, tmp_path, out):
    folder = unrecorded(family("phi3"), tmp_path)
    assert refusal(folder, out) == ("source-engine-needed", set())
    assert planned(folder, out, source_engine="0.35")["ranks-joined"] == set()
