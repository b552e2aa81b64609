"""The ASGI app of one gateway worker."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from gateway.dispatch.admission import RateLimiter
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.link import Link
from gateway.protocols import eas, mindspore, tf_serving_rest, unary
from gateway.protocols.exchange import LARGE, TEXT, Exchange, Front, Limits, Receive, Reply
from gateway.protocols.tf_serving_grpc import TfServingGrpc
from gateway.server import access_log, health, metrics, rotation
from gateway.server.appender import Appender
from gateway.server.deadlines import Deadlines
from gateway.server.readiness import Readiness
from gateway.server.recorder import Recorder
from gateway.server.settings import WorkerSettings
from tritongate_core.errors import CallError, DeadlineExceededError, InternalError, QueueFullError
from tritongate_core.wire.mindspore.grpc_codec import PREDICT as MINDSPORE_PREDICT

Send = Callable[[Mapping[str, Any]], Awaitable[None]]

_log = logging.getLogger(__name__)

_MEETING_SECONDS = 2
_READING_SECONDS = 30


class App:
    """Must be made on the event loop that serves it."""

    def __init__(self, settings: WorkerSettings, link: Link, folder: Path) -> None:
        self._loop = asyncio.get_running_loop()
        self._limits = Limits(settings.max_body_bytes, settings.max_flight_bytes)
        self._most_requests = settings.max_flight_requests
        log = Appender(settings.access_log) if settings.access_log else None
        recording = Appender(settings.record, settings.record_max_bytes) if settings.record else None
        self._files = [file for file in (log, recording) if file]
        self._access_log = log and access_log.AccessLog(log)
        self._metrics = metrics.Metrics(folder)
        self._folder = folder
        self._dispatcher = dispatcher = Dispatcher(
            link,
            rotation.tokens_of(settings),
            RateLimiter(folder),
            self._metrics.count_call,
            Recorder(recording, settings.record_rate) if recording else None,
        )
        self._rotation = rotation.Rotation(settings, folder, dispatcher)
        self._deadlines = Deadlines()
        self._readiness = Readiness(folder, settings.workers)
        self._status_routes = {"/healthz": self._health, "/readyz": self._ready, "/metrics": self._scrape}
        self._eas = eas.Eas(dispatcher)
        self._tf_serving_rest = tf_serving_rest.TfServingRest(dispatcher)
        self._tf_serving_grpc = TfServingGrpc(dispatcher)
        self._mindspore_rest = mindspore.MindSporeRest(dispatcher)
        self._grpc_routes: dict[str, Front] = {
            MINDSPORE_PREDICT: mindspore.MindSporeGrpc(dispatcher),
            health.CHECK: health.Health(dispatcher.catalog, self._readiness.all_ready),
        }

    async def run_chores(self) -> None:
        """Runs until cancelled."""
        await asyncio.gather(
            self._dispatcher.catalog.watch(self._readiness.report),
            self._metrics.keep_saving(self._dispatcher.queued),
            self._rotation.watch(),
            *(file.keep_flushing() for file in self._files),
        )

    async def meet_triton(self) -> None:
        """So that a worker which replaces another does not refuse its first requests."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.catalog.catch_up(), _MEETING_SECONDS)

    async def close(self) -> None:
        for file in self._files:
            await file.flush()

    def _front(self, exchange: Exchange) -> Front:
        path = exchange.scope["path"]
        if eas.PREDICT in path:
            return self._eas
        if exchange.headers.get(b"content-type", b"").startswith(unary.CONTENT_TYPE):
            return self._grpc_routes.get(path, self._tf_serving_grpc)
        if path.startswith(tf_serving_rest.ROUTE):
            return self._tf_serving_rest
        if mindspore.ROUTE in path:
            return self._mindspore_rest
        return self._tf_serving_rest if path.startswith("/v1/") else self._eas

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, self._loop.time(), self._limits)
        headers: list[tuple[bytes, bytes]] = []
        route = self._status_routes.get(scope["path"])
        status, content_type, body, trailers = route() if route else await self._answer(exchange, headers)
        headers.append((b"content-type", content_type))
        if not trailers:
            headers.append((b"content-length", b"%d" % len(body)))
        # A body that missed the deadline is not waited for again.
        unread = (
            not (exchange.received or trailers) and scope["method"] == "POST" and self._loop.time() < exchange.deadline
        )
        try:
            await send(
                {"type": "http.response.start", "status": status, "headers": headers, "trailers": bool(trailers)}
            )
            if len(body) > LARGE:
                body = await self._send_most(body, send)
            await send({"type": "http.response.body", "body": body, "more_body": unread})
            if trailers:
                await send({"type": "http.response.trailers", "headers": trailers})
            elif unread:
                await exchange.discard_body()
                await send({"type": "http.response.body"})
        except OSError:
            pass  # The caller left, or stopped reading.

    async def _send_most(self, body: bytes, send: Send) -> bytes:
        """Returns the last piece. A reply counts as in flight until its caller has read it."""
        last = (len(body) - 1) // LARGE * LARGE
        self._limits.held += len(body)
        try:
            for start in range(0, last, LARGE):
                async with asyncio.timeout(_READING_SECONDS):
                    await send({"type": "http.response.body", "body": body[start : start + LARGE], "more_body": True})
        finally:
            self._limits.held -= len(body)
        return body[last:]

    async def _answer(self, exchange: Exchange, headers: list[tuple[bytes, bytes]]) -> Reply:
        """Nothing may escape from here: the listener would send a gRPC call's exception as a success."""
        started = time.perf_counter()  # The loop's own clock counts whole milliseconds.
        front = self._front(exchange)
        try:
            if self._deadlines.watch(exchange) > self._most_requests:
                raise QueueFullError(
                    "the gateway has as many requests as --max-flight-requests allows; try again later"
                )
            reply = await front.handle(exchange)
        except (Exception, asyncio.CancelledError) as error:
            cause = self._cause(exchange, error)
            exchange.outcome, reply = cause.status, front.refusal(exchange, cause)
        finally:
            self._deadlines.release(exchange)
            exchange.release()
        service, seconds = getattr(exchange, "service", None), time.perf_counter() - started
        self._metrics.count_request(service, front.name, exchange.outcome, seconds)
        if self._access_log:
            headers.append((access_log.ID_HEADER, self._access_log.add(exchange, service, front.name, reply, seconds)))
        return reply

    def _cause(self, exchange: Exchange, error: BaseException) -> CallError:
        if isinstance(error, CallError):
            # Its frames hold the request's tensors and, through a future, itself: only a collection would free them.
            error.__traceback__ = error.__context__ = None
            return error
        if not isinstance(error, asyncio.CancelledError):
            _log.error("A request to %r failed", exchange.scope["path"][:200], exc_info=error)
            return InternalError("the gateway failed; its log has the details")
        if not self._deadlines.release(exchange):
            raise error
        allowed = round((exchange.deadline - exchange.started) * 1000)
        return DeadlineExceededError(f"no answer within the deadline of {allowed} ms")

    def _health(self) -> Reply:
        return Reply(200, TEXT, b"ok\n")

    def _ready(self) -> Reply:
        if self._readiness.all_ready():
            return Reply(200, TEXT, b"ready\n")
        return Reply(503, TEXT, b"not ready: Triton is away, still loading, or has no service\n")

    def _scrape(self) -> Reply:
        self._metrics.save(self._dispatcher.queued())
        return Reply(200, metrics.CONTENT_TYPE, metrics.render(self._folder))
