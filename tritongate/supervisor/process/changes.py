"""Notices changed files by looking again and again, which also works on network and container mounts."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

Stamp = frozenset[tuple[str, int, int, int]]
"""Each file's path, inode, size and time of change."""

_NOT_CONTENT = ("__pycache__", ".git", ".tritongate-staging")
_LOOK_SECONDS = 0.25
_IDLE_PER_LOOK = 50  # However many files there are, looking takes at most 2% of a core.


def stamp(*paths: Path) -> Stamp:
    """Differs once a file at or below these paths has been added, removed, replaced or written to."""
    return frozenset(entry for path in paths for entry in _walk(str(path), ()))


def _walk(path: str, above: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, int, int, int]]:
    try:
        status = os.stat(path)
        names = os.listdir(path) if os.path.isdir(path) else None
    except OSError:
        return
    if names is None:
        yield path, status.st_ino, status.st_size, status.st_mtime_ns
    elif (folder := (status.st_dev, status.st_ino)) not in above:  # A link may lead in a circle.
        yield path, 0, 0, 0
        for name in names:
            if name not in _NOT_CONTENT:
                yield from _walk(os.path.join(path, name), (*above, folder))


class Changes:
    """Reports a change once the files have been still for a while, so that a copy can end first."""

    def __init__(self, look: Callable[[], object], quiet_seconds: float) -> None:
        self._look = look
        self._quiet_seconds = quiet_seconds
        self._reported = self._seen = look()
        self._seen_at = self._next_look = time.monotonic()

    def settled(self) -> bool:
        started = time.monotonic()
        if started < self._next_look:
            return False
        found, now = self._look(), time.monotonic()
        self._next_look = now + max(_LOOK_SECONDS, (now - started) * _IDLE_PER_LOOK)
        if found != self._seen:
            self._seen, self._seen_at = found, now
        elif found != self._reported and now - self._seen_at >= self._quiet_seconds:
            self._reported = found
            return True
        return False

    def moved_on(self) -> bool:
        """Whether the files changed again since the last report. If so, another report will follow."""
        if self._look() != self._reported:
            self._reported = None
        return self._reported is None
