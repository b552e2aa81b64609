"""When a version is checked, and for how long it stays held. A held version is left out of the repository."""

from collections.abc import Callable, Sequence
from pathlib import Path

from model_repository_tools.release_check.check import Objection, ReleaseCheck
from model_repository_tools.release_check.holds import Hold, read_holds, save_holds
from model_repository_tools.repository.writer import BuiltVersion, default_version
from model_repository_tools.sources.service import ServiceConfig

_BuildPrevious = Callable[[BuiltVersion], BuiltVersion | None]


class ReleaseGate:
    """For one build of one service. `stored` is what the repository had of it before."""

    def __init__(self, service: ServiceConfig, repository: Path, stored: Sequence[BuiltVersion]) -> None:
        self._service = service
        self._repository = repository
        self._stored = stored
        self.live = default_version(stored)
        self._earlier = [hold for hold in read_holds(repository) if hold.service == service.name and self.live]
        self.held: dict[int, Hold] = {}
        self.warnings: list[str] = []

    def still_holds(self, version: int, export_hash: str) -> bool:
        """Whether these very files were held before. They need no second check, which may lack the first's requests."""
        for hold in self._earlier:
            if (hold.version, hold.export) == (version, export_hash) and self._applies_to(version):
                self._hold(hold)
                return True
        return False

    def holds(self, versions: Sequence[BuiltVersion], check: ReleaseCheck, build_previous: _BuildPrevious) -> bool:
        """Check the version that is about to take the calls that name none, and any other that is above the live one.

        Such a version takes those calls if it is the first to load.
        """
        if not (newest := default_version(versions)):
            return False
        between = (one for one in versions if self.live and self.live.number < one.number < newest.number)
        for new in (newest, *between):
            if self._applies_to(new.number) and (objection := self._object(new, check, build_previous)):
                self._hold(Hold(self._service.name, new.number, new.export_hash, objection.reason), objection.detail)
                save_holds(self._repository, self._service.name, [*self._earlier, *self.held.values()])
                return True
        return False

    def keeps_live_over(self, newest: int | None) -> bool:
        """Whether the live version must stay as it was built, since the source has only a held one in its place.

        If it was taken out of a source that has an earlier version, that is a rollback.
        """
        if not (self.held and self.live):
            return False
        return newest is None or (newest < self.live.number and self.live.number in self.held)

    def shares_held_code(self, rebuilt: BuiltVersion | None) -> bool:
        """A servable's versions share its code. What was changed for a held version must not reach the live one."""
        if not (self.held and self.live and rebuilt and rebuilt.is_servable):
            return False
        return rebuilt.number == self.live.number and rebuilt.export_hash != self.live.export_hash

    def save(self, served: Sequence[BuiltVersion]) -> None:
        """A hold outlasts later versions, or a rollback would release it. A release by hand ends all earlier holds."""
        newest = max(version.number for version in served)
        exports = {(version.number, version.export_hash) for version in served}
        released = any((hold.version, hold.export) in exports for hold in self._earlier)
        passed = [hold for hold in self._earlier if hold.version < newest and hold.version not in self.held]
        save_holds(self._repository, self._service.name, [*(() if released else passed), *self.held.values()])

    def _applies_to(self, version: int) -> bool:
        return self._service.release_check and version not in self._service.named_versions

    def _object(self, new: BuiltVersion, check: ReleaseCheck, build_previous: _BuildPrevious) -> Objection | None:
        if self.live is None:
            return check.compare_unknown(new, lambda: build_previous(new))
        has_same_files = (new.number, new.export_hash) == (self.live.number, self.live.export_hash)
        # A rollback to a kept build is not delayed, since that build has served before.
        was_kept = not new.is_staged and all(one.fingerprint != new.fingerprint for one in self._stored)
        if has_same_files or (was_kept and new.number <= self.live.number):
            return None
        return check.compare(self.live, new)

    def _hold(self, hold: Hold, detail: str = "") -> None:
        self.held[hold.version] = hold
        detail = f" ({detail})" if detail else ""
        self.warnings.append(f"version {hold.version} is held: {hold.reason}{detail}; {hold.remedy}")
