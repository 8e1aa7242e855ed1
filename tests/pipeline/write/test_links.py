"""--link, and clones: the output has the source's own files, and never writes to them."""

import errno
import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from safetensors.torch import load_file, save_file

from normalize_ckpt import InputError, batch, convert, verify
from normalize_ckpt.compute import integrity
from normalize_ckpt.formats.stored import Reader
from normalize_ckpt.pipeline.write import output, store
from tests.support import mishaps
from tests.support.models import (
    assert_same_tensors,
    codes,
    contents,
    load,
    logits,
    read_json,
    tensors_in,
    tiny,
)


@pytest.fixture
def source(tmp_path):
    tiny().save_pretrained(folder := tmp_path / "source", max_shard_size="60kB")
    assert len(shards(folder)) > 3
    return folder


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def shared(source, out):
    return [file for file in shards(source) if any(map(file.samefile, shards(out)))]


def forbid_reading(monkeypatch):
    monkeypatch.setattr(Reader, "read_into", lambda *_: pytest.fail("a weight was read"))


def rewrite_in_place(file):
    """As `rsync --inplace --times` may: only the ctime shows it."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-2, os.SEEK_END)
        opened.write(b"\x01\x3c")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_repair_of_the_config_links_every_shard(monkeypatch, source, out):
    before, options = contents(source), {"link": True, "set": {"max_position_embeddings": 99}}
    assert "linked" in codes(convert(source, out, dry_run=True, **options))
    report = convert(source, out, **options)
    assert shared(source, out) == shards(source)
    assert [f.subjects for f in report.findings if f.code == "linked"] == [
        tuple(file.name for file in shards(out))
    ]
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=out, check=True)
    assert torch.equal(logits(load(out)), logits(load(source)))
    assert read_json(out / "config.json")["max_position_embeddings"] == 99
    assert contents(source) == before
    forbid_reading(monkeypatch)  # the links have moved the source's ctimes
    assert convert(source, out, **options).status == "up-to-date"


@pytest.mark.parametrize(
    "change", ["a tensor to drop", "foreign metadata", "a number in the metadata", "padding"]
)
def test_only_the_shards_that_need_a_change_are_written(source, out, change):
    odd, options = [shards(source)[1]], {}
    if change == "a tensor to drop":
        cache = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
        save_file(load_file(odd[0]) | cache, odd[0], {"format": "pt"})
    elif change == "foreign metadata":
        save_file(load_file(odd[0]), odd[0], {"author": "someone"})
    elif change == "a number in the metadata":
        save_file(load_file(odd[0]), odd[0], {"format": "pt", "loss": "0.5"})
        odd[0].write_bytes(odd[0].read_bytes().replace(b'"0.5"', b"0.500", 1))
    else:
        places = read_json(source / "model.safetensors.index.json")["weight_map"]
        odd = {source / places[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        options = {"pad_vocab": 1000}
    convert(source, out, link=True, **options)
    convert(source, plain := out.with_name("plain"), **options)
    assert shared(source, out) == [file for file in shards(source) if file not in odd]
    assert_same_tensors(tensors_in(out), tensors_in(plain))
    assert torch.equal(logits(load(out)), logits(load(plain)))


@pytest.mark.parametrize("options", [{"tp": 2}, {"dtype": "float32"}, {"max_shard_size": "1kB"}])
def test_a_job_with_nothing_to_link_says_so(source, out, options):
    assert "link-unused" in codes(convert(source, out, link=True, **options))
    assert not shared(source, out)


def test_another_file_system_gets_the_same_bytes(source, out):
    if not Path("/dev/shm").is_dir() or Path("/dev/shm").stat().st_dev == source.stat().st_dev:
        pytest.skip("there is no second file system")
    convert(source, out, link=True)
    with TemporaryDirectory(dir="/dev/shm") as far:
        found = codes(convert(source, far, link=True))
        assert ("link-unused" in found, "linked" in found) == (True, False)
        assert contents(Path(far)) == contents(out)


def test_a_refused_link_is_written_instead(monkeypatch, source, out):
    def refuse(*_):
        raise PermissionError  # as Linux does for another user's file

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert "linked" not in codes(convert(source, out, link=True))
    assert [f.read_bytes() for f in shards(out)] == [f.read_bytes() for f in shards(source)]


def test_a_snapshots_blobs_are_linked_and_not_its_symbolic_links(source, tmp_path, out):
    blobs = [file.rename(tmp_path / file.stem) for file in shards(source)]
    for blob in blobs:
        (source / f"{blob.name}.safetensors").symlink_to(f"../{blob.name}")
    convert(source, out, link=True)
    assert [file.lstat().st_ino for file in shards(out)] == [blob.stat().st_ino for blob in blobs]


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_mode_that_keeps_other_users_out_is_told(source, out, mode):
    for file in shards(source):
        file.chmod(mode)
    (told,) = (f.message for f in convert(source, out, link=True).findings if f.code == "linked")
    assert ("other users cannot read" in told) == (mode == 0o600)


def test_linked_values_are_still_judged(source, out):
    tensors = load_file(file := shards(source)[1])
    spoiled = {
        name: weight.index_fill(0, torch.tensor(3), torch.nan) for name, weight in tensors.items()
    }
    save_file(spoiled, file, {"format": "pt"})
    with pytest.raises(InputError, match="NaN"):
        convert(source, out, link=True)
    assert not out.exists()
    assert {file.stat().st_nlink for file in shards(source)} == {1}


def test_the_sources_checksums_need_no_second_pass(monkeypatch, source, out):
    lines = (f"{hashlib.sha256(f.read_bytes()).hexdigest()}  {f.name}\n" for f in shards(source))
    (source / "SHA256SUMS").write_text("".join(lines))
    with monkeypatch.context() as patch:
        patch.setattr(integrity, "has_digest", lambda *_: pytest.fail("it was hashed twice"))
        assert "source-verified" in codes(convert(source, out, link=True))
    rewrite_in_place(shards(source)[1])
    with pytest.raises(InputError, match=f"{shards(source)[1].name} does not have the checksum"):
        convert(source, out.with_name("again"), link=True)
    shards(source)[1].write_bytes(shards(source)[1].read_bytes()[:-2] + b"\xff\xff")  # NaN
    with pytest.raises(InputError, match="does not have the checksum"):
        convert(source, out.with_name("again"), link=True)


@pytest.mark.parametrize("link", [False, True])
def test_replacing_a_linked_output_leaves_the_source_alone(source, out, link):
    before, options = contents(source), {"link": link, "set": "rms_norm_eps=0.1", "force": True}
    convert(source, out, link=True)
    assert convert(source, out, **options).status == "written"
    assert (contents(source), verify(out).ok) == (before, True)
    assert convert(source, out, **options | {"force": False}).status == "up-to-date"


def test_a_change_through_the_link_is_not_taken_for_the_links_own(source, out):
    convert(source, out, link=True)
    rewrite_in_place(shards(source)[1])
    with pytest.raises(InputError, match="another job"):
        convert(source, out, link=True)
    assert convert(source, out, link=True, force=True).status == "written"
    assert verify(out).ok


@pytest.mark.parametrize("link", [False, True])
def test_a_change_during_the_job_stops_it_though_the_file_has_links(monkeypatch, source, out, link):
    shutil.copytree(source, source.with_name("backup"), copy_function=os.link)
    collect = store.PartStore.collect

    def meddle(*arguments):
        time.sleep(0.02)  # ctimes move in ticks
        rewrite_in_place(shards(source)[1])
        return collect(*arguments)

    monkeypatch.setattr(store.PartStore, "collect", meddle)
    with pytest.raises(InputError, match="changed while it was being read"):
        convert(source, out, link=link)


def test_a_second_link_to_the_source_outdates_nothing(source, tmp_path, out):
    jobs = "".join(
        f'[[job]]\nsrc = "source"\ndst = "{name}"\nlink = {link}\n'
        for name, link in (("a", "true"), ("b", "false"), ("c", "true"))
    )
    (file := tmp_path / "jobs.toml").write_text(jobs)
    for status in ("written", "up-to-date"):
        assert [job.report and job.report.status for job in batch(file).jobs] == [status] * 3


def test_a_job_that_fails_after_linking_does_not_fail_the_next(monkeypatch, source, tmp_path):
    def fail(_):
        raise OSError(errno.EIO, "it failed")

    monkeypatch.setattr(output.Shared, "finish", fail)
    jobs = '[[job]]\nsrc = "source"\ndst = "a"\nlink = true\n[[job]]\nsrc = "source"\ndst = "b"\n'
    (file := tmp_path / "jobs.toml").write_text(jobs)
    assert [bool(job.report) for job in batch(file).jobs] == [False, True]


@pytest.mark.parametrize(("rewritten", "kept"), [(False, 2), (True, 0)])
def test_a_killed_job_keeps_its_links_unless_they_were_written_to(source, out, rewritten, kept):
    code = mishaps.apart((mishaps.killed_after, 2), source, out, link=True, threads=1)
    assert code == -signal.SIGKILL
    for file in shards(source) if rewritten else ():
        rewrite_in_place(file)
    before = contents(source)
    told = [f.message for f in convert(source, out, link=True).findings if f.code == "resumed"]
    assert [message.split()[1] for message in told] == [str(kept)] * bool(kept)
    assert (contents(source), verify(out).ok) == (before, True)


def test_another_job_clears_away_a_killed_ones_links(source, out):
    mishaps.apart((mishaps.killed_after, 2), source, out, link=True, threads=1)
    assert convert(source, out).status == "written"
    assert {file.stat().st_nlink for file in shards(source)} == {1}


def test_a_part_that_equals_a_file_of_the_source_is_cloned(monkeypatch, source, tmp_path):
    """Few file systems can, so a copy stands in for the kernel's clone."""
    cloned, size = [], {"max_shard_size": "100kB"}

    def ioctl(clone, request, original):
        cloned.append(request)
        with open(original, "rb", closefd=False) as file:
            shutil.copyfileobj(file, clone)

    convert(source, first := tmp_path / "first", **size)
    convert(first, written := tmp_path / "written", **size)
    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    convert(first, tmp_path / "whole")
    assert not cloned
    convert(first, second := tmp_path / "second", **size)
    assert cloned == [output.FICLONE] * len(shards(first))
    assert contents(second) == contents(written)
