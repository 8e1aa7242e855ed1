"""Hub ids, against a server of our own."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file

from normalize_ckpt import EnvironmentFailure, batch, check, convert, diff, inspect, verify
from tests.support import ROOT
from tests.support.hub import Hub
from tests.support.models import edit_json, edit_tensors, save_tiny, with_tokenizer
from tests.support.samples import ADAPTER, GGUF, MODEL, WEIGHTS, findings, flip_a_bit, weights

UNNEEDED = dict.fromkeys(
    ("pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "optimizer.pt"), b"other"
)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    server, home = Hub(), tmp_path_factory.mktemp("huggingface")
    server.commit, server.cache = server.publish("org/tiny", MODEL, **UNNEEDED), home / "hub"
    with server.in_use(monkeypatch, home):
        yield server
    assert not list(home.glob("assets/normalize-ckpt/*"))


@pytest.fixture
def same_as(out, tmp_path):
    def compare(source, **options):
        convert(source, tmp_path / "local", force=True, **options)
        return weights(out) == weights(tmp_path / "local")

    return compare


def names_in(out):
    return [s["name"] for s in json.loads((out / "normalize-ckpt.json").read_text())["sources"]]


def test_a_model_may_be_given_by_the_url_of_its_page(hub, out, same_as):
    convert("https://huggingface.co/org/tiny/tree/main", out)
    assert same_as(MODEL)
    assert check("https://huggingface.co/org/tiny") == check("org/tiny")


def test_only_what_is_needed_is_fetched_and_only_once(hub, out, same_as, monkeypatch, capfd):
    assert convert("org/tiny", out, tp=2, dry_run=True).status == "planned"
    assert WEIGHTS not in hub.downloaded
    assert "source-verified" in findings(convert("org/tiny", out, tp=2, verify_source=True))
    assert same_as(MODEL, tp=2)
    assert names_in(out) == [f"org/tiny@{hub.commit}"]
    assert convert("hf://org/tiny", out, tp=2).status == "up-to-date"
    assert sorted(hub.downloaded) == sorted(file.name for file in MODEL.iterdir())
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    before = hub.requests
    convert("org/tiny", out, force=True)
    assert (same_as(MODEL), hub.requests) == (True, before)


def test_a_revision_a_base_and_an_adapter(hub, out, same_as, tmp_path):
    flip_a_bit((newer := shutil.copytree(MODEL, tmp_path / "newer")) / WEIGHTS)
    commit = hub.publish("org/tiny", newer, "refs/pr/1")
    adapter = shutil.copytree(ADAPTER, tmp_path / "repo" / "step-5")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/tiny")
    tuned = hub.publish("org/tuned", adapter.parent)
    convert("org/tuned/step-5", out)
    assert same_as(MODEL, lora=[ADAPTER])
    convert("org/tuned/step-5", out, base="org/tiny@refs/pr/1", force=True)
    assert same_as(newer, lora=[ADAPTER])
    assert names_in(out) == [f"org/tiny@{commit}", f"org/tuned@{tuned}/step-5"]
    convert(f"org/tiny@{commit}", out, lora=["hf://org/tuned/step-5:0.5"], force=True)
    assert same_as(newer, lora=[(ADAPTER, 0.5)])


def test_one_gguf_file_of_a_repository(hub, out, same_as, refused, tmp_path):
    commit = hub.publish(
        "org/gguf", tmp_path, **dict.fromkeys(("a.gguf", "b.gguf"), GGUF.read_bytes())
    )
    refused("org/gguf", "org/gguf holds several GGUF models: a.gguf, b.gguf")
    refused("org/gguf/c.gguf", "does not exist")
    convert("org/gguf/b.gguf", out)
    assert (hub.downloaded, names_in(out)) == (["b.gguf"], [f"org/gguf@{commit}/b.gguf"])
    assert same_as(GGUF)


@pytest.mark.parametrize("name", ["zero3", "accelerate"])
def test_a_trainers_checkpoint(hub, out, same_as, name):
    hub.publish("org/run", source := ROOT / "tests" / "fixtures" / "trainers" / name)
    convert("org/run", out, target="hf")
    assert same_as(source, target="hf")


def test_refusals_come_before_the_weights(hub, out, refused, monkeypatch):
    refused("org/tiny", "org/tiny", "3", tp=3)
    usage = shutil.disk_usage(ROOT)._replace(free=1000)
    with monkeypatch.context() as patch:
        patch.setattr(
            shutil,
            "disk_usage",
            lambda path: usage if path == out.parent else usage._replace(free=1 << 40),
        )
        refused("org/tiny", "is free", error=EnvironmentFailure)
    out.mkdir()
    (out / "mine").touch()
    refused("org/tiny", "is not empty")
    assert WEIGHTS not in hub.downloaded


@pytest.mark.parametrize("name", [WEIGHTS, "pytorch_model.bin"])
def test_check_reads_only_headers(hub, tmp_path, name):
    source = with_tokenizer(save_tiny(tmp_path / "in", vocab_size=8000))
    if name != WEIGHTS:
        torch.save(load_file(source / WEIGHTS), source / name)
        (source / WEIGHTS).unlink()
    hub.publish("org/wide", source, "v1")
    remote, local = check("org/wide@v1", tp=2), check(source, tp=2)
    assert (findings(remote).keys(), remote.tp_sizes) == (findings(local).keys(), local.tp_sizes)
    assert replace(inspect("org/wide@v1"), source=source) == inspect(source)
    assert (str(remote.source), name in hub.downloaded) == ("org/wide@v1", False)
    assert 0 < hub.ranged < (source / name).stat().st_size / 2


@pytest.mark.parametrize("allows_ranges", [True, False])
def test_values_that_planning_looks_at_are_the_real_ones(hub, tmp_path, allows_ranges):
    """In a stand-in, the head and the embedding would be equal."""
    source, hub.allows_ranges = shutil.copytree(MODEL, tmp_path / "in"), allows_ranges
    edit_json(source / "config.json", tie_word_embeddings=True)
    edit_tensors(
        source / WEIGHTS, lambda ts: ts | {"lm_head.weight": ts["model.embed_tokens.weight"] + 1}
    )
    hub.publish("org/untied", source)
    command = findings(check("org/untied", engine_version="0.10.0"))["untied"].command
    assert command.startswith("normalize-ckpt org/untied untied-normalized")
    assert (WEIGHTS in hub.downloaded) != allows_ranges


def test_check_prints_a_command_for_the_id(hub, out):
    convert(MODEL, out)
    hub.publish("org/served", out, "v1")
    words = check("org/served@v1", deep=True).command.split()
    assert (words[:3], words[-2:]) == (["vllm", "serve", "org/served"], ["--revision", "v1"])
    assert diff("org/served@v1", "org/tiny").ok


def served_by(command, hub, folder):
    """Runs it with the real `hf`, and returns the words that vLLM would get."""
    (tools := folder / "bin").mkdir()
    (tools / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@" > words\n')
    (tools / "vllm").chmod(0o755)
    environment = {
        "PATH": f"{tools}:{Path(sys.executable).parent}:{os.defpath}",
        "HOME": str(folder),
        "HF_ENDPOINT": hub.url,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    }
    subprocess.run(command, shell=True, cwd=folder, env=environment, check=True)
    return (folder / "words").read_text().splitlines()


def test_the_command_for_a_subfolder_downloads_it(hub, out, tmp_path):
    convert(MODEL, out / "step [1]")
    hub.publish("org/run", out, "v1", **{"step 2/config.json": b"{}"})
    words = served_by(check("org/run@v1/step [1]").command, hub, tmp_path)
    assert check(tmp_path / words[1]).ok
    assert ("--revision" in words, "step 2/config.json" in hub.downloaded) == (False, False)


def test_the_command_for_sglang_names_the_repository(hub):
    command = check("org/tiny@main", target="sglang").command
    assert command == "sglang serve --model-path org/tiny --tp-size 1 --revision main"


def test_the_command_for_an_adapter(hub, out, tmp_path):
    convert(ADAPTER, out, base=MODEL, no_merge=True)
    for revision in ("main", "v2"):
        hub.publish("org/lora", out, revision)
    command = check("org/lora", base="org/tiny@main").command
    assert command.startswith("vllm serve org/tiny ")
    assert command.endswith("--lora-modules lora=org/lora --revision main")
    words = served_by(check("org/lora@v2", base="org/tiny").command, hub, tmp_path)
    name, _, path = words[-1].partition("=")
    assert (words[1], name, weights(tmp_path / path)) == ("org/tiny", "lora", weights(out))


def test_what_does_not_exist_or_is_not_ours_to_read(hub, refused, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    for typo in ("samples/modles", "sampels", "./sampels/models", "/sampels/models"):
        refused(typo, f"{typo} does not exist", "check the path")
    assert not hub.requests
    refused("sampels/models", "does not exist, here or on the Hub")
    refused("org/tiny@v9", "is not a revision")
    hub.publish("org/sly", MODEL, **{"../../../../../../escaped": b"text"})
    refused("org/sly", "outside its folder")
    hub.gated.add("org/tiny")
    refused("org/tiny", "gated", "hf auth login")
    hub.shutdown()
    hub.server_close()
    refused("org/tiny", "does not exist here, and the Hub cannot be", error=EnvironmentFailure)


def test_verify_knows_a_snapshot_by_its_blob_names(hub, out, refused):
    convert("org/tiny", out)
    snapshot = hub.cache / "models--org--tiny" / "snapshots" / hub.commit
    assert (verify("org/tiny").ok, verify(snapshot).files) == (True, 6)
    flip_a_bit(snapshot / WEIGHTS)
    refused("org/tiny", f"org/tiny/{WEIGHTS} does not have", verify_source=True, force=True)
    flip_a_bit(snapshot / "config.json")
    (snapshot / "tokenizer.json").resolve().unlink()
    assert [(f.code, *f.subjects) for f in verify(snapshot).findings] == [
        ("file-missing", "tokenizer.json"),
        ("file-changed", "config.json"),
        ("file-changed", WEIGHTS),
    ]


def test_a_damaged_blob_is_refused_unasked(hub, out, refused):
    assert "6 input files" in findings(convert("org/tiny", out))["source-verified"].message
    shutil.rmtree(out)
    flip_a_bit((snapshot := hub.cache / "models--org--tiny" / "snapshots" / hub.commit) / WEIGHTS)
    refused("org/tiny", f"org/tiny/{WEIGHTS} does not have", "blob")
    refused(ADAPTER, f"{WEIGHTS} does not have", base=snapshot)
    assert findings(check("org/tiny", deep=True))["file-changed"].subjects == (
        f"org/tiny/{WEIGHTS}",
    )


def test_a_download_into_a_folder_has_checksums_until_a_file_is_saved_again(
    hub, out, refused, tmp_path
):
    for file in MODEL.iterdir():
        hf_hub_download("org/tiny", file.name, local_dir=(folder := tmp_path / "in"))
    times = (folder / WEIGHTS).stat()
    flip_a_bit(folder / WEIGHTS)
    os.utime(folder / WEIGHTS, ns=(times.st_atime_ns, times.st_mtime_ns))
    refused(folder, f"{WEIGHTS} does not have", ".metadata")
    os.utime(folder / WEIGHTS, (time.time() + 5,) * 2)
    assert "5 input files" in findings(convert(folder, out))["source-verified"].message


def test_a_job_is_the_same_with_an_empty_cache(hub, out):
    convert("org/tiny", out, tp=2)
    shutil.rmtree(hub.cache)
    assert convert("org/tiny", out, tp=2).status == "up-to-date"
    assert convert("org/tiny", out, tp=2, dry_run=True).status == "up-to-date"


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (waited := []).append)
    return waited


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("kind", ["info", "tree", "HEAD", "GET", "range"])
def test_a_busy_hub_is_asked_again(hub, out, same_as, waits, kind, status):
    hub.busy[kind] = [(status, {})] * 3
    convert("org/tiny", out)
    assert (hub.busy[kind], bool(waits), same_as(MODEL)) == ([], True, True)


def test_the_hub_says_how_long_to_wait(hub, waits):
    soon = formatdate(time.time() + 100, usegmt=True)
    headers = [{"Retry-After": "7"}, {"RateLimit": '"api";r=0;t=55'}, {"Retry-After": "soon"}]
    hub.busy["info"] = [(429, fields) for fields in (*headers, {"Retry-After": soon})]
    inspect("org/tiny")
    assert waits == [7, 55, 4, pytest.approx(90, abs=10)]


def test_a_hub_that_stays_busy(hub, out, refused, waits):
    hub.busy["info"] = [(429, {"Retry-After": "3600"})]
    refused("org/tiny", "the Hub is busy (HTTP 429)", "in 3600 s", error=EnvironmentFailure)
    refused("org/absent", "does not exist")
    assert not waits
    hub.busy["info"] = [(502, {})] * 5
    refused("org/tiny", "the Hub is busy (HTTP 502)", error=EnvironmentFailure)
    assert waits == [1, 2, 4, 8]
    hub.busy["HEAD"] = [(503, {})] * 100
    refused("org/tiny", "the Hub is busy (HTTP 503)", error=EnvironmentFailure)
    hub.busy.clear()
    convert("org/tiny", out)
    hub.busy["info"] = [(502, {})] * 5
    assert findings(convert("org/tiny", out))["from-hub"].warning  # the cache has to do


def test_ids_in_a_batch(hub, out, same_as):
    jobs = (
        f'[[job]]\nsrc = "org/{name}"\ndst = "{dst}"\n'
        for name, dst in (("no", "x"), ("tiny", "out"))
    )
    (file := out.with_name("jobs.toml")).write_text("".join(jobs))
    missing, found = batch(file).jobs
    assert (missing.error["exit_code"], found.report.status, same_as(MODEL)) == (3, "written", True)


def test_an_adapter_inside_the_repository(hub, out, same_as, refused, monkeypatch, tmp_path):
    shutil.copytree(ADAPTER, shutil.copytree(MODEL, tmp_path / "verl") / "lora_adapter")
    hub.publish("org/verl", tmp_path / "verl")
    report = convert("org/verl", out, lora=["org/verl/lora_adapter"])
    assert same_as(MODEL, lora=[ADAPTER])  # once
    assert "took org/verl at commit" in findings(report)["from-hub"].message
    shutil.rmtree(out)
    shutil.rmtree(next(hub.cache.glob("models--org--verl/snapshots/*/lora_adapter")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused("org/verl", "lora_adapter", error=EnvironmentFailure)


def test_a_base_beside_the_adapter(hub, out, same_as, tmp_path):
    shutil.copytree(MODEL, tmp_path / "run" / "base")
    adapter = shutil.copytree(ADAPTER, tmp_path / "run" / "steps" / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="../base")
    hub.publish("org/run", tmp_path / "run")
    convert("org/run/steps/adapter", out)
    assert same_as(MODEL, lora=[ADAPTER])


def test_what_is_plainly_a_path_is_never_an_id(hub, refused, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    refused(Path("org/tiny"), "does not exist")
    Path("jobs.toml").write_text('[[job]]\nsrc = "./org/tiny"\ndst = "out"')
    assert not batch("jobs.toml").ok
    Path("org").symlink_to("unmounted")
    refused("org/tiny", "does not exist")
    assert not hub.requests
