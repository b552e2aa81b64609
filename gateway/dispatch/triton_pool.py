"""Triton's replicas: discovery, load balancing and failover."""

import asyncio
import socket
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tritonclient.grpc import service_pb2

from gateway.dispatch import retries
from gateway.dispatch.context import TraceHeaders
from gateway.dispatch.replica import Replica
from gateway.dispatch.services import TritonModel
from tritongate_core.errors import NotReadyError, NotSentError, ProcessDiedError

_RESOLVE_SECONDS = 2
_AVOID_SECONDS = 3  # After a replica could not run a model, that model's calls prefer the others for this long.


@dataclass(eq=False)
class Route:
    """Keeps all of a request's calls on one replica, and sends none after one has failed there.

    A split request needs that so that one set of weights answers it, and so that it cannot crash several replicas.
    """

    trial: bool = False
    """Whether it is suspected of crashing the model. Its calls then go one by one, to a process known to be alive."""
    replica: Replica | None = None
    failed: bool = False
    crashed: bool = False
    """Whether the model's process, or Triton, died during the trial."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class TritonPool:
    """Must be used on one event loop."""

    def __init__(self, names: Sequence[str], credentials: Any = None) -> None:
        self.live_replicas = 1
        """How many replicas answered the last `index`."""
        self._addresses: dict[str, list[str]] = {name: [] for name in names}
        self._credentials = credentials
        self._replicas: dict[str, Replica] = {}
        self._answering: list[Replica] = []
        self._silent: list[Replica] = []
        self._retired: list[Replica] = []
        self._turns: Counter[str] = Counter()
        self._resolve_at = 0.0

    async def infer(
        self, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders, route: Route | None = None
    ) -> bytes:
        """Send the call to the next replica, or to the first after it that has the model."""
        if route:
            return await self._infer_on_route(model, request, timeout, metadata, route)
        replicas = self._in_order(model)
        while True:
            replica = replicas.pop(0)
            try:
                return await replica.infer(model, request, timeout, metadata)
            except NotReadyError as error:
                _avoid(replica, model)
                if not replicas or not retries.on_another_replica(error):
                    raise

    def _in_order(self, model: TritonModel) -> list[Replica]:
        """Round robin, but those that just failed this model come later, and those that do not answer come last."""
        answering = self._answering
        if len(answering) > 1:
            self._turns[model.name] = turn = (self._turns[model.name] + 1) % len(answering)
            answering, now = answering[turn:] + answering[:turn], time.monotonic()
            answering.sort(key=lambda replica: replica.avoided.get(model.name, 0) > now)
        return answering + self._silent

    async def _infer_on_route(
        self, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders, route: Route
    ) -> bytes:
        if not model.built_by_us:  # It has no stamp, but new weights normally come as a new version.
            request += service_pb2.ModelInferRequest(model_version=str(model.manifest.version)).SerializeToString()
        async with route.lock:
            if route.failed:
                raise NotSentError
            route.replica = replica = route.replica or await self._choose(model, request, timeout, route)
            call = _infer_pinned(replica, model, request, timeout, metadata, route)
            if route.trial:
                return await call
        return await call

    async def _choose(self, model: TritonModel, request: bytes, timeout: float, route: Route) -> Replica:
        replicas = self._in_order(model)
        while True:
            replica = replicas.pop(0)
            try:
                await replica.require_same_build(model)
                if route.trial and model.runs_our_backend:
                    await replica.require_live_processes(model, request, timeout)
                return replica
            except NotReadyError:
                _avoid(replica, model)
                if not replicas:
                    route.failed = True
                    raise

    async def index(self) -> list[tuple[Replica, list[Any]]]:
        """Each replica that answers, with its models' names, versions and states. Raises if none answers."""
        replicas = await self._update_replicas()
        answers = await asyncio.gather(*(replica.index() for replica in replicas), return_exceptions=True)
        listings = [(one, answer) for one, answer in zip(replicas, answers, strict=True) if isinstance(answer, list)]
        self._answering = [replica for replica, _ in listings]
        self._silent = [replica for replica in replicas if replica not in self._answering]
        # Closing a channel would cancel its calls, so a replica that is no longer listed stays open until they end.
        for replica in [replica for replica in self._retired if not replica.in_flight]:
            self._retired.remove(replica)
            await replica.close()
        if not listings:
            raise NotReadyError(str(answers[0]))
        self.live_replicas = len(listings)
        return listings

    async def config(self, replica: Replica, model: str) -> Any:
        return await replica.config(model)

    async def _update_replicas(self) -> list[Replica]:
        now = asyncio.get_running_loop().time()
        if now >= self._resolve_at:
            self._resolve_at = now + _RESOLVE_SECONDS
            found = await asyncio.gather(*map(resolve, self._addresses), return_exceptions=True)
            # A name that fails to resolve keeps its old addresses, since the DNS server may be at fault.
            self._addresses |= {n: a for n, a in zip(self._addresses, found, strict=True) if isinstance(a, list)}
        names = {address: name for name, addresses in self._addresses.items() for address in addresses}
        if not names:
            raise NotReadyError(f"{', '.join(self._addresses)} has no address")
        known = self._replicas
        self._retired += [replica for address, replica in known.items() if address not in names]
        self._replicas = {one: known.get(one) or Replica(one, name, self._credentials) for one, name in names.items()}
        return list(self._replicas.values())

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in (*self._retired, *self._replicas.values())))


async def _infer_pinned(
    replica: Replica, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders, route: Route
) -> bytes:
    try:
        response = await replica.infer(model, request, timeout, metadata)
        if model.native and not model.manifest.stateful:  # It ignores the stamp. A stateful call is never split.
            await replica.require_same_build(model)
        return response
    except NotReadyError as error:
        route.failed = True
        _avoid(replica, model)
        if route.trial and isinstance(error, ProcessDiedError):
            route.crashed = model.runs_our_backend  # Otherwise it may have been dead already.
        elif route.trial and retries.may_have_crashed_model(error):
            route.crashed = not await replica.is_live()
        raise


def _avoid(replica: Replica, model: TritonModel) -> None:
    replica.avoided[model.name] = time.monotonic() + _AVOID_SECONDS


async def resolve(name: str) -> list[str]:
    """The literal addresses of HOST:PORT. Raises OSError. gRPC's own resolver would not see a replica being added."""
    if name.startswith("unix:"):
        return [name]
    host, _, port = name.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError("not a host name") from None
    # A host with addresses of both families is one replica.
    ipv4 = {f"{address[0]}:{port}" for family, *_, address in found if family == socket.AF_INET}
    return sorted(ipv4 or {f"[{address[0]}]:{port}" for *_, address in found})
