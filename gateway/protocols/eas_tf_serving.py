"""TensorFlow Serving hosted on EAS: its REST API below `/api/predict/<service>`, with EAS's tokens and signatures."""

from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols.eas_auth import HASH_COST, EasCredential
from gateway.protocols.eas_routes import EasRoutes, split_path
from gateway.protocols.exchange import Exchange, offload_if_large
from gateway.protocols.tf_serving_rest import ROUTE, TfServingRestHandler
from tritongate_core.errors import NotServedError
from tritongate_core.wire.tf_serving.grpc_codec import ModelSpec


def is_hosted(exchange: Exchange) -> bool:
    return ROUTE in exchange.scope["path"] and _split(exchange)[1].startswith(ROUTE)


def _split(exchange: Exchange) -> tuple[str, str]:
    return split_path(exchange.scope) or ("", "")


class HostedTfServingHandler(TfServingRestHandler):
    def __init__(self, dispatcher: Dispatcher, *, cors: bool) -> None:
        super().__init__(dispatcher, cors=cors)
        self._routes = EasRoutes(dispatcher)

    def _path(self, exchange: Exchange) -> str:
        return _split(exchange)[1]

    def _admit(self, exchange: Exchange, spec: ModelSpec) -> Service:
        """The model's name was private to its container, and a service and its canary usually share it.

        So the service decides. A container that held several models becomes the services `<service>/<model>`.
        """
        name, catalog = _split(exchange)[0], self._dispatcher.catalog
        ref = ServiceRef(f"{name}/{spec.name}", spec.version, spec.label)
        if ref.name not in catalog.services:
            try:
                self._routes.find(name)
                ref = ref._replace(name=name)
            except NotServedError as error:
                try:
                    catalog.find(ref)  # It may be loading.
                except NotServedError:
                    raise error from None
        exchange.credential = credential = EasCredential(exchange.scope, exchange.headers)
        return self._routes.admit(exchange.context, ref, credential.proves)

    async def _body(self, exchange: Exchange) -> bytes:
        body = await exchange.body()
        if exchange.credential and exchange.credential.signed:
            await offload_if_large(len(body) * HASH_COST, exchange.credential.check_body, body)
        return body
