"""Gives back the space in /dev/shm that a large request took.

Triton passes a model's requests through one region of shared memory for each of its processes. A region grows to fit
the largest request and never shrinks, so only a new process frees the space.
"""

import asyncio
import logging
import shutil
import time
from collections.abc import Sequence

from tritongate.supervisor.process.folders import SHARED_MEMORY
from tritongate.supervisor.triton.models import LoadedModels
from tritongate.supervisor.triton.server import TritonLoadError, TritonProcess
from tritongate_core.errors import UserError

_log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_MIN_RELOAD_SECONDS = 10
_MAX_DOUBLINGS = 6
_MIN_SHARE = 1 / 16  # Of /dev/shm. If others fill it, reloading a model that holds less would not help.
_FULL_BYTES = 4 << 20
_REMEDY = "if this repeats, enlarge /dev/shm (Docker: --shm-size) or lower --max-body-mb"


async def keep_free(triton: TritonProcess, models: LoadedModels) -> None:
    """Reload a model that holds a third of the space open to it. Runs until cancelled, or raises to restart Triton."""
    reloads: dict[str, list[float]] = {}
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        total, _, free = shutil.disk_usage(SHARED_MEMORY)
        if not total:  # A tmpfs without a limit.
            continue
        too_much = max(free / 2, total * _MIN_SHARE)
        if triton.leaked_models and triton.leaked_shared_bytes() > too_much:
            raise UserError(f"Triton holds on to the space in /dev/shm of a model that died; {_REMEDY}")
        for name, grown in sorted(models.shared_memory_growth().items(), key=lambda entry: -entry[1]):
            manifest = models.served[name].manifest
            loses_state = manifest is not None and manifest.stateful
            if grown > too_much and _is_due(reloads.get(name, ())) and (free < _FULL_BYTES or not loses_state):
                _log.warning(
                    "large requests to %s took %d MB of /dev/shm, and %d MB are left; loading the model again; %s",
                    *(name, grown >> 20, free >> 20, _REMEDY),
                )
                await _reload(models, name)
                reloads[name] = [*reloads.get(name, ())[-_MAX_DOUBLINGS:], time.monotonic()]
                break


def _is_due(earlier: Sequence[float]) -> bool:
    """Each reload in the last hour doubles the wait, since a model whose requests are always large gains little."""
    ages = [age for moment in earlier if (age := time.monotonic() - moment) < 3600]
    return not ages or min(ages) >= _MIN_RELOAD_SECONDS << (len(ages) - 1)


async def _reload(models: LoadedModels, name: str) -> None:
    try:
        await models.replace_processes(name)
    except TritonLoadError as error:
        if "shared memory" in str(error).lower():  # Triton's own wording.
            raise UserError(f"/dev/shm is too full to load {name} beside its old process; {_REMEDY}") from None
        _log.error("%s did not load again, and keeps its space in /dev/shm: %s", name, error)
