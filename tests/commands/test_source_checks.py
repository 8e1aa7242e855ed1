"""The checksums that came with a source: damage is refused, and untidiness is not."""

import hashlib
import shutil
import threading
import time
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.serialization import config as serialization

from normalize_ckpt import InputError, batch, check, convert
from normalize_ckpt.compute import crcs, integrity
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.pipeline.write import output
from tests.support import ROOT
from tests.support.models import edit_json
from tests.support.samples import ADAPTER, GGUF, MODEL, WEIGHTS, findings, flip_a_bit, hashes

SUMS, OTHER = "SHA256SUMS", "0" * 64


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "in")


def listed(folder, line="{sha}  {name}\n", listing=SUMS, encoding="utf-8"):
    lines = (
        line.format(
            sha=sha,
            SHA=sha.upper(),
            md5=hashlib.md5((folder / name).read_bytes()).hexdigest(),
            name=name,
        )
        for name, sha in hashes(folder).items()
    )
    (folder / listing).write_bytes("".join(lines).encode(encoding))
    return folder


@pytest.mark.parametrize(
    "form",
    [
        ("{sha}  {name}\n",),
        ("{SHA} *./{name}\r\n", SUMS, "utf-8-sig"),
        ("{SHA} .\\{name}\r\n", SUMS, "utf-16"),
        ("# a comment\n{sha}\t{name} \n\n",),
        ("SHA256 ({name}) = {sha}\n", "sha256sums.txt"),
        ("SHA2-256({name})= {sha}\n", "checksums.sha256"),
        ("{sha}  /data/models/first-name/{name}\n",),
        ("{sha}  first-name/{name}\n",),
        ("{sha}  in/{name}\n", f"../{SUMS}"),
        ("{md5}  {name}\n", "checklist.chk"),
        ("{sha}  {name}\n", "sha256.txt"),
    ],
)
def test_a_listing_as_people_write_it(source, out, refused, form):
    assert "6 input" in findings(convert(listed(source, *form), out))["source-verified"].message
    shutil.rmtree(out)
    flip_a_bit(source / WEIGHTS)
    refused(source, f"{source / WEIGHTS} does not have the checksum", "--no-verify-source")


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"\xff\xfe\0",
        bytes(range(256)),
        b"<html>Not found</html>",
        f"{OTHER[:50]}  {WEIGHTS}".encode(),
        f"{OTHER}  pytorch_model.bin\n{OTHER}  /absent\n{OTHER}  ../{WEIGHTS}\n".encode(),
        f"{OTHER}  original/{WEIGHTS}\n".encode(),
        f"{OTHER}  ../{WEIGHTS}\n{OTHER}  ../config.json\n".encode(),
        f"{OTHER}  original/{WEIGHTS}\n{OTHER}  README.md\n".encode(),
        f"{OTHER}  {SUMS}\n{OTHER}  /\n{OTHER}  //a\n{OTHER}  .\n".encode(),
        f"{OTHER}  //a/b\n{OTHER}  /a/c\n".encode(),
    ],
)
def test_a_listing_that_says_nothing_of_our_files(source, out, tmp_path, text):
    plain = convert(source, tmp_path / "plain")
    (source / SUMS).write_bytes(text)
    assert convert(source, out).findings == plain.findings


def test_an_edited_config_is_a_note_and_no_part_of_the_output(source, out, tmp_path):
    edit_json(listed(source) / "config.json", max_position_embeddings=99)
    note = findings(convert(source, out))["side-file-edited"]
    assert (note.warning, note.subjects) == (False, (str(source / "config.json"),))
    convert(source, tmp_path / "unverified", no_verify_source=True)
    assert hashes(out) == hashes(tmp_path / "unverified")
    deep = check(source, deep=True)
    assert (deep.findings, deep.notes[-1].code) == (check(source).findings, "side-file-edited")


def test_the_user_has_the_last_word(source, out, tmp_path):
    flip_a_bit(listed(source) / WEIGHTS)
    assert "file-changed" not in findings(check(source))
    assert not findings(check(source, deep=True))["file-changed"].repairable
    assert "file-changed" not in findings(check(source, deep=True, allow="file-changed"))
    assert convert(source, out, dry_run=True).status == "planned"
    assert "file-changed" not in findings(convert(source, out, no_verify_source=True))
    assert findings(convert(source, tmp_path / "b", allow="file-changed"))["file-changed"].warning


def test_a_base_and_an_adapter(source, refused, tmp_path):
    adapter = listed(shutil.copytree(ADAPTER, tmp_path / "adapter"))
    flip_a_bit(listed(source) / WEIGHTS)
    refused(adapter, f"in/{WEIGHTS} does not", base=source)
    flip_a_bit(adapter / "adapter_model.safetensors")
    refused(MODEL, "adapter_model.safetensors does not", lora=[adapter])
    refused(adapter, "adapter_model.safetensors does not", base=MODEL, no_merge=True)


@pytest.mark.parametrize("kept", ["listing", "sidecar", "ollama"])
def test_a_single_file(out, refused, tmp_path, kept):
    (folder := tmp_path / "blobs").mkdir()
    digest = hashlib.sha256(GGUF.read_bytes()).hexdigest()
    file = shutil.copyfile(GGUF, folder / (f"sha256-{digest}" if kept == "ollama" else "a.gguf"))
    if kept == "listing":
        (folder / SUMS).write_text(f"{digest}  a.gguf\n{OTHER}  b.gguf\n")
    elif kept == "sidecar":
        (folder / "a.gguf.sha256").write_text(digest)
    assert "source-verified" in findings(convert(file, out))
    shutil.rmtree(out)
    flip_a_bit(file)
    refused(file, f"{file} does not have")


def test_a_listing_that_an_output_has_from_its_source_is_overruled(source, out, tmp_path):
    convert(listed(source, listing="all.sha256"), out, dtype="float16")
    assert "source-verified" in findings(convert(out, tmp_path / "again"))


def flip_within(file, tensor):
    data = bytearray(file.read_bytes())
    data[data.index(tensor.flatten().view(torch.uint8).numpy().tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("crcs", [True, False])
def test_a_torch_zip(source, out, refused, crcs):
    tensors, moments = load_file(MODEL / WEIGHTS), torch.arange(99.0)
    (source / WEIGHTS).unlink()
    file = source / "pytorch_model.bin"
    with serialization.patch("save.compute_crc32", crcs):
        torch.save({"state_dict": tensors, "optimizer": {"state": {0: {"m": moments}}}}, file)
    flip_within(file, moments)  # which are never read
    assert zipfile.ZipFile(file).testzip()
    assert ("source-verified" in findings(convert(source, out))) == crcs
    shutil.rmtree(out)
    flip_within(file, tensors["model.norm.weight"])
    assert ("file-changed" in findings(check(source, deep=True))) == crcs
    if crcs:
        refused(source, f"{file} does not have the checksum in its zip")
        refused(listed(source), f"{file} does not have", verify_source=True)


def test_the_zips_of_a_distributed_checkpoint(source, out, refused):
    import torch.distributed.checkpoint as dcp

    (source / WEIGHTS).unlink()
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(
            {"model": (tensors := load_file(MODEL / WEIGHTS)), "step": 7}, checkpoint_id=source
        )
    assert "source-verified" in findings(convert(source, out))
    shutil.rmtree(out)
    flip_within(source / "__0_0.distcp", tensors["model.embed_tokens.weight"])
    refused(source, "__0_0.distcp does not have")


@pytest.mark.parametrize("tp", [1, 2])
def test_the_crcs_come_from_what_the_job_reads_anyway(monkeypatch, source, out, tp):
    torch.save(load_file(source / WEIGHTS), file := source / "pytorch_model.bin")
    (source / WEIGHTS).unlink()
    lengths, chunks = [], crcs.chunks
    monkeypatch.setattr(crcs, "chunks", lambda *a: lengths.append(a[2]) or chunks(*a))
    monkeypatch.setattr(Cpu, "band_bytes", 3000)
    assert "source-verified" in findings(convert(source, out, tp=tp))
    assert lengths
    assert sum(lengths) < 0.05 * file.stat().st_size


def test_a_trainers_files_as_they_are_saved(out):
    report = convert(ROOT / "tests" / "fixtures" / "trainers" / "zero3", out, target="hf")
    assert "6 input files" in findings(report)["source-verified"].message


def test_a_mismatch_stops_the_writing(monkeypatch, source, refused):
    """Neither can finish before the other has begun."""
    flip_a_bit(listed(source) / WEIGHTS)
    writing, bands, passes, write = threading.Event(), [], integrity.passes, output.Output.write

    def slowly(self, data):
        if threading.current_thread() is not threading.main_thread():
            writing.set()
            bands.append(time.sleep(0.3))
        write(self, data)

    monkeypatch.setattr(output.Output, "write", slowly)
    monkeypatch.setattr(integrity, "passes", lambda *a: writing.wait(60) and passes(*a))
    refused(source, "does not have the checksum")
    assert 0 < len(bands) < len(load_file(MODEL / WEIGHTS))


def test_damage_is_named_before_the_bad_value_that_it_made(source, refused):
    data = (listed(source) / WEIGHTS).read_bytes()
    (source / WEIGHTS).write_bytes(data[:-2] + b"\x7f\x7f")
    refused(source, "does not have the checksum", dtype="float16")
    refused(source, "65504", dtype="float16", no_verify_source=True)
    (source / WEIGHTS).write_bytes(data[:-2] + b"\xff\xff")
    refused(source, "does not have the checksum")


def test_nothing_is_hashed_twice(monkeypatch, source, out, tmp_path):
    hashed, passes = [], integrity.passes
    monkeypatch.setattr(integrity, "passes", lambda c, *a: hashed.append(c.file) or passes(c, *a))
    convert(listed(source), out, dry_run=True)
    convert(source, out, verify_source=True)
    assert (convert(source, out).status, hashed) == ("up-to-date", [])
    jobs = "".join(f"[[job]]\nsrc = 'in'\ndst = 'tp{tp}'\ntp = {tp}\n" for tp in (1, 2))
    (tmp_path / "jobs.toml").write_text(jobs)
    assert batch(tmp_path / "jobs.toml").ok
    assert hashed.count(source / WEIGHTS) == 1


def test_an_older_output_outlives_a_damaged_source(source, out):
    convert(listed(source), out)
    before = hashes(out)
    flip_a_bit(source / WEIGHTS)
    with pytest.raises(InputError, match="does not have the checksum"):
        convert(source, out, force=True)
    assert hashes(out) == before
