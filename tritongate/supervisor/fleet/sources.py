"""Notices when a service's source changes, and which of its versions are still being copied in."""

import logging
import math
import os
import threading
import time
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Self

from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE
from model_repository_tools.repository.source_copy import LOG_SUFFIXES
from model_repository_tools.sources import locations
from model_repository_tools.sources.download import remote_state
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.process.file_changes import ChangeDetector, Growth, Snapshot, snapshot

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 2.0
_STORE_POLL_SECONDS = 10


class _StoreListing:
    """Lists an S3 or OSS source on a thread, so that a store which is away holds up no other service."""

    def __init__(self, service: ServiceConfig) -> None:
        self._service = service
        self._listing: Hashable = None
        self._changes = 0
        self._is_away = False
        self._list_at: float | None = None

    def read_first(self) -> None:
        if self._list_at is None:
            self._list()
            self._changes = 0

    def count_changes(self) -> int:
        if self._list_at is not None and time.monotonic() >= self._list_at:
            self._list_at = math.inf
            threading.Thread(target=self._list, daemon=True).start()
        return self._changes

    def _list(self) -> None:
        service = self._service
        try:
            listing = remote_state(service)
        except Exception as error:  # Whatever it is, the next listing must still be made.
            if not self._is_away:
                _log.warning("%s: its source cannot be listed, so it stays as it is: %s", service.name, error)
            self._is_away = True
        else:
            self._changes += listing != self._listing
            self._listing, self._is_away = listing, False
        is_store = self._is_away or self._listing is not None
        self._list_at = time.monotonic() + (service.poll_seconds or _STORE_POLL_SECONDS) if is_store else math.inf


class WatchedSource:
    """Create it before a build, so that a change during that build is noticed too. An HTTP URL never changes."""

    def __init__(self, service: ServiceConfig, own_paths: Collection[str] = (), earlier: Self | None = None) -> None:
        """Our `own_paths` inside a source are ignored. `earlier` watched the service before an edit."""
        location, source = service.location, Path(service.location)
        self._store = _StoreListing(service) if service.poll_seconds != 0 else None
        if source.name.startswith("saved_model.pb") or source.suffix == ".py":
            source = source.parent
        self._roots = [source] if location and not locations.is_url(location) else []
        own = map(os.path.abspath, own_paths)
        self._own_prefixes = tuple(f"{path}/" for path in own if not source.is_relative_to(path))
        self._data_files: set[Path] = set()
        self._growth = Growth(self._snapshot(), self._version_folder)
        if earlier and earlier._roots == self._roots:
            self._growth = earlier._growth
        self.changes = ChangeDetector(self._read_state, _QUIET_SECONDS)

    @property
    def growing(self) -> frozenset[int]:
        """The versions that were lately seen to grow in place. A build leaves them out."""
        return frozenset(int(folder.name) if folder.name.isdecimal() else 1 for folder in self._growth.folders)

    @property
    def is_servable(self) -> bool:
        return any((root / CONFIG_FILE).is_file() for root in self._roots)

    def start_following(self) -> None:
        """Call this before each build. A store's first listing waits until then, since the store may be slow."""
        if self._store:
            self._store.read_first()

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
                self.changes = ChangeDetector(self._read_state, _QUIET_SECONDS)

    def _read_state(self) -> object:
        if not self._store:  # The settings say never to follow this source.
            return None
        self._growth.observe(files := self._snapshot())
        return files, self.growing, self._store.count_changes()

    def _version_folder(self, file: Path) -> Path | None:
        root = self._roots[0]
        numbered = (one for one in reversed(file.parents) if one.is_relative_to(root) and one.name.isdecimal())
        return next(numbered, root if (root / "saved_model.pb").exists() else None)

    def _snapshot(self) -> Snapshot:
        return snapshot(*self._data_files, with_ctime=True).union(
            file
            for file in snapshot(*self._roots, with_ctime=True)
            if not file.path.endswith(LOG_SUFFIXES) and not f"{file.path}/".startswith(self._own_prefixes)
        )
