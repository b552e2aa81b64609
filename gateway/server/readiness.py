"""Readiness across workers. A probe reaches one worker but requests reach any, so all must be ready.

Each worker keeps a marker file in the shared folder, whose suffix says whether it is ready. The supervisor removes the
marker of a worker that died, so that the others carry the traffic until its replacement listens.
"""

import contextlib
import os
from pathlib import Path


class ReadinessMarkers:
    def __init__(self, folder: Path, workers: int) -> None:
        self._folder = folder
        self._needed = workers

    def all_ready(self) -> bool:
        states = self._states()
        if "waiting" in states or states.count("ready") < self._needed:
            return False
        self._needed = 1  # Only start-up waits for every worker. Later, one is enough.
        return True

    def any_running(self) -> bool:
        return not {"ready", "waiting"}.isdisjoint(self._states())

    def forget(self, pid: int) -> None:
        for state in ("ready", "waiting"):
            (self._folder / f"{pid}.{state}").unlink(missing_ok=True)

    def _states(self) -> list[str]:
        return [name.partition(".")[2] for name in os.listdir(self._folder)]


class Readiness:
    def __init__(self, folder: Path, workers: int) -> None:
        self._marks = ReadinessMarkers(folder, workers) if workers > 1 else None
        self._folder = folder
        self._mark: Path | None = None
        self._ready = False
        self.report(False)

    def report(self, ready: bool) -> None:
        self._ready = ready
        wanted = self._folder / f"{os.getpid()}.{'ready' if ready else 'waiting'}"
        if wanted != self._mark:
            self._move_mark(wanted)
        if ready and self._marks:
            self._marks.all_ready()  # Lets it notice that start-up is over, even if no probe comes.

    def _move_mark(self, wanted: Path) -> None:
        """On a disk too full even for a name, go without a marker until the next report. An outdated one would lie."""
        outdated, self._mark = self._mark, None
        try:
            if outdated:
                outdated.rename(wanted)
            else:
                wanted.touch()
            self._mark = wanted
        except OSError:
            if outdated:
                with contextlib.suppress(OSError):
                    outdated.unlink()

    def all_ready(self) -> bool:
        return self._ready and (self._marks is None or self._mark is None or self._marks.all_ready())
