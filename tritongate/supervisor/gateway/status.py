"""A plain HTTP port for probes and scrapers, which cannot present a client certificate. It serves no model."""

import contextlib
import http.server
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gateway.protocols.exchange import TEXT, Reply
from gateway.server.probes import answers_without_triton, any_worker_running, read_readiness
from gateway.server.status import StatusRoute
from tritongate.supervisor.gateway.config import WorkerConfig
from tritongate.supervisor.gateway.workers import WorkerPool


class PoolProbes:
    """Answers for the workers, from what they report in the shared folder."""

    def __init__(self, workers: WorkerPool, config: WorkerConfig, folder: Path) -> None:
        self._workers = workers
        self._config = config
        self._folder = folder
        self._listening = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Enter this once the workers listen, and leave it before they drain."""
        self._listening = True
        try:
            yield
        finally:
            self._listening = False

    def is_ready(self) -> bool:
        if answers_without_triton(self._config.settings.cutover):
            return self._takes_calls()
        return self._workers.ready()

    def is_service_ready(self, name: str) -> bool:
        return self._takes_calls() and read_readiness(self._folder).get(name, False)

    def _takes_calls(self) -> bool:
        return self._listening and any_worker_running(self._folder)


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
