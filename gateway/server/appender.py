"""Appends lines to a file that all workers share, without ever holding up a request."""

from __future__ import annotations

import asyncio
import fcntl
import logging
import os

_log = logging.getLogger(__name__)

_FLUSH_SECONDS = 0.2
_MOST_WAITING = 32 << 20  # bytes. If the disk or the reader is slower than this allows, lines are dropped.
STANDARD_OUTPUT = "-"


class Appender:
    def __init__(self, path: str, largest: int | None = None) -> None:
        """No line is added that would make the file larger than `largest` bytes."""
        self.full = False
        self._path = path
        self._largest = largest
        self._lines: list[bytes] = []
        self._waiting = 0
        self._complained = False

    def add(self, line: bytes) -> None:
        if self._waiting < _MOST_WAITING:
            self._lines.append(line)
            self._waiting += len(line)

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await self.flush()

    async def flush(self) -> None:
        lines, self._lines, self._waiting = self._lines, [], 0
        if not lines and not self.full:
            return
        try:
            await asyncio.to_thread(self._write, lines)
            self._complained = False
        except OSError as error:
            if not self._complained:
                _log.warning("cannot write to %r, so lines are lost: %s", self._path, error.strerror)
            self._complained = True

    def _write(self, lines: list[bytes]) -> None:
        if self._path == STANDARD_OUTPUT:
            for line in lines:  # A pipe keeps only a short write whole.
                os.write(1, line)
            return
        # Opened each time, so that the file can be rotated by renaming it.
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = os.fstat(file.fileno()).st_size
            self.full = self.full and size > 0
            for line in lines:
                if self._largest is not None and size + len(line) > self._largest:
                    self.full = self.full or len(line) <= self._largest
                else:
                    size += file.write(line)
