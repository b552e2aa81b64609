"""Readiness across workers: a probe reaches any one of them, and the next request any other.

Each worker keeps one mark in the shared folder, which says whether it is ready. The supervisor removes the mark
of a worker that died, and the others then carry the traffic until its replacement listens.
"""

from __future__ import annotations

import os
from pathlib import Path


class Marks:
    def __init__(self, folder: Path, workers: int) -> None:
        self._folder = folder
        self._needed = workers

    def all_ready(self) -> bool:
        states = [name.partition(".")[2] for name in os.listdir(self._folder)]
        if "waiting" in states or states.count("ready") < self._needed:
            return False
        self._needed = 1  # Only the start waits for the full number.
        return True

    def forget(self, pid: int) -> None:
        for state in ("ready", "waiting"):
            (self._folder / f"{pid}.{state}").unlink(missing_ok=True)


class Readiness:
    def __init__(self, folder: Path, workers: int) -> None:
        self._marks = Marks(folder, workers) if workers > 1 else None
        self._mark = folder / f"{os.getpid()}.waiting"
        self._mark.touch()
        self._ready = False

    def report(self, ready: bool) -> None:
        if ready != self._ready:
            self._mark = self._mark.rename(self._mark.with_suffix(".ready" if ready else ".waiting"))
        self._ready = ready
        if ready and self._marks:
            self._marks.all_ready()  # It must see the full number once, whether or not a probe comes.

    def all_ready(self) -> bool:
        return self._ready and (self._marks is None or self._marks.all_ready())
