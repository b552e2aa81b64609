"""Detects changed files by polling, which unlike inotify also works on network and container mounts."""

import contextlib
import logging
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tritongate_core.files import STAGING_SUFFIX, walk

_log = logging.getLogger(__name__)
_IGNORED_NAMES = ("__pycache__", ".git")
_GROWING_SECONDS = 30
_MIN_POLL_SECONDS = 0.25
_READ_WHOLE = (".onnx", "config.pbtxt")  # Half of such a file does not load, and people write them in place.
_MAX_CPU_SHARE = 0.02  # Of one core: a large tree is polled less often.


class FileState(NamedTuple):
    """A folder has only a path, with zeros for the rest."""

    path: str
    inode: int = 0
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0


Snapshot = frozenset[FileState]


def snapshot(*paths: Path, with_ctime: bool = False) -> Snapshot:
    """The result differs once a file at or below these paths has been added, removed, replaced or written to.

    The ctime also shows a chmod, and a copy that keeps the mtime. A new hard link changes it too, so models omit it.
    """
    found = set()
    for root in paths:
        for path in (root, *walk(root, _is_watched, strict=False)):
            with contextlib.suppress(OSError):
                status = path.stat()
                contents = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns if with_ctime else 0
                found.add(FileState(str(path)) if stat.S_ISDIR(status.st_mode) else FileState(str(path), *contents))
    return frozenset(found)


def _is_watched(path: Path) -> bool:
    return path.name not in _IGNORED_NAMES and not path.name.endswith(STAGING_SUFFIX)


class Growth:
    """Notices folders that grow in place. If a copy stalls, half of a vocabulary loads, and gives wrong answers."""

    def __init__(self, first: Snapshot, folder_of: Callable[[Path], Path | None]) -> None:
        """`folder_of` gives the version's or model's folder that a file belongs to."""
        self._seen = first
        self._folder_of = folder_of
        self._grew_at: dict[Path, float] = {}

    @property
    def folders(self) -> frozenset[Path]:
        """Those that have grown lately."""
        now = time.monotonic()
        return frozenset(folder for folder, moment in self._grew_at.items() if now - moment < _GROWING_SECONDS)

    def observe(self, files: Snapshot) -> None:
        before, self._seen = self._seen, files
        earlier = {file.path: file for file in before} if files != before else {}
        for file in files - before:
            folder, was = self._folder_of(Path(file.path)), earlier.get(file.path)
            if folder is None or str(folder) not in earlier or file.path.endswith(_READ_WHOLE):
                continue
            is_longer = was and was.inode == file.inode and was.size < file.size
            if is_longer or not (was or _was_replaced(folder, before, files)):
                if folder not in self.folders:
                    advice = "move a finished folder in to have it served at once"
                    _log.info("%s is growing, and must be still for %d s; %s", folder, _GROWING_SECONDS, advice)
                self._grew_at[folder] = time.monotonic()


def _was_replaced(folder: Path, before: Snapshot, after: Snapshot) -> bool:
    """Whether it had files, and has none of those any more, as when another folder was moved into its place."""
    inodes = {file.inode for file in before if file.inode and file.path.startswith(f"{folder}/")}
    return bool(inodes) and inodes.isdisjoint(file.inode for file in after)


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
