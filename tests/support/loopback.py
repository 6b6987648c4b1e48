"""An HTTP server in a thread, for the proxy and the mocks."""

import contextlib
import dataclasses
import http.server
import os
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable
from urllib.parse import parse_qsl, unquote, urlsplit

_PIECE = 256 << 10


@dataclasses.dataclass
class Request:
    method: str
    target: str
    # By lower-case name.
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    def __repr__(self):
        return f"{self.method} {self.target}"


@dataclasses.dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = dataclasses.field(default_factory=dict)
    # "cut" or "stall": what happens halfway through the body.
    mishap: str | None = None
    # Cuts the body into what is sent at a time, in place of the server's rate.
    pieces: Callable | None = None


def refusal(status, code, detail="", **headers):
    """An error as S3 and GCS spell it."""
    body = f"<?xml version='1.0'?><Error><Code>{code}</Code>{detail}</Error>"
    return Reply(status, body.encode(), {k.replace("_", "-"): v for k, v in headers.items()})


class Server(http.server.ThreadingHTTPServer):
    """Subclasses define `answer`, which returns a `Reply`, or None to reset the connection."""

    request_queue_size = 1024
    # Bytes a second, for each connection.
    rate = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()

    def secure(self, context):
        """Speaks TLS from now on."""
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.endpoint = self.endpoint.replace("http:", "https:")
        return self

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *_):
        pass

    def _paced(self, data):
        began, rate = time.monotonic(), self.server.rate
        for start in range(0, len(data), _PIECE):
            piece = memoryview(data)[start : start + _PIECE]
            if rate:
                time.sleep(max(0, began + (start + len(piece)) / rate - time.monotonic()))
            yield piece

    def _serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = bytearray(int(headers.get("content-length", 0)))
        if sum(map(self.rfile.readinto, self._paced(body))) < len(body):
            raise ConnectionError
        reply = None
        if not self.server.closing.is_set():
            reply = self.server.answer(Request(self.command, self.path, headers, body))
        if reply is None:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        else:
            self._send(reply)
        self.close_connection = reply is None or reply.mishap is not None

    def _send(self, reply):
        self.send_response_only(reply.status)
        for name, value in ({"content-length": len(reply.body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            body = reply.body[: len(reply.body) // 2 if reply.mishap else None]
            for piece in (reply.pieces or self._paced)(body):
                self.wfile.write(piece)
        if reply.mishap == "stall":
            self.server.closing.wait()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve
