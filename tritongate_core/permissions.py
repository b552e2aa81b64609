"""Keeps each copy of a user's data from being more open than its source."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

ANY, OWNER_ONLY = 0o777, 0o700
"""Limits on a file's mode."""


def create_like(source: Path, target: Path, limit: int = ANY) -> None:
    """Create `target` empty, with no permission that `source`, `limit` or the umask denies. Writing to it keeps those.

    Its owner may always read and write it, so that a later build can replace it.
    """
    status = source.stat()
    mode = status.st_mode & limit & ANY | 0o600
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    target.touch(mode)
    if mode & stat.S_IRGRP and not mode & stat.S_IROTH:  # Only the source's own group may read it.
        with contextlib.suppress(OSError):
            os.chown(target, -1, status.st_gid)
        if target.stat().st_gid != status.st_gid:
            target.chmod(mode & OWNER_ONLY)


def limit_behind(folders: Iterable[Path], group: int) -> int:
    """The limit for a copy of a file of this group, if the file can be reached only through all of these folders."""
    limit = ANY
    for status in map(os.stat, folders):
        if not status.st_mode & stat.S_IXOTH:
            limit &= 0o770 if status.st_mode & stat.S_IXGRP and status.st_gid == group else OWNER_ONLY
    return limit
