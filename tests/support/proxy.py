"""A server on 127.0.0.1 that passes requests on, and watches, delays or breaks them."""

import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

from tests.support.s3 import HOST

FAULTS = (503, 429, 500, "drop", "lose", "cut", "short")


class Request(NamedTuple):
    """`path` has the query."""

    method: str
    path: str
    headers: http.client.HTTPMessage


def forwarding_to(endpoint):
    own = threading.local()

    def forward(method, path, headers, body):
        if not hasattr(own, "connection"):
            own.connection = http.client.HTTPConnection(endpoint.removeprefix("http://"))
        own.connection.request(method, path, body, dict(headers))
        response = own.connection.getresponse()
        return response.status, dict(response.headers), response.read()

    return forward


class Proxy(ThreadingHTTPServer):
    """`upstream` gives a request's status, headers and body.

    `fault` is told each request, and may answer with one of these: a status, to be sent in place
    of the answer; "drop", to hang up before the server hears of it; "lose", to hang up after it
    has; "cut", to hang up within the answer; "short", to send half of a range as if it were all.

    `log` has each request that was passed on, with the size of its answer.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, upstream, delay=0.0):
        super().__init__((HOST, 0), Relay)
        self.url, self.upstream = f"http://{HOST}:{self.server_port}", upstream
        self.delay, self.fault, self.log = delay, lambda request: None, []
        self.busy, self.most_busy = set(), 0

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

    def fetched(self, ending=""):
        """The bytes of objects whose names end so."""
        return sum(
            n for (_, path, asked), n in self.log if asked["Range"] and path.endswith(ending)
        )

    def changes(self):
        return [request for request, _ in self.log if request.method not in ("GET", "HEAD")]

    def handle_error(self, request, client_address):
        """Clients get killed."""


class Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        (proxy := self.server).busy.add(self)
        proxy.most_busy = max(proxy.most_busy, len(proxy.busy))
        try:
            self.relay(proxy, Request(self.command, unquote(self.path), self.headers))
        finally:
            proxy.busy.discard(self)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET  # noqa: N815

    def relay(self, proxy, request):
        body = self.rfile.read(length := int(self.headers["Content-Length"] or 0))
        fault = proxy.fault(request) if len(body) == length else "drop"
        time.sleep(proxy.delay)
        self.close_connection = fault in ("drop", "lose", "cut")
        if isinstance(fault, int):  # S3's own errors quote the request, tokens and all
            text = f"<Error><Code>Refused</Code><Request>{self.headers}</Request></Error>"
            self.answer(fault, {}, text.encode())
        elif fault != "drop":
            status, headers, data = proxy.upstream(self.command, self.path, self.headers, body)
            proxy.log.append((request, len(data)))
            if fault == "short" and self.headers["Range"]:
                data = data[: len(data) // 2]
            if fault != "lose":
                self.answer(status, headers, data, fault == "cut")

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
