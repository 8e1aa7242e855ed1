"""`hf://` as the destination, against a server of our own."""

import hashlib
import shutil

import pytest
from huggingface_hub import constants

from normalize_ckpt import EnvironmentFailure, InputError, UsageError, convert
from tests.support.hub_uploads import TOKEN, WritableHub
from tests.support.samples import MODEL, WEIGHTS

REPO, URL = "org/new", "hf://org/new"
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=")  # within huggingface_hub
JOB = {"tp": 2, "max_shard_size": "200kB"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with (server := WritableHub()).in_use(monkeypatch, home := tmp_path / "huggingface"):
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        server.on_disk = lambda: list(home.glob("assets/**/*.safetensors"))
        yield server
    assert not server.on_disk()


def hashes_in(hub, revision="main"):
    files = hub.files(REPO, revision)
    return {name: hashlib.sha256(files[name]).hexdigest() for name in files if name[0] != "."}


def test_one_private_commit_with_one_part_on_disk(hub, local):
    on_disk = []
    hub.fault = lambda kind: on_disk.append(len(hub.on_disk()))
    report = convert(MODEL, URL, **JOB)
    assert (hub.commits, hashes_in(hub)) == (1, local(MODEL, **JOB))
    assert [asked["visibility"] for asked in hub.created] == ["private"]
    assert max(on_disk) == 2 < len(hub.blobs)
    assert str(report.destination) == URL
    assert report.command.startswith(f"vllm serve {REPO} --tensor-parallel-size 2 --load-format")
    assert (convert(MODEL, URL, **JOB).status, hub.commits) == ("up-to-date", 1)


def test_force_replaces_our_files_and_keeps_a_card_from_the_hub(hub, local):
    assert convert(MODEL, URL, dry_run=True).status == "planned"
    assert not hub.created
    convert(MODEL, URL, **JOB)
    hub.add_commit(REPO, "main", hub.files(REPO) | {"README.md": b"Ours"})
    with pytest.raises(InputError, match="--force"):
        convert(MODEL, URL)
    assert convert(MODEL, URL, force=True).command.startswith(f"vllm serve {REPO} ")
    assert hashes_in(hub) == local(MODEL) | {"README.md": hashlib.sha256(b"Ours").hexdigest()}


def test_the_same_bytes_from_a_copy_make_no_commit(hub, tmp_path):
    convert(MODEL, URL)
    copy = shutil.copytree(MODEL, tmp_path / MODEL.name)
    assert (convert(copy, URL).status, hub.commits) == ("up-to-date", 1)
    hub.add_commit(REPO, "main", hub.files(REPO) | {WEIGHTS: b"edited"})
    with pytest.raises(InputError, match=f"has changes to {WEIGHTS}"):
        convert(MODEL, URL)


def test_a_branch_must_exist(hub, local):
    hub.add_commit(REPO, "main", {})
    with pytest.raises(InputError, match="is not a branch"):
        convert(MODEL, f"{URL}@v2")
    hub.add_commit(REPO, "v2", {})
    assert "--revision v2" in convert(MODEL, f"{URL}@v2").command
    assert (hashes_in(hub), hashes_in(hub, "v2")) == ({}, local(MODEL))


def test_a_repository_that_we_did_not_write_is_never_touched(hub):
    hub.publish(REPO, MODEL)
    for source in (MODEL, URL):
        with pytest.raises(InputError) as caught:
            convert(source, URL, force=True)
        assert (caught.value.code, hub.commits, hub.blobs) == ("destination-unusable", 0, {})


def test_a_failure_commits_nothing_and_a_retry_sends_only_the_rest(hub, local):
    hub.fault = lambda kind: 403 if kind == "blob" and len(hub.blobs) >= 2 else None
    with pytest.raises(EnvironmentFailure) as caught:
        convert(MODEL, URL, **JOB)
    assert TOKEN not in str(caught.value)
    assert not hashes_in(hub)
    kept, kinds = len(hub.blobs), []
    hub.fault = kinds.append
    convert(MODEL, URL, **JOB)
    assert (kinds.count("blob"), hashes_in(hub)) == (len(hub.blobs) - kept, local(MODEL, **JOB))


def test_a_commit_meanwhile_is_not_overwritten(hub):
    def commit(kind):
        if kind == "blob":
            hub.add_commit(REPO, "main", {"config.json": b"theirs"})

    hub.fault = commit
    with pytest.raises(EnvironmentFailure, match="someone committed meanwhile"):
        convert(MODEL, URL)
    assert hub.files(REPO) == {"config.json": b"theirs"}


@pytest.mark.parametrize("card", [b"---\nbase_model: /models/a\n---\n", b"caf\xe9"])
def test_a_card_that_the_hub_refuses_is_found_before_the_upload(hub, tmp_path, card):
    (source := shutil.copytree(MODEL, tmp_path / "in")).joinpath("README.md").write_bytes(card)
    with pytest.raises(InputError, match="README"):
        convert(source, URL)
    assert not hub.created
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    assert "README.md" in convert(source, URL).files


def test_what_is_refused_at_once(hub, monkeypatch):
    for url, options in (("hf://name", {}), (f"{URL}/folder", {}), (URL, {"ray": "local"})):
        with pytest.raises(UsageError):
            convert(MODEL, url, **options)
    monkeypatch.setenv("HF_TOKEN", "dummy-but-wrong")
    with pytest.raises(EnvironmentFailure, match="HF_TOKEN"):
        convert(MODEL, URL)


@pytest.mark.buckets
def test_from_a_bucket_to_the_hub_and_back(hub, bucket, local):
    convert(bucket.upload(MODEL), URL)
    assert hashes_in(hub) == local(MODEL)
    convert(URL, bucket.url("out"))
    assert bucket.hashes("out")[WEIGHTS] == local(MODEL)[WEIGHTS]
