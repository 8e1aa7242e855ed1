"""Full, closed and narrow standard streams, and paths that are not UTF-8."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from normalize_ckpt import verify
from tests.support.samples import ADAPTER, GGUF, MODEL

TOOL = shlex.join([sys.executable, "-m", "normalize_ckpt"])


def run(redirection, *words, tool=TOOL, **environment):
    line = f"{tool} {shlex.join(map(str, words))} {redirection}"
    done = subprocess.run(line, shell=True, capture_output=True, env=os.environ | environment)
    assert b"Traceback" not in done.stderr
    assert b"Exception ignored" not in done.stderr
    return done


@pytest.mark.parametrize(
    "words", [["--help"], ["--version"], ["verify", "-h"], ["explain", "cast"]]
)
def test_an_answer_that_is_lost_exits_4(words):
    done = run(">/dev/full", *words)
    assert done.returncode == 4
    assert done.stderr.startswith(b"error: standard output: No space left")


@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", "<&- >&- 2>&-"])
def test_a_conversion_needs_neither_stream(redirection, out):
    assert run(redirection, MODEL, out, "--drop", "a warning").returncode == 0
    assert verify(out).ok


def test_a_lost_summary_is_a_warning_but_lost_json_is_a_failure(out):
    done = run(">/dev/full", MODEL, out)
    assert (done.returncode, done.stderr[:24]) == (0, b"warning: standard output")
    assert run(">/dev/full", MODEL, out, "--json").returncode == 4


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_an_error_keeps_its_exit_code_and_its_json(redirection):
    done = run(redirection, "verify", "/no/such/folder", "--json")
    assert done.returncode == json.loads(done.stdout)["error"]["exit_code"] == 3
    assert run(redirection).returncode == 2


def test_a_library_still_cleans_up_at_exit_and_is_heard():
    program = """
import atexit, normalize_ckpt.cli as cli
cli.execute = lambda _: atexit.register(print, "half a line", end="") and 5
cli.main()
"""
    done = run("", tool=shlex.join([sys.executable, "-c", program]), PYTHONUNBUFFERED="")
    assert (done.returncode, done.stdout) == (5, b"half a line")


def test_a_verdict_needs_no_stdout():
    done = run(">&-", "check", ADAPTER)
    assert (done.returncode, done.stderr) == (1, b"")


def test_no_file_takes_the_descriptor_of_a_closed_stream(out):
    code = (
        f"import normalize_ckpt.streams as s; s.protect(); exit(open({str(out)!r}, 'w').fileno())"
    )
    assert run("<&- >&- 2>&-", "-c", code, tool=sys.executable).returncode == 3


def test_what_an_encoding_lacks_is_escaped(tmp_path):
    done = run("", MODEL, tmp_path / "é模", PYTHONIOENCODING="cp1252")
    assert (done.returncode, b"\xe9\\u6a21" in done.stdout) == (0, True)
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run("", "check", tmp_path / "é模", **plain).returncode == 0


@pytest.mark.parametrize("source", [MODEL, GGUF])
def test_paths_need_not_be_utf_8(tmp_path, source):
    (home := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    source = (shutil.copytree if source.is_dir() else shutil.copy)(
        source, home / f"\udcff{source.name}"
    )
    done = run("", source, out := home / "out", "--tp", "2", "--json")
    assert (done.returncode, json.loads(done.stdout).get("destination")) == (0, str(out))
    assert verify(out).ok
    assert run("", "check", out).returncode == 0
