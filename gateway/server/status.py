"""The routes for probes and scrapers: /healthz, /readyz, /metrics, /statusz, and gRPC's standard health check."""

import contextlib
import http.server
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qs

from gateway.dispatch.catalog import Catalog
from gateway.dispatch.context import RequestContext
from gateway.dispatch.services import ServiceRef
from gateway.metrics import prometheus, statusz
from gateway.metrics.counts import Totals
from gateway.protocols import grpc_framing
from gateway.protocols.call import Call, ProtocolHandler
from gateway.protocols.exchange import JSON, TEXT, Reply
from gateway.server.probes import Probes
from tritongate_core.errors import CallError, NotReadyError
from tritongate_core.wire.generated.health_pb2 import HealthRequest, HealthResponse
from tritongate_core.wire.grpc_frames import parse

GRPC_HEALTH_PATH = "/grpc.health.v1.Health/Check"

_WHOLE_SERVER = (
    "",
    "tensorflow.serving.PredictionService",
    "tensorflow.serving.ModelService",
    "PredictionService",
    "ModelService",
    "mindspore.serving.proto.MSService",
)
_READY = Reply(200, TEXT, b"ready\n")
_NOT_READY = Reply(503, TEXT, b"not ready: Triton is away, still loading, or has no service\n")
_SERVICE_NOT_READY = Reply(503, TEXT, b"not ready: the service is starting, has failed, or is not served here\n")

StatusRoute = Callable[[bytes], Reply]
"""It is given the query string."""


def http_routes(probes: Probes, read_totals: Callable[[], Totals]) -> dict[str, StatusRoute]:
    def readiness(query: bytes) -> Reply:
        # An empty name is kept: it is probably a template's unset variable, and must not pass for the whole server.
        if names := parse_qs(query.decode(errors="replace"), keep_blank_values=True).get("service"):
            return _READY if all(map(probes.is_service_ready, set(names))) else _SERVICE_NOT_READY
        return _READY if probes.is_ready() else _NOT_READY

    return {
        "/healthz": lambda _: Reply(200, TEXT, b"ok\n"),
        "/readyz": readiness,
        "/metrics": metrics_route(read_totals),
        "/statusz": lambda _: Reply(200, JSON, statusz.render(read_totals())),
    }


def metrics_route(read_totals: Callable[[], Totals]) -> StatusRoute:
    return lambda _: Reply(200, prometheus.CONTENT_TYPE, prometheus.render(read_totals()))


@contextlib.contextmanager
def serving_plain_port(host: str, port: int, routes: Mapping[str, StatusRoute]) -> Iterator[None]:
    """For probes and scrapers, which cannot present a client certificate. The supervisor runs it, on threads."""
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


class GrpcHealthHandler(ProtocolHandler):
    """Answers as /readyz does, or for one service if the check names it."""

    name = "health"

    def __init__(self, catalog: Catalog, probes: Probes) -> None:
        super().__init__(catalog)
        self._probes = probes

    async def decode(self, call: Call, _context: RequestContext) -> Reply:
        call.exchange.body_limit = grpc_framing.MAX_QUERY_BYTES
        name = parse(HealthRequest, await grpc_framing.receive(call.exchange)).service
        serving = self._probes.is_ready() if name in _WHOLE_SERVER else self._is_serving(name)
        status = HealthResponse.SERVING if serving else HealthResponse.NOT_SERVING
        return grpc_framing.reply(HealthResponse(status=status).SerializeToString())

    def error_reply(self, _call: Call, error: CallError) -> Reply:
        return grpc_framing.error_reply(error)

    def _is_serving(self, name: str) -> bool:
        """Raises NotServedError for an unknown name, as the standard asks."""
        try:
            self._catalog.find(ServiceRef(name))
        except NotReadyError:
            return False
        return self._probes.is_service_ready(name)
