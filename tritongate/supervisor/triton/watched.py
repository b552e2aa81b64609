"""The driver of `tritongate triton`: it tells the reconciler to want whatever the user's repository holds."""

import logging
from pathlib import Path

from model_repository_tools.repository.source_copy import open_for_writing
from model_repository_tools.repository.writer import is_being_written
from tritongate.supervisor.process.file_changes import ChangeDetector, Growth, snapshot
from tritongate.supervisor.triton.reconciler import Reconciler
from tritongate.supervisor.triton.repository import read_models, wait_for_build

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 1.0


class WatchedRepository:
    def __init__(self, path: Path, reconciler: Reconciler) -> None:
        self._path = path
        self._reconciler = reconciler
        wait_for_build(path)
        self._growth = Growth(snapshot(path), lambda file: path.joinpath(*file.relative_to(path).parts[:1]))
        self._changes = ChangeDetector(self._read_state, _QUIET_SECONDS)
        self._has_changed = False
        reconciler.want(read_models(path))

    def follow_changes(self) -> None:
        self._has_changed |= self._changes.poll()
        if not self._has_changed or self._growth.folders or is_being_written(self._path):
            return
        models = read_models(self._path)
        if open_for_writing([Path(file.path) for model in models for file in model.files]):
            return
        self._has_changed = False
        if not models and self._reconciler.loaded():  # Probably a lost mount or the start of a copy.
            _log.warning("%s is gone or empty; its models go on serving", self._path)
        elif not self._changes.changed_again():
            self._reconciler.want(models)

    def _read_state(self) -> object:
        self._growth.observe(files := snapshot(self._path))
        return files
