"""What /proc says about a process."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

LOOK_SECONDS = 0.2
_STOPPED_LOOKS = 25  # Looks, not seconds: a machine that was suspended as a whole has lost no process.


class Vitals:
    """Follows one child of `parent`. Once its number is another's, it counts as dead."""

    def __init__(self, pid: int, parent: int) -> None:
        self.pid = pid
        self._parent = parent
        self._stopped = 0

    def look(self) -> bool:
        """Whether it lives. Call this every LOOK_SECONDS; a process that stays stopped is killed."""
        state = _state(self.pid, self._parent)
        self._stopped = self._stopped + 1 if state == "T" else 0
        if self._stopped >= _STOPPED_LOOKS:
            self.kill()
        return state is not None

    def kill(self) -> None:
        if _state(self.pid, self._parent):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def children_of(parent: int) -> Iterator[tuple[int, list[str]]]:
    """Each live child's number and command line."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if _state(pid, parent):
            with contextlib.suppress(OSError):
                yield pid, os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")


def _state(pid: int, parent: int) -> str | None:
    try:
        state, found, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return state.decode() if int(found) == parent and state not in b"ZX" else None
