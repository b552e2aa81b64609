"""Sends a request to an old server as it came, and reads the reply as it comes."""

import asyncio
import contextlib
import logging
import math
import re
import secrets
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager
from functools import partial
from urllib.parse import urlsplit

import pyqwest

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
    QueueFullError,
)

_log = logging.getLogger(__name__)

_Body = bytes | AsyncIterator[bytes]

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
_BROKEN_CONNECTION = (pyqwest.ReadError, pyqwest.WriteError, pyqwest.RemoteProtocolError)
_FAILURES = (OSError, RuntimeError, *_BROKEN_CONNECTION)
_NOT_CANONICAL = re.compile(r"\\|/\.\.?(/|$)")
_EVERY_HOST = "*,0.0.0.0/0,::/0"
_CONNECT_SECONDS = 5
_IDLE_SECONDS = 1  # Below servers' usual keep-alive, because a call that meets the server's close fails.
_COPY_SECONDS = 60
_SWEEP_SECONDS, _SWEEP_BATCH = 1.0, 64
_WARN_SECONDS = 60
_OWN_MARK = secrets.token_hex(8)
_WITHOUT_BODY = ("GET", "HEAD", "OPTIONS", "DELETE")


class Relay:
    """The connections to all old servers, and the calls that wait for them."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._transports: dict[tuple[OldServer, bool], pyqwest.HTTPTransport] = {}
        self._waiting: dict[Exchange, asyncio.Timeout] = {}
        self._warned_at: dict[str, float] = {}

    def keep_only(self, servers: Collection[OldServer | None]) -> None:
        self._transports = {key: one for key, one in self._transports.items() if key[0] in servers}

    async def ask(
        self, server: OldServer, call: Call, context: RequestContext, read_ahead: int, anonymous: bytes | None = None
    ) -> Reply:
        """The reply has `rest` if its body is past `read_ahead` bytes, or `context` has no room for more of it.

        `anonymous` is a body to send in place of the call's own, without anything that could be a credential.
        The call has no deadline of ours: it lasts for as long as the caller waits. Raises CallError.
        """
        exchange, is_grpc = call.exchange, grpc_framing.is_grpc(call.exchange)
        url = server.grpc_url if is_grpc else server.url
        if (transport := self._transports.get((server, is_grpc))) is None:
            transport = self._transports[server, is_grpc] = _new_transport(server, url, is_grpc)
        body = await _request_body(call) if anonymous is None else anonymous
        context.deadline = math.inf
        watch = partial(self._watching, url, exchange if context is exchange.context else None)
        async with watch():
            response = await transport.execute(self._request(url, exchange, body, anonymous=anonymous is not None))
            rest = _ReplyBody(response, watch)
            try:
                head = await rest.read_ahead(read_ahead, context)
            except BaseException:
                await rest.close()
                raise
        # gRPC sends an error that has no message as headers alone.
        has_trailers = is_grpc and response.status == 200 and "grpc-status" not in response.headers
        trailers = rest.trailers if has_trailers else None
        reply = Reply(response.status, b"", head, trailers, _passed_on(response.headers), None if rest.ended else rest)
        reply.outcome = status_of(reply.as_raw()) if is_grpc else response.status
        return reply

    async def keep_ending_abandoned_calls(self) -> None:
        """Without this, an old server that hangs would hold a connection for every caller who gave up on it."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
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
            kind = BrokenCallError if isinstance(error, _BROKEN_CONNECTION) else NotReadyError
            raise kind("no healthy upstream: the old server did not answer; try again later") from None
        finally:
            if caller:
                del self._waiting[caller]

    def _request(self, url: str, exchange: Exchange, body: _Body, *, anonymous: bool) -> pyqwest.Request:
        # The client would make such a path a part of the host's name, or turn it into another service's path.
        if not exchange.scope["raw_path"].startswith(b"/") or _NOT_CANONICAL.search(exchange.scope["path"]):
            raise InvalidArgumentError("expected a path that starts with a slash, and has no backslash, . or ..")
        given = ((key.decode(), value.decode()) for key, value in exchange.scope["headers"] if (key + value).isascii())
        headers = [(name, value) for name, value in given if name not in _HOP_BY_HOP]
        # Where one host name served all clients, `old` easily names what is now the gateway.
        if any(name == _VIA and _OWN_MARK in value for name, value in headers):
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
    def __init__(self, response: pyqwest.Response, watch: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self.ended = False
        self.trailers: Headers = ()
        self._response = response
        self._watch = watch

    async def read_ahead(self, limit: int, context: RequestContext) -> bytes:
        """At least the first piece is read, so that a failure until then can still be answered as an error."""
        pieces, size, held = [], 0, context.reserved
        with contextlib.suppress(QueueFullError):
            while piece := await self._next():
                pieces.append(piece)
                context.reserve(held + (size := size + len(piece)))
                if size > limit:
                    break
        return b"".join(pieces)

    async def read(self) -> bytes:
        async with self._watch():
            return await self._next()

    async def close(self) -> None:
        await self._response.aclose()

    async def _next(self) -> bytes:
        async for piece in self._response.content:
            if piece:
                return bytes(piece)
        self.ended, self.trailers = True, _passed_on(self._response.trailers)
        return b""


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


def _new_transport(server: OldServer, url: str, is_grpc: bool) -> pyqwest.HTTPTransport:
    """It calls the named host alone, and leaves a reply's bytes as they are."""
    return pyqwest.HTTPTransport(
        http_version=pyqwest.HTTPVersion.HTTP2 if is_grpc else pyqwest.HTTPVersion.HTTP1,
        tls_ca_cert=server.ca.encode() if server.ca else None,
        tls_include_system_certs=url.startswith("https:") and not server.ca,
        use_system_dns=True,
        dns_overrides={urlsplit(server.url).hostname or "": [server.address]} if server.address else None,
        proxy=pyqwest.Proxy(url, no_proxy=_EVERY_HOST),  # The only way to make it ignore HTTP_PROXY.
        follow_redirects=False,
        connect_timeout=_CONNECT_SECONDS,
        pool_idle_timeout=_IDLE_SECONDS,
        pool_max_idle_per_host=1 << 10,
        enable_gzip=False,
        enable_brotli=False,
        enable_zstd=False,
        enable_otel=False,
    )


def _passed_on(headers: pyqwest.Headers) -> Headers:
    return [(name.encode(), value.encode()) for name, value in headers.items() if name not in _HOP_BY_HOP]
