"""One HTTP request and its reply, as a protocol handler sees them."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from gateway.dispatch.admission import matches_token
from gateway.dispatch.budget import Budget
from gateway.dispatch.context import LARGE_BYTES, RequestContext, TraceHeaders
from gateway.dispatch.dispatcher import Dispatcher
from gateway.protocols.eas_auth import EasCredential
from tritongate_core.errors import AbandonedError, CallError, TooLargeError

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]
_P = ParamSpec("_P")
_R = TypeVar("_R")

TEXT = b"text/plain; charset=utf-8"
JSON = b"application/json"
BINARY = b"application/octet-stream"

JSON_EXPANSION = 8
"""Parsing JSON costs about as much memory and time as a binary body of this many times its size."""
SLOW_READER_SECONDS = 30
"""How long a client may take to read each piece of a large reply."""
_DEFAULT_DEADLINE_SECONDS = 60  # Applies until the request is bound to a service, which has its own deadline.
_DISCARD_SECONDS = 10
_TRACEPARENT = re.compile(rb"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[ -~]{1,512}")


class Reply(NamedTuple):
    status: int
    content_type: bytes
    body: bytes
    trailers: Sequence[tuple[bytes, bytes]] = ()


class ProtocolHandler(abc.ABC):
    """One protocol on one transport."""

    name: str

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    @abc.abstractmethod
    async def handle(self, exchange: Exchange) -> Reply:
        """Raises CallError."""

    @abc.abstractmethod
    def error_reply(self, exchange: Exchange, error: CallError) -> Reply: ...


class Exchange:
    def __init__(self, scope: Mapping[str, Any], receive: Receive, now: float, body_limit: int, budget: Budget) -> None:
        self.scope = scope
        self.arrived = time.perf_counter()  # The loop's own clock counts whole milliseconds.
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        trace = _trace_headers(self.headers) if b"traceparent" in self.headers else ()
        deadline = now + _DEFAULT_DEADLINE_SECONDS
        self.context = RequestContext(now, deadline, trace, budget, partial(_poll_disconnect, receive))
        self.body_limit = body_limit
        self.bytes_received = 0
        self.body_complete = False
        self.outcome = 200
        """The status for metrics and logs, since some protocols answer 200 whatever happened."""
        self.error = ""
        """For the access log: why our side failed, if it did."""
        self.credential: EasCredential | None = None
        """Set by a handler that has admitted the request, and has yet to check its body against the signature."""
        self.reply_headers: list[tuple[bytes, bytes]] = []
        self.echoed: Any = None
        """The part of the request that its protocol repeats in an error reply."""
        self.receive = receive

    @property
    def target(self) -> str:
        """The path and the query, as they were sent."""
        query = self.scope["query_string"]
        return str((self.scope["raw_path"] + (query and b"?" + query)).decode(errors="replace"))

    def has_token(self, token: bytes) -> bool:
        return matches_token(self.headers.get(b"authorization", b""), token)

    async def body(self, prefix: int = 0) -> bytes:
        """`prefix` is the size of gRPC's length prefix, if there is one. It is returned as part of the body."""
        chunks = []
        expected, size = int(self.headers.get(b"content-length", 0)), 0
        while not self.body_complete:
            if expected > LARGE_BYTES or expected > self.body_limit:
                self._require_fit(expected - prefix)
            message = await self.receive()
            if message["type"] != "http.request":
                raise AbandonedError("the caller left")
            chunks.append(message.get("body", b""))
            self.bytes_received = size = size + len(chunks[-1])
            self.body_complete = not message.get("more_body")
            # Reserve only what has arrived, or a client could use up the budget with a Content-Length alone.
            self.context.reserve(size)
            if not self.body_complete:
                expected = max(expected, size, prefix and prefix + int.from_bytes(chunks[0][1:prefix]))
        if size - prefix > self.body_limit:
            self._require_fit(size - prefix)
        return await asyncio.to_thread(b"".join, chunks) if size > 4 * LARGE_BYTES else b"".join(chunks)

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body as it arrives. Nothing is kept, so no limit applies."""
        while not self.body_complete:
            message = await self.receive()
            if message["type"] != "http.request":
                raise AbandonedError("the caller left")
            self.body_complete = not message.get("more_body")
            if chunk := message.get("body"):
                self.bytes_received += len(chunk)
                yield chunk

    async def read_json(
        self, read: Callable[Concatenate[bytes, _P], _R], body: bytes, *args: _P.args, **kwargs: _P.kwargs
    ) -> _R:
        self.context.reserve(len(body) * JSON_EXPANSION)
        return await offload_if_large(len(body) * JSON_EXPANSION, read, body, *args, **kwargs)

    def _require_fit(self, size: int) -> None:
        if size > self.body_limit:
            raise TooLargeError(
                f"the body is larger than the limit of {self.body_limit} bytes; send fewer rows at a time, "
                "or raise --max-body-mb"
            )
        self.context.require_room(size)

    async def discard_body(self) -> None:
        """Most clients read the reply only after sending their whole body. Without this they would see a reset."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while (await self.receive()).get("more_body"):
                    pass


async def _poll_disconnect(receive: Receive) -> bool:
    """Only for a request whose body has been read. pyvoy then answers at once, where other ASGI servers would block."""
    try:
        async with asyncio.timeout(0.02):
            return bool((await receive())["type"] == "http.disconnect")
    except TimeoutError:
        return False


def _trace_headers(headers: Mapping[bytes, bytes]) -> TraceHeaders:
    parent, state = headers[b"traceparent"], headers.get(b"tracestate", b"")
    if not _TRACEPARENT.fullmatch(parent):
        return ()
    trace = (("traceparent", parent.decode()),)
    return (*trace, ("tracestate", state.decode())) if _TRACESTATE.fullmatch(state) else trace


async def offload_if_large(size: int, function: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """Run `function` in a thread if it handles many bytes, so that it does not block other requests."""
    return await asyncio.to_thread(function, *args, **kwargs) if size > LARGE_BYTES else function(*args, **kwargs)
