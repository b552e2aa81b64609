"""Sends a caller's request to an old server as it came, and the reply back as it comes."""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pyqwest

from gateway.cutover.plan import OldServer
from gateway.dispatch.context import LARGE_BYTES
from gateway.protocols import grpc_framing
from gateway.protocols.exchange import SLOW_READER_SECONDS, Exchange, Send
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import AbandonedError, InvalidArgumentError, NotReadyError

_log = logging.getLogger(__name__)

Body = bytes | AsyncIterator[bytes]

_VIA = "tritongate-via"
_HOP_BY_HOP = frozenset(("connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade", "expect"))
_BROKEN_CONNECTION = (pyqwest.ReadError, pyqwest.WriteError, pyqwest.RemoteProtocolError)
_FAILURES = (OSError, RuntimeError, *_BROKEN_CONNECTION)
_NOT_CANONICAL = re.compile(r"\\|/\.\.?(/|$)")
_EVERY_HOST = "*,0.0.0.0/0,::/0"
_CONNECT_SECONDS = 5
_IDLE_SECONDS = 1  # Below servers' usual keep-alive, because a call that meets the server's close fails.
_MAX_CLIENTS = 1024
_SWEEP_SECONDS = 1.0
_WARN_SECONDS = 60


class CutShortError(NotReadyError):
    """The old server's reply ended early, and the caller already has a part of it."""


class Relayed(NamedTuple):
    reply: RawReply
    size: int
    """Of the body, which `reply` lacks if it was streamed."""


class OldSide:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._clients: dict[tuple[OldServer, bool], pyqwest.Client] = {}
        self._waiting: dict[Exchange, asyncio.Timeout] = {}
        self._warned_at: dict[str, float] = {}
        self._own_mark = secrets.token_hex(8)

    async def relay(
        self, server: OldServer, exchange: Exchange, body: Body, send: Send, *, whole: bool, repeatable: bool = False
    ) -> Relayed:
        """Answer the caller with the old server's reply, which is streamed unless it is to be read `whole` first.

        A `repeatable` call is sent again if its connection breaks, which happens if the server was just closing it.
        The call has no deadline of ours: it lasts for as long as the caller waits. Raises CallError.
        """
        sender = _ReplySender(send)
        try:
            async with asyncio.timeout(None) as self._waiting[exchange]:
                if not whole:
                    return Relayed(await self._stream(server, exchange, body, sender), sender.size)
                response = await self._fetch(server, exchange, body, repeatable=repeatable)
        except TimeoutError:
            raise AbandonedError("the caller left") from None
        finally:
            del self._waiting[exchange]
        sender.begin(response.status, response.headers)
        for start in range(0, len(content := response.content), LARGE_BYTES):
            await sender.add(content[start : start + LARGE_BYTES])
        await sender.finish(_end_to_end(response.trailers.items()))
        return Relayed(_raw(response), sender.size)

    async def copy(self, server: OldServer, exchange: Exchange, body: bytes) -> RawReply:
        """Send a request that our side has answered. Raises CallError."""
        return _raw(await self._fetch(server, exchange, body))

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

    async def _fetch(
        self, server: OldServer, exchange: Exchange, body: Body, *, repeatable: bool = False
    ) -> pyqwest.FullResponse:
        """This takes half the CPU that streaming does."""
        url, client = self._connect(server, exchange)
        with self._translating_failures(url):
            request = self._request(url, exchange, body)
            if repeatable:
                with contextlib.suppress(*_BROKEN_CONNECTION):
                    return await client.execute(*request)
            return await client.execute(*request)

    async def _stream(self, server: OldServer, exchange: Exchange, body: Body, sender: "_ReplySender") -> RawReply:
        url, client = self._connect(server, exchange)
        try:
            with self._translating_failures(url):
                request = self._request(url, exchange, body)
                async with client.stream(*request) as response:
                    sender.begin(response.status, response.headers)
                    async for chunk in response.content:
                        await sender.add(bytes(chunk))
            trailers = _end_to_end(response.trailers.items())
        except NotReadyError as error:
            if not sender.started:
                raise
            if not sender.has_trailers:
                raise CutShortError("the old server's reply was cut short") from None
            trailers = [(name.decode(), text.decode()) for name, text in grpc_framing.error_reply(error).trailers]
        await sender.finish(trailers)
        return RawReply(response.status, {**dict(response.headers.items()), **dict(trailers)}, b"")

    def _connect(self, server: OldServer, exchange: Exchange) -> tuple[str, pyqwest.Client]:
        # The client would make such a path a part of the host's name, or turn it into another service's path.
        if not exchange.scope["raw_path"].startswith(b"/") or _NOT_CANONICAL.search(exchange.scope["path"]):
            raise InvalidArgumentError("expected a path that starts with a slash, and has no backslash, . or ..")
        is_grpc = grpc_framing.is_grpc(exchange)
        url, client = server.grpc_url if is_grpc else server.url, self._clients.get((server, is_grpc))
        if client is None:
            if len(self._clients) >= _MAX_CLIENTS:  # Edits to the file leave unused ones behind.
                self._clients.clear()
            client = self._clients[server, is_grpc] = pyqwest.Client(_new_transport(server, url, is_grpc))
        return url, client

    def _request(self, url: str, exchange: Exchange, body: Body) -> tuple[str, str, pyqwest.Headers, Body | None]:
        """The method, the URL, the headers and the content."""
        given = [(key.decode(), value.decode()) for key, value in exchange.scope["headers"] if (key + value).isascii()]
        headers = [(name, value) for name, value in _end_to_end(given) if name != "host"]
        # Where one host name served all clients, `old` easily names what is now the gateway.
        if any(name == _VIA and self._own_mark in value for name, value in headers):
            self._warn(url, "it leads back to this gateway; give the old server's own name, or its old_address")
            raise NotReadyError("the cut-over file's `old` leads back to this gateway")
        headers.append((_VIA, self._own_mark))
        return exchange.scope["method"], url + exchange.target, pyqwest.Headers(headers), body or None

    @contextlib.contextmanager
    def _translating_failures(self, url: str) -> Iterator[None]:
        try:
            yield
        except ValueError:
            raise InvalidArgumentError("the method, the path or a header is not valid HTTP") from None
        except _FAILURES as error:
            self._warn(url, error)
            raise NotReadyError("no healthy upstream: the old server did not answer; try again later") from None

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

    def begin(self, status: int, headers: pyqwest.Headers) -> None:
        # gRPC sends an error that has no message as headers alone.
        is_grpc = headers.get("content-type", "").encode().startswith(grpc_framing.CONTENT_TYPE)
        self.has_trailers = is_grpc and "grpc-status" not in headers
        self._start = {"type": "http.response.start", "status": status, "trailers": self.has_trailers}
        self._start["headers"] = _encoded(_end_to_end(headers.items()))
        self._length = -1 if self.has_trailers else int(headers.get("content-length", -1))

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


def _raw(response: pyqwest.FullResponse) -> RawReply:
    return RawReply(response.status, dict((*response.headers.items(), *response.trailers.items())), response.content)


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


def _end_to_end(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name not in _HOP_BY_HOP]


def _encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]
