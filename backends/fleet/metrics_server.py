"""Answers Prometheus's scrapes."""

from __future__ import annotations

import contextlib
import gzip
import re
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from clusterconsole.backends.core.errors import ClusterConsoleError
from clusterconsole.backends.fleet.prometheus import exposition
from clusterconsole.backends.fleet.state import FleetState

# A quality of 0 refuses it.
_GZIP = re.compile(r"gzip(?!\s*;\s*q=0(\.0*)?\s*(,|$))")


class _Scrape(BaseHTTPRequestHandler):
    """It runs on a thread of the server's, which may read a snapshot but nothing else."""

    server: _Server
    timeout = 30

    def handle(self) -> None:
        # A scraper that hangs up is no fault of ours.
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self) -> None:
        # A browser asks for it beside every page. Any other path gives the metrics, as exporters' servers do.
        if self.path == "/favicon.ico":
            self.send_error(404)
            return
        body = exposition(self.server.snapshot())
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        if _GZIP.search(self.headers.get("Accept-Encoding", "")):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *args: object) -> None:
        """Keep the scrapes out of the monitor's own output."""


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, snapshot: Callable[[], FleetState], address: str, port: int) -> None:
        self.snapshot = snapshot
        self.address_family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        super().__init__((address, port), _Scrape)


@contextlib.contextmanager
def serving(snapshot: Callable[[], FleetState], address: str, port: int) -> Iterator[int]:
    """Serve the metrics for as long as the block lasts, and give the port."""
    try:
        server = _Server(snapshot, address, port)
    except OSError as error:
        raise ClusterConsoleError(f"cannot listen on {address} port {port}: {error.strerror}") from error
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
