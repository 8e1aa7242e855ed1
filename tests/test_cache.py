"""What is kept between runs is used only if it is whole, and never has to be there."""

import os
import subprocess
import sys

import pytest

from normalize_ckpt.cache import Entry
from tests.support import ROOT
from tests.support.models import contents


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "normalize-ckpt"


def test_an_entry_answers_only_its_own_inputs(home):
    Entry("kind", [b"a", b"b"]).write(b"answer")
    assert Entry("kind", [b"a", b"b"]).read() == b"answer"
    assert Entry("kind", [b"ab"]).read() is None


def test_an_entry_that_is_damaged_misplaced_or_anothers_is_not_used(home, monkeypatch):
    entries = [Entry(kind, [kind.encode()]) for kind in "ab"]
    for entry in entries:
        entry.write(b"answer")
    (first,), (second,) = ((home / kind).iterdir() for kind in "ab")
    second.write_bytes(first.read_bytes())
    assert [entry.read() for entry in entries] == [b"answer", None]
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: first.stat().st_uid + 1)
        assert entries[0].read() is None
    first.write_bytes(first.read_bytes()[:-1])
    assert entries[0].read() is None


def test_kernels_are_compiled_once_and_give_the_same_bytes_without_a_cache(home, tmp_path):
    def compiles(name):
        command = [sys.executable, "-X", "importtime", "-m", "normalize_ckpt"]
        command += [ROOT / "samples" / "adapter", tmp_path / name]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return "kernels.cpu.programs" in log

    assert [compiles("first"), compiles("second")] == [True, False]
    home.rename(tmp_path / "moved")
    home.touch()  # so that nothing can be written there
    assert compiles("third")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert contents(tmp_path / "first") == contents(tmp_path / "third")


def test_a_user_without_a_home_leaves_the_working_folder_alone(monkeypatch, tmp_path):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", str)
    monkeypatch.chdir(tmp_path)
    Entry("kind", []).write(b"answer")
    assert not list(tmp_path.iterdir())
