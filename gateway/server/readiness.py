"""Readiness across workers. A probe reaches one worker but requests reach any, so all must be ready.

Each worker keeps a marker file in the shared folder, whose suffix says whether it is ready. The supervisor removes the
marker of a worker that died, so that the others carry the traffic until its replacement listens.
"""

import os
from pathlib import Path


class ReadinessMarkers:
    def __init__(self, folder: Path, workers: int) -> None:
        self._folder = folder
        self._needed = workers

    def all_ready(self) -> bool:
        states = [name.partition(".")[2] for name in os.listdir(self._folder)]
        if "waiting" in states or states.count("ready") < self._needed:
            return False
        self._needed = 1  # Only start-up waits for every worker. Later, one is enough.
        return True

    def forget(self, pid: int) -> None:
        for state in ("ready", "waiting"):
            (self._folder / f"{pid}.{state}").unlink(missing_ok=True)


class Readiness:
    def __init__(self, folder: Path, workers: int) -> None:
        self._marks = ReadinessMarkers(folder, workers) if workers > 1 else None
        self._mark = folder / f"{os.getpid()}.waiting"
        self._mark.touch()
        self._ready = False

    def report(self, ready: bool) -> None:
        if ready != self._ready:
            self._mark = self._mark.rename(self._mark.with_suffix(".ready" if ready else ".waiting"))
        self._ready = ready
        if ready and self._marks:
            self._marks.all_ready()  # Lets it notice that start-up is over, even if no probe comes.

    def all_ready(self) -> bool:
        return self._ready and (self._marks is None or self._marks.all_ready())
