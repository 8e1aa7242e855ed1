"""What a folder promises, a prefix promises too."""

import json
import subprocess
import sys
import threading
import time

import pytest

from normalize_ckpt import EnvironmentFailure, InputError, convert, verify
from normalize_ckpt.engines import streaming
from normalize_ckpt.pipeline.write import lease
from normalize_ckpt.pipeline.write.cluster import loopback_only
from normalize_ckpt.pipeline.write.publish import STATE
from normalize_ckpt.pipeline.write.upload import MOST_PARTS, SMALLEST_PART, upload_sizes
from tests.support.bucket import save_noise
from tests.support.object_store import ObjectStore
from tests.support.proxy import Proxy
from tests.support.samples import ADAPTER, IN_PARTS, MODEL, WEIGHTS, findings, hashes

LONG = pytest.mark.buckets


def test_a_job_is_written_once_and_replaced_only_by_force(bucket, local):
    report = convert(MODEL, url := bucket.url("out"), tp=2)
    assert report.command.startswith(f"vllm serve {url} ")
    assert "--load-format runai_streamer_sharded" in report.command
    assert bucket.names("out") == {*report.files, STATE}
    written = [r.path.rpartition("/")[2] for r in bucket.proxy.changes() if r.method == "PUT"]
    assert written[-2:] == ["config.json", STATE]
    bucket.proxy.log.clear()
    assert convert(MODEL, url, tp=2).status == "up-to-date"
    with pytest.raises(InputError, match="--force"):
        convert(MODEL, url)
    assert not bucket.proxy.changes()
    assert "--load-format" not in convert(MODEL, url, force=True).command
    assert bucket.hashes("out") == local(MODEL)


@pytest.mark.parametrize(
    "key", ["out/notes.txt", *(pytest.param(k, marks=LONG) for k in ("out/a/config.json", "out"))]
)
def test_what_we_did_not_write_is_never_touched(bucket, key):
    bucket.put(key, b"mine")
    with pytest.raises(InputError) as caught:
        convert(MODEL, bucket.url("out"), force=True)
    assert (caught.value.code, bucket.proxy.changes()) == ("destination-unusable", [])


@LONG
def test_a_destination_lies_neither_in_an_input_nor_in_an_output(bucket):
    source = bucket.upload(MODEL, "in")
    bucket.put("out2/mine", b"mine")
    convert(source, bucket.url("out"))
    bucket.proxy.log.clear()
    for name in ("in", "in/out", "out/inner", "x/../in", ""):
        with pytest.raises(InputError) as caught:
            convert(source, bucket.url(name), force=True)
        assert (caught.value.code, bucket.proxy.changes()) == ("destination-unusable", [])


@LONG
def test_a_copy_is_up_to_date_and_damage_is_seen(bucket, out):
    convert(MODEL, out)
    url = bucket.upload(out)
    assert convert(MODEL, url).status == "up-to-date"
    bucket.put(f"out/{WEIGHTS}", bytes((out / WEIGHTS).stat().st_size))
    assert not verify(url).ok
    with pytest.raises(InputError, match=f"has changes to {WEIGHTS}"):
        convert(MODEL, url)
    convert(MODEL, url, force=True)
    assert bucket.hashes("out") == hashes(out)


def once_writing(bucket, action):
    """Gives a source. A job that has its claim waits for its weights until the action is done."""
    first = threading.Lock()

    def hold(request):
        if request.path.endswith(WEIGHTS) and bucket.proxy.changes() and first.acquire(False):
            action()

    bucket.proxy.fault = hold
    return bucket.upload(MODEL)


def run(*arguments):
    command = [sys.executable, "-m", "normalize_ckpt", *arguments, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


@LONG
def test_another_job_is_refused_meanwhile(bucket, local):
    url, others = bucket.url("out"), []
    convert(once_writing(bucket, lambda: others.append(run(MODEL, url, "--tp", "2"))), url)
    assert "another job is writing" in others[0]["error"]["message"]
    assert bucket.hashes("out") == local(MODEL)


@LONG
@pytest.mark.parametrize("expired", [False, True])
def test_a_run_that_is_taken_over_leaves_the_winner_alone(bucket, local, monkeypatch, expired):
    """By the same job at once, or by another after a stall that outlasts the claim."""
    url, options = bucket.url("out"), {"tp": 2} if expired else {}
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0 if expired else 120)
    source = once_writing(bucket, lambda: convert(source, url, **options))
    with pytest.raises(EnvironmentFailure, match="another run has taken over"):
        convert(source, url)
    assert bucket.hashes("out") == local(MODEL, **options)


@LONG
def test_a_claim_is_renewed(bucket, monkeypatch):
    def wait():
        for _ in range(5):
            seen.add(bucket.get(f"out/{STATE}"))
            time.sleep(0.5)

    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    seen, source = set(), once_writing(bucket, wait)
    convert(source, bucket.url("out"))
    assert len(seen) > 1
    assert convert(source, bucket.url("out")).status == "up-to-date"


@pytest.mark.parametrize("nbytes", [1, 5 << 30, 1 << 40])
@pytest.mark.parametrize("files", [1, 8, 64])
def test_parts_keep_to_the_limits_of_s3(nbytes, files):
    part, _ = upload_sizes(nbytes, files)
    assert max(SMALLEST_PART, nbytes / MOST_PARTS) <= part <= 5 << 30


@LONG
def test_what_cannot_be_streamed_is_copied_first(bucket, monkeypatch):
    monkeypatch.setattr(streaming, "MOST_KEYS", 5)
    report = convert(MODEL, url := bucket.url("out"), tp=2, dry_run=True)
    copy = f"./{bucket.prefix}/out"
    assert report.command.startswith(f"aws s3 sync {url} {copy} && vllm serve {copy} ")
    assert "--load-format sharded_state" in report.command
    command = convert(ADAPTER, url, base=bucket.upload(MODEL), no_merge=True).command
    assert command.startswith(f"aws s3 sync {url} {copy} && vllm serve {bucket.url(MODEL.name)} ")
    assert f"={copy}" in command


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_against_a_stand_in(aim_at, local, tmp_path, out, scheme):
    url = f"{scheme}://models"
    with Proxy(ObjectStore()) as proxy:
        aim_at(proxy.url)
        report = convert(MODEL, f"{url}/a", tp=2)
        assert (report.layout, "layout-fallback" in findings(report)) == ("hf", True)
        assert report.command == f"vllm serve {url}/a --tensor-parallel-size 2"
        assert convert(MODEL, f"{url}/a", tp=2).status == "up-to-date"
        report = convert(MODEL, f"{url}/b", tp=2, layout="ranks", dry_run=True)
        assert "ranks-not-streamed" in findings(report)
        assert "&& vllm serve ./b " in report.command
        source = save_noise(tmp_path / "noise", 2, 9 << 20)  # which is uploaded in parts
        convert(source, f"{url}/noise", target="hf")
        convert(f"{url}/noise", out, target="hf")
    assert hashes(out)[WEIGHTS] == local(source, target="hf")[WEIGHTS]


@LONG
def test_eval_judges_the_upload_before_it_can_be_loaded(bucket):
    with pytest.raises(InputError, match="fails --eval"):
        convert(bucket.upload(MODEL), bucket.url("out"), eval=True, tp=2)
    assert not bucket.names("out")
    written = [request.path for request in bucket.proxy.changes() if request.method == "PUT"]
    assert not [path for path in written if path.endswith("/config.json")]


@LONG
def test_ray_workers_read_and_write_the_bucket_themselves(bucket, local):
    source, base = bucket.upload(ADAPTER), bucket.upload(MODEL)
    flags = ["--base", base, "--tp", "2", "--max-shard-size", "20kB", "--ray", "local"]
    with loopback_only():
        assert run(source, bucket.url("out"), *flags)["status"] == "written"
    assert bucket.hashes("out") == local(ADAPTER, base=MODEL, **IN_PARTS)
