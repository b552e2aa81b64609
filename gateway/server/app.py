"""The ASGI app of one gateway worker."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gateway.cutover.traffic import Cutover, Delivery
from gateway.dispatch.context import LARGE_BYTES
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.triton_pool import TritonPool
from gateway.metrics.counts import Counts
from gateway.metrics.declared import QUEUED
from gateway.protocols.exchange import SLOW_READER_SECONDS, Exchange, ProtocolHandler, Receive, Reply, Send
from gateway.protocols.mindspore import INSTANCE_FAILED
from gateway.protocols.routing import Router
from gateway.protocols.runner import HandlerRunner
from gateway.server import logs, status
from gateway.server.probes import WorkerProbes
from gateway.server.settings import WorkerSettings
from tritongate_core.request_files.recording import RecordedRequest

_log = logging.getLogger(__name__)

_FIRST_CATALOG_SECONDS = 2
_SETTINGS_POLL_SECONDS, _STARTING_POLL_SECONDS = 0.5, 0.1


class App:
    """Must be created on the event loop that serves it."""

    def __init__(self, settings: WorkerSettings, pool: TritonPool, folder: Path) -> None:
        self._loop = asyncio.get_running_loop()
        self._settings = settings
        self._folder = folder
        self._counts = Counts(folder)
        self._runner = HandlerRunner(settings.max_flight_bytes, settings.max_flight_requests, self._counts)
        self._budget = self._runner.budget
        self._access_log = logs.LogFile(settings.access_log) if settings.access_log else None
        self._files = [self._access_log] if self._access_log else []
        self._recorder = None
        if settings.record:
            self._recorder = logs.Recorder(
                settings.record, settings.record_max_bytes, settings.record_rate, compares=bool(settings.cutover)
            )
            self._files += self._recorder.files
        dispatcher = Dispatcher(pool, settings.token_checker(), folder, self._counts)
        self._dispatcher = dispatcher
        dispatcher.catalog.starting = frozenset(settings.starting)
        self._probes = WorkerProbes(dispatcher.catalog, self._counts, settings.workers)
        self._probes.plan = settings.cutover
        self._counts.sample(QUEUED, dispatcher.queued)
        self._status_routes = status.http_routes(self._probes, self._counts.totals)
        if settings.metrics_path:
            self._status_routes.setdefault(settings.metrics_path, self._status_routes["/metrics"])
        health = status.GrpcHealthHandler(dispatcher, self._probes)
        self._router = Router(dispatcher, {status.GRPC_HEALTH_PATH: health}, cors=settings.cors)
        self._cutover = settings.cutover and Cutover(
            settings.cutover,
            dispatcher,
            self._runner,
            self._counts,
            self._recorder,
            max_bytes=settings.max_flight_bytes,
            max_requests=settings.max_flight_requests,
        )

    async def run_background_tasks(self) -> None:
        """Runs until cancelled."""
        await asyncio.gather(
            self._dispatcher.catalog.watch(self._on_catalog_refresh),
            self._counts.keep_saving(),
            self._keep_reloading_settings(),
            *(file.keep_flushing() for file in self._files),
            *([self._cutover.old.keep_ending_abandoned_calls()] if self._cutover else []),
        )

    async def wait_for_catalog(self) -> None:
        """Call this before serving, so that a restarted worker does not refuse its first requests."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.catalog.refresh_now(), _FIRST_CATALOG_SECONDS)

    async def close(self) -> None:
        for file in self._files:
            await file.flush()
        self._counts.close()

    def _on_catalog_refresh(self) -> None:
        self._probes.refresh()
        self._budget.share_among(len(self._dispatcher.catalog.services))
        self._dispatcher.drop_unused_batchers()

    async def _keep_reloading_settings(self) -> None:
        """The supervisor rotates tokens, and opens each service at start-up, by saving the settings again."""
        dispatcher, catalog, reported = self._dispatcher, self._dispatcher.catalog, set[str]()
        checked: object = None
        while True:
            await asyncio.sleep(_STARTING_POLL_SECONDS if catalog.starting else _SETTINGS_POLL_SECONDS)
            with contextlib.suppress(OSError, ValueError):
                if (saved := WorkerSettings.load(self._folder)) != self._settings:
                    self._settings, dispatcher.tokens = saved, saved.token_checker()
                    self._probes.plan = saved.cutover
                    if self._cutover and saved.cutover:
                        self._cutover.set_plan(saved.cutover)
            if catalog.starting != (starting := frozenset(self._settings.starting)):
                await catalog.refresh_now()  # First, so that a service is known by the time it opens.
                catalog.starting = starting
            current = dispatcher.tokens, set(catalog.services)
            if catalog.ready and current != checked and not self._settings.token_names_checked:
                checked, mistakes = current, dispatcher.tokens.mistakes(catalog.services)
                for mistake in sorted(mistakes - reported):
                    _log.warning("%s", mistake)
                reported = mistakes

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        path = scope["path"]
        cutover = self._cutover
        if cutover and (cutover.plan.is_empty or path == status.GRPC_HEALTH_PATH):
            cutover = None
        budget = cutover.budget if cutover else self._budget
        exchange = Exchange(scope, receive, self._loop.time(), self._settings.max_body_bytes, budget)
        if route := self._status_routes.get(path):
            reply = route(scope["query_string"])
        elif cutover:
            handler = self._router.handler_for(exchange)
            delivery = await cutover.answer(handler, exchange, send)
            self._log_request(handler, delivery)
            if delivery.unfinished:
                raise ConnectionResetError(delivery.exchange.error)  # Nothing else makes the listener break off.
            if delivery.reply is None:
                return
            exchange, reply = delivery.exchange, delivery.reply
        else:
            handler = self._router.handler_for(exchange)
            recording = self._recorder and self._recorder.wants_sample()
            reply = await (
                self._run_and_record(handler, exchange) if recording else self._runner.run(handler, exchange)
            )
            if self._access_log:
                self._log_request(handler, Delivery(exchange, reply))
        code, content_type, body, trailers = reply
        headers = exchange.reply_headers
        headers.append((b"content-type", content_type))
        if not trailers:
            headers.append((b"content-length", b"%d" % len(body)))
        # Drain a request body that was left unread, unless it has already missed the deadline.
        unread = not (exchange.body_complete or trailers) and scope["method"] == "POST"
        unread = unread and self._loop.time() < exchange.context.deadline
        try:
            await send({"type": "http.response.start", "status": code, "headers": headers, "trailers": bool(trailers)})
            if len(body) > LARGE_BYTES:
                body = await self._send_all_but_last(body, send, exchange.context.charged_to)
            await send({"type": "http.response.body", "body": body, "more_body": unread})
            if trailers:
                await send({"type": "http.response.trailers", "headers": trailers})
            elif unread:
                await exchange.discard_body()
                await send({"type": "http.response.body"})
        except OSError:
            pass  # The client disconnected, or stopped reading.

    async def _run_and_record(self, handler: ProtocolHandler, exchange: Exchange) -> Reply:
        decoded: list[RecordedRequest] = []
        exchange.context.on_decoded = decoded.append
        reply = await self._runner.run(handler, exchange)
        if self._recorder and exchange.outcome in (200, INSTANCE_FAILED):
            self._recorder.add_sample(decoded)
        return reply

    def _log_request(self, handler: ProtocolHandler, delivery: Delivery) -> None:
        if self._access_log:
            request_id = logs.log_request(self._access_log, handler.name, delivery)
            delivery.exchange.reply_headers.append((logs.REQUEST_ID_HEADER, request_id))

    async def _send_all_but_last(self, body: bytes, send: Send, service: str) -> bytes:
        """Send a large reply in pieces, and return the last. It counts against the memory budget until it is read."""
        last = (len(body) - 1) // LARGE_BYTES * LARGE_BYTES
        self._budget.bytes.add(service, len(body))
        try:
            for start in range(0, last, LARGE_BYTES):
                piece = body[start : start + LARGE_BYTES]
                async with asyncio.timeout(SLOW_READER_SECONDS):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
        finally:
            self._budget.bytes.add(service, -len(body))
        return body[last:]
