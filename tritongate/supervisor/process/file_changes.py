"""Detects changed files by polling, which unlike inotify also works on network and container mounts."""

import contextlib
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tritongate_core.files import STAGING_SUFFIX, walk

_IGNORED_NAMES = ("__pycache__", ".git")
_MIN_POLL_SECONDS = 0.25
_MAX_CPU_SHARE = 0.02  # Of one core: a large tree is polled less often.


class FileState(NamedTuple):
    """A folder has only a path, with zeros for the rest."""

    path: str
    inode: int = 0
    size: int = 0
    mtime_ns: int = 0


Snapshot = frozenset[FileState]


def snapshot(*paths: Path) -> Snapshot:
    """The result differs once a file at or below these paths has been added, removed, replaced or written to."""
    found = set()
    for root in paths:
        for path in (root, *walk(root, _is_watched, strict=False)):
            with contextlib.suppress(OSError):
                status = path.stat()
                contents = () if stat.S_ISDIR(status.st_mode) else (status.st_ino, status.st_size, status.st_mtime_ns)
                found.add(FileState(str(path), *contents))
    return frozenset(found)


def _is_watched(path: Path) -> bool:
    return path.name not in _IGNORED_NAMES and not path.name.endswith(STAGING_SUFFIX)


class ChangeDetector:
    """Debounces changes to what `read_state` returns, so that a copy in progress can finish first."""

    def __init__(self, read_state: Callable[[], object], quiet_seconds: float) -> None:
        self._read_state = read_state
        self._quiet_seconds = quiet_seconds
        self._reported = self._seen = read_state()
        self._seen_at = self._next_poll = time.monotonic()

    def poll(self) -> bool:
        """True once for each change, after the state has stayed the same for `quiet_seconds`."""
        started = time.monotonic()
        if started < self._next_poll:
            return False
        state, now = self._read_state(), time.monotonic()
        self._next_poll = now + max(_MIN_POLL_SECONDS, (now - started) / _MAX_CPU_SHARE)
        if state != self._seen:
            self._seen, self._seen_at = state, now
        elif state != self._reported and now - self._seen_at >= self._quiet_seconds:
            self._reported = state
            return True
        return False

    def changed_again(self) -> bool:
        """Whether the state has changed since `poll` last returned True. If so, `poll` will report that too."""
        if self._read_state() != self._reported:
            self._reported = None
        return self._reported is None
