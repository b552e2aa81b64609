"""The ASGI app of one gateway worker. It puts the pipeline together, and keeps it in step with the settings."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import Any

from gateway.cutover.comparisons import Comparisons
from gateway.cutover.review import Review
from gateway.cutover.sides import OurModels
from gateway.cutover.traffic import Cutover
from gateway.dispatch.budget import Budget
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.triton_pool import TritonPool
from gateway.metrics.counts import Counts
from gateway.metrics.declared import QUEUED, SETTINGS_HELD
from gateway.protocols.exchange import Exchange, Receive, Reply, Send
from gateway.protocols.routing import Router
from gateway.protocols.runner import Runner
from gateway.server import logs, status
from gateway.server.admission import Admission
from gateway.server.pipeline import Pipeline
from gateway.server.probes import Probes, ReadinessReport
from gateway.server.recent import RecentRequests
from gateway.server.sending import send_reply
from gateway.server.settings import WorkerSettings
from gateway.server.tracing import Tracer

_log = logging.getLogger(__name__)

_FIRST_CATALOG_SECONDS = 2
_REVIEW_SECONDS = 0.5
_SETTINGS_POLL_SECONDS, _STARTING_POLL_SECONDS = 0.5, 0.1


class App:
    """Must be created on the event loop that serves it."""

    def __init__(self, settings: WorkerSettings, pool: TritonPool, folder: Path) -> None:
        self._loop = asyncio.get_running_loop()
        self._folder = folder
        self._counts = counts = Counts(folder)
        self.budget = Budget(settings.max_flight_bytes, settings.max_flight_requests)
        self._dispatcher = dispatcher = Dispatcher(pool, folder, counts)
        catalog = dispatcher.catalog
        catalog.starting = frozenset(settings.starting)
        counts.sample(QUEUED, dispatcher.queued)

        access_log = logs.LogFile(settings.access_log) if settings.access_log else None
        recorder = logs.Recorder(settings) if settings.record else None
        self._files = [*filter(None, [access_log]), *(recorder.files if recorder else ())]

        self._readiness, probes = ReadinessReport(catalog, counts), Probes(folder, settings.workers)
        self._status_routes = status.http_routes(probes, counts.totals)
        if settings.metrics_path:
            self._status_routes.setdefault(settings.metrics_path, self._status_routes["/metrics"])
        health = status.GrpcHealthHandler(catalog, probes)

        own_routes, runner = {status.GRPC_HEALTH_PATH: health}, Runner(counts)
        router = Router(catalog, own_routes, cors=settings.cors, tensor_content=settings.tensor_content)
        self._admission = Admission(catalog, settings.token_checker())
        self._cutover = Cutover(OurModels(dispatcher, runner), Comparisons(dispatcher, counts, recorder), counts)
        self._review = Review(self._cutover, catalog, counts)
        tracer, recent = Tracer.from_environment(), RecentRequests(folder)
        self._pipeline = Pipeline(
            router, self._admission, dispatcher, runner, self._cutover, recorder, access_log, tracer, recent
        )
        self._apply(settings)
        counts.set(SETTINGS_HELD, {(): settings.generation})

    def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> Awaitable[None]:
        exchange = Exchange(scope, receive, self._loop.time(), self._settings.max_body_bytes, self.budget)
        if route := self._status_routes.get(scope["path"]):
            return self._send_status(exchange, route(scope["query_string"]), send)
        return self._pipeline.serve(exchange, send)

    async def _send_status(self, exchange: Exchange, reply: Reply, send: Send) -> None:
        with exchange.context:
            await send_reply(exchange, reply, send)

    async def run_background_tasks(self) -> None:
        """Runs until cancelled."""
        await asyncio.gather(
            self._dispatcher.catalog.watch(self._on_catalog_refresh),
            self._counts.keep_saving(),
            self._keep_reloading_settings(),
            *(file.keep_flushing() for file in self._files),
            self._keep_reviewing_cutover(),
            self._cutover.relay.keep_ending_abandoned_calls(),
        )

    async def wait_for_catalog(self) -> None:
        """Call this before serving, so that a restarted worker does not refuse its first requests."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.catalog.refresh_now(), _FIRST_CATALOG_SECONDS)

    async def close(self) -> None:
        for file in self._files:
            await file.flush()
        if self._pipeline.tracer:
            await self._pipeline.tracer.close()
        self._counts.close()

    def _on_catalog_refresh(self) -> None:
        self._readiness.refresh()
        self._follow_services()
        self._dispatcher.drop_unused_batchers()

    def _follow_services(self) -> None:
        names, plan = self._dispatcher.catalog.services.keys(), self._cutover.plan
        self.budget.share_among(len(names | plan.services.keys()) + 1 if plan else len(names))
        if plan:
            self._cutover.comparisons.evidence.follow(plan)

    def _apply(self, settings: WorkerSettings) -> None:
        self._settings, self._admission.tokens, plan = settings, settings.token_checker(), settings.cutover
        self._pipeline.recent.keep_for(settings.release_checked)
        if plan:
            self._cutover.set_plan(plan)
            self._review.report(self._admission.tokens)
        self._follow_services()

    async def _keep_reviewing_cutover(self) -> None:
        while self._settings.cutover:
            await asyncio.sleep(_REVIEW_SECONDS)
            if self._cutover.plan:
                with contextlib.suppress(OSError):
                    self._review.report(self._admission.tokens)

    async def _keep_reloading_settings(self) -> None:
        """The supervisor rotates tokens, and opens each service at start-up, by saving the settings again."""
        admission, catalog, reported = self._admission, self._dispatcher.catalog, set[str]()
        checked: object = None
        while True:
            await asyncio.sleep(_STARTING_POLL_SECONDS if catalog.starting else _SETTINGS_POLL_SECONDS)
            with contextlib.suppress(OSError, ValueError):
                saved = WorkerSettings.load(self._folder)
                if saved != self._settings or saved.generation != self._settings.generation:
                    self._apply(saved)
                    await catalog.refresh_now()  # First, so that a service is known by the time it opens.
                    catalog.starting = frozenset(saved.starting)
                    self._counts.set(SETTINGS_HELD, {(): saved.generation})
            current = admission.tokens, set(catalog.services)
            if catalog.ready and current != checked and not self._settings.token_names_checked:
                checked, mistakes = current, admission.tokens.mistakes(catalog.services)
                for mistake in sorted(mistakes - reported):
                    _log.warning("%s", mistake)
                reported = mistakes
