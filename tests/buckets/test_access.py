"""Credentials, and what is said when a bucket cannot be used."""

import os
import traceback

import pytest

from normalize_ckpt import EnvironmentFailure, InputError, UsageError, check, convert
from tests.support import s3
from tests.support.samples import MODEL

LONG = pytest.mark.buckets
TOKEN = "dummy-session-token"


def failure(kind, *arguments):
    """All that Python would print of it."""
    with pytest.raises(kind) as caught:
        convert(*arguments)
    assert caught.value.fix
    return "".join(traceback.format_exception(caught.value))


def test_a_profile_gives_the_keys_and_the_region(bucket, tmp_path, monkeypatch):
    """The profile has dummy keys in place of the variables, and the endpoint stays ours."""
    keys = f"aws_access_key_id = {s3.KEY}\naws_secret_access_key = {s3.SECRET}\n"
    (tmp_path / "config").write_text(f"[profile ours]\nregion = eu-north-1\n{keys}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "ours")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert check(bucket.upload(MODEL)).ok
    assert all("/eu-north-1/" in r.headers["Authorization"] for r, _ in bucket.proxy.log)
    monkeypatch.setenv("AWS_PROFILE", "typo")
    assert "profile (typo)" in failure(EnvironmentFailure, MODEL, bucket.url("out"))


@pytest.mark.parametrize("status", [403, *(pytest.param(s, marks=LONG) for s in (400, 503))])
def test_no_secret_is_repeated_from_an_answer(bucket, monkeypatch, out, status):
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    bucket.proxy.fault = lambda _: status
    for text in (
        failure(EnvironmentFailure, bucket.url("in"), out),
        failure(EnvironmentFailure, MODEL, bucket.url("out")),
    ):
        assert f"answered {status}" in text
        assert not [secret for secret in (TOKEN, s3.KEY, s3.SECRET) if secret in text]


@LONG
def test_a_wrong_secret_is_not_taken_for_a_missing_model(bucket, monkeypatch, out):
    url = bucket.upload(MODEL)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-but-wrong")
    assert "check the credentials" in failure(EnvironmentFailure, url, out)


@LONG
def test_a_policy_may_allow_only_the_two_prefixes(bucket, local):
    def allow(request):
        return None if any(f"{bucket.prefix}/{n}/" in request.path for n in names) else 403

    names, url = (MODEL.name, "out"), bucket.upload(MODEL)
    bucket.proxy.fault = allow
    convert(url, bucket.url("out"))
    assert bucket.hashes("out") == local(MODEL)


@LONG
def test_what_is_not_there(bucket, out):
    assert "does not exist" in failure(InputError, bucket.url("typo"), out)
    assert "bucket s3://typo does not exist" in failure(InputError, "s3://typo/a", out)


@pytest.mark.parametrize("scheme", ["s3", *(pytest.param(s, marks=LONG) for s in ("gs", "az"))])
def test_a_server_that_is_down(monkeypatch, out, scheme):
    assert os.environ["AWS_ENDPOINT_URL"].startswith(f"http://{s3.HOST}:")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    assert "check the network" in failure(EnvironmentFailure, f"{scheme}://models/a", out)


@pytest.mark.parametrize("url", ["s3://key:hunter2@models/a", "az://models/a?sig=hunter2", "s3://"])
def test_a_url_has_a_bucket_and_no_credentials(url, out):
    assert "hunter2" not in failure(UsageError, url, out) + failure(UsageError, MODEL, url)
