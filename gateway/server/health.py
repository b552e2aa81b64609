"""gRPC's standard health check."""

from __future__ import annotations

from collections.abc import Callable

from gateway.dispatch.catalog import Catalog, ServiceRef
from gateway.protocols import unary
from gateway.protocols.exchange import Exchange, Reply
from tritongate_core.errors import CallError, NotReadyError
from tritongate_core.wire.generated.health_pb2 import HealthRequest, HealthResponse

CHECK = "/grpc.health.v1.Health/Check"

_WHOLE_SERVER = (
    "",
    "tensorflow.serving.PredictionService",
    "tensorflow.serving.ModelService",
    "PredictionService",
    "ModelService",
    "mindspore.serving.proto.MSService",
)


class Health:
    """Answers as /readyz does, or for one service if the check names it."""

    name = "health"

    def __init__(self, catalog: Catalog, is_ready: Callable[[], bool]) -> None:
        self._catalog = catalog
        self._is_ready = is_ready

    async def handle(self, exchange: Exchange) -> Reply:
        name = (await unary.receive_as(HealthRequest, exchange, unary.QUERY_BYTES)).service
        try:
            serving = (name in _WHOLE_SERVER or self._catalog.find(ServiceRef(name))) and self._is_ready()
        except NotReadyError:
            serving = False
        status = HealthResponse.SERVING if serving else HealthResponse.NOT_SERVING
        return unary.reply(HealthResponse(status=status).SerializeToString())

    def refusal(self, _exchange: Exchange, error: CallError) -> Reply:
        return unary.refusal(error)
