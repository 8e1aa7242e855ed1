"""Our checksums, those that others wrote, and names in files that try to lead elsewhere."""

import json
import shutil
import zipfile

import pytest

from normalize_ckpt import InputError, convert, verify
from normalize_ckpt.formats.gguf import parts_of
from normalize_ckpt.formats.torch_zip import read_state_dict
from tests.fuzz import pickle_seeds
from tests.support.samples import ADAPTER, GGUF, MODEL, WEIGHTS, findings, flip_a_bit, hashes


@pytest.fixture
def listed(tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / MODEL.name)
    lines = (f"{digest.upper()} *./{name}\r\n" for name, digest in hashes(folder).items())
    (folder / "SHA256SUMS").write_text("".join(lines))
    return folder


def test_verify_takes_any_folder_with_a_listing(listed):
    assert verify(listed).ok
    flip_a_bit(listed / WEIGHTS)
    (listed / "tokenizer.json").rename(listed / "model-00002-of-00002.safetensors")
    assert {code: finding.subjects for code, finding in findings(verify(listed)).items()} == {
        "file-changed": (WEIGHTS,),
        "file-missing": ("tokenizer.json",),
        "file-unlisted": ("model-00002-of-00002.safetensors",),
    }


def test_verify_finds_missing_and_stray_files(base, out):
    convert(base, out, tp=2)
    (out / "model-rank-1-part-0.safetensors").rename(out / "model-rank-1-part-7.safetensors")
    assert [finding.code for finding in verify(out).findings] == ["file-missing", "file-unlisted"]
    (out / "SHA256SUMS").write_text(f"{'0' * 64}  ../base/config.json\n")
    with pytest.raises(InputError, match="outside"):
        verify(out)


def test_verify_source_changes_no_byte_and_says_what_it_could_not_verify(listed, out, tmp_path):
    found = findings(convert(listed, out, lora=[ADAPTER], verify_source=True))
    assert "6 input files" in found["source-verified"].message
    assert str(ADAPTER / "adapter_model.safetensors") in found["source-unverified"].subjects
    convert(MODEL, tmp_path / "plain", lora=[ADAPTER])
    assert hashes(out) == hashes(tmp_path / "plain")


def test_verify_source_refuses(listed, refused):
    refused(MODEL, "no checksum", verify_source=True)
    flip_a_bit(listed / WEIGHTS)
    refused(listed, WEIGHTS, "recorded checksum", verify_source=True)
    (listed / "chat_template.jinja").unlink()
    refused(listed, "chat_template.jinja", "missing", verify_source=True)


@pytest.mark.parametrize("name", ["../elsewhere", "a/../../elsewhere", "{}/elsewhere"])
def test_an_index_or_a_listing_cannot_lead_outside(listed, tmp_path, refused, name):
    name = name.format(tmp_path)
    shutil.copy(listed / WEIGHTS, tmp_path / "elsewhere")
    (listed / "SHA256SUMS").write_text(f"{hashes(listed)[WEIGHTS]}  {name}\n")
    with pytest.raises(InputError, match="outside its folder"):
        verify(listed)
    refused(listed, "outside its folder", verify_source=True)
    (listed / WEIGHTS).unlink()
    (listed / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    refused(listed, "outside its folder")


def test_a_zip_or_a_split_gguf_cannot_lead_outside(tmp_path):
    """A zip's names are only ever looked up in that zip, and parts only beside the first."""
    description = pickle_seeds()[0][1:].replace(b"X\1\0\0\x000", b"X\x0c\0\0\0../elsewhere")
    (tmp_path / "elsewhere").write_bytes(bytes(96))
    (folder := tmp_path / "in").mkdir()
    with zipfile.ZipFile(file := folder / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", description)
    with pytest.raises(InputError, match=r"lacks '\.\./elsewhere'"):
        read_state_dict(file)
    shutil.copy(GGUF, first := folder / "..-00001-of-00002.gguf")
    shutil.copy(GGUF, tmp_path / "..-00002-of-00002.gguf")
    with pytest.raises(InputError, match=r"in/\.\.-00002-of-00002\.gguf is missing"):
        parts_of(first)
