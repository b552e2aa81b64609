"""Triton's replicas: discovery, load balancing and failover."""

import asyncio
import itertools
import socket
import time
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
class ReplicaPin:
    """Keeps all of a request's calls on one replica, and sends none after one has failed there.

    A split request needs that so that one set of weights answers it, and so that it cannot crash several replicas.
    """

    trial: bool = False
    """Whether it is suspected of crashing the model. Its calls then go one by one, to a process known to be alive."""
    replica: Replica | None = None
    answered: bool = False
    failed: bool = False
    crashed: bool = False
    """Whether the model's process, or Triton, died during the trial."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class TritonPool:
    """Must be used on one event loop."""

    def __init__(self, names: Sequence[str], credentials: Any = None, max_reply_bytes: int = 1 << 30) -> None:
        self.live_replicas = 1
        """How many replicas answered the last `index`."""
        self.max_reply_bytes = max_reply_bytes
        self._addresses: dict[str, list[str]] = {name: [] for name in names}
        self._credentials = credentials
        self._replicas: dict[str, Replica] = {}
        """By address, in the addresses' order."""
        self._ready: dict[Replica, set[str]] = {}
        """The ready models of each replica that answered the last `index`."""
        self._retired: list[Replica] = []
        self._turns = itertools.count(1)
        self._last_turn: dict[tuple[Replica, str], int] = {}
        """By replica and service."""
        self._state_holders: dict[str, Replica] = {}
        """By stateful model, until the next `index`."""
        self._resolve_at = 0.0

    async def infer(
        self, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders, pin: ReplicaPin | None = None
    ) -> bytes:
        """Send the call to the replica whose turn it is, or to the first after it that has the model."""
        if pin:
            return await self._infer_pinned(model, request, timeout, metadata, pin)
        replicas = await self._candidates(model)
        while True:
            replica = replicas.pop(0)
            try:
                return await replica.infer(model, request, timeout, metadata)
            except NotReadyError as error:
                _avoid(replica, model)
                if not replicas or not retries.on_another_replica(error):
                    raise

    async def _candidates(self, model: TritonModel) -> list[Replica]:
        """The replicas in the order in which to try them. Turns go by service, so that they span its versions."""
        replicas, service = list(self._replicas.values()), model.manifest.service
        if len(replicas) == 1:
            return replicas
        if model.manifest.stateful:
            return [self._state_holders.get(model.name) or await self._find_state_holder(model)]
        now = time.monotonic()
        replicas.sort(
            key=lambda replica: (
                replica not in self._ready,
                replica.avoided.get(model.name, 0) > now,
                model.name not in self._ready.get(replica, ()),
                self._last_turn.get((replica, service), 0),
            )
        )
        self._last_turn[replicas[0], service] = next(self._turns)
        return replicas

    async def _find_state_holder(self, model: TritonModel) -> Replica:
        """The replica that has run the most of this model's calls, or else the first by address.

        Every worker of every gateway finds the same one, and a replica that is added or restarted does not take over.
        """
        holders = [replica for replica in self._replicas.values() if model.name in self._ready.get(replica, ())]
        if not holders:
            raise NotSentError
        try:
            calls = await asyncio.gather(*(replica.count_calls(model.name) for replica in holders))
        except NotReadyError:  # The replica that does not answer may be the one.
            raise NotSentError from None
        return self._state_holders.setdefault(model.name, holders[calls.index(max(calls))])

    async def _infer_pinned(
        self, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders, pin: ReplicaPin
    ) -> bytes:
        if not model.built_by_us:  # It has no stamp, but new weights normally come as a new version.
            request += service_pb2.ModelInferRequest(model_version=str(model.manifest.version)).SerializeToString()
        async with pin.lock:
            if pin.failed:
                raise NotSentError
            pin.replica = replica = pin.replica or await self._choose(model, request, timeout, pin)
            call = _infer_on(replica, model, request, timeout, metadata, pin)
            if pin.trial:
                return await call
        return await call

    async def _choose(self, model: TritonModel, request: bytes, timeout: float, pin: ReplicaPin) -> Replica:
        for replica in await self._candidates(model):
            try:
                await replica.require_same_build(model)
                if pin.trial and model.runs_our_backend:
                    await replica.require_live_processes(model, request, timeout)
                return replica
            except NotSentError:
                _avoid(replica, model)
        pin.failed = True
        raise NotSentError

    async def index(self) -> list[tuple[Replica, list[Any]]]:
        """Each replica that answers, with its models' names, versions and states. Raises if none answers."""
        replicas = await self._update_replicas()
        answers = await asyncio.gather(*(replica.index() for replica in replicas), return_exceptions=True)
        listings = [(one, answer) for one, answer in zip(replicas, answers, strict=True) if isinstance(answer, list)]
        self._ready = {one: {entry.name for entry in listing if entry.state == "READY"} for one, listing in listings}
        self._state_holders = {}
        # Closing a channel would cancel its calls, so a replica that is no longer listed stays open until they end.
        for replica in [replica for replica in self._retired if not replica.in_flight]:
            self._retired.remove(replica)
            self._last_turn = {key: turn for key, turn in self._last_turn.items() if key[0] is not replica}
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
        self._replicas = {
            address: known.get(address) or Replica(address, name, self._credentials, self.max_reply_bytes)
            for address, name in sorted(names.items())
        }
        return list(self._replicas.values())

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in (*self._retired, *self._replicas.values())))


async def _infer_on(
    replica: Replica, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders, pin: ReplicaPin
) -> bytes:
    try:
        response = await replica.infer(model, request, timeout, metadata)
        pin.answered = True
        if model.native and model.repeatable:  # A native backend ignores the stamp.
            await replica.require_same_build(model)
        return response
    except NotReadyError as error:
        pin.failed = True
        _avoid(replica, model)
        if pin.trial and isinstance(error, ProcessDiedError):
            pin.crashed = model.runs_our_backend  # Otherwise it may have been dead already.
        elif pin.trial and retries.may_have_crashed_model(error):
            pin.crashed = not await replica.is_live()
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
