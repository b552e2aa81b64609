"""A plain HTTP port for probes and scrapers, which cannot present a client certificate. It serves no model."""

import contextlib
import http.server
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gateway.protocols.exchange import TEXT, Reply
from gateway.server import metrics
from gateway.server.status import http_routes

_NOT_FOUND = Reply(404, TEXT, b"this port has only /healthz, /readyz and /metrics\n")


@contextlib.contextmanager
def serving(host: str, port: int, ready: Callable[[], bool], folder: Path) -> Iterator[None]:
    routes = http_routes(ready, lambda: metrics.render(folder))

    class StatusHandler(http.server.BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            status, content_type, body, _ = routes.get(self.path.partition("?")[0], lambda: _NOT_FOUND)()
            self.send_response(status)
            self.send_header("Content-Type", content_type.decode())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with contextlib.suppress(OSError):  # The client disconnected.
                super().handle()

        def log_message(self, *_: Any, **__: Any) -> None:
            pass

    class StatusServer(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True
        request_queue_size = 64

    with StatusServer((host, port), StatusHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
