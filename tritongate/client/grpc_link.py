"""Unary gRPC calls to one endpoint, on bytes."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

import grpc

from tritongate.client import errors
from tritongate.client.link import CONNECT_SECONDS, Credentials, File
from tritongate.client.urls import Url

_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # With gRPC's own back-off, of up to two minutes, a server that is back would go on being refused.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", int(CONNECT_SECONDS * 1000)),  # Despite its name, the time to connect.
)
_KINDS: dict[str, type[errors.ClientError]] = {
    "INVALID_ARGUMENT": errors.BadRequestError,
    "FAILED_PRECONDITION": errors.BadRequestError,
    "OUT_OF_RANGE": errors.BadRequestError,
    "UNAUTHENTICATED": errors.UnauthorizedError,
    "PERMISSION_DENIED": errors.UnauthorizedError,
    "NOT_FOUND": errors.NotFoundError,
    "DEADLINE_EXCEEDED": errors.DeadlineError,
    "RESOURCE_EXHAUSTED": errors.BadRequestError,  # Too large.
    "UNAVAILABLE": errors.UnavailableError,
}
# One code has several meanings, which only the text tells apart.
_NEVER_CONNECTED = re.compile(r"failed to connect to all addresses|errors resolving|DNS resolution failed", re.I)
_CONNECTION_LOST = re.compile(
    r"socket closed|connection (reset|closed|timed out)|broken pipe|stream removed|goaway|rst_stream|recvmsg|sendmsg"
    r"|cancelling all calls|keepalive|ping timeout|end of tcp stream|transport closed",
    re.I,
)


class GrpcLink:
    def __init__(self, url: Url, credentials: Credentials) -> None:
        token = credentials.token
        if not (token.isascii() and token.isprintable()):
            raise ValueError("gRPC can carry only a token of printable ASCII characters")
        self._address = url.address
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        name = f"dns:///{url.address}"  # Else a host called `unix` would name a socket.
        if url.tls:
            credentials.tls_context()  # Of a bad file, gRPC says only that it cannot connect.
            files = (credentials.ca, credentials.private_key or credentials.certificate, credentials.certificate)
            self._channel = grpc.secure_channel(name, grpc.ssl_channel_credentials(*map(_read, files)), _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(name, _OPTIONS)

    def send(self, route: str, body: bytes | None, timeout: float) -> bytes:
        try:
            reply: bytes = self._channel.unary_unary(route)(body, timeout, self._metadata)
        except grpc.RpcError as error:
            raise self._translate(error) from None
        return reply

    async def send_async(self, route: str, body: bytes | None, timeout: float) -> bytes:
        """Unlike a grpc.aio channel, this one belongs to no event loop."""
        import asyncio

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_call: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed since.
                loop.call_soon_threadsafe(done.set)

        call = self._channel.unary_unary(route).future(body, timeout, self._metadata)
        call.add_done_callback(wake)
        try:
            await done.wait()
            reply: bytes = call.result()
        except grpc.RpcError as error:
            raise self._translate(error) from None
        finally:
            call.cancel()
        return reply

    def _translate(self, error: Any) -> errors.ClientError:
        code, text = error.code().name, error.details() or f"{self._address} gave no reason"
        if code == "UNAVAILABLE" and _NEVER_CONNECTED.search(text):
            cause = re.sub(r".*(Failed to connect to remote host|last error: \w+): ", "", text)
            return errors.UnreachableError(f"cannot connect to {self._address} ({cause})", retryable=True)
        if code == "UNAVAILABLE" and _CONNECTION_LOST.search(text):
            return errors.UnreachableError(f"the connection to {self._address} broke ({text})", code)
        if code in ("UNAVAILABLE", "RESOURCE_EXHAUSTED") and errors.tells_of_overload(text):
            return errors.OverloadedError(text, code, retryable=True)
        not_run = code == "UNAVAILABLE" and not errors.proxy_lost_it(text)
        return _KINDS.get(code, errors.ServerError)(text, code, retryable=not_run)

    def close(self) -> None:
        self._channel.close()


def _read(path: File | None) -> bytes | None:
    return Path(path).read_bytes() if path else None
