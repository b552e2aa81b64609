"""Brings Triton to what the user's repository holds, with no moment at which a service has no version.

A release is one version of one service, and loads as a whole or not at all. What the repository no longer holds
is unloaded last, and only if the service's newest release did load.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from tritongate.commands import console
from tritongate.supervisor.process.changes import Stamp
from tritongate.supervisor.triton.mirror import Mirror, Model
from tritongate.supervisor.triton.models import Models
from tritongate.supervisor.triton.server import LoadError
from tritongate_core.errors import UserError

_Release = tuple[str, int]

_ADD_TO_REPOSITORY = "put both in one repository, and run that with `tritongate triton`"
_MOST_CRASHES = 3
_NOTICE_SECONDS = 2.5  # Gateways read Triton's index each second.


class Updates:
    def __init__(self, mirror: Mirror, models: Models) -> None:
        self._mirror = mirror
        self._models = models
        self._failed: dict[_Release, list[Stamp]] = {}
        self._unfinished: collections.Counter[_Release] = collections.Counter()
        """How often in a row Triton died while it loaded each release."""

    async def load(self, found: Mapping[str, Model], held: Collection[str], failures: dict[str, str]) -> None:
        """Load what is new or changed, but for the `held` services. Why a model failed goes into `failures` at once,
        as Triton may die before the rest is done."""
        releases: dict[_Release, list[Model]] = {}
        for model in found.values():
            releases.setdefault(model.release, []).append(model)
        self._failed = {release: stamps for release, stamps in self._failed.items() if release in releases}
        for release in self._unfinished.keys() - releases.keys():
            del self._unfinished[release]
        for rank in range(3):
            due = [one for one in releases.values() if _rank(one) == rank and self._is_due(one, held)]
            suspects = [members for members in due if members[0].release in self._unfinished]
            async with asyncio.TaskGroup() as loads:
                for members in due:
                    if members not in suspects:
                        loads.create_task(self._load_release(members, failures))
            for members in suspects:  # One by one, so that another crash has one cause.
                await self._load_release(members, failures)

    async def retire(self, found: Mapping[str, Model], held: Collection[str]) -> list[str]:
        """Unload what the repository no longer holds, and return the names."""
        newest = dict(sorted(model.release for model in found.values()))
        kept = {*held, *(service for service, version in newest.items() if (service, version) in self._failed)}
        served = self._models.served
        stale = {name for name, model in served.items() if name not in found and model.release[0] not in kept}
        for name, model in served.items():
            if name not in stale and model.manifest:
                stale.difference_update(model.manifest.requires)
        if stale:
            await asyncio.sleep(_NOTICE_SECONDS)
            await self._models.unload(stale)
        for name in self._mirror.names() - found.keys() - self._models.served.keys():
            self._mirror.remove(name)
        return sorted(stale)

    def _is_due(self, members: Sequence[Model], held: Collection[str]) -> bool:
        release = members[0].release
        # One that calls other models may have failed for the lack of one, so it gets another try unchanged.
        hopeful = _rank(members) > 0 and release not in self._unfinished
        return release[0] not in held and (hopeful or self._failed.get(release) != [one.stamp for one in members])

    async def _load_release(self, members: Sequence[Model], failures: dict[str, str]) -> None:
        release, before = members[0].release, self._models.served
        changed = [one for one in members if one.name not in before or before[one.name].stamp != one.stamp]
        faults = _missing(members, before) if changed else {}
        if changed and self._unfinished[release] >= _MOST_CRASHES and release not in self._failed:
            faults = {changed[0].name: f"Triton died {_MOST_CRASHES} times while loading its version; see Triton's log"}
        with contextlib.ExitStack() as stack:
            drafts: dict[str, Path] = {}
            for model in () if faults else changed:
                try:
                    draft = await asyncio.to_thread(self._mirror.draft, model)
                except UserError as error:
                    faults[model.name] = str(error)
                    break
                if draft is None:  # The watcher will report that change too.
                    self._failed[release] = []
                    return
                stack.callback(self._mirror.discard, draft)
                drafts[model.name] = draft
            if not faults:
                self._unfinished[release] = 1 if self._failed.pop(release, None) else self._unfinished[release] + 1
                faults = await self._load_or_undo(changed, drafts, before)
                del self._unfinished[release]
        failures.update(faults)
        if faults:
            self._failed[release] = [member.stamp for member in members]

    async def _load_or_undo(
        self, changed: Sequence[Model], drafts: Mapping[str, Path], before: Mapping[str, Model]
    ) -> dict[str, str]:
        faults: dict[str, str] = {}
        loaded: list[Model] = []

        async def load(model: Model) -> None:
            self._mirror.exchange(drafts[model.name])
            try:
                await self._models.load(model)
                loaded.append(model)
            except LoadError as error:
                faults[model.name] = str(error)
            finally:
                if model not in loaded and model.name in before:
                    self._mirror.exchange(drafts[model.name])

        def turn(model: Model) -> tuple[bool, bool]:
            """A model goes after those that it calls, and those that it may newly name in its manifest."""
            return model.calls_others, model.name in before

        for _, models in itertools.groupby(sorted(changed, key=turn), turn):
            async with asyncio.TaskGroup() as loads:
                for model in () if faults else models:
                    loads.create_task(load(model))
        if faults:
            for model in (one for one in loaded if one.name in before):
                self._mirror.exchange(drafts[model.name])
                try:
                    await self._models.load(before[model.name])
                except LoadError as error:
                    console.error(f"{model.name} could not go back to its earlier files: {error}")
            await self._models.unload([model.name for model in loaded if model.name not in before])
        return faults


def _rank(members: Sequence[Model]) -> int:
    """Releases that stand alone load first, then Triton's ensembles, then servables that may call either."""
    if any(one.manifest and one.manifest.requires for one in members):
        return 2
    return int(any(one.calls_others and not one.manifest for one in members))


def _missing(members: Sequence[Model], served: Collection[str]) -> dict[str, str]:
    names = {member.name for member in members}
    for member in members:
        # A folder that was copied under another name is no member of the version that its manifest describes.
        if member.manifest and member.name in member.manifest.models:
            for name in sorted(set(member.manifest.models) - names):
                return {member.name: f"its version also needs {name}, which is not in the repository; build it again"}
            for name in sorted(set(member.manifest.requires).difference(served)):
                return {member.name: f"it calls {name}, which is not loaded; {_ADD_TO_REPOSITORY}"}
    return {}
