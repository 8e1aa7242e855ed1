import pytest

from normalize_ckpt import convert
from tests.support import s3, unavailable
from tests.support.bucket import Bucket
from tests.support.proxy import Proxy, forwarding_to
from tests.support.samples import hashes


@pytest.fixture(scope="package")
def seaweedfs(tmp_path_factory):
    if not s3.WEED.exists():
        unavailable("SeaweedFS is not installed; `make test` installs it where there is micromamba")
    with s3.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@pytest.fixture(autouse=True)
def no_real_hub(offline, monkeypatch):
    """An adapter whose base is not found in the bucket would look for it there."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def aim_at(monkeypatch):
    def aim(endpoint):
        for name, value in s3.settings(endpoint).items():
            monkeypatch.setenv(name, value)

    return aim


@pytest.fixture
def bucket(seaweedfs, aim_at):
    with Proxy(forwarding_to(seaweedfs)) as proxy:
        aim_at(proxy.url)
        yield Bucket(seaweedfs, proxy)


@pytest.fixture
def local(tmp_path_factory):
    """The hashes of the same job's output, from a folder to a folder."""

    def run(source, **options):
        convert(source, out := tmp_path_factory.mktemp("local") / "out", **options)
        return hashes(out)

    return run
