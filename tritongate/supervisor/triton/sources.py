"""Builds a service again when its local source changes."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from model_repository_tools.sources import locations
from model_repository_tools.sources.service import ServiceConfig
from tritongate.commands import console
from tritongate.supervisor.process.changes import Changes, Stamp, stamp
from tritongate.supervisor.triton.embedded import Embedded
from tritongate_core.manifest import model_prefix

_QUIET_SECONDS = 2.0
_LOGS = (".log", "nohup.out")  # A folder that holds one would never be still.


class Sources:
    """Make it before the first build, so that a change during that build counts too."""

    def __init__(self, services: Sequence[ServiceConfig], own_files: Iterable[str | None] = ()) -> None:
        """A change to one of `own_files`, such as a recording, is no change to the source in which it lies."""
        look = functools.partial(_look, {os.path.abspath(file) for file in own_files if file})
        local = [service for service in services if service.location and not locations.is_url(service.location)]
        self._watched = [(one, Changes(functools.partial(look, Path(one.location)), _QUIET_SECONDS)) for one in local]

    def tend(self, embedded: Embedded, build: Callable[[ServiceConfig], bool]) -> None:
        """`build` says whether it succeeded."""
        for service, changes in self._watched:
            if changes.settled():
                before, prefix = embedded.held, model_prefix(service.name)
                embedded.held = before | {prefix}
                try:
                    built = build(service)
                except Exception as error:  # Whatever a half-written source causes, serving must go on.
                    console.error(f"{service.name}: the build failed ({error!r})")
                    built = False
                if not built:
                    console.say(f"{service.name} stays as it was, until its source changes again")
                    embedded.held = before
                elif not changes.moved_on():  # Otherwise it may have been built from half of a copy.
                    embedded.held = before - {prefix}


def _look(own_files: Collection[str], source: Path) -> Stamp:
    found = _stamp(source)
    return frozenset(one for one in found if not (one[0].endswith(_LOGS) or os.path.abspath(one[0]) in own_files))


def _stamp(source: Path) -> Stamp:
    if source.name.startswith("saved_model.pb") or source.suffix == ".py":
        return stamp(source.parent)
    if source.suffix.lower() == ".onnx":  # Its weights may lie beside it, as model.onnx.data or model.data.
        return stamp(source, *source.parent.glob(f"{glob.escape(source.stem)}.*data*"))
    return stamp(source)
