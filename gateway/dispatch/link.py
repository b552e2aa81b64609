"""The gRPC link to Triton."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.errors import BadRequestError, CallError, DeadlineError, QueueFullError, ServerError, UnavailableError

_OPTIONS = (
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
)
_INFER = "/inference.GRPCInferenceService/ModelInfer"
_BULK_BYTES = 256 << 10
_QUERY_SECONDS = 5
_LONGEST_MESSAGE = 2000


class Link:
    """Calls Triton, and turns its statuses into our errors. Must be made on the loop that uses it."""

    def __init__(self, addresses: Sequence[str]) -> None:
        self.replicas = len(addresses)
        target = _target(addresses)
        # Large calls have a connection of their own, so that small ones do not queue behind their bytes.
        self._channels = [grpc.aio.insecure_channel(target, _OPTIONS) for _ in range(2)]
        self._infer, self._infer_bulk = (channel.unary_unary(_INFER) for channel in self._channels)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channels[0])

    async def infer(self, request: bytes, timeout: float, *, native: bool) -> bytes:
        """`native` says that the model runs on one of Triton's C++ backends."""
        method = self._infer if len(request) < _BULK_BYTES else self._infer_bulk
        try:
            response: bytes = await method(request, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            raise translate(error.code(), error.details() or "", native=native) from None
        return response

    async def index(self) -> Sequence[Any]:
        """Every model that Triton knows, with its version and state."""
        response = await self._query(self._stub.RepositoryIndex, service_pb2.RepositoryIndexRequest())
        return list(response.models)

    async def config(self, model: str) -> Any:
        return (await self._query(self._stub.ModelConfig, service_pb2.ModelConfigRequest(name=model))).config

    async def _query(self, method: Any, request: Any) -> Any:
        try:
            return await method(request, timeout=_QUERY_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(error.details()) from None

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))


def translate(code: grpc.StatusCode, details: str, *, native: bool) -> CallError:
    text = details if len(details) <= _LONGEST_MESSAGE else details[:_LONGEST_MESSAGE] + "..."
    if code is grpc.StatusCode.INVALID_ARGUMENT:
        return BadRequestError(f"the model refused the request: {text}")
    if code is grpc.StatusCode.DEADLINE_EXCEEDED or "Request timeout expired" in details:
        return DeadlineError("the model did not answer within the service's deadline")
    if "Exceeds maximum queue size" in details:
        return QueueFullError("Triton's queue for this model is full; try again later")
    gone = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.CANCELLED)
    if code in gone or "is not healthy" in details:
        return UnavailableError("Triton or the model is not ready; try again later")
    if code is grpc.StatusCode.INTERNAL and native:
        # The native backends report bad values as INTERNAL. EAS answers 400 whenever its processor raises.
        return BadRequestError(f"the model refused the request: {text}")
    return ServerError(f"Triton failed the call ({code.name}): {text}")


def _target(addresses: Sequence[str]) -> str:
    if len(addresses) == 1:
        return addresses[0] if addresses[0].startswith("unix:") else f"dns:///{addresses[0]}"
    return "ipv4:" + ",".join(addresses)
