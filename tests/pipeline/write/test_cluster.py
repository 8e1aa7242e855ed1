"""Clusters run in other processes, and always with the settings that keep it on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from normalize_ckpt import EnvironmentFailure, UsageError, convert
from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.safetensors import header_bytes
from normalize_ckpt.layout import Slot
from normalize_ckpt.pipeline.write.cluster import loopback_only
from tests.support import ROOT
from tests.support.samples import ADAPTER, GGUF, IN_PARTS, MODEL, flip_a_bit, hashes, weights

COMMAND = [sys.executable, "-m", "normalize_ckpt", "--json"]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
        yield from two_nodes()


def two_nodes():
    command, pipe = [sys.executable, "-m", "tests.support.two_nodes"], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as process:
        process.address = next(x for x in process.stdout if x.startswith("address")).split()[1]
        yield process


def start(*arguments, **settings):
    with loopback_only():
        home = shutil.copytree(os.environ["HOME"], settings["cwd"] / ".home", dirs_exist_ok=True)
        environment = os.environ | {"HOME": str(home)}
    return subprocess.Popen(
        [*COMMAND, *arguments], env=environment, stdout=subprocess.PIPE, **settings
    )


def result(process):
    return json.loads(process.communicate(timeout=600)[0])


def kill_a_writer(cluster):
    """One of this cluster's workers, while it has an unfinished part open."""
    for worker in psutil.Process(cluster.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "_write_part" in "".join(worker.cmdline()):
                worker.suspend()
                if any("attempt-" in file.path for file in worker.open_files()):
                    worker.kill()
                    return True
                worker.resume()
    return False


@pytest.mark.slow
def test_a_worker_is_killed_in_mid_job(cluster, tmp_path, out):
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text("{}")
    size = 16 << 20
    with (source / "model.safetensors").open("wb") as file:
        file.write(header_bytes({f"w{i}": Slot(DType.U8, (size,)) for i in range(12)}))
        file.writelines(bytes([i]) * size for i in range(12))
    flags = ["--max-shard-size", "40MB", "--target", "hf", "--ray", cluster.address]
    job = start("in", "out", *flags, cwd=tmp_path)
    while not (list(tmp_path.glob(".out*/*/attempt-*")) and kill_a_writer(cluster)):
        assert job.poll() is None
        time.sleep(0.002)
    assert result(job)["status"] == "written"
    convert(source, tmp_path / "local", max_shard_size="40MB", target="hf")
    assert hashes(out) == hashes(tmp_path / "local")
    assert not list(tmp_path.glob(".out*"))


@pytest.mark.slow
def test_the_nodes_test_the_checksums(cluster, tmp_path, out):
    convert(MODEL, source := tmp_path / "in", max_shard_size="100kB")
    damaged = shutil.copytree(source, tmp_path / "damaged")
    flip_a_bit(damaged / (name := max(weights(damaged))))
    (tmp_path / "jobs.toml").write_text(
        "".join(f"[[job]]\nsrc = '{src}'\ndst = 'out/{src}'\n" for src in ("in", "damaged"))
    )
    good, bad = result(start("batch", "jobs.toml", "--ray", cluster.address, cwd=tmp_path))["jobs"]
    assert "source-verified" in {finding["code"] for finding in good["report"]["findings"]}
    assert (bad["error"]["code"], name in bad["error"]["message"]) == ("file-changed", True)
    assert list(out.iterdir()) == [out / "in"]


@pytest.mark.slow
def test_a_batch_with_a_merge_a_decode_and_a_blind_node(cluster, tmp_path, out):
    sources = {"merged": ADAPTER, "decoded": GGUF}
    # Each process has its own /proc/self, as each node has its own /tmp.
    descriptor = os.open(shutil.copytree(MODEL, tmp_path / "private"), os.O_RDONLY)
    unshared = {"blind": f"/proc/self/fd/{descriptor}"} if Path("/proc/self").exists() else {}
    jobs = (f"[[job]]\nsrc = '{src}'\ndst = 'out/{n}'\n" for n, src in (sources | unshared).items())
    (tmp_path / "jobs.toml").write_text(
        "[defaults]\ntp = 2\nmax_shard_size = '20kB'\n" + "".join(jobs)
    )
    job = start("batch", "jobs.toml", "--ray", cluster.address, cwd=tmp_path, pass_fds=[descriptor])
    os.close(descriptor)
    for blind in result(job)["jobs"][2:]:
        assert blind["error"]["message"].count("cannot read /proc/self") == 2
    for name, source in sources.items():
        convert(source, tmp_path / "local" / name, **IN_PARTS)
    assert hashes(out) == hashes(tmp_path / "local")


@pytest.mark.slow
def test_the_nodes_quantize_and_tell_their_errors(cluster, tmp_path, out):
    flags = ["--quantize", "nvfp4", "--max-shard-size", "20kB", "--ray", cluster.address]
    report = result(start(str(ADAPTER), "out", *flags, cwd=tmp_path))
    local = convert(ADAPTER, tmp_path / "local", quantize="nvfp4", max_shard_size="20kB")
    assert hashes(out) == hashes(tmp_path / "local")
    assert report["rounding"] == local.to_dict()["rounding"]


@pytest.mark.slow
def test_a_local_cluster_twice_in_one_program(tmp_path, out):
    calls = (f"convert({str(ADAPTER)!r}, {name!r}, ray='local', **{IN_PARTS})" for name in "ab")
    program = ";".join(["from normalize_ckpt import convert", *calls])
    environment = {name: value for name, value in os.environ.items() if "RAY_" not in name}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    convert(ADAPTER, out, **IN_PARTS)
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b") == hashes(out)


@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGTERM, "starting"),
        pytest.param(signal.SIGTERM, "writing", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "writing", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_signal_ends_a_local_cluster(tmp_path, number, moment):
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text("{}")
    with (source / "model.safetensors").open("wb") as file:
        file.truncate(file.write(header_bytes({"w": Slot(DType.U8, (2 << 30,))})) + (2 << 30))
    job = start(
        *("in", "out", "--target", "hf", "--ray", "local"),
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a background job may ignore it
    )
    processes = []
    while len(processes) < 3 or (moment == "writing" and not list(tmp_path.glob(".out*/*/att*"))):
        assert job.poll() is None
        time.sleep(0.01)
        processes = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(number)
    assert job.wait(60) == 128 + number
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE
    assert not re.search(b"Traceback|SIGTERM", job.communicate()[1])
    assert not list(tmp_path.glob("*out*"))


def test_what_is_refused_before_ray_starts(refused):
    refused(MODEL, "HOST:PORT", ray="elsewhere", error=UsageError)
    refused(MODEL, "CPUs", ray="local", device="cuda", error=UsageError)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with loopback_only():
            refused(MODEL, address, "refused", ray=address, error=EnvironmentFailure)
