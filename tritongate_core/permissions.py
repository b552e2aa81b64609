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


def folder_limit(file: Path, source: Path, destination: Path) -> int:
    """The limit that the folders on the way to a file set on its copy in the folder `destination`.

    `source` is what the user named: the file, a folder above it, or the archive that it came from. A folder above that
    counts only against those who can reach the destination.
    """
    group, root = file.stat().st_gid, source.resolve()
    folders = (file.resolve() if file.is_relative_to(source) else root / file.name).parents
    inner = _limit_behind((one for one in folders if one.is_relative_to(root) and one.is_dir()), group)
    outer = _limit_behind((one for one in folders if not one.is_relative_to(root)), group)
    return inner & (outer | ~_limit_behind((destination, *destination.parents), None))


def _limit_behind(folders: Iterable[Path], group: int | None) -> int:
    """Without a `group`, that of any folder counts."""
    limit = ANY
    for status in map(os.stat, folders):
        if not status.st_mode & stat.S_IXOTH:
            limit &= 0o770 if status.st_mode & stat.S_IXGRP and group in (status.st_gid, None) else OWNER_ONLY
    return limit
