"""The driver of `tritongate triton`: it tells the reconciler to want whatever the user's repository holds."""

import logging
from pathlib import Path

from model_repository_tools.repository.writer import is_being_written
from tritongate.supervisor.process import children
from tritongate.supervisor.process.file_changes import ChangeDetector, snapshot
from tritongate.supervisor.triton.incidents import Incidents
from tritongate.supervisor.triton.reconciler import Reconciler
from tritongate.supervisor.triton.repository import read_models

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 1.0


class WatchedRepository:
    def __init__(self, path: Path, reconciler: Reconciler, incidents: Incidents) -> None:
        self._path = path
        self._reconciler = reconciler
        self._incidents = incidents
        if is_being_written(path):
            _log.info("Waiting for the build of %s to end", path)
            children.wait_until(lambda: not is_being_written(path))
        self._changes = ChangeDetector(lambda: (snapshot(path), is_being_written(path)), _QUIET_SECONDS)
        self._read()

    def follow_changes(self) -> None:
        if self._changes.poll() and not is_being_written(self._path):
            self._read()

    def _read(self) -> None:
        models = read_models(self._path)
        if self._reconciler.wanted.versions and self._changes.changed_again():
            return
        if not models and self._reconciler.loaded():  # Probably a lost mount or the start of a copy.
            _log.warning("%s is gone or empty; its models go on serving", self._path)
            return
        self._incidents.start_counting({model.service for model in models})
        self._incidents.show_holds(self._path, models)
        self._reconciler.want(models)
