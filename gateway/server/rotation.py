"""Takes up the tokens that the supervisor has saved since the worker started."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from pathlib import Path

from gateway.dispatch.admission import Tokens
from gateway.dispatch.dispatcher import Dispatcher
from gateway.server.settings import WorkerSettings

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def tokens_of(settings: WorkerSettings) -> Tokens:
    return Tokens(settings.tokens, settings.service_tokens, waived=settings.clients_verified)


class Rotation:
    def __init__(self, settings: WorkerSettings, folder: Path, dispatcher: Dispatcher) -> None:
        self._settings = settings
        self._folder = folder
        self._dispatcher = dispatcher
        self._checked: set[str] = set()

    async def watch(self) -> None:
        """Runs until cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(OSError, ValueError):
                if (saved := WorkerSettings.load(self._folder)) != self._settings:
                    self._settings, self._dispatcher.tokens = saved, tokens_of(saved)
            if self._dispatcher.catalog.ready:
                self._check_names()

    def _check_names(self) -> None:
        """A misspelt name would leave the real service open."""
        names = self._settings.service_tokens.keys()
        for name in sorted(names - self._checked - self._dispatcher.catalog.services.keys()):
            _log.warning("there is a token for %r, but Triton serves no service of that name", name)
        self._checked |= names
