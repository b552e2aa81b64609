"""Finds the service that an EAS path calls: `<service>`, `<group>.<service>`, or one of the members of `<group>`."""

import contextlib
import functools
import random
from collections import Counter
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from gateway.dispatch.admission import TokenProof
from gateway.dispatch.context import RequestContext
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.services import Service, ServiceRef
from tritongate_core.errors import NotReadyError, NotServedError, UnauthenticatedError, quote

PREDICT = "/api/predict/"

Weights = Mapping[str, int]
"""The services behind a name, each with its share of the calls."""


def split_path(scope: Mapping[str, Any], route: str = PREDICT) -> tuple[str, str] | None:
    """The name that follows `route`, and the rest of the path, still escaped. None if the path lacks the route.

    The client's endpoint may add any prefix. The path is split before it is unescaped, since a name may hold a slash.
    """
    return _split(scope["raw_path"], route)


@functools.lru_cache(maxsize=64)
def called_service(raw_path: bytes) -> ServiceRef | None:
    """The name that a path of the predict route calls."""
    found = _split(raw_path, PREDICT)
    return ServiceRef(found[0]) if found else None


def _split(raw_path: bytes, route: str) -> tuple[str, str] | None:
    _, found, rest = raw_path.decode(errors="replace").partition(route)
    name, slash, suffix = rest.partition("/")
    return (unquote(name), slash + suffix) if found else None


class EasRoutes:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._services: Mapping[str, list[Service]] = {}
        self._routes: dict[str, Weights] = {}

    def find(self, name: str) -> Weights:
        """Raises NotServedError, or NotReadyError if the service is on its way."""
        catalog = self._dispatcher.catalog
        if catalog.services is not self._services:
            self._services, self._routes = catalog.services, _routes(catalog.services)
        if found := self._routes.get(name):
            return found
        if found is not None:
            raise NotReadyError(
                f"no healthy upstream: no member of group {quote(name)} takes its calls; "
                "in the YAML, give a group_weight above 0 to each member that does"
            )
        # A service that is still loading has not said which group it is in.
        with contextlib.suppress(NotServedError):
            catalog.find(ServiceRef(name.partition(".")[2] or name))
        return {catalog.find(ServiceRef(name)).name: 1}

    def admit(self, context: RequestContext, ref: ServiceRef, proof: TokenProof) -> Service:
        """As `Dispatcher.admit`. A call to a group goes to one of those members whose token the caller holds."""
        members = self.find(ref.name)
        if len(members) == 1 and ref.name in members:
            return self._dispatcher.admit(context, ref, proof)
        if len(members) > 1:
            context.choose_again = lambda same: self.admit(same, ref, proof)
        while len(members) > 1:
            (chosen,) = random.choices(list(members), list(members.values()))
            with contextlib.suppress(UnauthenticatedError):
                return self._dispatcher.admit(context, ref._replace(name=chosen), proof)
            members = {name: weight for name, weight in members.items() if name != chosen}
        (name,) = members
        return self._dispatcher.admit(context, ref._replace(name=name), proof)


def _routes(services: Mapping[str, list[Service]]) -> dict[str, Weights]:
    """A service keeps its own name, unless its own group has that name too, as is usual for a first member."""
    routes: dict[str, dict[str, int]] = {}
    sizes = Counter(newest.policy.group for newest, *_ in services.values())
    for name, (newest, *_) in services.items():
        if group := newest.policy.group:
            routes[f"{group}.{name}"] = {name: 1}
            members = routes.setdefault(group, {})
            weight = newest.policy.group_weight
            if weight or (weight is None and sizes[group] == 1):
                members[name] = weight or 1
    return {**routes, **{name: {name: 1} for name, (newest, *_) in services.items() if newest.policy.group != name}}
