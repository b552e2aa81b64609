"""Sends a request to an old server as it came, and reads the reply as it comes."""

import asyncio
import contextlib
import logging
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

import pyqwest

from gateway.cutover.connections import CONNECT_SECONDS, Connections
from gateway.cutover.plan import OldServer
from gateway.dispatch.context import LARGE_BYTES, RequestContext
from gateway.protocols import grpc_framing
from gateway.protocols.call import Call
from gateway.protocols.exchange import Exchange, Headers, Reply
from tritongate_core.compare.replies import SIDE_HEADER, status_of
from tritongate_core.errors import (
    AbandonedError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotReadyError,
)

_log = logging.getLogger(__name__)

_Watch = Callable[[], AbstractAsyncContextManager[None]]
_Body = bytes | AsyncIterator[bytes]

MAX_COMPARED_BYTES = 16 << 20

_VIA = "tritongate-via"
_HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "expect", "host", SIDE_HEADER)
)
_NO_CREDENTIAL = frozenset(
    b"accept accept-encoding accept-language connection content-encoding content-length content-md5 content-type date "
    b"expect grpc-accept-encoding grpc-encoding grpc-timeout host keep-alive te traceparent tracestate "
    b"transfer-encoding user-agent x-forwarded-proto x-request-id".split()
)
"""Any other header may be what lets a caller in, since proxies have names of their own for a key."""
_FAILURES = (OSError, RuntimeError, pyqwest.ReadError, pyqwest.WriteError, pyqwest.RemoteProtocolError)
_NO_ANSWER = "no healthy upstream: the old server did not answer; try again later"
_NOT_CANONICAL = re.compile(r"\\|/\.\.?(/|$)")
_READ_AHEAD_BYTES = 256 << 10
"""A reply up to this size is read whole, so that a call whose connection breaks can be sent again."""
_SHORT_REPLY_BYTES, _BUFFERED_BYTES = 64 << 10, 3 << 20
"""While a longer reply passes through, the HTTP client and the listener buffer up to the second figure of it."""
_ROOM_POLL_SECONDS, _ROOM_WAIT_SECONDS = 0.25, 30
_RETRY_SECONDS = 1
_COPY_SECONDS = 60
_SWEEP_SECONDS, _SWEEP_BATCH = 1.0, 64
_WARN_SECONDS = 60
_OWN_MARK = secrets.token_hex(8)
_WITHOUT_BODY = ("GET", "HEAD", "OPTIONS", "DELETE")


class Relay:
    """The calls that wait for the old servers."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._connections = Connections()
        self._next_try: dict[str, float] = {}
        """By the URL of each server that could not be reached."""
        self._waiting: dict[Exchange, asyncio.Timeout] = {}
        self._warned_at: dict[str, float] = {}

    def was_just_unreachable(self, server: OldServer, call: Call) -> bool:
        """A host that drops packets fails a call only after seconds, so one call at a time finds out if it is back."""
        url, now = _url_for(server, call.exchange), self._loop.time()
        if url in self._next_try and now >= self._next_try[url]:
            self._next_try[url] = now + CONNECT_SECONDS
            return False
        return url in self._next_try

    async def ask(self, server: OldServer, call: Call, *, for_caller: bool, anonymous: bytes | None = None) -> Reply:
        """The reply has `rest` if its body is too long to keep. Only a caller's can be read on. Raises CallError.

        `anonymous` is a body to send in place of the call's own, without anything that could be a credential.
        A caller's call has no deadline of ours: it lasts for as long as the caller waits.
        """
        exchange, is_grpc = call.exchange, grpc_framing.is_grpc(call.exchange)
        url = server.grpc_url if is_grpc else server.url
        transport = self._connections.for_caller(server, str(exchange.scope.get("client")), is_grpc=is_grpc)
        limit = MAX_COMPARED_BYTES if call.is_compared else _READ_AHEAD_BYTES if exchange.body_complete else 0
        body = await _request_body(call) if anonymous is None else anonymous
        context = exchange.context if for_caller else exchange.context.fork(for_caller=False)
        context.deadline = math.inf
        watch, is_passed_on = partial(self._watching, url, exchange if for_caller else None), False
        async with watch():
            response = await transport.execute(self._request(url, exchange, body, anonymous=anonymous is not None))
            self._next_try.pop(url, None)
            rest = _ReplyBody(response, context, watch, waits=for_caller)
            try:
                head, is_passed_on = await rest.read_ahead(limit), for_caller
            finally:
                if not for_caller:
                    context.release()
                if not is_passed_on:
                    await rest.close()
        # gRPC sends an error that has no message as headers alone.
        has_trailers = is_grpc and response.status == 200 and "grpc-status" not in response.headers
        trailers = rest.trailers if has_trailers else None
        reply = Reply(response.status, b"", head, trailers, _passed_on(response.headers), None if rest.ended else rest)
        reply.outcome = status_of(reply.as_raw()) if is_grpc else response.status
        reply.may_have_run = True
        return reply

    async def keep_ending_abandoned_calls(self) -> None:
        """Without this, an old server that hangs would hold a connection for every caller who gave up on it."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._connections.drop_unused()
            since = self._loop.time() - _SWEEP_SECONDS
            slow = [one for one in self._waiting if one.body_complete and one.context.started < since]
            # The listener answers each question within moments, but not thousands of them at once.
            for start in range(0, len(slow), _SWEEP_BATCH):
                await asyncio.gather(*map(self._end_if_abandoned, slow[start : start + _SWEEP_BATCH]))

    async def _end_if_abandoned(self, exchange: Exchange) -> None:
        if await exchange.context.is_disconnected() and (timer := self._waiting.get(exchange)) and not timer.expired():
            timer.reschedule(self._loop.time())

    @contextlib.asynccontextmanager
    async def _watching(self, url: str, caller: Exchange | None) -> AsyncIterator[None]:
        """End the wait if the caller leaves, and turn the HTTP client's errors into ours."""
        try:
            async with asyncio.timeout(None if caller else _COPY_SECONDS) as timer:
                if caller:
                    self._waiting[caller] = timer
                yield
        except ValueError:
            raise InvalidArgumentError("the method, the path or a header is not valid HTTP") from None
        except _FAILURES as error:
            if timer.expired():
                raise AbandonedError("the caller left") if caller else DeadlineExceededError("no answer") from None
            self._warn(url, error)
            if not isinstance(error, ConnectionError):
                raise BrokenCallError(_NO_ANSWER) from None
            self._next_try[url] = self._loop.time() + _RETRY_SECONDS
            raise NotReadyError(_NO_ANSWER) from None
        finally:
            if caller:
                del self._waiting[caller]

    def _request(self, url: str, exchange: Exchange, body: _Body, *, anonymous: bool) -> pyqwest.Request:
        # The client would make such a path a part of the host's name, or turn it into another service's path.
        if not exchange.scope["raw_path"].startswith(b"/") or _NOT_CANONICAL.search(exchange.scope["path"]):
            raise InvalidArgumentError("expected a path that starts with a slash, and has no backslash, . or ..")
        headers = [
            (name, value.decode())
            for key, value in exchange.scope["headers"]
            if key.isascii() and value.isascii() and (name := key.decode()) not in _HOP_BY_HOP
        ]
        # Where one host name served all clients, `old` easily names what is now the gateway.
        if _VIA.encode() in exchange.headers and any(name == _VIA and _OWN_MARK in value for name, value in headers):
            self._warn(url, "it leads back to this gateway; give the old server's own name, or its old_address")
            raise NotReadyError("the cut-over file's `old` leads back to this gateway")
        target = exchange.target
        if anonymous:
            headers = [one for one in headers if one[0].encode() in _NO_CREDENTIAL and one[0] != "content-length"]
            target = target.partition("?")[0]
        headers.append((_VIA, _OWN_MARK))
        return pyqwest.Request(exchange.scope["method"], url + target, pyqwest.Headers(headers), body or None)

    def _warn(self, url: str, cause: Exception | str) -> None:
        if (now := self._loop.time()) >= self._warned_at.get(url, -_WARN_SECONDS) + _WARN_SECONDS:
            self._warned_at[url] = now
            # The client's message starts with the URL, in whose query some callers put secrets.
            _log.warning("The old server %s does not answer: %s", url, str(cause).rpartition("): ")[2])


class BrokenCallError(NotReadyError):
    """The connection broke during the call, as it does if the server was just closing it."""


class _ReplyBody:
    """Every byte of it that the worker holds is charged to `context`. If there is no room, a caller's reply `waits`."""

    def __init__(self, response: pyqwest.Response, context: RequestContext, watch: _Watch, *, waits: bool) -> None:
        self.ended = False
        self.trailers: Headers = ()
        self._response = response
        self._context = context
        self._watch = watch
        self._waits = waits
        self._length = int(response.headers.get("content-length", -1))
        self._size = 0
        self._has_buffers = False

    async def read_ahead(self, limit: int) -> bytes:
        """At least the first piece is read, so that a failure until then can still be answered as an error."""
        pieces, held = [], self._context.budget.bytes
        while piece := await self._next():
            pieces.append(piece)
            self._context.resize(self._context.reserved + len(piece))
            if self._size > (limit if held.used <= held.uncontended // 2 else min(limit, _SHORT_REPLY_BYTES)):
                break
        return b"".join(pieces)

    async def read(self) -> bytes:
        async with self._watch():
            return await self._next()

    async def close(self) -> None:
        await self._response.aclose()

    async def _next(self) -> bytes:
        if not self._has_buffers and max(self._size, self._length) > _SHORT_REPLY_BYTES:
            await self._reserve_buffers()
        if (
            self._size != self._length or self._response.http_version != pyqwest.HTTPVersion.HTTP1
        ):  # Trailers may follow.
            async for piece in self._response.content:
                if piece:
                    self._size += len(piece)
                    return bytes(piece)
        self.ended, self.trailers = True, _passed_on(self._response.trailers)
        return b""

    async def _reserve_buffers(self) -> None:
        """As much again is left free, so that replies which nobody reads do not shut out the service's short calls."""
        size = _BUFFERED_BYTES if self._length < 0 else min(self._length, _BUFFERED_BYTES)
        context, held = self._context, self._context.budget.bytes
        given_up_at = time.monotonic() + (_ROOM_WAIT_SECONDS if self._waits else 0)
        while not held.has_room(context.charged_to, context.reserved, context.reserved + 2 * size):
            if time.monotonic() >= given_up_at:
                raise held.refusal(context.charged_to)
            await asyncio.sleep(_ROOM_POLL_SECONDS)
        context.resize(context.reserved + size)
        self._has_buffers = True


def _url_for(server: OldServer, exchange: Exchange) -> str:
    return server.grpc_url if grpc_framing.is_grpc(exchange) else server.url


def is_anonymous(exchange: Exchange) -> bool:
    return not exchange.scope["query_string"] and exchange.headers.keys() <= _NO_CREDENTIAL


async def _request_body(call: Call) -> _Body:
    """A body that only passes through is streamed, whatever its size. A short one costs less to read whole."""
    exchange = call.exchange
    if (length := exchange.headers.get(b"content-length")) is not None:
        is_short = int(length) <= min(LARGE_BYTES, exchange.body_limit)
    else:
        is_short = exchange.scope["method"] in _WITHOUT_BODY  # An absent body must not be sent as an empty stream.
    is_signed = call.signature is not None and call.signature.signed  # The signature covers the whole body.
    return await call.body() if exchange.body_complete or is_short or is_signed else exchange.chunks()


def _passed_on(headers: pyqwest.Headers) -> Headers:
    return [(name.encode(), value.encode()) for name, value in headers.items() if name not in _HOP_BY_HOP]
