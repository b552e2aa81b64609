"""The routes for probes and scrapers: /healthz, /readyz, /metrics, and gRPC's standard health check."""

from collections.abc import Callable

from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.services import ServiceRef
from gateway.protocols import grpc_framing
from gateway.protocols.exchange import TEXT, Exchange, ProtocolHandler, Reply
from gateway.server import metrics
from tritongate_core.errors import CallError, NotReadyError
from tritongate_core.wire.generated.health_pb2 import HealthRequest, HealthResponse

GRPC_HEALTH_PATH = "/grpc.health.v1.Health/Check"

_WHOLE_SERVER = (
    "",
    "tensorflow.serving.PredictionService",
    "tensorflow.serving.ModelService",
    "PredictionService",
    "ModelService",
    "mindspore.serving.proto.MSService",
)


def http_routes(is_ready: Callable[[], bool], scrape: Callable[[], bytes]) -> dict[str, Callable[[], Reply]]:
    not_ready = Reply(503, TEXT, b"not ready: Triton is away, still loading, or has no service\n")
    return {
        "/healthz": lambda: Reply(200, TEXT, b"ok\n"),
        "/readyz": lambda: Reply(200, TEXT, b"ready\n") if is_ready() else not_ready,
        "/metrics": lambda: Reply(200, metrics.CONTENT_TYPE, scrape()),
    }


class GrpcHealthHandler(ProtocolHandler):
    """Answers as /readyz does, or for one service if the check names it."""

    name = "health"

    def __init__(self, dispatcher: Dispatcher, is_ready: Callable[[], bool]) -> None:
        super().__init__(dispatcher)
        self._is_ready = is_ready

    async def handle(self, exchange: Exchange) -> Reply:
        name = (await grpc_framing.receive_as(HealthRequest, exchange, grpc_framing.MAX_QUERY_BYTES)).service
        try:
            serving = (name in _WHOLE_SERVER or self._dispatcher.catalog.find(ServiceRef(name))) and self._is_ready()
        except NotReadyError:
            serving = False
        status = HealthResponse.SERVING if serving else HealthResponse.NOT_SERVING
        return grpc_framing.reply(HealthResponse(status=status).SerializeToString())

    def error_reply(self, _exchange: Exchange, error: CallError) -> Reply:
        return grpc_framing.error_reply(error)
