"""Builds one service at a time for `serve`, and falls back from a broken version to the newest good one."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.build import BuildError, BuiltService, ServiceBuild
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.repository.writer import is_being_written, open_repository
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.fleet.kept_builds import KeptBuilds, is_built_for_others
from tritongate.supervisor.fleet.sources import WatchedSource
from tritongate.supervisor.process import children
from tritongate.supervisor.triton.repository import ModelFolder, read_model
from tritongate_core.errors import UserError
from tritongate_core.manifest import model_prefix
from tritongate_core.processes import cuda_environment

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Build:
    models: Sequence[ModelFolder]
    """Empty if there is nothing better to serve than what is served."""
    errors: Sequence[BuildError]
    """These have been logged. If there are models too, they are those of older versions."""
    is_empty: bool = False
    """Whether the source has no whole version yet."""

    @property
    def was_cut_short(self) -> bool:
        return any(error.is_transient for error in self.errors)


class Builder:
    def __init__(
        self, repository: str | None, workspace: Path, size_limit: int, show: Callable[[BuiltService], None]
    ) -> None:
        """Without a `repository`, the builds last only as long as the `workspace`."""
        if repository and is_built_for_others(Path(repository)):
            remedy = "name a folder of this server's own"
            _log.warning("%s holds a portable repository, so no build is kept there; %s", repository, remedy)
            repository = None
        self.repository = Path(repository or workspace / "repository")
        self._workspace = workspace
        self._size_limit = size_limit
        self._show = show
        self._keeps_earlier = repository is not None
        self._child = FrameworkProcess(cuda_environment())

    def has_built(self, service: ServiceConfig) -> bool:
        return any(self.repository.glob(f"{model_prefix(service.name)}*"))

    def release_memory(self) -> None:
        """Call this after a round of builds, which share one process with the frameworks in it."""
        self._child.stop()

    def build(
        self,
        service: ServiceConfig,
        source: WatchedSource,
        served: Collection[int],
        unloadable: Collection[int],
        *,
        hurry: bool,
    ) -> Build:
        """Unless in a `hurry`, a version whose build was cut short is left for another attempt, not passed over."""
        source.start_following()
        if served and source.growing and source.is_servable:  # Each of its versions may read the others' files.
            return Build((), ())
        broken: dict[int, str] = dict.fromkeys(unloadable, "")
        errors: list[BuildError] = []
        while may_leave_out(left_out := source.growing.union(broken), service, served):
            oldest = max(served, default=0) if left_out else 0  # A fallback never steps back from what is served.
            outcome = self._build_once(service.without(left_out), source, oldest)
            if isinstance(outcome, BuiltService):
                if broken:
                    versions = ", ".join(f"version {version}{place}" for version, place in sorted(broken.items()))
                    newest = outcome.reports[-1].manifest.version
                    _log.warning("%s: cannot serve %s; falling back to version %d", service.name, versions, newest)
                if outcome.changed or outcome.warnings or not served:
                    self._show(outcome)
                return Build([read_model(self.repository / report.name) for report in outcome.reports], errors)
            if outcome.lacks_version:
                if not left_out:
                    _log.warning("%s", outcome)
                return Build((), errors, is_empty=not broken)
            _log.log(logging.INFO if outcome.is_unfinished else logging.ERROR, "%s", outcome)
            errors.append(outcome)
            if not outcome.failed or (outcome.is_transient and not hurry):
                break
            # A download or an unpacked archive is gone by now, and its path would mean nothing to the user.
            broken |= {version: f" ({path})" if path.exists() else "" for version, path in outcome.failed.items()}
        return Build((), errors)

    def remove(self, service: str) -> None:
        """Its kept builds stay, in case it is added again."""
        try:
            with open_repository(self.repository) as writer:
                writer.stage()
                writer.commit(service, (), ())
        except (UserError, OSError) as error:
            _log.warning("%s: its models stay in %s (%s)", service, self.repository, error)

    def _build_once(self, service: ServiceConfig, source: WatchedSource, oldest: int) -> BuiltService | BuildError:
        if is_being_written(self.repository):
            _log.info("Waiting for the build of %s to end", self.repository)
            children.wait_until(lambda: not is_being_written(self.repository))
        try:
            with open_repository(self.repository) as writer:
                kept = KeptBuilds(self.repository, self._workspace, service.name, source.include)
                outcome = ServiceBuild(service, writer, self._child, self._size_limit, kept).run(oldest)
                if self._keeps_earlier and isinstance(outcome, BuiltService):
                    kept.keep(outcome)
                return outcome
        except Exception as error:  # A half-written source can raise anything, and serving must go on.
            cause = str(error) if isinstance(error, UserError | OSError) else f"the build failed ({error!r})"
            return BuildError(f"{service.name}: {cause}")


def may_leave_out(versions: Collection[int], service: ServiceConfig, served: Collection[int]) -> bool:
    """Once a service answers, it rather stays as it is than loses a version that is served or named."""
    return not served or service.named_versions.union(served).isdisjoint(versions)
