"""Runs one build for `serve`, and remembers it in a hidden folder of the repository.

A build removes the models that it replaces. So each version's models are also hard-linked into that folder, under
their fingerprint, from where a rollback restores them. The build then checks them like any others that it finds.
"""

import contextlib
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from gateway.server import recent
from model_repository_tools.build import BuildCache, BuildError, BuiltService, ServiceBuild
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.formats.export import data_files, export_files
from model_repository_tools.repository.writer import RECORD, open_repository, replace_model, swap_in
from model_repository_tools.sources.exports import Export
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.fleet.sources import WatchedSource
from tritongate.supervisor.process.file_changes import snapshot
from tritongate.supervisor.triton.repository import ModelFolder, read_model, read_models, wait_for_build
from tritongate_core.errors import UserError
from tritongate_core.files import link_file
from tritongate_core.manifest import model_prefix
from tritongate_core.model_formats import ONNX
from tritongate_core.processes import cuda_environment

_log = logging.getLogger(__name__)
_FOLDER = ".tritongate-kept"
_EARLIER_BUILDS = 3
_DATA_FILES = "data-files.json"


class Builder:
    def __init__(
        self, repository: str | None, workspace: Path, size_limit: int, show: Callable[[BuiltService], None]
    ) -> None:
        """Without a `repository`, the builds last only as long as the `workspace`."""
        if repository and _is_built_for_others(Path(repository)):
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
        self, service: ServiceConfig, source: WatchedSource, oldest: int, *, is_served: bool
    ) -> list[ModelFolder] | BuildError:
        wait_for_build(self.repository)
        try:
            with open_repository(self.repository) as writer:
                kept = KeptBuilds(self.repository, self._workspace, service.name, source.include)
                built = ServiceBuild(service, writer, self._child, self._size_limit, kept).run(oldest)
                if isinstance(built, BuildError):
                    return built
                if self._keeps_earlier:
                    kept.keep(built)
        except Exception as error:  # A half-written source can raise anything, and serving must go on.
            cause = str(error) if isinstance(error, UserError | OSError) else f"the build failed ({error!r})"
            return BuildError(f"{service.name}: {cause}")
        if built.changed or built.warnings or not is_served:
            self._show(built)
        return [read_model(self.repository / report.name) for report in built.reports]

    def remove(self, service: str) -> None:
        """Its kept builds stay, in case it is added again."""
        try:
            with open_repository(self.repository) as writer:
                writer.stage()
                writer.commit(service, ())
        except (UserError, OSError) as error:
            _log.warning("%s: its models stay in %s (%s)", service, self.repository, error)


class KeptBuilds(BuildCache):
    """One service's. Use it only while holding the repository's lock."""

    def __init__(
        self, repository: Path, workspace: Path, service: str, on_data_files: Callable[[Path, list[Path]], None]
    ) -> None:
        self.downloads = workspace / "downloads" / model_prefix(service)
        self._recent = recent.folder_of(workspace, service)
        self._repository = repository
        self._folder = _service_folder(repository, service)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._on_data_files = on_data_files

    def export_files(self, child: FrameworkProcess, export: Export) -> dict[str, Path]:
        """Only a child can list an ONNX model's data files. The list is kept, so that a restart needs no child."""
        if export.format != ONNX.name:
            return export_files(child, export.format, export.path)
        state = hashlib.sha256(ascii(sorted(snapshot(export.path, with_ctime=True))).encode()).hexdigest()
        known = _read_json(self._folder / _DATA_FILES)
        entry = known.get(str(export.version))
        if isinstance(entry, list) and entry[:1] == [state]:
            files = [Path(str(name)) for name in entry[1:]]
        else:
            files = child.call(data_files, export.format, export.path)
            known[str(export.version)] = [state, *map(str, files)]
            (self._folder / _DATA_FILES).write_text(json.dumps(known))
        self._on_data_files(export.path, files)
        return {os.path.relpath(file, export.path): file for file in (export.path, *files) if file.is_file()}

    def recent_requests(self) -> list[Path]:
        return sorted(self._recent.glob("*.jsonl"))

    def restore(self, fingerprint: str) -> None:
        for model in self._folder.glob(f"{fingerprint}/*"):
            target = self._repository / model.name
            if not os.path.lexists(target) or _fingerprint(target) not in (None, fingerprint):
                self._link(model, target, replace_model)

    def keep(self, built: BuiltService) -> None:
        """Keep the service's current models, and drop all but the most recently used of its earlier builds."""
        current = set()
        try:
            for name in (report.name for report in built.reports):
                build = self._folder / str(_fingerprint(self._repository / name))
                if built.changed or not (build / name).exists():
                    self._link(self._repository / name, build / name, swap_in)
                os.utime(build)
                current.add(build)
            earlier = [path for path in self._folder.iterdir() if path.is_dir() and path not in current]
            for build in sorted(earlier, key=os.path.getmtime, reverse=True)[_EARLIER_BUILDS:]:
                shutil.rmtree(build)
        except OSError as error:
            _log.warning("%s: this build cannot be kept for a rollback (%s)", built.service.name, error)

    def _link(self, model: Path, target: Path, swap: Callable[[Path, Path], None]) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            staged = Path(scratch, model.name)
            shutil.copytree(model, staged, copy_function=lambda one, other: link_file(Path(one), Path(other)))
            swap(staged, target)


def _is_built_for_others(repository: Path) -> bool:
    """Whether it holds portable models that no `serve` wrote. Those are for another Triton, and must stay."""
    manifests = [model.manifest for model in read_models(repository) if model.manifest]
    graphs = [one for one in manifests if not (one.methods or one.internal)]
    portable = (one for one in graphs or manifests if not one.packed)  # A servable looks the same for both targets.
    return any(not _service_folder(repository, one.service).is_dir() for one in portable)


def _service_folder(repository: Path, service: str) -> Path:
    return repository / _FOLDER / model_prefix(service).rstrip(".")


def _fingerprint(model: Path) -> object:
    return _read_json(model / RECORD).get("fingerprint")


def _read_json(path: Path) -> dict[str, object]:
    """Empty if the file is missing or damaged, which only costs the time to do the work again."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_text()))
    return {}
