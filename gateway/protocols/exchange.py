"""One HTTP request and its reply, as a protocol sees them."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from gateway.dispatch.admission import is_token
from gateway.dispatch.catalog import ServiceRef
from gateway.dispatch.service import Service
from gateway.dispatch.waiting import Metadata
from tritongate_core.errors import AbandonedError, CallError, QueueFullError, TooLargeError

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
_P = ParamSpec("_P")
_R = TypeVar("_R")

TEXT = b"text/plain; charset=utf-8"
JSON = b"application/json"
BINARY = b"application/octet-stream"

LARGE = 1 << 20
JSON_WEIGHT = 8
"""About how many times its own size a JSON body takes, in memory and in time, once it is parsed."""
_DEFAULT_SECONDS = 60  # Until the request is known to be for a service, which has a deadline of its own.
_DISCARD_SECONDS = 10
_TRACEPARENT = re.compile(rb"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(rb"[ -~]{1,512}")


class Reply(NamedTuple):
    status: int
    content_type: bytes
    body: bytes
    trailers: Sequence[tuple[bytes, bytes]] = ()


class Front(Protocol):
    """One protocol on one transport."""

    name: str

    async def handle(self, exchange: Exchange) -> Reply:
        """Raises CallError."""

    def refusal(self, exchange: Exchange, error: CallError) -> Reply: ...


@dataclass(slots=True)
class Limits:
    """What one request may bring, and what all of a worker's may hold at once."""

    body: int
    in_flight: int
    held: int = 0


class Exchange:
    __slots__ = (
        "_asking",
        "_held",
        "_limits",
        "_patience",
        "_receive",
        "body_limit",
        "deadline",
        "echo",
        "headers",
        "outcome",
        "received",
        "scope",
        "service",
        "size",
        "started",
        "trace",
        "wanted",
    )
    wanted: ServiceRef
    service: Service
    """Set by `bind`."""

    def __init__(self, scope: Mapping[str, Any], receive: Receive, now: float, limits: Limits) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.started = now
        self.deadline = now + _DEFAULT_SECONDS
        self._limits = limits
        self.body_limit = limits.body
        self.trace = _trace_context(self.headers) if b"traceparent" in self.headers else ()
        self.size = 0
        self.received = False
        """Whether the whole body has been read."""
        self.outcome = 200
        """For metrics and logs, since some protocols answer 200 whatever happened."""
        self.echo: Any = None
        """What of the request its protocol repeats in a refusal."""
        self._receive = receive
        self._asking = False
        self._held = 0
        self._patience = float("inf")

    def bind(self, wanted: ServiceRef, service: Service) -> None:
        self.wanted, self.service = wanted, service
        self.deadline = self.started + min(service.policy.deadline_ms / 1000, self._patience)

    def limit_wait(self, seconds: float) -> None:
        """The caller has said how long it will wait."""
        self._patience = seconds
        self.deadline = min(self.deadline, self.started + seconds)

    def shows(self, token: bytes) -> bool:
        return is_token(self.headers.get(b"authorization", b""), token)

    def hold(self, size: int) -> None:
        if size > self._held:
            limits = self._limits
            if limits.held + size > limits.in_flight:
                self._require_room(size)
            limits.held += size - self._held
            self._held = size

    def _require_room(self, size: int) -> None:
        others = self._limits.held - self._held
        if others + size > self._limits.in_flight and size > self._held and (others > LARGE or size <= LARGE):
            raise QueueFullError(
                "the gateway holds as many bytes of requests as --max-flight-mb allows; try again later"
            )

    def release(self) -> None:
        self._limits.held -= self._held
        self._held = 0

    async def body(self, frame: int = 0) -> bytes:
        """`frame` is the size of a prefix that ends in the length of the rest, as gRPC's does. It is kept."""
        chunks = []
        size = int(self.headers.get(b"content-length", 0))
        while not self.received:
            if size > LARGE or size > self.body_limit:
                self._require_fit(size - frame)
            message = await self._receive()
            if message["type"] != "http.request":
                raise AbandonedError("the caller left")
            chunks.append(message.get("body", b""))
            self.size += len(chunks[-1])
            self.received = not message.get("more_body")
            # Only bytes that have come are held, or a client could take the room with a header alone.
            self.hold(self.size)
            if not self.received:
                size = max(size, self.size, frame and frame + int.from_bytes(chunks[0][:frame][1:]))
        if self.size - frame > self.body_limit:
            self._require_fit(self.size - frame)
        return await asyncio.to_thread(b"".join, chunks) if self.size > 4 * LARGE else b"".join(chunks)

    async def read_json(
        self, read: Callable[Concatenate[bytes, _P], _R], body: bytes, *args: _P.args, **kwargs: _P.kwargs
    ) -> _R:
        self.hold(len(body) * JSON_WEIGHT)
        return await work(len(body) * JSON_WEIGHT, read, body, *args, **kwargs)

    def _require_fit(self, size: int) -> None:
        if size > self.body_limit:
            raise TooLargeError(
                f"the body is larger than the limit of {self.body_limit} bytes; send fewer rows at a time, "
                "or raise --max-body-mb"
            )
        self._require_room(size)

    async def discard_body(self) -> None:
        """Most clients read no reply until they have sent everything, and would see only a reset connection."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while (await self._receive()).get("more_body"):
                    pass

    async def has_left(self) -> bool:
        """Call this only after the body is read. pyvoy then answers at once; other servers wait for a disconnect."""
        if self._asking:
            return False
        self._asking = True
        try:
            async with asyncio.timeout(0.02):
                return bool((await self._receive())["type"] == "http.disconnect")
        except TimeoutError:
            return False
        finally:
            self._asking = False


def _trace_context(headers: Mapping[bytes, bytes]) -> Metadata:
    parent, state = headers[b"traceparent"], headers.get(b"tracestate", b"")
    if not _TRACEPARENT.fullmatch(parent):
        return ()
    return (
        ("traceparent", parent.decode()),
        *([("tracestate", state.decode())] if _TRACESTATE.fullmatch(state) else []),
    )


async def work(size: int, function: Callable[_P, _R], *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """Work on many bytes leaves the event loop, so that it does not hold up other requests."""
    return await asyncio.to_thread(function, *args, **kwargs) if size > LARGE else function(*args, **kwargs)
