"""A plain HTTP port for probes and scrapers, which cannot present a client certificate. It serves no model."""

import contextlib
import http.server
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from gateway.protocols.exchange import TEXT, Reply
from gateway.server.status import StatusRoute


@contextlib.contextmanager
def serving(host: str, port: int, routes: Mapping[str, StatusRoute]) -> Iterator[None]:
    not_found = Reply(404, TEXT, f"this port has only {', '.join(routes)}\n".encode())

    class StatusHandler(http.server.BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            path, _, query = self.path.partition("?")
            reply = routes.get(path, lambda _: not_found)(query.encode("latin-1"))
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.content_type.decode())
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)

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
