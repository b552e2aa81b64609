"""The ASGI app of one gateway worker."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from gateway.dispatch.admission import RateLimiter, Tokens
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.link import Link
from gateway.errors import CallError, DeadlineError, ServerError
from gateway.protocols.eas import Eas
from gateway.protocols.exchange import TEXT, Exchange, Receive, Reply
from gateway.server import metrics
from gateway.server.deadlines import Deadlines
from gateway.server.readiness import Readiness
from gateway.server.settings import Settings

Send = Callable[[Mapping[str, Any]], Awaitable[None]]

_log = logging.getLogger(__name__)


class App:
    """Must be made on the event loop that serves it."""

    def __init__(self, settings: Settings, link: Link, folder: Path) -> None:
        self._loop = asyncio.get_running_loop()
        self._body_limit = settings.max_body_bytes
        self._metrics = metrics.Metrics(folder)
        tokens = Tokens(settings.tokens, settings.service_tokens)
        self._dispatcher = Dispatcher(link, tokens, RateLimiter(folder), self._metrics.count_call)
        self._eas = Eas(self._dispatcher)
        self._token_names = set(settings.service_tokens)
        self._deadlines = Deadlines()
        self._readiness = Readiness(folder, settings.workers)
        self._status_routes = {"/healthz": self._health, "/readyz": self._ready, "/metrics": self._scrape}

    async def run_chores(self) -> None:
        """Runs until cancelled."""
        await asyncio.gather(self._dispatcher.catalog.watch(self._on_catalog), self._metrics.keep_saving())

    def _on_catalog(self, ready: bool) -> None:
        self._readiness.report(ready)
        if ready:  # A misspelt name would leave the real service open.
            for name in sorted(self._token_names - self._dispatcher.catalog.services.keys()):
                _log.warning("there is a token for %r, but Triton serves no service of that name", name)
            self._token_names.clear()

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, self._loop.time(), self._body_limit)
        route = self._status_routes.get(scope["path"])
        status, content_type, body = route() if route else await self._answer(exchange)
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        # A body that missed the deadline is not waited for again.
        unread = not exchange.received and scope["method"] == "POST" and self._loop.time() < exchange.deadline
        try:
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body, "more_body": unread})
            if unread:
                await exchange.discard_body()
                await send({"type": "http.response.body"})
        except OSError:
            pass  # The caller left.

    async def _answer(self, exchange: Exchange) -> Reply:
        started = time.perf_counter()  # The loop's own clock counts whole milliseconds.
        protocol = self._eas
        self._deadlines.watch(exchange)
        try:
            reply = await protocol.handle(exchange)
        except CallError as error:
            reply = protocol.refusal(error)
        except asyncio.CancelledError:
            if not self._deadlines.release(exchange):
                raise
            allowed = round((exchange.deadline - exchange.started) * 1000)
            reply = protocol.refusal(DeadlineError(f"no answer within the service's deadline of {allowed} ms"))
        except Exception:
            _log.exception("A request to %r failed", exchange.scope["path"][:200])
            reply = protocol.refusal(ServerError("the gateway failed; its log has the details"))
        self._deadlines.release(exchange)
        self._metrics.count_request(exchange.service, protocol.name, reply.status, time.perf_counter() - started)
        return reply

    def _health(self) -> Reply:
        return Reply(200, TEXT, b"ok\n")

    def _ready(self) -> Reply:
        if self._readiness.all_ready():
            return Reply(200, TEXT, b"ready\n")
        return Reply(503, TEXT, b"not ready: Triton is away, still loading, or has no service\n")

    def _scrape(self) -> Reply:
        return Reply(200, metrics.CONTENT_TYPE, self._metrics.render())
