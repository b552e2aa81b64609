"""Readiness across workers: a probe reaches any one of them, and the next request any other."""

from __future__ import annotations

import os
from pathlib import Path


class Readiness:
    def __init__(self, folder: Path, workers: int) -> None:
        self._mark = folder / f"{os.getpid()}.ready"
        self._workers = workers
        self._ready = False

    def report(self, ready: bool) -> None:
        if ready and not self._ready:
            self._mark.touch()
        elif self._ready and not ready:
            self._mark.unlink(missing_ok=True)
        self._ready = ready

    def all_ready(self) -> bool:
        return self._ready and (self._workers == 1 or len(list(self._mark.parent.glob("*.ready"))) >= self._workers)
