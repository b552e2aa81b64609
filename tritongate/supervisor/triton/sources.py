"""Rebuilds a service when its local source changes."""

import functools
import glob
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from model_repository_tools.sources import locations
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.process.file_changes import ChangeDetector, Snapshot, snapshot
from tritongate_core.manifest import model_prefix

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 2.0
_LOG_SUFFIXES = (".log", "nohup.out")  # Ignored, since a folder with a log in it would never stop changing.


class SourceWatcher:
    """Create it before the first build, so that a change during that build is noticed too."""

    def __init__(self, services: Sequence[ServiceConfig], own_files: Iterable[str | None] = ()) -> None:
        """`own_files` are those that we write ourselves, such as a recording. Inside a source, they are ignored."""
        self._own_files = {os.path.abspath(file) for file in own_files if file}
        self._held_back: frozenset[str] = frozenset()
        self._watched = [
            (service, ChangeDetector(functools.partial(self._snapshot, Path(service.location)), _QUIET_SECONDS))
            for service in services
            if service.location and not locations.is_url(service.location)
        ]

    def held_back(self) -> frozenset[str]:
        """The model prefixes of the services that are being built, or were built from a source that kept changing.

        Those models may come from a half-copied source, so Triton must not load them. Any thread may call this.
        """
        return self._held_back

    def rebuild_changed(self, build: Callable[[ServiceConfig], bool]) -> None:
        """`build` returns whether it succeeded."""
        for service, changes in self._watched:
            if changes.poll():
                before, prefix = self._held_back, model_prefix(service.name)
                self._held_back = before | {prefix}
                try:
                    built = build(service)
                except Exception as error:  # A half-written source can raise anything, and serving must go on.
                    _log.error("%s: the build failed (%r)", service.name, error)
                    built = False
                if not built:
                    _log.info("%s stays as it was, until its source changes again", service.name)
                    self._held_back = before
                elif not changes.changed_again():
                    self._held_back = before - {prefix}

    def _snapshot(self, source: Path) -> Snapshot:
        return frozenset(
            file
            for file in snapshot(*_source_paths(source))
            if not file.path.endswith(_LOG_SUFFIXES) and os.path.abspath(file.path) not in self._own_files
        )


def _source_paths(source: Path) -> list[Path]:
    if source.name.startswith("saved_model.pb") or source.suffix == ".py":
        return [source.parent]
    if source.suffix.lower() == ".onnx":  # Its weights may be in a file beside it: model.onnx.data or model.data.
        return [source, *source.parent.glob(f"{glob.escape(source.stem)}.*data*")]
    return [source]
