"""Mounts of object stores, which cannot rename a folder, or anything."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from normalize_ckpt import EnvironmentFailure, convert, verify
from tests.support.mishaps import apart, on_a_mount
from tests.support.samples import ADAPTER, MODEL, hashes

JOB = {"max_shard_size": "200kB", "threads": 1}


def unsupported(*_, **__):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.mark.parametrize(
    ("renames_files", "replaces", "stride"),
    [
        (True, False, 11),
        (False, False, 7),
        (False, True, 11),
        *(pytest.param(a, b, 1, marks=pytest.mark.slow) for a in (0, 1) for b in (0, 1)),
    ],
)
@pytest.mark.one_in(3)
def test_a_kill_leaves_nothing_loadable_and_a_retry_works(
    tmp_path, renames_files, replaces, stride
):
    convert(MODEL, tmp_path / "new", **JOB)
    convert(MODEL, tmp_path / "old", lora=[ADAPTER], **JOB)
    new, old, out = hashes(tmp_path / "new"), hashes(tmp_path / "old"), tmp_path / "mount" / "out"
    job, halfway = JOB | {"force": replaces}, 0
    for moment in itertools.count(0, stride):
        shutil.rmtree(out.parent, ignore_errors=True)
        if replaces:
            (shutil.copytree(tmp_path / "old", out) / ".mine").write_text("mine")
        code = apart((on_a_mount, renames_files, moment), MODEL, out, **job)
        if (left := hashes(out)) not in (old, new):
            assert "config.json" not in left or not (out / "config.json").read_bytes(), moment
            halfway += bool(left)
        assert apart((on_a_mount, renames_files), MODEL, out, **job) == 0, moment
        assert (hashes(out), list(tmp_path.rglob("*partial"))) == (new, []), moment
        assert (out / ".mine").exists() == replaces
        if code == 0:
            break
    assert halfway


def test_a_folder_that_cannot_be_renamed_after_all(monkeypatch, out):
    rename = Path.rename
    monkeypatch.setattr(Path, "rename", lambda a, b: (unsupported if a.is_dir() else rename)(a, b))
    assert [convert(MODEL, out, tp=2).status for _ in "ab"] == ["written", "up-to-date"]
    assert (verify(out).ok, list(out.parent.iterdir())) == (True, [out])


def test_a_mount_that_cannot_delete_is_refused_before_the_work(monkeypatch, out):
    monkeypatch.setattr(os, "unlink", unsupported)
    with pytest.raises(EnvironmentFailure, match=r"(?s)cannot delete files.*--allow-delete"):
        convert(MODEL, out)
    assert (out.exists(), list(out.parent.rglob("*.safetensors"))) == (False, [])
