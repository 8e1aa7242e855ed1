"""Kills, signals and limits: a clear error or a right result, and finished parts are kept."""

import errno
import os
import random
import resource
import shutil
import signal
import tempfile
import threading
from bisect import bisect_left
from pathlib import Path

import pytest

from normalize_ckpt import EnvironmentFailure, InputError, convert, verify
from normalize_ckpt.commands import convert as command
from normalize_ckpt.compute import workers
from normalize_ckpt.pipeline import manifest
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.write import output, resources, store
from tests.support.mishaps import apart, killed_after, killed_at, limited, unprivileged
from tests.support.samples import (
    ADAPTER,
    IN_PARTS,
    MODEL,
    WEIGHTS,
    findings,
    flip_a_bit,
    hashes,
    weights,
)

JOB = IN_PARTS | {"threads": 1}
KILLED = -signal.SIGKILL


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "in")


def hidden(out):
    return [*out.parent.glob(".*partial"), *out.glob(".*partial")]


@pytest.mark.slow
@pytest.mark.parametrize("before", ["nothing", "an older output"])
def test_sigkill_at_any_moment(tmp_path, out, before):
    convert(MODEL, tmp_path / "new", **JOB)
    convert(MODEL, tmp_path / "old", lora=[ADAPTER], **JOB)  # the same names, with other bytes
    new, old, force = hashes(tmp_path / "new"), hashes(tmp_path / "old"), before != "nothing"

    def killed(moment):
        for folder in (out, *hidden(out)):
            shutil.rmtree(folder, ignore_errors=True)
        if force:
            shutil.copytree(tmp_path / "old", out)
        code = apart((killed_at, moment), MODEL, out, force=force, **JOB)
        assert code in (0, KILLED)
        return code == KILLED

    moments = bisect_left(range(1024), True, key=lambda moment: not killed(moment))
    seen, resumed = set(), 0
    for stretch in range(50):  # one seeded moment in each fiftieth of the run
        first, last = (moments * (stretch + end) // 50 for end in (0, 1))
        assert killed(moment := random.Random(stretch).randrange(first, last))
        left = hashes(out)
        state = "new" if left == new else "old" if left == old else "unloadable"
        assert state != "unloadable" or "config.json" not in left, moment
        seen.add(state)
        resumed += "resumed" in findings(convert(MODEL, out, force=force, **JOB))
        assert (hashes(out), hidden(out)) == (new, []), moment
    assert seen == {"new", "unloadable", *["old"] * force}
    assert resumed >= 10


def written_by(monkeypatch, *arguments, **options):
    """The number of parts that a job writes, and of those that it has."""
    begun, attempt = [], store.PartStore.attempt
    monkeypatch.setattr(store.PartStore, "attempt", lambda *a: begun.append(a) or attempt(*a))
    report = convert(*arguments, **options)
    return len(begun), sum(name.startswith("model-rank-0") for name in report.files)


def test_finished_parts_are_kept_and_touched_ones_are_not(monkeypatch, source, out):
    assert apart((killed_after, 3), source, out, **JOB) == KILLED
    flip_a_bit(next(hidden(out)[0].glob("*/attempt-*/*.safetensors")))
    written, parts = written_by(monkeypatch, source, out, **IN_PARTS)
    assert written == parts - 2
    convert(source, out.with_name("undisturbed"), **JOB)
    assert hashes(out) == hashes(out.with_name("undisturbed"))


@pytest.mark.parametrize("change", ["weights", "options", "version", "device"])
def test_any_change_starts_afresh(monkeypatch, source, out, change):
    assert apart((killed_after, 3), source, out, **JOB) == KILLED
    if change == "weights":  # under the same name, size and time
        times = (source / WEIGHTS).stat()
        flip_a_bit(source / WEIGHTS)
        os.utime(source / WEIGHTS, ns=(times.st_atime_ns, times.st_mtime_ns))
    elif change == "version":
        monkeypatch.setattr(manifest, "__version__", "99")
    elif change == "device":
        choose = resources.choose_resources
        monkeypatch.setattr(
            command, "choose_resources", lambda *a: choose(*a)._replace(device="cuda:0")
        )
    options = JOB | {"dtype": "float16"} if change == "options" else JOB
    written, parts = written_by(monkeypatch, source, out, **options)
    assert (written, hidden(out)) == (parts, [])


def test_ctrl_c_stops_at_the_next_band_and_keeps_what_is_finished(monkeypatch, source, out):
    halfway, bands, advance = threading.Event(), [], workers.WorkerPool.advance

    def pause(self, nbytes):
        if len(list(out.parent.glob(f".*/*/*/{store.RECEIPT}"))) == 2:
            bands.append(nbytes)
            halfway.set()
            assert self._stop.wait(60)
        advance(self, nbytes)

    def interrupt(done, total):
        if halfway.is_set():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers.WorkerPool, "advance", pause)
        convert(source, out, progress=interrupt, **JOB)
    assert (len(bands), out.exists(), len(list(out.parent.glob(".*/*/attempt-*")))) == (1, False, 2)
    assert "kept 2 of" in findings(convert(source, out, **JOB))["resumed"].message


def test_a_duplicated_or_belated_attempt_does_no_harm(tmp_path):
    parts, job = store.PartStore(tmp_path / "parts"), PartTask({"a": {}})
    assert parts.reopen([job]) == [job]
    with parts.attempt(job) as slow, parts.attempt(job) as quick:
        for (folder, digests), text in ((slow, "slow"), (quick, "quick")):
            (folder / "a").write_text(text)
            digests["a"] = text
    [(folder, digests)] = parts.collect([job])
    assert digests == {"a": (folder / "a").read_text()}
    shutil.rmtree(parts.folder)
    with pytest.raises(EnvironmentFailure, match="has lost"):
        parts.collect([job])
    with pytest.raises(FileNotFoundError), parts.attempt(job):
        pass
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_in_mid_write_leaves_the_older_output(monkeypatch, source, out):
    convert(source, out, tp=2)
    old, write = hashes(out), output.Output.write
    assert apart((limited, resource.RLIMIT_FSIZE, 100_000), source, out, force=True) == 4
    assert "free space" in out.with_name("error").read_text()

    def fill(self, data):
        if list(out.glob(f".*/*/*/{store.RECEIPT}")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, data)

    monkeypatch.setattr(output.Output, "write", fill)
    with pytest.raises(EnvironmentFailure, match="No space left"):
        convert(source, out, force=True, **JOB)
    assert (hashes(out), hidden(out)) == (old, [])


def test_a_run_that_finished_since_planning_is_not_overwritten(monkeypatch, source, out):
    def overtake(self, progress):
        monkeypatch.undo()
        convert(source, out, tp=2)

    monkeypatch.setattr(command.Conversion, "prepare", overtake)
    with pytest.raises(InputError, match="another job"):
        convert(source, out)
    assert (verify(out).ok, hidden(out)) == (True, [])


def test_files_that_appear_in_the_destination_meanwhile_are_left(source, out):
    def meddle(done, total):
        out.mkdir(exist_ok=True)
        (out / "config.json").write_text("mine")

    with pytest.raises(InputError, match="did not write"):
        convert(source, out, force=True, progress=meddle)
    assert [file.read_text() for file in out.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_an_unreadable_file(name):
    with tempfile.TemporaryDirectory() as scratch:  # pytest's folders are closed to other users
        (folder := Path(scratch)).chmod(0o777)
        (source := shutil.copytree(MODEL, folder / "in")).chmod(0o755)
        for file in source.iterdir():
            file.chmod(0 if file.name == name else 0o644)
        assert apart((unprivileged, MODEL, folder / "first"), source, folder / "out") == 4
        assert f"{source / name}: Permission denied" in (folder / "error").read_text()
        assert sorted(file.name for file in folder.iterdir()) == ["error", "first", "in"]


def test_more_files_than_descriptors(source, out, tmp_path):
    for number in range(60):
        (source / f"note-{number}.txt").write_text("text")
    convert(source, shards := tmp_path / "shards", max_shard_size=1)
    options, limit = {"tp": 2, "max_shard_size": 1, "threads": 32}, 28
    assert apart((limited, resource.RLIMIT_NOFILE, limit), shards, out, **options) == 0
    convert(source, tmp_path / "direct", **options)
    assert weights(out) == weights(tmp_path / "direct")
    assert len(weights(out)) > limit
    assert verify(out).ok
