"""Picks the protocol that answers a request. All of them share one port."""

from collections.abc import Mapping

from gateway.dispatch.catalog import Catalog
from gateway.protocols import eas, eas_routes, eas_tf_serving, grpc_framing, mindspore, reflection, tf_serving_rest
from gateway.protocols.call import ProtocolHandler
from gateway.protocols.exchange import Exchange
from gateway.protocols.tf_serving_grpc import TfServingGrpcHandler
from tritongate_core.wire.mindspore.grpc_codec import PREDICT as MINDSPORE_PREDICT


class Router:
    def __init__(
        self, catalog: Catalog, own_grpc_routes: Mapping[str, ProtocolHandler], *, cors: bool, tensor_content: bool
    ) -> None:
        """`own_grpc_routes` are the server's own, by path. `cors` lets web pages call TensorFlow Serving's REST API."""
        self._eas = eas.EasHandler(catalog)
        self._hosted_tf_serving = eas_tf_serving.HostedTfServingHandler(catalog, cors=cors)
        self._tf_serving_rest = tf_serving_rest.TfServingRestHandler(catalog, cors=cors)
        self._tf_serving_grpc = TfServingGrpcHandler(catalog, tensor_content=tensor_content)
        self._mindspore_rest = mindspore.MindSporeRestHandler(catalog)
        self._grpc_routes = {MINDSPORE_PREDICT: mindspore.MindSporeGrpcHandler(catalog), **own_grpc_routes}
        self._grpc_routes |= dict.fromkeys(reflection.PATHS, reflection.ReflectionHandler(catalog))

    def handler_for(self, exchange: Exchange) -> ProtocolHandler:
        path = exchange.scope["path"]
        if eas_routes.PREDICT in path:
            return self._hosted_tf_serving if eas_tf_serving.is_hosted(exchange) else self._eas
        if grpc_framing.is_grpc(exchange):
            return self._grpc_routes.get(path, self._tf_serving_grpc)
        if path.startswith(tf_serving_rest.ROUTE):
            return self._tf_serving_rest
        if mindspore.ROUTE in path:
            return self._mindspore_rest
        return self._tf_serving_rest if path.startswith("/v1/") else self._eas
