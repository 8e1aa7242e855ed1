"""Settings that keep every client on 127.0.0.1, and SeaweedFS as a real S3 server there."""

import os
import random
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

WEED = Path(__file__).parents[2] / ".tools" / "seaweedfs" / "bin" / "weed"
HOST = "127.0.0.1"
KEY, SECRET = "dummy-key-id", "dummy-secret-0123456789"
CLOUDS = ("AWS_", "GOOGLE_", "AZURE_", "GCE_", "IDENTITY_", "SERVICE_ACCOUNT")
SERVICES = ("master", "volume", "filer", "s3")


def settings(endpoint):
    """Every client has its keys and a server. Even so, each fallback is aimed at that server."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint,
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": SECRET,
        "GCE_METADATA_HOST": endpoint.removeprefix("http://"),
        "GCE_METADATA_IP": endpoint.removeprefix("http://"),
        "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
        "AZURE_STORAGE_TOKEN": SECRET,
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "IDENTITY_ENDPOINT": endpoint,
    }


def isolate():
    """No test, nor a mistake in one, may find real credentials or ask a cloud for any.

    Until a test names its server, clients go to the returned socket, which refuses them.
    """
    (nowhere := socket.socket()).bind((HOST, 0))
    for name in [name for name in os.environ if name.startswith(CLOUDS)]:
        del os.environ[name]
    os.environ.update(settings(f"http://{HOST}:{nowhere.getsockname()[1]}"))
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, (direct, HOST)))
    return nowhere


@cache
def client_of(endpoint):
    """Amazon's own, which shares no requests with the client under test."""
    from botocore.config import Config
    from botocore.session import Session

    config = Config(proxies={})
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return Session().create_client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)


def _free_ports(number):
    """Below those that the system hands out, which the server's own connections would take."""
    with ExitStack() as stack:
        ports = []
        while len(ports) < number:
            with suppress(OSError):
                port = random.SystemRandom().randrange(20000, 32000)
                stack.enter_context(socket.create_server((HOST, port)))
                ports.append(port)
        return ports


@contextmanager
def seaweedfs(folder):
    """Gives its address, once it takes writes."""
    names = [f"{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = f"""
        -dir=. -ip={HOST} -ip.bind={HOST} -master.telemetry=false -master.peers=none
        -master.electionTimeout=200ms -master.volumeSizeLimitMB=1024 -volume.max=64
        -volume.preStopSeconds=0 -filer.localSocket=filer.sock
        -s3 -s3.localSocket=s3.sock -s3.port.iceberg=0 -s3.iam=false
    """.split()
    command = [WEED, "server", *flags, *(f"-{name}={port}" for name, port in ports.items())]
    variables = {"HOME": str(folder), "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
    try:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection((HOST, ports["s3.port"])):
                break
            time.sleep(0.1)
        assert server.poll() is None, (folder / "log").read_text()[-2000:]
        client = client_of(endpoint := f"http://{HOST}:{ports['s3.port']}")
        client.create_bucket(Bucket="models")
        client.put_object(Bucket="models", Key="ready", Body=bytes(1 << 20))
        yield endpoint
    finally:
        server.kill()  # it outlives SIGTERM by 20 s
        server.wait()
