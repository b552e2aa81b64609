"""Unary gRPC calls to one endpoint, with messages that are already serialized."""

import contextlib
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc

from tritongate.client import errors
from tritongate.client.transport import CONNECT_SECONDS, Credentials
from tritongate.client.urls import Url
from tritongate_core.compare.replies import RawReply
from tritongate_core.wire import causes, grpc_frames

_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # With gRPC's default back-off, calls would keep failing for up to two minutes after the server has recovered.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", int(CONNECT_SECONDS * 1000)),  # Despite its name, the connect timeout.
)
# The gRPC library reports its own connection failures as UNAVAILABLE too, and only the message tells them apart.
# Its wording varies, so the second pattern looks at all the text up to the first quote, where a name would start.
_NEVER_CONNECTED = re.compile(r"failed to connect to all addresses|errors resolving|DNS resolution failed", re.I)
_CONNECTION_LOST = re.compile(
    r"[^'\"]*(socket closed|connection (reset|closed|timed out)|broken pipe|stream removed|goaway|rst_stream|recvmsg"
    r"|sendmsg|cancelling all calls|keepalive|ping timeout|end of tcp stream|transport closed)",
    re.I,
)


class GrpcTransport:
    def __init__(self, url: Url, credentials: Credentials) -> None:
        self._address = url.address
        self._metadata = (("authorization", credentials.bearer()),) if credentials.token else ()
        name = f"dns:///{url.address}"  # Without the scheme, a host called `unix` would mean a Unix socket.
        if url.tls:
            credentials.tls_context()  # Checks the files. Given a bad one, gRPC says only that it cannot connect.
            files = (credentials.ca, credentials.private_key or credentials.certificate, credentials.certificate)
            pems = [Path(file).read_bytes() if file else None for file in files]
            self._channel = grpc.secure_channel(name, grpc.ssl_channel_credentials(*pems), _OPTIONS)
        else:
            self._channel = grpc.insecure_channel(name, _OPTIONS)

    def send(self, route: str, body: bytes | None, timeout: float) -> RawReply:
        try:
            reply, call = self._channel.unary_unary(route).with_call(body, timeout, self._metadata)
        except grpc.RpcError as error:
            return self._reply(error)
        return self._reply(call, reply)

    async def send_async(self, route: str, body: bytes | None, timeout: float) -> RawReply:
        """Uses the blocking channel's futures, because a grpc.aio channel would be tied to one event loop."""
        import asyncio

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_call: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop may have closed in the meantime.
                loop.call_soon_threadsafe(done.set)

        call = self._channel.unary_unary(route).future(body, timeout, self._metadata)
        call.add_done_callback(wake)
        try:
            await done.wait()
            return self._reply(call, call.result())
        except grpc.RpcError as error:
            return self._reply(error)
        finally:
            call.cancel()

    def _reply(self, call: Any, message: bytes = b"") -> RawReply:
        """The reply as it was before the gRPC library took it apart."""
        headers = dict([*(call.initial_metadata() or ()), *(call.trailing_metadata() or ())])
        code, text = call.code(), call.details() or ""
        if code is grpc.StatusCode.UNAVAILABLE and not causes.stated(headers):
            if _NEVER_CONNECTED.match(text):
                reason = re.sub(r".*(Failed to connect to remote host|last error: \w+): ", "", text)
                raise errors.UnreachableError(f"cannot connect to {self._address} ({reason})", retryable=True) from None
            if _CONNECTION_LOST.match(text):
                raise errors.UnreachableError(f"the connection to {self._address} broke ({text})", code.name) from None
        headers |= {"grpc-status": str(code.value[0]), "grpc-message": quote(text)}
        return RawReply(200, headers, len(message).to_bytes(grpc_frames.PREFIX_BYTES) + message)

    def close(self) -> None:
        self._channel.close()
