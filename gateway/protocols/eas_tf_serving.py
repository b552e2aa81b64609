"""TensorFlow Serving hosted on EAS: its REST API below `/api/predict/<service>`, with EAS's tokens and signatures."""

from gateway.dispatch.catalog import Catalog
from gateway.dispatch.services import ServiceRef
from gateway.protocols.call import Call, Weights
from gateway.protocols.eas_auth import EasCredential
from gateway.protocols.eas_routes import EasRoutes, names_of, split_path
from gateway.protocols.exchange import Exchange
from gateway.protocols.tf_serving_rest import ROUTE, TfServingRestHandler, parse_route
from tritongate_core.errors import NotServedError


def is_hosted(exchange: Exchange) -> bool:
    return ROUTE in exchange.scope["path"] and _split(exchange)[1].startswith(ROUTE)


def _split(exchange: Exchange) -> tuple[str, str]:
    return split_path(exchange.scope["raw_path"]) or ("", "")


class HostedTfServingHandler(TfServingRestHandler):
    """The model's name was private to its container, and a service and its canary usually share it.

    So the service decides. A container that held several models becomes the services `<service>/<model>`.
    """

    def __init__(self, catalog: Catalog, *, cors: bool) -> None:
        super().__init__(catalog, cors=cors)
        self._routes = EasRoutes(catalog)

    def _identify_route(self, call: Call) -> None:
        scope = call.exchange.scope
        service, path = _split(call.exchange)
        call.names, call.signature = names_of(service), EasCredential(scope, call.exchange.headers)
        model, action = parse_route(scope["method"], path)
        call.set_target(model._replace(name=f"{service}/{model.name}"), action, runs_model=action.startswith(":"))
        call.names = (f"{service}/{model.name}", *names_of(service))

    def members(self, call: Call, ref: ServiceRef) -> Weights:
        if ref.name in self._catalog.services:
            return {ref.name: 1}
        try:
            return self._routes.find(_split(call.exchange)[0])
        except NotServedError as error:
            try:
                return super().members(call, ref)  # It may be loading.
            except NotServedError:
                raise error from None
