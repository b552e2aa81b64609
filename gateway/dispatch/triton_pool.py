"""The gRPC connections to Triton's replicas: discovery, load balancing, failover, and what Triton's errors mean."""

import asyncio
import random
import re
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import grpc
from grpc import StatusCode
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from gateway.dispatch import retries
from gateway.dispatch.context import TraceHeaders
from gateway.dispatch.services import TritonModel
from tritongate_core import errors
from tritongate_core.contract.parameters import STALE_STAMP_ERROR
from tritongate_core.errors import CallError, NotReadyError

_BULK_BYTES = 256 << 10
_QUERY_SECONDS = 5
_RESOLVE_SECONDS = 2
_MAX_MESSAGE_CHARS = 2000
_CHANNEL_OPTIONS: tuple[tuple[str, int | str], ...] = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # A framework's error text travels as metadata, and can quote a whole input.
    ("grpc.max_metadata_size", 16 << 20),
    ("grpc.absolute_max_metadata_size", 16 << 20),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Pings detect a host that vanished without closing its connections. Triton drops an idle connection that sends
    # pings, so `TritonPool.index` keeps each one in use.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
)

# Triton and gRPC tell these causes apart only by their text. A model's own error can quote any input, so each pattern
# is matched from the start of the text, and only under the status codes that Triton or gRPC use for it.
_PREFIX = r"(?:in ensemble '[^']*', |\[request id: [^]]*\] )*"
_QUEUE_FULL = re.compile(_PREFIX + "Exceeds maximum queue size")
_QUEUE_TIMEOUT = re.compile(_PREFIX + "Request timeout expired")
_NOT_SENT = re.compile(_PREFIX + "(?:Request for unknown model|Server is stopping|Server not ready|failed to connect)")
_BACKEND_DIED = re.compile(
    _PREFIX + r"(?:Failed to process the request\(s\) for model (?:instance )?'[^']*', message: )?"
    r"Stub process (?:'[^']*' )?is not healthy\.\Z"
)


class TritonChannel:
    """A channel to one address, or balanced by gRPC over several. A TLS certificate must be valid for `name`."""

    def __init__(self, addresses: list[str], name: str, credentials: Any) -> None:
        target = _target(addresses)
        options = _CHANNEL_OPTIONS + (() if name.startswith("unix:") else (("grpc.default_authority", name),))
        if credentials is None:
            self.channel = grpc.aio.insecure_channel(target, options)
        else:
            self.channel = grpc.aio.secure_channel(target, credentials, options)
        self.infer = self.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        self.stub = GRPCInferenceServiceStub(self.channel)


class _ReplicaSet:
    def __init__(self, names: Mapping[str, str], credentials: Any) -> None:
        """`names` maps each literal address to the HOST:PORT that resolved to it."""
        self.names = names
        self.in_flight = 0
        first = next(iter(names.values()))
        # Large calls have connections of their own, so that small ones do not queue behind their bytes.
        self.small, self.bulk = (TritonChannel(list(names), first, credentials) for _ in range(2))
        several = len(names) > 1
        self.direct = [TritonChannel([a], name, credentials) for a, name in names.items()] if several else [self.small]

    async def close(self) -> None:
        await asyncio.gather(*(connection.channel.close() for connection in {self.small, self.bulk, *self.direct}))


class TritonPool:
    """Must be used on one event loop."""

    def __init__(self, names: Sequence[str], credentials: Any = None) -> None:
        self.live_replicas = 1
        """How many replicas answered the last `index`."""
        self._addresses: dict[str, list[str]] = {name: [] for name in names}
        self._credentials = credentials
        self._current: _ReplicaSet | None = None
        self._retired: list[_ReplicaSet] = []
        self._resolve_at = 0.0

    async def infer(self, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders) -> bytes:
        """Send the call to any replica, and fail over to each of the others in turn."""
        replicas = self._current
        assert replicas is not None  # `index` set it, or the model would be unknown.
        connection = replicas.small if len(request) < _BULK_BYTES else replicas.bulk
        untried = None
        replicas.in_flight += 1
        try:
            while True:
                try:
                    response: bytes = await connection.infer(request, timeout=timeout, metadata=metadata or None)
                    return response
                except grpc.aio.AioRpcError as failure:
                    error = translate_error(failure.code(), failure.details() or "", native=model.native)
                if untried is None:  # gRPC does not say which replica it chose, so all are untried.
                    untried = random.sample(replicas.direct, len(replicas.direct)) if len(replicas.direct) > 1 else []
                if not untried or not retries.on_another_replica(model, error):
                    raise error
                connection = untried.pop()
        finally:
            replicas.in_flight -= 1

    async def index(self) -> list[tuple[TritonChannel, list[Any]]]:
        """Each replica that answers, with its models' names, versions and states. Raises if none answers."""
        replicas = await self._update_replicas()
        request = service_pb2.RepositoryIndexRequest()
        indexes = [_query(replica.stub.RepositoryIndex, request) for replica in replicas.direct]
        balanced = {replicas.small, replicas.bulk}.difference(replicas.direct)
        ping = service_pb2.ServerLiveRequest()
        keepalives = [_query(channel.stub.ServerLive, ping) for channel in balanced for _ in indexes]
        answers = await asyncio.gather(*indexes, *keepalives, return_exceptions=True)
        listings = [
            (replica, list(answer.models))
            for replica, answer in zip(replicas.direct, answers, strict=False)
            if not isinstance(answer, BaseException)
        ]
        if not listings:
            raise NotReadyError(str(answers[0]))
        self.live_replicas = len(listings)
        return listings

    async def config(self, replica: TritonChannel, model: str) -> Any:
        return (await _query(replica.stub.ModelConfig, service_pb2.ModelConfigRequest(name=model))).config

    async def _update_replicas(self) -> _ReplicaSet:
        now = asyncio.get_running_loop().time()
        if now >= self._resolve_at:
            self._resolve_at = now + _RESOLVE_SECONDS
            found = await asyncio.gather(*map(resolve, self._addresses), return_exceptions=True)
            # A name that fails to resolve keeps its old addresses, since the DNS server may be at fault.
            self._addresses |= {n: a for n, a in zip(self._addresses, found, strict=True) if isinstance(a, list)}
        names = {address: name for name, addresses in self._addresses.items() for address in addresses}
        if not names:
            raise NotReadyError(f"{', '.join(self._addresses)} has no address")
        if self._current is None or self._current.names != names:
            self._retired += filter(None, [self._current])
            self._current = _ReplicaSet(names, self._credentials)
        # Closing a channel would cancel its calls, so a retired set stays open until they have ended.
        for replicas in [replicas for replicas in self._retired if not replicas.in_flight]:
            self._retired.remove(replicas)
            await replicas.close()
        return self._current

    async def close(self) -> None:
        await asyncio.gather(*(replicas.close() for replicas in (*self._retired, self._current) if replicas))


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


def _target(addresses: list[str]) -> str:
    if addresses[0].startswith("unix:"):
        return addresses[0]
    if not any(address.startswith("[") for address in addresses):
        return "ipv4:" + ",".join(addresses)
    return "ipv6:" + ",".join(a if a.startswith("[") else "[::ffff:" + a.replace(":", "]:") for a in addresses)


async def _query(method: Any, request: Any) -> Any:
    try:
        return await method(request, timeout=_QUERY_SECONDS)
    except grpc.aio.AioRpcError as error:
        raise NotReadyError(error.details()) from None


def translate_error(code: StatusCode, details: str, *, native: bool) -> CallError:
    """`native` says that the model runs on one of Triton's C++ backends."""
    unavailable = code in (StatusCode.UNAVAILABLE, StatusCode.NOT_FOUND, StatusCode.CANCELLED)
    if code is StatusCode.DEADLINE_EXCEEDED or (unavailable and _QUEUE_TIMEOUT.match(details)):
        return errors.DeadlineExceededError("the model did not answer within the service's deadline")
    if unavailable and _QUEUE_FULL.match(details):
        return errors.QueueFullError("Triton's queue for this model is full; try again later")
    if unavailable or (code is StatusCode.INTERNAL and _BACKEND_DIED.match(details)):
        kind = errors.NotSentError if details == STALE_STAMP_ERROR or _NOT_SENT.match(details) else NotReadyError
        return kind("Triton or the model is not ready; try again later")
    text = details if len(details) <= _MAX_MESSAGE_CHARS else details[:_MAX_MESSAGE_CHARS] + "..."
    # The native backends report bad values as INTERNAL. EAS answers 400 whenever its processor raises.
    if code is StatusCode.INVALID_ARGUMENT or (code is StatusCode.INTERNAL and native):
        return errors.InvalidArgumentError(f"the model refused the request: {text}")
    return errors.InternalError(f"Triton failed the call ({code.name}): {text}")
