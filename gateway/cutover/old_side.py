"""Sends a caller's request to an old server as it came, and the reply back as it comes."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pyqwest

from gateway.cutover.plan import OldServer
from gateway.dispatch.context import LARGE_BYTES
from gateway.protocols import grpc_framing
from gateway.protocols.exchange import SLOW_READER_SECONDS, Exchange, Send
from gateway.protocols.runner import TOO_MANY_REQUESTS
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import AbandonedError, InternalError, InvalidArgumentError, NotReadyError, QueueFullError

_log = logging.getLogger(__name__)

Body = bytes | AsyncIterator[bytes]

_VIA = "tritongate-via"
_OF_ONE_HOP = frozenset(("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "expect"))
_FAILURES = (OSError, RuntimeError, pyqwest.ReadError, pyqwest.WriteError, pyqwest.RemoteProtocolError)
_EVERY_HOST = "*,0.0.0.0/0,::/0"
_CONNECT_SECONDS = 5
_IDLE_SECONDS = 4  # Below servers' usual keep-alive, because a call that meets the server's close is lost.
_MAX_CLIENTS = 1024
_SWEEP_SECONDS = 1.0
_WARN_SECONDS = 60


class CutShortError(NotReadyError):
    """The old server's reply ended early, and the caller already has a part of it."""


class Relayed(NamedTuple):
    reply: RawReply
    size: int
    """Of the body. The reply holds that only if it was kept."""


class OldSide:
    def __init__(self, max_requests: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._max_requests = max_requests
        self._clients: dict[tuple[OldServer, bool], pyqwest.HTTPTransport] = {}
        self._waiting: dict[Exchange, asyncio.Timeout] = {}
        self._warned_at: dict[str, float] = {}
        self._own_mark = secrets.token_hex(8)

    async def relay(self, server: OldServer, exchange: Exchange, body: Body, send: Send, keep_bytes: int) -> Relayed:
        """Answer the caller with the old server's reply, and keep its body if that fits in `keep_bytes`.

        The call has no deadline of ours: it lasts for as long as the caller waits. Raises CallError.
        """
        if len(self._waiting) >= self._max_requests:
            raise QueueFullError(TOO_MANY_REQUESTS)
        sender = _ReplySender(send)
        try:
            async with asyncio.timeout(None) as self._waiting[exchange]:
                return await self._call(server, exchange, body, sender, keep_bytes)
        except TimeoutError:
            raise AbandonedError("the caller left") from None
        finally:
            del self._waiting[exchange]

    async def fetch(self, server: OldServer, exchange: Exchange, body: bytes, keep_bytes: int) -> Relayed:
        """As `relay`, for a reply that goes to no caller."""
        return await self._call(server, exchange, body, _ReplySender(_discard), keep_bytes)

    async def keep_ending_abandoned_calls(self) -> None:
        """Without this, an old server that hangs would hold a connection for every caller who gave up on it."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            since = self._loop.time() - _SWEEP_SECONDS
            slow = [one for one in self._waiting if one.body_complete and one.context.started < since]
            gone = await asyncio.gather(*(one.context.is_disconnected() for one in slow))
            for exchange, is_gone in zip(slow, gone, strict=True):
                if is_gone and (timeout := self._waiting.get(exchange)) and not timeout.expired():
                    timeout.reschedule(self._loop.time())

    async def _call(
        self, server: OldServer, exchange: Exchange, body: Body, sender: "_ReplySender", keep_bytes: int
    ) -> Relayed:
        is_grpc = exchange.headers.get(b"content-type", b"").startswith(grpc_framing.CONTENT_TYPE)
        url = server.grpc_url if is_grpc else server.url
        request, kept = self._request(url, exchange, body), []
        try:
            async with await self._client(server, is_grpc).execute(request) as response:
                headers = _end_to_end(response.headers.items())
                sender.begin(response.status, headers)
                async for chunk in response.content:
                    await sender.add(data := bytes(chunk))
                    if sender.size <= keep_bytes:
                        kept.append(data)
                trailers = _end_to_end(response.trailers.items())
        except _FAILURES as error:
            self._warn(url, error)
            failure = NotReadyError("no healthy upstream: the old server did not answer; try again later")
            if not sender.started:
                raise failure from None
            if not sender.has_trailers:
                raise CutShortError("the old server's reply was cut short") from None
            trailers = [(name.decode(), text.decode()) for name, text in grpc_framing.error_reply(failure).trailers]
        await sender.finish(trailers)
        content = b"".join(kept) if sender.size <= keep_bytes else b""
        return Relayed(RawReply(response.status, dict(headers + trailers), content), sender.size)

    def _request(self, url: str, exchange: Exchange, body: Body) -> pyqwest.Request:
        scope = exchange.scope
        given = [(name.decode(), value.decode()) for name, value in scope["headers"] if (name + value).isascii()]
        headers = [(name, value) for name, value in _end_to_end(given) if name != "host"]
        # Where one host name served all clients, `old` easily names what is now the gateway.
        if any(name == _VIA and self._own_mark in value for name, value in headers):
            self._warn(url, "it leads back to this gateway; give the old server's own address")
            raise InternalError("the cut-over file's `old` leads back to this gateway")
        if not exchange.target.startswith("/"):  # Anything else would become a part of the host's name.
            raise InvalidArgumentError("expected a path that starts with a slash")
        headers.append((_VIA, self._own_mark))
        try:
            return pyqwest.Request(scope["method"], url + exchange.target, pyqwest.Headers(headers), body or None)
        except ValueError:
            raise InvalidArgumentError("the method, the path or a header is not valid HTTP") from None

    def _client(self, server: OldServer, is_grpc: bool) -> pyqwest.HTTPTransport:
        client = self._clients.get((server, is_grpc))
        if client is None:
            if len(self._clients) >= _MAX_CLIENTS:  # Edits to the file leave unused ones behind.
                self._clients.clear()
            client = self._clients[server, is_grpc] = _new_client(server, is_grpc)
        return client

    def _warn(self, url: str, cause: Exception | str) -> None:
        if (now := self._loop.time()) >= self._warned_at.get(url, -_WARN_SECONDS) + _WARN_SECONDS:
            self._warned_at[url] = now
            # The client's message starts with the URL, in whose query some callers put secrets.
            _log.warning("The old server %s does not answer: %s", url, str(cause).rpartition("): ")[2])


class _ReplySender:
    """Passes a reply on in pieces. Nothing is sent before the first, so that a failure until then can be an error."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self.has_trailers = False
        self.size = 0
        self._send = send
        self._start: dict[str, Any] = {}
        self._length = -1

    def begin(self, status: int, headers: list[tuple[str, str]]) -> None:
        named = dict(headers)
        # gRPC sends an error that has no message as headers alone.
        is_grpc = named.get("content-type", "").encode().startswith(grpc_framing.CONTENT_TYPE)
        self.has_trailers = is_grpc and "grpc-status" not in named
        self._start = {"type": "http.response.start", "status": status, "trailers": self.has_trailers}
        self._start["headers"] = _encoded(headers)
        self._length = -1 if self.has_trailers else int(named.get("content-length", -1))

    async def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if chunk:
            await self._write({"type": "http.response.body", "body": chunk, "more_body": self.size != self._length})

    async def finish(self, trailers: list[tuple[str, str]]) -> None:
        if not self.started or self.size != self._length:
            await self._write({"type": "http.response.body"})
        if self.has_trailers:
            await self._write({"type": "http.response.trailers", "headers": _encoded(trailers)})

    async def _write(self, message: Mapping[str, Any]) -> None:
        try:
            if not self.started:
                self.started = True
                await self._send(self._start)
            async with asyncio.timeout(SLOW_READER_SECONDS) if self.size > LARGE_BYTES else contextlib.nullcontext():
                await self._send(message)
        except OSError:
            raise AbandonedError("the caller left, or stopped reading") from None


async def _discard(_message: Mapping[str, Any]) -> None:
    pass


def _new_client(server: OldServer, is_grpc: bool) -> pyqwest.HTTPTransport:
    """It calls the named host alone, and leaves a reply's bytes as they are."""
    url = server.grpc_url if is_grpc else server.url
    return pyqwest.HTTPTransport(
        http_version=pyqwest.HTTPVersion.HTTP2 if is_grpc else pyqwest.HTTPVersion.HTTP1,
        tls_ca_cert=server.ca.encode() if server.ca else None,
        tls_include_system_certs=url.startswith("https:") and not server.ca,
        use_system_dns=True,
        dns_overrides={urlsplit(url).hostname or "": [server.address]} if server.address else None,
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


def _end_to_end(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name not in _OF_ONE_HOP]


def _encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]
