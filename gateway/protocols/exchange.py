"""One HTTP request and its reply, as a protocol sees them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gateway.errors import AbandonedError, TooLargeError

if TYPE_CHECKING:
    from gateway.dispatch.catalog import Service

Receive = Callable[[], Awaitable[Mapping[str, Any]]]

TEXT = b"text/plain; charset=utf-8"
JSON = b"application/json"
BINARY = b"application/octet-stream"

_DEFAULT_SECONDS = 60  # Until the request is known to be for a service, which has a deadline of its own.


class Reply(NamedTuple):
    status: int
    content_type: bytes
    body: bytes


class Exchange:
    __slots__ = ("_receive", "body_limit", "deadline", "headers", "scope", "service", "started")

    def __init__(self, scope: Mapping[str, Any], receive: Receive, now: float, body_limit: int) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.started = now
        self.deadline = now + _DEFAULT_SECONDS
        self.body_limit = body_limit
        self.service: Service | None = None
        self._receive = receive

    def bind(self, service: Service) -> None:
        self.service = service
        self.deadline = self.started + service.policy.deadline_ms / 1000

    async def body(self) -> bytes:
        size = int(self.headers.get(b"content-length", 0))
        chunks = []
        received = 0
        while max(size, received) <= self.body_limit:
            message = await self._receive()
            if message["type"] != "http.request":
                raise AbandonedError("the caller left")
            chunks.append(message.get("body", b""))
            received += len(chunks[-1])
            if not message.get("more_body") and received <= self.body_limit:
                return await asyncio.to_thread(b"".join, chunks) if received > 4 << 20 else b"".join(chunks)
        raise TooLargeError(
            f"the body is larger than the limit of {self.body_limit} bytes; send fewer rows at a time, "
            "or raise --max-body-mb"
        )

    async def has_left(self) -> bool:
        """Call this only after the body is read. pyvoy then answers at once; other servers wait for a disconnect."""
        try:
            async with asyncio.timeout(0.005):
                return bool((await self._receive())["type"] == "http.disconnect")
        except TimeoutError:
            return False
