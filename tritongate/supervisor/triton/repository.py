"""Reads the user's model repository, and keeps the private copy of it that the embedded Triton loads from.

A build removes one version as it adds the next, and a person may copy or delete files at any moment. With a private
copy, Triton never sees a half-written model, and can reload the old version for as long as the new one fails.
"""

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from model_repository_tools.repository.writer import swap_in
from tritongate.supervisor.process.file_changes import Snapshot, snapshot
from tritongate.supervisor.triton.installation import find_native_backends
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.files import copy_file, link_file
from tritongate_core.manifest import Manifest, ManifestError

_BUILT_NAME = re.compile(r"([\w-]+\.)([0-9]+)(\..+)?", re.ASCII)  # A packed model is named without a signature.
_SHELL_SAFE_NAME = re.compile(r"[\w@%+=:,.-]+")
# Larger files are hard-linked. Small ones are copied, since people edit those in place and a link would share the edit.
_MAX_COPIED_BYTES = 1 << 20


@dataclass(frozen=True)
class ModelFolder:
    """A model's folder in the user's repository, as it was when it was read."""

    folder: Path
    files: Snapshot
    manifest: Manifest | None
    calls_others: bool
    min_processes: int

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def service_version(self) -> tuple[str, int]:
        """Its service's model prefix and its version, taken from the name, since a broken model has no manifest."""
        built = _BUILT_NAME.fullmatch(self.name)
        return (built[1], int(built[2])) if built else (self.name, 0)

    @property
    def service(self) -> str:
        return self.manifest.service if self.manifest else self.service_version[0].removesuffix(".")


def read_models(repository: Path) -> dict[str, ModelFolder]:
    try:
        folders = sorted(path for path in repository.iterdir() if path.is_dir() and not path.name.startswith("."))
    except OSError:
        return {}
    return {folder.name: read_model(folder) for folder in folders if folder.name != "lost+found"}


def require_shell_safe(name: str) -> None:
    """Triton starts a model's process through a shell, and does not quote the model's path."""
    if not _SHELL_SAFE_NAME.fullmatch(name):
        raise UserError(f"Triton cannot run a folder named {name!r}; rename it with only letters, digits and _ . -")


def read_model(folder: Path) -> ModelFolder:
    files, config, manifest = snapshot(folder), model_config_pb2.ModelConfig(), None
    try:
        text_format.Parse((folder / "config.pbtxt").read_text(errors="replace"), config, allow_unknown_field=True)
        manifest = Manifest.loads(config.parameters[keys.MANIFEST].string_value)
    except (OSError, text_format.ParseError, ManifestError):
        pass  # Triton or the gateway will report what is wrong with it.
    ensemble = config.HasField("ensemble_scheduling")
    native = any(config.backend == backend.name for backend in find_native_backends())  # It runs inside Triton.
    processes = 0 if ensemble or native else sum(group.count for group in config.instance_group) or 1
    return ModelFolder(folder, files, manifest, ensemble or bool(manifest and manifest.methods), processes)


class PrivateRepository:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "models"
        self._staging = folder / "staging"
        self.path.mkdir()
        self._staging.mkdir()

    def names(self) -> set[str]:
        return set(os.listdir(self.path))

    def stage(self, model: ModelFolder) -> Path | None:
        """Copy the model to a folder that Triton does not read. Return None if the model changed meanwhile."""
        require_shell_safe(model.name)
        staged = Path(tempfile.mkdtemp(dir=self._staging), model.name)
        try:
            for name, inode, size, _ in sorted(model.files):
                target = staged / Path(name).relative_to(model.folder)
                if inode or size:
                    (link_file if size > _MAX_COPIED_BYTES else copy_file)(Path(name).resolve(), target)
                    shutil.copymode(name, target)
                else:
                    target.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if snapshot(model.folder) == model.files:
                self.discard(staged)
                raise UserError(f"it cannot be copied ({error}); check its permissions, and space in TMPDIR") from None
        if snapshot(model.folder) == model.files:
            return staged
        self.discard(staged)
        return None

    def swap(self, staged: Path) -> None:
        """Swap a staged model with the one of that name that Triton reads, if any. A second swap undoes it."""
        swap_in(staged, self.path / staged.name)

    def discard(self, staged: Path) -> None:
        shutil.rmtree(staged.parent, ignore_errors=True)

    def remove(self, name: str) -> None:
        removed = Path(tempfile.mkdtemp(dir=self._staging), name)
        self.discard((self.path / name).rename(removed))

    def touch(self, name: str) -> None:
        """Make Triton reload the model, which it does only if a version's folder has a newer modification time."""
        for version in filter(Path.is_dir, (self.path / name).iterdir()):
            os.utime(version)
