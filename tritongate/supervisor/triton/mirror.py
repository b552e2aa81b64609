"""The repository that the embedded Triton sees: a private copy of the models in the user's.

A build removes a version as it adds the next, and a person may copy or delete at any moment. With its own copy,
Triton never meets a half-written model, and can load the old version again for as long as the new one fails.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from model_repository_tools.repository.writer import swap_in
from tritongate.supervisor.process.changes import Stamp, stamp
from tritongate_core.contract import parameters as keys
from tritongate_core.errors import UserError
from tritongate_core.files import copy_file, link_file
from tritongate_core.manifest import Manifest, ManifestError

_OUR_NAME = re.compile(r"([\w-]+\.)([0-9]+)\..+", re.ASCII)
_PLAIN_NAME = re.compile(r"[\w@%+=:,.-]+")
_LINKED_BYTES = 1 << 20  # Smaller files are the ones that people edit in place, which a link would pass on.


@dataclass(frozen=True)
class Model:
    """A model's folder in the user's repository, as it was when we looked."""

    folder: Path
    stamp: Stamp
    manifest: Manifest | None
    calls_others: bool
    processes: int
    """The least number of processes that run it."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def release(self) -> tuple[str, int]:
        """Its service's prefix and its version. They come from the name, since a broken model has no manifest."""
        ours = _OUR_NAME.fullmatch(self.name)
        return (ours[1], int(ours[2])) if ours else (self.name, 0)


def read_models(repository: Path) -> dict[str, Model]:
    try:
        folders = sorted(path for path in repository.iterdir() if path.is_dir() and not path.name.startswith("."))
    except OSError:
        return {}
    return {folder.name: _read_model(folder) for folder in folders if folder.name != "lost+found"}


def require_plain(name: str) -> None:
    """Triton starts a model's process through a shell, and does not quote the model's path."""
    if not _PLAIN_NAME.fullmatch(name):
        raise UserError(f"Triton cannot run a folder named {name!r}; rename it with only letters, digits and _ . -")


def _read_model(folder: Path) -> Model:
    found, config, manifest = stamp(folder), model_config_pb2.ModelConfig(), None
    try:
        text_format.Parse((folder / "config.pbtxt").read_text(errors="replace"), config, allow_unknown_field=True)
        manifest = Manifest.loads(config.parameters[keys.MANIFEST].string_value)
    except (OSError, text_format.ParseError, ManifestError):
        pass  # Triton or the gateway says what is wrong with it.
    ensemble = config.HasField("ensemble_scheduling")
    processes = 0 if ensemble else sum(group.count for group in config.instance_group) or 1
    return Model(folder, found, manifest, ensemble or bool(manifest and manifest.methods), processes)


class Mirror:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "models"
        self._drafts = folder / "drafts"
        self.path.mkdir()
        self._drafts.mkdir()

    def names(self) -> set[str]:
        return set(os.listdir(self.path))

    def draft(self, model: Model) -> Path | None:
        """A copy where Triton does not see it, or None if the model changed meanwhile."""
        require_plain(model.name)
        draft = Path(tempfile.mkdtemp(dir=self._drafts), model.name)
        try:
            for name, inode, size, _ in sorted(model.stamp):
                target = draft / Path(name).relative_to(model.folder)
                if inode or size:
                    (link_file if size > _LINKED_BYTES else copy_file)(Path(name).resolve(), target)
                    shutil.copymode(name, target)
                else:
                    target.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if stamp(model.folder) == model.stamp:
                self.discard(draft)
                raise UserError(f"it cannot be copied ({error}); check its permissions, and space in TMPDIR") from None
        if stamp(model.folder) == model.stamp:
            return draft
        self.discard(draft)
        return None

    def exchange(self, draft: Path) -> None:
        """Show Triton the draft. The draft's place then holds the earlier model of that name, if there was one."""
        swap_in(draft, self.path / draft.name)

    def discard(self, draft: Path) -> None:
        shutil.rmtree(draft.parent, ignore_errors=True)

    def remove(self, name: str) -> None:
        gone = Path(tempfile.mkdtemp(dir=self._drafts), name)
        self.discard((self.path / name).rename(gone))

    def touch(self, name: str) -> None:
        """Triton loads a model again only if something in a version's folder is newer."""
        for version in filter(Path.is_dir, (self.path / name).iterdir()):
            os.utime(version)
