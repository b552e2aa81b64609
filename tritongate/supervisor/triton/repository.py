"""Reads the user's model repository, and keeps the private copy of it that the embedded Triton loads from.

A build removes one version as it adds the next, and a person may copy or delete files at any moment. With a private
copy, Triton never sees a half-written model, and can reload the old version for as long as the new one fails.
"""

import contextlib
import functools
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from model_repository_tools.repository.writer import RECORD, is_being_written
from tritongate.supervisor.process import children
from tritongate.supervisor.process.file_changes import Snapshot, snapshot
from tritongate.supervisor.triton.installation import find_native_backends
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.files import copy_file, link_file
from tritongate_core.manifest import Manifest, ManifestError

_log = logging.getLogger(__name__)
_CONFIG = "config.pbtxt"
_BUILT_NAME = re.compile(r"([\w-]+\.)([0-9]+)(\..+)?", re.ASCII)  # A packed model is named without a signature.
_SHELL_SAFE_NAME = re.compile(r"[\w@%+=:,.-]+")
_MAX_COPIED_BYTES = 1 << 20  # A servable may write to its small files, and a link would share that with the build.


class VersionKey(NamedTuple):
    service: str
    """The prefix of its models' names. A model that we did not build is a service of its own."""
    version: int

    @staticmethod
    def of(model: str) -> "VersionKey":
        """From the model's name, since a broken model has no manifest."""
        built = _BUILT_NAME.fullmatch(model)
        return VersionKey(built[1], int(built[2])) if built else VersionKey(model, 0)


@dataclass(frozen=True)
class ModelFolder:
    """A model's folder in the user's repository, as it was when it was read."""

    folder: Path
    files: Snapshot
    config: Any = field(compare=False)
    """Triton's ModelConfig; empty if it cannot be read."""
    manifest: Manifest | None = field(compare=False)

    @property
    def name(self) -> str:
        return self.folder.name

    @functools.cached_property
    def key(self) -> VersionKey:
        return VersionKey.of(self.name)

    @property
    def service(self) -> str:
        return self.manifest.service if self.manifest else self.key.service.removesuffix(".")

    @property
    def requires(self) -> tuple[str, ...]:
        return self.manifest.requires if self.manifest else ()

    @property
    def is_stateful(self) -> bool:
        return bool(self.manifest and self.manifest.stateful)

    @property
    def calls_others(self) -> bool:
        return self.config.HasField("ensemble_scheduling") or bool(self.manifest and self.manifest.methods)

    @property
    def needs_gpu(self) -> bool:
        return any(group.kind == group.KIND_GPU for group in self.config.instance_group)

    @functools.cached_property
    def min_processes(self) -> int:
        """An ensemble, or a model on a native backend, runs inside Triton."""
        native = any(self.config.backend == backend.name for backend in find_native_backends())
        if native or self.config.HasField("ensemble_scheduling"):
            return 0
        return sum(group.count for group in self.config.instance_group) or 1

    def keeps_state_of(self, earlier: "ModelFolder") -> bool:
        """Whether this is the same stateful model, built again with settings that only the gateway reads."""
        if not (self.manifest and earlier.manifest and self.is_stateful):
            return False
        # Without a new build record, someone has changed the files by hand.
        was_built = any(file.path.endswith(RECORD) for file in self.files - earlier.files)
        is_same_model = self.manifest.build == earlier.manifest.build != ""
        return was_built and is_same_model and self.config.max_batch_size == earlier.config.max_batch_size


def wait_for_build(repository: Path) -> None:
    if is_being_written(repository):
        _log.info("Waiting for the build of %s to end", repository)
        children.wait_until(lambda: not is_being_written(repository))


def read_models(repository: Path) -> list[ModelFolder]:
    try:
        folders = sorted(path for path in repository.iterdir() if path.is_dir() and not path.name.startswith("."))
    except OSError:
        return []
    return [read_model(folder) for folder in folders if folder.name != "lost+found"]


def require_shell_safe(name: str) -> None:
    """Triton starts a model's process through a shell, and does not quote the model's path."""
    if not _SHELL_SAFE_NAME.fullmatch(name):
        raise UserError(f"Triton cannot run a folder named {name!r}; rename it with only letters, digits and _ . -")


def read_model(folder: Path) -> ModelFolder:
    files, config, manifest = snapshot(folder), model_config_pb2.ModelConfig(), None
    try:
        text_format.Parse((folder / _CONFIG).read_text(errors="replace"), config, allow_unknown_field=True)
        manifest = Manifest.loads(config.parameters[keys.MANIFEST].string_value, config.max_batch_size)
    except (OSError, text_format.ParseError, ManifestError):
        pass  # Triton or the gateway will report what is wrong with it.
    return ModelFolder(folder, files, config, manifest)


class PrivateRepository:
    """Each build of a model is copied once, to a folder of its own. Triton reads a link to one of those copies."""

    def __init__(self, path: Path, *, links_files: bool = False) -> None:
        """Link large files only from our own repository: writing into a linked file would change the running model."""
        self.path = path
        self._max_copied_bytes = _MAX_COPIED_BYTES if links_files else math.inf
        self._copies: dict[ModelFolder, Path] = {}
        self.path.mkdir()

    def copy(self, model: ModelFolder) -> None:
        """Raises UserError or OSError."""
        require_shell_safe(model.name)
        if model in self._copies:
            return
        with contextlib.ExitStack() as on_failure:
            copy = Path(tempfile.mkdtemp(prefix="model-", dir=self.path.parent), model.name)
            on_failure.callback(shutil.rmtree, copy.parent, ignore_errors=True)
            for name, inode, size, *_ in sorted(model.files):
                target = copy / Path(name).relative_to(model.folder)
                if inode or size:
                    (link_file if size > self._max_copied_bytes else copy_file)(Path(name).resolve(), target)
                    shutil.copymode(name, target)
                else:
                    target.mkdir(parents=True, exist_ok=True)
            if snapshot(model.folder) != model.files:
                raise UserError("it changed while it was copied, and is loaded once it is still")
            on_failure.pop_all()
        self._copies[model] = copy

    def point_to(self, model: ModelFolder) -> None:
        (link := self.path.with_name("link")).symlink_to(self._copies[model])
        link.replace(self.path / model.name)

    def prepare_load(self, model: ModelFolder) -> None:
        """Make Triton start the model afresh, which it does only if a version's folder has been modified."""
        self.point_to(model)
        if model.is_stateful:
            self._write_config(model, model.config)  # In place of one that `amend` wrote.
        for version in filter(Path.is_dir, self._copies[model].iterdir()):
            os.utime(version)

    def amend(self, running: ModelFolder, model: ModelFolder) -> None:
        """Give a running model's config this model's manifest, in a way that Triton applies without a new process."""
        self._copies[model] = self._copies[running]
        config = text_format.Parse((self._copies[model] / _CONFIG).read_text(), model_config_pb2.ModelConfig())
        config.instance_group[0].name = keys.amendment(model.config.parameters[keys.MANIFEST].string_value)
        self._write_config(model, config)

    def prune(self, key: VersionKey, keep: Collection[ModelFolder] = ()) -> None:
        """Remove the version's other copies, and the links to them."""
        kept = {self._copies.get(model) for model in keep}
        for model in [model for model in self._copies.copy() if model.key == key and model not in keep]:
            if (copy := self._copies.pop(model)) not in kept:
                shutil.rmtree(copy.parent, ignore_errors=True)
            if not (self.path / model.name).exists():
                (self.path / model.name).unlink(missing_ok=True)

    def _write_config(self, model: ModelFolder, config: Any) -> None:
        draft = self.path.with_name(_CONFIG)  # The present file may be a hard link to the build's.
        draft.write_text(text_format.MessageToString(config))
        draft.replace(self._copies[model] / _CONFIG)
