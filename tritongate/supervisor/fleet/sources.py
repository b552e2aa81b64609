"""Notices when a service's local source changes."""

import os
from collections.abc import Collection
from pathlib import Path

from model_repository_tools.sources import locations
from tritongate.supervisor.process.file_changes import ChangeDetector, Snapshot, snapshot

_QUIET_SECONDS = 2.0
_LOG_SUFFIXES = (".log", "nohup.out")  # Ignored, since a folder with a log in it would never stop changing.


class WatchedSource:
    """Create it before a build, so that a change during that build is noticed too. A URL never changes."""

    def __init__(self, location: str, own_paths: Collection[str] = ()) -> None:
        """`own_paths` are the files and folders that we write ourselves. Inside a source, they are ignored."""
        source = Path(location)
        if source.name.startswith("saved_model.pb") or source.suffix == ".py":
            source = source.parent
        self._roots = [source] if location and not locations.is_url(location) else []
        own = map(os.path.abspath, own_paths)
        self._own_prefixes = tuple(f"{path}/" for path in own if not source.is_relative_to(path))
        self._data_files: set[Path] = set()
        self.changes = ChangeDetector(self._snapshot, _QUIET_SECONDS)

    def size(self) -> float:
        """In bytes; infinite for a URL."""
        return sum(file.size for file in self._snapshot()) if self._roots else float("inf")

    def include(self, export: Path, data_files: Collection[Path]) -> None:
        """Also watch the files that an export names, whatever they are called and even if they are still missing."""
        is_local = any(map(export.is_relative_to, self._roots))  # Rather than a download, or out of an archive.
        if is_local and not self._data_files.issuperset(data_files):
            changed = self.changes.changed_again()
            self._data_files.update(data_files)
            if not changed:
                self.changes = ChangeDetector(self._snapshot, _QUIET_SECONDS)

    def _snapshot(self) -> Snapshot:
        return snapshot(*self._data_files).union(
            file
            for file in snapshot(*self._roots)
            if not file.path.endswith(_LOG_SUFFIXES) and not f"{file.path}/".startswith(self._own_prefixes)
        )
