"""A real S3 server on 127.0.0.1, and a proxy that watches, delays or breaks its requests."""

import http.client
import os
import random
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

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
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": endpoint,
        "AWS_CONFIG_FILE": "/nonexistent",
        "AWS_SHARED_CREDENTIALS_FILE": "/nonexistent",
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_BEARER_TOKEN": SECRET,
        "GCE_METADATA_HOST": endpoint.removeprefix("http://"),
        "GCE_METADATA_IP": endpoint.removeprefix("http://"),
        "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
        "AZURE_STORAGE_TOKEN": SECRET,
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "IDENTITY_ENDPOINT": endpoint,
    }


def foreign_variables():
    """Those that could lead a client elsewhere."""
    return [n for n in os.environ if n.startswith(CLOUDS) or n.lower().endswith("_proxy")]


def client_of(endpoint):
    """boto3, which shares no code with the client under test."""
    import botocore.config
    import botocore.session

    session = botocore.session.Session(session_vars={"profile": (None, None, None, None)})
    config = botocore.config.Config(proxies={}, request_checksum_calculation="when_required")
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return session.create_client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)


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


class Request(NamedTuple):
    """`path` has the query."""

    method: str
    path: str
    range: str | None


class Proxy(ThreadingHTTPServer):
    """`fault` is told each request, and may answer with one of these:

    a status, to be sent in place of the server's answer; "drop", to hang up before the server
    hears of it; "lose", to hang up after it has; "cut", to hang up within the answer; "short", to
    send half of a range as if it were all.

    `log` has each request with the size of its answer.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, upstream, delay=0.0):
        super().__init__((HOST, 0), Relay)
        self.url, self.upstream = f"http://{HOST}:{self.server_port}", upstream
        self.delay, self.fault, self.log = delay, lambda request: None, []
        self.busy = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def settle(self):
        """Waits for the requests of a client that has died."""
        while self.busy:
            time.sleep(0.005)

    def handle_error(self, request, client_address):
        """Clients get killed."""


class Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection(self.server.upstream.removeprefix("http://"))

    def finish(self):
        self.upstream.close()
        self.server.busy.discard(self)
        super().finish()

    def do_GET(self):
        self.server.busy.add(self)
        body = self.rfile.read(length := int(self.headers["Content-Length"] or 0))
        request = Request(self.command, unquote(self.path), self.headers["Range"])
        fault = self.server.fault(request) if len(body) == length else "drop"
        time.sleep(self.server.delay)
        self.close_connection = fault in ("drop", "lose", "cut")
        if isinstance(fault, int):  # S3's own errors quote the request, tokens and all
            text = f"<Error><Code>Refused</Code><Request>{self.headers}</Request></Error>"
            self.answer(fault, {}, text.encode())
        elif fault != "drop":
            self.upstream.request(self.command, self.path, body, dict(self.headers))
            data = (response := self.upstream.getresponse()).read()
            self.server.log.append((request, len(data)))
            if fault == "short" and request.range:
                data = data[: len(data) // 2]
            if fault != "lose":
                self.answer(response.status, dict(response.headers), data, fault == "cut")
        self.server.busy.discard(self)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET  # noqa: N815

    def answer(self, status, headers, data, cut=False):
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        if self.command != "HEAD" or "Content-Length" not in headers:
            headers["Content-Length"] = len(data)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if cut else data)

    def log_message(self, *arguments):
        pass
