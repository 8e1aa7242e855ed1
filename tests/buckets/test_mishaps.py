"""Kills, signals and a faulty network."""

import itertools
import os
import random
import signal
import subprocess
import sys
import threading

import pytest

from normalize_ckpt import EnvironmentFailure, convert
from normalize_ckpt.pipeline.write.publish import STATE
from tests.support import mishaps
from tests.support.bucket import save_noise
from tests.support.proxy import FAULTS
from tests.support.samples import MODEL, findings

LONG = pytest.mark.buckets
JOB = {"tp": 2, "max_shard_size": "100kB"}
NOISE = {"target": "hf", "max_shard_size": "20MB"}  # in two files, each of two parts


def killed(bucket, moment, fault, *arguments, **options):
    """At its change number `moment`, which the server may still carry out. Tells if it was."""
    changes, started = itertools.count(), threading.Event()
    job = mishaps.FORKS.Process(
        target=mishaps.convert_with, args=(dict(os.environ), arguments, options)
    )

    def kill(request):
        if request.method not in ("GET", "HEAD") and next(changes) == moment:
            started.wait()
            job.kill()
            return fault
        return None

    bucket.proxy.fault = kill
    job.start()
    started.set()
    job.join()
    bucket.proxy.settle()
    bucket.proxy.fault = lambda _: None
    assert job.exitcode in (0, -signal.SIGKILL)
    return bool(job.exitcode)


@pytest.mark.parametrize("kills", [1, pytest.param(100, marks=LONG)])
def test_a_kill_never_leaves_a_part_that_loads(bucket, local, kills):
    """Before and after every change, on a new prefix and over an older output."""
    source, new, old = bucket.upload(MODEL), local(MODEL, **JOB), local(MODEL, tp=2, dtype="fp16")
    convert(source, bucket.url("whole"), **JOB)
    moments = range(len(bucket.proxy.changes()))
    cases = [*itertools.product(moments, ("drop", "lose"), (False, True))]
    assert len(cases) >= kills
    for number, (moment, fault, replaces) in enumerate(random.Random(0).sample(cases, kills)):
        url = bucket.url(name := f"out{number}")
        if replaces:
            convert(source, url, tp=2, dtype="fp16")
        assert killed(bucket, moment, fault, source, url, force=replaces, **JOB)
        left = bucket.hashes(name)
        assert "config.json" not in left or left in (old, new), (moment, fault, replaces)
        convert(source, url, force=replaces, **JOB)
        assert (bucket.hashes(name), bucket.names(name)) == (new, {*new, STATE})


def test_a_retry_keeps_the_finished_files_and_another_job_must_wait(bucket, local):
    url = bucket.url("out")
    assert killed(bucket, 16, "drop", MODEL, url, threads=1, **JOB)
    with pytest.raises(EnvironmentFailure, match=r"another job .*\n.* ends in \d+ s"):
        convert(MODEL, url, force=True)
    bucket.proxy.log.clear()
    assert "resumed" in findings(report := convert(MODEL, url, **JOB))
    sent = {r.path.rpartition("/")[2] for r in bucket.proxy.changes() if r.method == "PUT"}
    assert len({*report.files} - sent) >= 2
    assert bucket.hashes("out") == local(MODEL, **JOB)


@pytest.mark.parametrize(
    ("faults", "share"),
    [
        (FAULTS, 0.15),
        *(pytest.param([fault], share, marks=LONG) for fault in FAULTS for share in (0.2, 0.6)),
    ],
    ids=str,
)
def test_a_faulty_network_ends_right_or_with_exit_4(
    bucket, local, tmp_path, monkeypatch, faults, share
):
    source = save_noise(tmp_path / "noise", 4, 9 << 20)
    url, expected, chance = bucket.upload(source), local(source, **NOISE), random.Random(0)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "4")
    bucket.proxy.fault = lambda _: chance.choice(faults) if chance.random() < share else None
    try:
        convert(url, bucket.url("out"), **NOISE)
    except EnvironmentFailure:
        left = bucket.hashes("out")
        assert "config.json" not in left or left == expected
        bucket.proxy.fault = lambda _: None
        convert(url, bucket.url("out"), **NOISE)
    assert bucket.hashes("out") == expected


@pytest.mark.parametrize("fault", [pytest.param(fault, marks=LONG) for fault in FAULTS])
def test_each_request_may_fail_once(bucket, local, tmp_path, fault):
    source, seen = save_noise(tmp_path / "noise", 4, 9 << 20), set()

    def first_time(request):
        again = (asked := (*request[:2], request.headers["Range"])) in seen
        seen.add(asked)
        # obstore does not repeat a POST whose answer breaks off, which is then exit 4.
        return None if again or (fault, request.method) == ("cut", "POST") else fault

    url, bucket.proxy.fault = bucket.upload(source), first_time
    convert(url, bucket.url("out"), **NOISE)
    assert bucket.hashes("out") == local(source, **NOISE)


@pytest.mark.parametrize("failing", ["partNumber=", pytest.param("noise/model", marks=LONG)])
def test_a_failure_aborts_its_uploads(bucket, tmp_path, monkeypatch, failing):
    """Of a write or of a read, once an upload has begun."""

    def fail(request):
        begun = any(earlier.method == "POST" for earlier in bucket.proxy.changes())
        return 503 if begun and failing in request.path else None

    source = save_noise(tmp_path / "noise", 3 if failing == "partNumber=" else 20, 9 << 20)
    url, bucket.proxy.fault = bucket.upload(source), fail
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(EnvironmentFailure, match="503"):
        convert(url, bucket.url("out"), target="hf")
    assert (bucket.unfinished_uploads(), bucket.names("out")) == ([], set())


@LONG
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_aborts_the_uploads_but_a_kill_cannot(bucket, tmp_path, number):
    def send(request):
        if "partNumber=1&" in request.path:
            job.send_signal(number)

    source, bucket.proxy.fault = save_noise(tmp_path / "noise", 30, 9 << 20), send
    job = subprocess.Popen(
        [sys.executable, "-m", "normalize_ckpt", source, bucket.url("out"), "--target", "hf"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # it may be ignored
    )
    assert b"Traceback" not in job.communicate(timeout=120)[1]
    assert job.returncode in (128 + number, -signal.SIGKILL)
    assert bool(bucket.unfinished_uploads()) == (number == signal.SIGKILL)
    assert "config.json" not in bucket.names("out")
