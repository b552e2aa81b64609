"""Loads and unloads models in one Triton process, through the private repository, and knows each model's processes."""

import asyncio
import itertools
import logging
import time
from collections.abc import Mapping, Sequence

from tritongate.supervisor.process import children
from tritongate.supervisor.triton.repository import ModelFolder, PrivateRepository
from tritongate.supervisor.triton.server import ModelProcess, TritonLoadError, TritonProcess
from tritongate_core.errors import UserError
from tritongate_core.manifest import Policy

_log = logging.getLogger(__name__)
_UNLOAD_GRACE_SECONDS = 15  # How long past its service's deadline a model may take to finish its calls.
_ADD_TO_REPOSITORY = "put both in one repository, and run that with `tritongate triton`"


class LoadedModels:
    def __init__(self, triton: TritonProcess, private: PrivateRepository) -> None:
        self._triton = triton
        self._private = private
        self._processes: dict[str, Sequence[ModelProcess]] = {}
        """For each model that is running, by name. A native model has none."""

    def is_running(self, model: ModelFolder) -> bool:
        return model.name in self._processes

    def has_just_died(self, model: ModelFolder) -> bool:
        """Call this every CHECK_SECONDS. It is true once, and the model then no longer counts as running."""
        if (processes := self._processes.get(model.name)) is None:
            return False
        if sum(process.check_alive() for process in processes) >= max(len(processes), model.min_processes):
            return False
        del self._processes[model.name]
        self._triton.leaked_models += 1
        return True

    def processes_of(self, model: ModelFolder) -> Sequence[ModelProcess]:
        return self._processes.get(model.name, ())

    async def load_version(self, models: Sequence[ModelFolder], earlier: Sequence[ModelFolder]) -> None:
        """Replace a version's `earlier` models by these. If any does not load, all stays as it was, and this raises."""
        before = {model.name: model for model in earlier}
        changed = [model for model in models if model != before.get(model.name)]
        amended = [model for model in changed if self.is_running(model) and model.keeps_state_of(before[model.name])]
        changed = [model for model in changed if model not in amended]
        self._check_complete(models)
        for model in changed:
            try:
                await asyncio.to_thread(self._private.copy, model)
            except UserError as error:
                raise TritonLoadError(model.name, str(error)) from None
        await self._load_or_undo(changed, before)
        for model in amended:
            self._private.amend(before[model.name], model)
            await self._triton.load(model)
            _log.info("%s has its new settings, and keeps its state", model.name)
        await self.retire([model for model in earlier if all(model.name != one.name for one in models)])

    async def load(self, model: ModelFolder, *, urgent: bool = False) -> None:
        """Give the model new processes. Any that it has serve until those are warm, and go on if this raises."""
        self._private.prepare_load(model)
        self._processes[model.name] = await self._triton.load(model, urgent=urgent)

    async def reload(self, models: Sequence[ModelFolder], *, urgent: bool = True) -> list[ModelFolder]:
        """Load models that have served before, and return those that did load."""

        async def try_load(model: ModelFolder) -> None:
            try:
                await self.load(model, urgent=urgent)
            except TritonLoadError as error:
                _log.error("%s did not load again: %s", model.name, error)

        for calls_others in (False, True):  # A model loads after those that it calls.
            await asyncio.gather(*(try_load(model) for model in models if model.calls_others == calls_others))
        return list(filter(self.is_running, models))

    async def unload(self, models: Sequence[ModelFolder]) -> None:
        """Models that call others are unloaded first, and finish their calls before the rest are unloaded."""
        for calls_others in (True, False):
            await asyncio.gather(*(self._unload(model) for model in models if model.calls_others == calls_others))

    async def retire(self, models: Sequence[ModelFolder]) -> None:
        await self.unload(models)
        for model in models:
            _log.info("Unloaded %s", model.name)

    def _check_complete(self, models: Sequence[ModelFolder]) -> None:
        for model in models:
            # A folder that was copied under another name does not belong to the version that its manifest describes.
            if model.manifest and model.name in model.manifest.models:
                if missing := set(model.manifest.models) - {one.name for one in models}:
                    cause = f"its version also needs {min(missing)}, which is not in the repository; build it again"
                    raise TritonLoadError(model.name, cause)
                if missing := set(model.requires) - self._processes.keys():
                    cause = f"it calls {min(missing)}, which is not loaded; {_ADD_TO_REPOSITORY}"
                    raise TritonLoadError(model.name, cause)

    async def _load_or_undo(self, models: Sequence[ModelFolder], before: Mapping[str, ModelFolder]) -> None:
        def load_order(model: ModelFolder) -> tuple[bool, bool]:
            """A model loads after those that it calls, and a replacement after the new models that it may name."""
            return model.calls_others, model.name in before

        loaded: list[ModelFolder] = []
        for _, ordered in itertools.groupby(sorted(models, key=load_order), load_order):
            group = list(ordered)
            errors = await asyncio.gather(*map(self.load, group), return_exceptions=True)
            loaded += [model for model, error in zip(group, errors, strict=True) if error is None]
            for error in filter(None, errors):
                for earlier in before.values():
                    self._private.point_to(earlier)
                await self.reload([before[model.name] for model in loaded if model.name in before])
                await self.unload([model for model in loaded if model.name not in before])
                raise error
        for model in loaded:
            _log.info("Loaded %s", model.name)

    async def _unload(self, model: ModelFolder) -> None:
        processes = self._processes.pop(model.name, ())
        await self._triton.unload(model.name)
        policy = model.manifest.policy if model.manifest else Policy()
        deadline = time.monotonic() + policy.deadline_ms / 1000 + _UNLOAD_GRACE_SECONDS
        while any(process.check_alive() for process in processes) and time.monotonic() < deadline:
            await asyncio.sleep(children.CHECK_SECONDS)
