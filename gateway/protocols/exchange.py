"""One HTTP request and its reply, as a protocol sees them."""

from __future__ import annotations

import asyncio
import contextlib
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
_DISCARD_SECONDS = 10


class Reply(NamedTuple):
    status: int
    content_type: bytes
    body: bytes


class Exchange:
    __slots__ = ("_asking", "_receive", "body_limit", "deadline", "headers", "received", "scope", "service", "started")

    def __init__(self, scope: Mapping[str, Any], receive: Receive, now: float, body_limit: int) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.started = now
        self.deadline = now + _DEFAULT_SECONDS
        self.body_limit = body_limit
        self.service: Service | None = None
        self.received = False
        """Whether the whole body has been read."""
        self._receive = receive
        self._asking = False

    def bind(self, service: Service) -> None:
        self.service = service
        self.deadline = self.started + service.policy.deadline_ms / 1000

    async def body(self) -> bytes:
        chunks = []
        size = 0
        fits = int(self.headers.get(b"content-length", 0)) <= self.body_limit
        while fits and not self.received:
            message = await self._receive()
            if message["type"] != "http.request":
                raise AbandonedError("the caller left")
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            fits, self.received = size <= self.body_limit, not message.get("more_body")
        if not fits:
            raise TooLargeError(
                f"the body is larger than the limit of {self.body_limit} bytes; send fewer rows at a time, "
                "or raise --max-body-mb"
            )
        return await asyncio.to_thread(b"".join, chunks) if size > 4 << 20 else b"".join(chunks)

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
