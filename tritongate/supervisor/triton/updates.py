"""Applies the state of the user's repository to Triton, without ever leaving a service with no version loaded.

The models of one version of a service load all together or not at all. Models that were removed from the repository
are unloaded last, and only if their service's newest version has loaded.
"""

import asyncio
import collections
import contextlib
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from tritongate.supervisor.process.file_changes import Snapshot
from tritongate.supervisor.triton.models import LoadedModels
from tritongate.supervisor.triton.repository import ModelFolder, PrivateRepository
from tritongate.supervisor.triton.server import TritonLoadError
from tritongate_core.errors import UserError

_ServiceVersion = tuple[str, int]

_log = logging.getLogger(__name__)
_ADD_TO_REPOSITORY = "put both in one repository, and run that with `tritongate triton`"
_MAX_CRASHES = 3
_UNLOAD_DELAY_SECONDS = 2.5  # Time for the gateways, which read Triton's index every second, to switch versions.


class Updater:
    def __init__(self, repository: PrivateRepository, models: LoadedModels, prefix: str = "") -> None:
        """It looks after the models whose names start with `prefix`."""
        self._prefix = prefix
        self._repository = repository
        self._models = models
        self._failed: dict[_ServiceVersion, list[Snapshot]] = {}
        """The files of each version that failed to load. It is tried again once they differ."""
        self._crashes: collections.Counter[_ServiceVersion] = collections.Counter()
        """How many times in a row Triton died while loading each version. A load in progress is counted in advance."""
        self._unreported: dict[str, str] = {}
        """Failures are kept here until `load` returns, so that a crash of Triton partway through loses none."""

    @property
    def served(self) -> dict[str, ModelFolder]:
        return {name: model for name, model in self._models.served.items() if name.startswith(self._prefix)}

    async def load(self, found: Mapping[str, ModelFolder]) -> dict[str, str]:
        """Load the new and changed models. Return each failed model's cause."""
        versions: dict[_ServiceVersion, list[ModelFolder]] = {}
        for model in found.values():
            versions.setdefault(model.service_version, []).append(model)
        self._failed = {key: files for key, files in self._failed.items() if key in versions}
        for key in self._crashes.keys() - versions.keys():
            del self._crashes[key]
        to_try = [members for members in versions.values() if self._should_try(members)]
        for phase in range(3):
            pending = [members for members in to_try if _load_phase(members) == phase]
            suspects = [members for members in pending if members[0].service_version in self._crashes]
            async with asyncio.TaskGroup() as loads:
                for members in pending:
                    if members not in suspects:
                        loads.create_task(self._load_version(members))
            for members in suspects:  # One at a time, so that another crash can be blamed on one version.
                async with self._models.suspect_load:
                    await self._load_version(members)
        failures, self._unreported = self._unreported, {}
        return failures

    async def unload_removed(self, found: Mapping[str, ModelFolder]) -> None:
        """Unload the models that are no longer in the repository and that no other requires."""
        newest = dict(sorted(model.service_version for model in found.values()))
        kept = {service for service, version in newest.items() if (service, version) in self._failed}
        served = self.served
        stale = {name for name, model in served.items() if name not in found and model.service_version[0] not in kept}
        for name, model in served.items():
            if name not in stale and model.manifest:
                stale.difference_update(model.manifest.requires)
        if stale:
            await asyncio.sleep(_UNLOAD_DELAY_SECONDS)
            await self._models.unload(stale)
        for name in self._repository.names() - found.keys() - self._models.served.keys():
            if name.startswith(self._prefix):
                self._repository.remove(name)

    def _should_try(self, members: Sequence[ModelFolder]) -> bool:
        key = members[0].service_version
        # A version that calls other models may have failed because one was missing, so it is retried even unchanged.
        retry = _load_phase(members) > 0 and key not in self._crashes
        return retry or self._failed.get(key) != [member.files for member in members]

    async def _load_version(self, members: Sequence[ModelFolder]) -> None:
        key, before = members[0].service_version, self._models.served
        changed = [one for one in members if one.name not in before or before[one.name].files != one.files]
        failures = _missing_dependency(members, before) if changed else {}
        if changed and not failures and self._crashes[key] >= _MAX_CRASHES and key not in self._failed:
            failures[changed[0].name] = f"Triton died {_MAX_CRASHES} times while loading its version; see Triton's log"
        with contextlib.ExitStack() as stack:
            staged: dict[str, Path] = {}
            for model in () if failures else changed:
                try:
                    copy = await asyncio.to_thread(self._repository.stage, model)
                except UserError as error:
                    failures[model.name] = str(error)
                    break
                if copy is None:  # The model changed while it was copied, which will trigger another update.
                    self._failed[key] = []
                    return
                stack.callback(self._repository.discard, copy)
                staged[model.name] = copy
            if not failures:
                # A version that failed before starts again with no crashes counted.
                self._crashes[key] = 1 if self._failed.pop(key, None) else self._crashes[key] + 1
                failures = await self._load_or_roll_back(changed, staged, before)
                del self._crashes[key]
        self._unreported.update(failures)
        if failures:
            self._failed[key] = [member.files for member in members]

    async def _load_or_roll_back(
        self, changed: Sequence[ModelFolder], staged: Mapping[str, Path], before: Mapping[str, ModelFolder]
    ) -> dict[str, str]:
        failures: dict[str, str] = {}
        loaded: list[ModelFolder] = []

        async def load(model: ModelFolder) -> None:
            self._repository.swap(staged[model.name])
            try:
                await self._models.load(model)
                loaded.append(model)
            except TritonLoadError as error:
                failures[model.name] = str(error)
            finally:
                if model not in loaded and model.name in before:
                    self._repository.swap(staged[model.name])

        def load_order(model: ModelFolder) -> tuple[bool, bool]:
            """A model loads after those that it calls, and a replacement after the new models that it may name."""
            return model.calls_others, model.name in before

        for _, models in itertools.groupby(sorted(changed, key=load_order), load_order):
            async with asyncio.TaskGroup() as loads:
                for model in () if failures else models:
                    loads.create_task(load(model))
        if failures:
            for model in (one for one in loaded if one.name in before):
                self._repository.swap(staged[model.name])
                try:
                    await self._models.load(before[model.name])
                except TritonLoadError as error:
                    _log.error("%s could not go back to its earlier files: %s", model.name, error)
            await self._models.unload([model.name for model in loaded if model.name not in before])
        return failures


def log_changes(before: Mapping[str, ModelFolder], after: Mapping[str, ModelFolder]) -> None:
    for name, model in after.items():
        if before.get(name) != model:
            _log.info("Loaded %s", name)
    for name in sorted(before.keys() - after.keys()):
        _log.info("Unloaded %s", name)


def _load_phase(members: Sequence[ModelFolder]) -> int:
    """Self-contained versions load first (0), then Triton's ensembles (1), then servables that may call either (2)."""
    if any(one.manifest and one.manifest.requires for one in members):
        return 2
    return int(any(one.calls_others and not one.manifest for one in members))


def _missing_dependency(members: Sequence[ModelFolder], served: Collection[str]) -> dict[str, str]:
    names = {member.name for member in members}
    for member in members:
        # A folder that was copied under another name does not belong to the version that its manifest describes.
        if member.manifest and member.name in member.manifest.models:
            for name in sorted(set(member.manifest.models) - names):
                return {member.name: f"its version also needs {name}, which is not in the repository; build it again"}
            for name in sorted(set(member.manifest.requires).difference(served)):
                return {member.name: f"it calls {name}, which is not loaded; {_ADD_TO_REPOSITORY}"}
    return {}
