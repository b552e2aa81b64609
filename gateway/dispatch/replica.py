"""One Triton: the gRPC connections to it, and the calls and queries that go over them."""

import asyncio
import contextlib
from typing import Any

import grpc
from tritonclient.grpc import service_pb2
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from gateway.dispatch.context import TraceHeaders
from gateway.dispatch.lost_calls import LostCallDetector
from gateway.dispatch.services import TritonModel, read_stamp
from gateway.dispatch.triton_errors import is_refused_by_config, translate_error
from tritongate_core.contract.parameters import STAMP
from tritongate_core.errors import NotReadyError, NotSentError, StaleStampError
from tritongate_core.wire.triton import MODEL_INFER

_IndexEntry = service_pb2.RepositoryIndexResponse.ModelIndex
_BULK_BYTES = 256 << 10
_MIN_MESSAGE_LIMIT, _FRAMING_BYTES = 16 << 20, 1 << 20  # Configs and listings use the same channel.
_QUERY_SECONDS = 5
_CHANNEL_OPTIONS: tuple[tuple[str, int | str], ...] = (
    ("grpc.max_send_message_length", -1),
    # A framework's error text travels as metadata, and can quote a whole input.
    ("grpc.max_metadata_size", 16 << 20),
    ("grpc.absolute_max_metadata_size", 16 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Pings detect a host that vanished without closing its connections. Triton drops an idle connection that sends
    # pings, so `Replica.index` keeps each one in use.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
)


class Replica:
    def __init__(self, address: str, name: str, credentials: Any, max_reply_bytes: int) -> None:
        """`address` is a literal one. A TLS certificate must be valid for `name`, which resolved to it."""
        self.in_flight = 0
        self.avoided: dict[str, float] = {}
        """By model name, until when the pool prefers other replicas."""
        # Large calls have a connection of their own, so that small ones do not queue behind their bytes.
        self._channels = [_open_channel(address, name, credentials, max_reply_bytes) for _ in range(2)]
        self._small, self._bulk = (channel.unary_unary(MODEL_INFER) for channel in self._channels)
        self._stub, self._bulk_stub = map(GRPCInferenceServiceStub, self._channels)
        self._ready: set[str] = set()
        self._lost_calls = LostCallDetector(self._send)

    async def infer(self, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders) -> bytes:
        self.in_flight += 1
        try:
            return await self._lost_calls.guard(model, self._send(model, request, timeout, metadata))
        finally:
            self.in_flight -= 1

    async def _send(self, model: TritonModel, request: bytes, timeout: float, metadata: TraceHeaders = ()) -> bytes:
        send = self._small if len(request) < _BULK_BYTES else self._bulk
        try:
            response: bytes = await send(request, timeout=timeout, metadata=metadata or None)
            return response
        except grpc.aio.AioRpcError as failure:
            code, details = failure.code(), failure.details() or ""
        except grpc.aio.UsageError:  # A split request may outlast its replica's place in the pool.
            raise NotSentError from None
        if model.built_by_us and is_refused_by_config(code, details):
            await self.require_same_build(model)
        raise translate_error(code, details, native=model.native)

    async def index(self) -> list[Any]:
        """Its models' names, versions and states."""
        listing, _ = await asyncio.gather(
            _query(self._stub.RepositoryIndex, service_pb2.RepositoryIndexRequest()), _is_live(self._bulk_stub)
        )
        entries = list(listing.models)
        # The index leaves out a loaded model whose folder is gone. That happens when a build replaces a version under a
        # Triton that loads only at its start. The statistics list every loaded model.
        listed = {entry.name for entry in entries}
        if not self._ready <= listed or not all(entry.state for entry in entries):
            with contextlib.suppress(NotReadyError):
                unlisted = [model for model in await self._statistics("") if model.name not in listed]
                entries += [_IndexEntry(name=one.name, version=one.version, state="READY") for one in unlisted]
        self._ready = {entry.name for entry in entries if entry.state == "READY"}
        return entries

    async def count_calls(self, model: str) -> int:
        """How many calls the model has answered here, for any client."""
        return sum(version.inference_count for version in await self._statistics(model))

    async def _statistics(self, model: str) -> Any:
        return (await _query(self._stub.ModelStatistics, service_pb2.ModelStatisticsRequest(name=model))).model_stats

    async def config(self, model: str) -> Any:
        return (await _query(self._stub.ModelConfig, service_pb2.ModelConfigRequest(name=model))).config

    async def is_live(self) -> bool:
        return await _is_live(self._stub)

    async def require_same_build(self, model: TritonModel) -> None:
        """The stamp check that our backends make, for when it is needed before a call, or on a native backend."""
        try:
            same = read_stamp(await self.config(model.name)) == model.stamp
        except NotReadyError:
            same = False
        if not same:
            raise NotSentError

    async def require_live_processes(self, model: TritonModel, request: bytes, timeout: float) -> None:
        """For a model that checks stamps. Only a live process can refuse a wrong one, and doing so runs nothing."""
        probe = (
            request + service_pb2.ModelInferRequest(parameters={STAMP: {"string_param": "probe"}}).SerializeToString()
        )
        # Triton picks the instance, normally the one that has been idle the longest.
        for _ in range(2 * model.instances - 1):
            try:
                await self._send(model, probe, timeout)
            except NotReadyError as error:
                if not isinstance(error, StaleStampError):
                    raise NotSentError from None

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))


def _open_channel(address: str, name: str, credentials: Any, max_reply_bytes: int) -> Any:
    """gRPC refuses a longer reply by its length prefix, before it has read the rest."""
    limit = min(max(max_reply_bytes + _FRAMING_BYTES, _MIN_MESSAGE_LIMIT), 2**31 - 1)
    target, options = address, (*_CHANNEL_OPTIONS, ("grpc.max_receive_message_length", limit))
    if not address.startswith("unix:"):
        target = f"{'ipv6' if address.startswith('[') else 'ipv4'}:{address}"
        options += (("grpc.default_authority", name),)
    if credentials is None:
        return grpc.aio.insecure_channel(target, options)
    return grpc.aio.secure_channel(target, credentials, options)


async def _is_live(stub: Any) -> bool:
    try:
        await _query(stub.ServerLive, service_pb2.ServerLiveRequest())
    except NotReadyError:
        return False
    return True


async def _query(method: Any, request: Any) -> Any:
    try:
        return await method(request, timeout=_QUERY_SECONDS)
    except grpc.aio.AioRpcError as error:
        raise NotReadyError(error.details()) from None
    except grpc.aio.UsageError:
        raise NotReadyError from None
