"""Finds the service that an EAS path calls: `<service>`, `<group>.<service>`, or one of the members of `<group>`."""

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping
from urllib.parse import unquote

from gateway.dispatch.catalog import Catalog
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols.call import Weights
from tritongate_core.errors import NotReadyError, NotServedError, quote

PREDICT = "/api/predict/"


@functools.lru_cache(maxsize=64)
def split_path(raw_path: bytes, route: str = PREDICT) -> tuple[str, str] | None:
    """The name that follows `route`, and the rest of the path, still escaped. None if the path lacks the route.

    The client's endpoint may add any prefix. The path is split before it is unescaped, since a name may hold a slash.
    """
    _, found, rest = raw_path.decode(errors="replace").partition(route)
    name, slash, suffix = rest.partition("/")
    return (unquote(name), slash + suffix) if found else None


def names_of(called: str) -> tuple[str, ...]:
    """On EAS, `<group>.<service>` calls the service."""
    return (called, called.rpartition(".")[2]) if "." in called else (called,)


class EasRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._services: Mapping[str, list[Service]] = {}
        self._routes: dict[str, Weights] = {}

    def find(self, name: str) -> Weights:
        """Raises NotServedError, or NotReadyError if the service is on its way."""
        catalog = self._catalog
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
