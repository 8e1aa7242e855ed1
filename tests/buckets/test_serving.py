"""vLLM's own loaders take the printed command, and stream the model from the bucket."""

import os
import shlex

import pytest

from normalize_ckpt import convert
from normalize_ckpt.buckets.path import BucketPath
from tests.support import ROOT, unavailable
from tests.support.judge import Judge
from tests.support.samples import MODEL

STREAMER = ROOT / ".tools" / "runai"


@pytest.fixture
def streaming_vllm(bucket, monkeypatch, tmp_path):
    if not (STREAMER / "ready").exists():
        unavailable(
            "the streamer is not installed; `make test-buckets` installs it on x86-64 Linux"
        )
    monkeypatch.setenv("PYTHONPATH", str(STREAMER), prepend=os.pathsep)
    monkeypatch.setenv("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING", "0")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("VLLM_ASSETS_CACHE", str(tmp_path / "assets"))
    yield (judge := Judge(tmp_path))
    judge.close()


@pytest.mark.buckets
def test_the_printed_command_loads_the_model(bucket, streaming_vllm):
    for layout in ("hf", "ranks"):
        report = convert(MODEL, bucket.url(layout), tp=2, layout=layout, max_shard_size="200kB")
        _, _, url, *words = shlex.split(report.command)
        flags = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
        flags["tensor-parallel-size"] = int(flags["tensor-parallel-size"])
        bucket.proxy.log.clear()
        streaming_vllm.serve(BucketPath.of(url), against=MODEL, **flags)
        assert bucket.proxy.fetched(".safetensors") >= report.nbytes
