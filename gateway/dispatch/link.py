"""The gRPC link to Triton."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import grpc
from tritonclient.grpc import service_pb2

from gateway.dispatch.model import TritonModel
from gateway.dispatch.replicas import Connection, Replicas, look_up
from gateway.dispatch.waiting import Metadata
from tritongate_core.errors import (
    CallError,
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    NotReadyError,
    NotSentError,
    QueueFullError,
)

_BULK_BYTES = 256 << 10
_QUERY_SECONDS = 5
_LOOK_UP_SECONDS = 2
_LONGEST_MESSAGE = 2000
_NOT_SENT = (
    "Request for unknown model",
    "Server is stopping",
    "Server not ready",
    "failed to connect",
    "been replaced",
)


class Listing(NamedTuple):
    """What one replica holds: every model that it knows, with its version and state."""

    replica: Connection
    models: Sequence[Any]


class Link:
    """Calls Triton, and turns its statuses into our errors. Must be used on one loop."""

    def __init__(self, names: Sequence[str], credentials: Any = None) -> None:
        self.replicas = 1
        """How many answered the last time that they were asked for their index."""
        self._addresses: dict[str, list[str]] = {name: [] for name in names}
        self._credentials = credentials
        self._current: Replicas | None = None
        self._retired: list[Replicas] = []
        self._look_up_at = 0.0

    async def infer(self, model: TritonModel, request: bytes, timeout: float, metadata: Metadata) -> bytes:
        """A call that finds its replica gone, or without the model, goes to each of the others in turn."""
        replicas = self._current
        assert replicas is not None  # Or no model would be known.
        connection = replicas.small if len(request) < _BULK_BYTES else replicas.bulk
        untried = None
        replicas.calls += 1
        try:
            while True:
                try:
                    response: bytes = await connection.infer(request, timeout=timeout, metadata=metadata or None)
                    return response
                except grpc.aio.AioRpcError as failure:
                    error = translate(failure.code(), failure.details() or "", native=model.native)
                if untried is None:  # gRPC does not say which one it chose.
                    untried = random.sample(replicas.each, len(replicas.each)) if len(replicas.each) > 1 else []
                if not untried or not may_repeat(model, error):
                    raise error
                connection = untried.pop()
        finally:
            replicas.calls -= 1

    async def index(self) -> list[Listing]:
        """One for each replica that answers. Raises if none does."""
        replicas = await self._find_replicas()
        ask = service_pb2.RepositoryIndexRequest()
        indexes = [_query(replica.stub.RepositoryIndex, ask) for replica in replicas.each]
        balanced = {replicas.small, replicas.bulk}.difference(replicas.each)
        touches = [_query(one.stub.ServerLive, service_pb2.ServerLiveRequest()) for one in balanced for _ in indexes]
        answers = await asyncio.gather(*indexes, *touches, return_exceptions=True)
        listings = [
            Listing(replica, list(answer.models))
            for replica, answer in zip(replicas.each, answers, strict=False)
            if not isinstance(answer, BaseException)
        ]
        if not listings:
            raise NotReadyError(str(answers[0]))
        self.replicas = len(listings)
        return listings

    async def config(self, replica: Connection, model: str) -> Any:
        return (await _query(replica.stub.ModelConfig, service_pb2.ModelConfigRequest(name=model))).config

    async def _find_replicas(self) -> Replicas:
        now = asyncio.get_running_loop().time()
        if now >= self._look_up_at:
            self._look_up_at = now + _LOOK_UP_SECONDS
            found = await asyncio.gather(*map(look_up, self._addresses), return_exceptions=True)
            # A name that fails keeps the addresses that it had: the fault may be the name server's.
            self._addresses |= {n: a for n, a in zip(self._addresses, found, strict=True) if isinstance(a, list)}
        names = {address: name for name, addresses in self._addresses.items() for address in addresses}
        if not names:
            raise NotReadyError(f"{', '.join(self._addresses)} has no address")
        if self._current is None or self._current.names != names:
            self._retired += filter(None, [self._current])
            self._current = Replicas(names, self._credentials)
        for replicas in [replicas for replicas in self._retired if not replicas.calls]:
            self._retired.remove(replicas)
            await replicas.close()
        return self._current

    async def close(self) -> None:
        await asyncio.gather(*(replicas.close() for replicas in (*self._retired, self._current) if replicas))


async def _query(method: Any, request: Any) -> Any:
    try:
        return await method(request, timeout=_QUERY_SECONDS)
    except grpc.aio.AioRpcError as error:
        raise NotReadyError(error.details()) from None


def may_repeat(model: TritonModel, error: CallError) -> bool:
    """A graph that changes its own state must never get a call twice."""
    return isinstance(error, NotSentError if model.manifest.stateful else NotReadyError)


def translate(code: grpc.StatusCode, details: str, *, native: bool) -> CallError:
    """`native` says that the model runs on one of Triton's C++ backends."""
    text = details if len(details) <= _LONGEST_MESSAGE else details[:_LONGEST_MESSAGE] + "..."
    if code is grpc.StatusCode.INVALID_ARGUMENT:
        return InvalidArgumentError(f"the model refused the request: {text}")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED or "Request timeout expired" in details:
        return DeadlineExceededError("the model did not answer within the service's deadline")
    if "Exceeds maximum queue size" in details:
        return QueueFullError("Triton's queue for this model is full; try again later")
    gone = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.CANCELLED)
    if code in gone or "is not healthy" in details:
        kind = NotSentError if any(sign in details for sign in _NOT_SENT) else NotReadyError
        return kind("Triton or the model is not ready; try again later")
    if code is grpc.StatusCode.INTERNAL and native:
        # The native backends report bad values as INTERNAL. EAS answers 400 whenever its processor raises.
        return InvalidArgumentError(f"the model refused the request: {text}")
    return InternalError(f"Triton failed the call ({code.name}): {text}")
