"""Gives back the space in /dev/shm that a large request took.

Triton passes a model's requests through one region of shared memory for each of its processes. A region grows to fit
the largest request and never shrinks, so only a new process frees the space.
"""

import logging
import shutil
import time
from collections.abc import Sequence

from tritongate.supervisor.process.preflight import SHARED_MEMORY
from tritongate.supervisor.triton.models import LoadedModels
from tritongate.supervisor.triton.repository import ModelFolder
from tritongate.supervisor.triton.server import TritonLoadError, TritonProcess
from tritongate_core.errors import UserError

_log = logging.getLogger(__name__)
_MIN_RELOAD_SECONDS = 10
_MAX_DOUBLINGS = 6
_MIN_SHARE = 1 / 16  # Of /dev/shm. If others fill it, reloading a model that holds less would not help.
_FULL_BYTES = 4 << 20
_REMEDY = "if this repeats, enlarge /dev/shm (Docker: --shm-size) or lower --max-body-mb"


class SharedMemory:
    """Its methods raise UserError to have Triton restarted."""

    POLL_SECONDS = 1.0

    def __init__(self, triton: TritonProcess, models: LoadedModels) -> None:
        self._triton = triton
        self._models = models
        self._reloads: dict[str, list[float]] = {}

    def find_hoarder(self, serving: Sequence[ModelFolder]) -> ModelFolder | None:
        """A model that has taken a third of the space open to it."""
        total, _, free = shutil.disk_usage(SHARED_MEMORY)
        if not total:  # A tmpfs without a limit.
            return None
        too_much = max(free / 2, total * _MIN_SHARE)
        if self._triton.leaked_models and self._triton.leaked_shared_bytes() > too_much:
            raise UserError(f"Triton holds on to the space in /dev/shm of a model that died; {_REMEDY}")
        growth = {one: sum(process.grown_bytes() for process in self._models.processes_of(one)) for one in serving}
        for model, grown in sorted(growth.items(), key=lambda entry: -entry[1]):
            if grown > too_much and self._is_due(model) and (free < _FULL_BYTES or not model.is_stateful):
                _log.warning(
                    "large requests to %s took %d MB of /dev/shm, and %d MB are left; loading the model again; %s",
                    *(model.name, grown >> 20, free >> 20, _REMEDY),
                )
                return model
        return None

    async def free(self, model: ModelFolder) -> None:
        try:
            await self._models.load(model, urgent=True)
        except TritonLoadError as error:
            if "shared memory" in str(error).lower():  # Triton's own wording.
                raise UserError(
                    f"/dev/shm is too full to load {model.name} beside its old process; {_REMEDY}"
                ) from None
            _log.error("%s did not load again, and keeps its space in /dev/shm: %s", model.name, error)
        self._reloads[model.name] = [*self._reloads.get(model.name, ())[-_MAX_DOUBLINGS:], time.monotonic()]

    def _is_due(self, model: ModelFolder) -> bool:
        """Each reload in the last hour doubles the wait, since a model whose requests are always large gains little."""
        ages = [age for moment in self._reloads.get(model.name, ()) if (age := time.monotonic() - moment) < 3600]
        return not ages or min(ages) >= _MIN_RELOAD_SECONDS << (len(ages) - 1)
