"""An HTTP proxy on loopback, by which a test makes a cloud server misbehave."""

import http.client
import http.server
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_after: int | None = None  # bytes of the body, after which the connection is closed


@dataclass
class Request:
    port: int
    method: str
    path: str
    headers: dict  # names in lower case
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.path).query))

    @property
    def is_listing(self):
        return "list-type" in self.query

    @property
    def is_read(self):
        return self.method == "GET" and not self.is_listing

    def forward(self):
        """The real server's reply."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as server:
            server.request(self.method, self.path, self.body, self.headers)
            reply = server.getresponse()
            return Reply(reply.status, reply.read(), {name.lower(): value for name, value in reply.getheaders()})


def refusal(status, code):
    return Reply(status, f"<Error><Code>{code}</Code><Message>Please reduce your rate.</Message></Error>".encode())


class FaultyOrigin(http.server.ThreadingHTTPServer):
    """While it is entered, `tamper(request)` gives each Reply; or None, for the real one. `requests` has them all.

    Point AWS_ENDPOINT_URL at `endpoint`.
    """

    request_queue_size = 1024

    def __init__(self, port, tamper=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.tamper, self.requests = port, tamper, []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):  # the client has been killed
            super().handle()

    def relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        self.server.requests.append(request := Request(self.server.target, self.command, self.path, headers, body))
        tamper = self.server.tamper
        reply = (tamper and tamper(request)) or request.forward()
        reply.headers.pop("transfer-encoding", None)
        if self.command != "HEAD" or "content-length" not in reply.headers:
            reply.headers["content-length"] = len(reply.body)
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: reply.cut_after])
        self.close_connection = reply.cut_after is not None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
