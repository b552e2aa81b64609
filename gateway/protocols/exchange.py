"""One HTTP request and its reply, whatever the protocol."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from gateway.dispatch.admission import matches_token
from gateway.dispatch.budget import Budget
from gateway.dispatch.context import LARGE_BYTES, RequestContext, TraceHeaders
from gateway.dispatch.offload import offload
from gateway.dispatch.services import Service
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import AbandonedError, TooLargeError
from tritongate_core.wire import compression

Headers = Sequence[tuple[bytes, bytes]]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]

TEXT = b"text/plain; charset=utf-8"
JSON = b"application/json"
BINARY = b"application/octet-stream"

JSON_EXPANSION = 8
"""Parsing JSON costs about as much memory and time as a binary body of this many times its size."""
DEFAULT_DEADLINE_SECONDS = 60
"""It applies until the request is bound to a service, which has its own deadline."""
_DISCARD_SECONDS = 10
_UNPACK_STEP = 4
_TRACEPARENT = re.compile(rb"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[ -~]{1,512}")


class BodyStream(Protocol):
    """The part of a reply's body that has yet to arrive from another server."""

    trailers: Headers
    """They are known once the body has ended."""

    async def read(self) -> bytes:
        """Return the next piece, or nothing at the end. Raises CallError."""

    async def close(self) -> None: ...


@dataclass(slots=True)
class Reply:
    status: int
    content_type: bytes
    """Empty in another server's reply, whose `headers` are complete."""
    body: bytes
    trailers: Headers | None = None
    headers: Headers = ()
    rest: BodyStream | None = None
    outcome: int = 200
    """The status for metrics and logs, since some protocols answer 200 whatever happened."""
    error: str = ""
    """Why the call failed, for the access log."""
    service: Service | None = None
    """The version of ours that was asked."""
    may_have_run: bool = False
    """Whether the call may have reached a model, even if it then failed."""
    side: str | None = None
    """Which side of a cut-over answered: "old" or "new"."""

    def as_raw(self) -> RawReply:
        headers = {name.decode(): value.decode() for name, value in (*self.headers, *(self.trailers or ()))}
        return RawReply(self.status, headers, self.body)


class Exchange:
    def __init__(self, scope: Mapping[str, Any], receive: Receive, now: float, body_limit: int, budget: Budget) -> None:
        self.scope = scope
        self.arrived = time.perf_counter()  # The loop's own clock counts whole milliseconds.
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.body_limit = body_limit
        self.context = RequestContext(now, now + DEFAULT_DEADLINE_SECONDS, budget, partial(_poll_disconnect, receive))
        """It holds the request's share of the budget until the reply has been sent."""
        if b"traceparent" in self.headers:
            self.context.trace = _trace_headers(self.headers)
        self.bytes_received = self.bytes_sent = 0
        self.body_complete = False
        self.keeps_body = False
        """Whether the body may be read again, for another side or for the recording."""
        self.kept_body = b""
        self._receive = receive

    @property
    def target(self) -> str:
        """The path and the query, as they were sent."""
        query = self.scope["query_string"]
        return str((self.scope["raw_path"] + (query and b"?" + query)).decode(errors="replace"))

    @property
    def words(self) -> Sequence[str]:
        """An old server may know spellings of a route that we do not, so any of the path's words may be a service."""
        return [word for word in re.split("[/:]", self.scope["path"]) if word]

    def has_token(self, token: bytes) -> bool:
        return matches_token(self.headers.get(b"authorization", b""), token)

    async def body(self, prefix: int = 0) -> bytes:
        """`prefix` is the size of gRPC's length prefix, if there is one. It is returned as part of the body."""
        if self.body_complete:
            return self.kept_body
        declared = int(self.headers.get(b"content-length", 0))
        if declared > LARGE_BYTES or declared > self.body_limit:
            self._require_fit(declared - prefix)
        body = self._take(await self._receive(), declared, prefix)
        if not self.body_complete:
            chunks = [body]
            self._require_fit(max(declared - prefix, int.from_bytes(body[1:prefix])))
            while not self.body_complete:
                chunks.append(self._take(await self._receive(), declared, prefix))
            body = await offload(self.bytes_received // 4, 0, b"".join, chunks)
        if self.keeps_body:
            self.kept_body = body
        return body

    def _take(self, message: Mapping[str, Any], declared: int, prefix: int) -> bytes:
        if message["type"] != "http.request":
            raise AbandonedError("the caller left")
        chunk: bytes = message.get("body", b"")
        self.bytes_received = size = self.bytes_received + len(chunk)
        # Over HTTP/1 the end is often a message of its own, and each message costs a trip to the listener's thread.
        self.body_complete = size == declared > 0 or not message.get("more_body")
        if size > self.body_limit:
            self._require_fit(size - prefix)
        # Reserve only what has arrived, or a client could use up the budget with a Content-Length alone.
        self.context.reserve(size)
        return chunk

    async def chunks(self) -> AsyncIterator[bytes]:
        """The body as it arrives. Nothing is kept, so no limit applies."""
        while not self.body_complete:
            message = await self._receive()
            if message["type"] != "http.request":
                raise AbandonedError("the caller left")
            self.body_complete = not message.get("more_body")
            if chunk := message.get("body"):
                self.bytes_received += len(chunk)
                yield chunk

    def _require_fit(self, size: int) -> None:
        if size > self.body_limit:
            raise TooLargeError(
                f"the body is larger than the limit of {self.body_limit} bytes; send fewer rows at a time, "
                "or raise --max-body-mb"
            )
        if size > LARGE_BYTES:
            self.context.require_room(size)

    def is_still_uploading(self) -> bool:
        """For a request whose body was left unread. One that has missed its deadline is not waited for."""
        return bool(self.scope["method"] == "POST" and asyncio.get_running_loop().time() < self.context.deadline)

    async def discard_body(self) -> None:
        """Most clients read the reply only after sending their whole body. Without this they would see a reset."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while (await self._receive()).get("more_body"):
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


async def unpack(context: RequestContext, codec: str, body: bytes, limit: int) -> bytes:
    """Decompress a body. Its size is unknown until then, so room for it is reserved in growing steps."""
    held, room = context.reserved, min(max(LARGE_BYTES, _UNPACK_STEP * len(body)), limit)
    while True:
        if room > LARGE_BYTES:
            context.reserve(held + room)
        try:
            plain = await offload(room, 0, compression.decompress, codec, body, room)
            break
        except TooLargeError:
            if room == limit:
                raise
            room = min(room * _UNPACK_STEP, limit)
    context.resize(held)
    context.reserve(held + len(plain))
    return plain
