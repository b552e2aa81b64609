"""Changes a repository without ever leaving it unloadable.

A model is written in full to a staging folder, and then swapped in by one rename. A folder counts as ours only if
it holds a build record that names that very folder. No other folder is touched, and no file is deleted that a
build did not write.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from model_repository_tools.planning.report import ModelReport
from model_repository_tools.repository.foreign_files import is_loaded, presumed_files, save_foreign_files
from tritongate_core.errors import UserError
from tritongate_core.files import STAGING_SUFFIX, digest_files, list_files
from tritongate_core.manifest import Manifest, ManifestError, model_prefix

RECORD = "tritongate.json"
_FORMAT = 1
_NO_HEIR = ".tritongate-saved"
"""Takes the foreign files of a service that is removed. Only `serve` removes one, and it loads no hidden folder."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class BuiltVersion:
    """One version of a service as it was built, whether it is staged or in the repository."""

    fingerprint: str
    reports: Sequence[ModelReport]
    parent: Path
    """The folder that holds its models."""
    is_staged: bool = False
    gives_nan: bool = False
    """Whether the build saw NaN in its answers to the user's own requests."""

    @property
    def number(self) -> int:
        return self.manifests[0].version

    @property
    def manifests(self) -> list[Manifest]:
        return [report.manifest for report in self.reports]

    @property
    def folders(self) -> list[Path]:
        return [self.parent / report.name for report in self.reports]

    @property
    def export_hash(self) -> str:
        """The first part of the fingerprint."""
        return self.fingerprint.partition("-")[0]

    @property
    def is_servable(self) -> bool:
        return any(manifest.methods for manifest in self.manifests)


def default_version(versions: Sequence[BuiltVersion]) -> BuiltVersion | None:
    """The one that takes the calls that name no version."""
    eligible = (version for version in versions if not version.manifests[0].policy.only_by_name)
    return max(eligible, key=lambda version: version.number, default=None)


@dataclass(frozen=True)
class _BuildRecord:
    fingerprint: str
    contents: str
    report: ModelReport
    files: Collection[str]
    """Those that the build wrote."""


@dataclass
class RepositoryWriter:
    repository: Path
    staging: Path

    def stage(self) -> Path:
        """An empty folder, on the repository's file system, to write one service's models into."""
        self.clean()
        self.staging = _staging_folder(self.repository)
        self.staging.mkdir()
        return self.staging

    def stored(self, service: str) -> list[BuiltVersion]:
        """The service's versions that have all their models, oldest first."""
        records, versions = self._records(service), {}
        for record in records.values():
            members = [records.get(name) for name in record.report.manifest.models]
            if all(member and member.fingerprint == record.fingerprint for member in members):
                reports = [member.report for member in members if member]
                versions[record.report.manifest.version] = BuiltVersion(record.fingerprint, reports, self.repository)
        return [versions[number] for number in sorted(versions)]

    def unchanged(self, service: str, fingerprint: str) -> BuiltVersion | None:
        """An earlier build with this fingerprint, if none of its models has been modified or removed since."""
        records = self._records(service)
        for version in (one for one in self.stored(service) if one.fingerprint == fingerprint):
            if all(records[folder.name].contents == _digest_model(folder) for folder in version.folders):
                return version
        return None

    def commit(self, service: str, versions: Sequence[BuiltVersion]) -> list[str]:
        """Move the staged versions into the repository. Then remove the service's other models, and name them."""
        ours = self._records(service)
        built = [(one.fingerprint, report) for one in versions if one.is_staged for report in one.reports]
        for fingerprint, report in built:
            if report.name not in ours and os.path.lexists(self.repository / report.name):
                raise UserError(
                    f"{self.repository / report.name} is in the way, and this release did not build it; move it"
                )
            folder = self.staging / report.name
            record = {
                "format": _FORMAT,
                "fingerprint": fingerprint,
                "contents": _digest_model(folder),
                "files": [str(file.relative_to(folder)) for file in list_files(folder) if file != folder / RECORD],
                **report.as_json(),
            }
            (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n")
        heirs = {folder.name: folder for version in versions for folder in version.folders}
        last_heir = heirs[max(heirs)] if heirs else self.repository / _NO_HEIR
        stale = sorted(ours.keys() - heirs.keys())
        for name in stale:
            save_foreign_files(self.repository / name, ours[name].files, last_heir)
        if self.staging.parent.parent == self.repository:  # It is inside a model, which may be replaced next.
            self.staging = self.staging.rename(self.repository / STAGING_SUFFIX)
        # New models first, so that no manifest in the repository names a model that is not there yet.
        for _, report in sorted(built, key=lambda entry: entry[1].name in ours):
            replace_model(self.staging / report.name, self.repository / report.name)
        for name in stale:
            (self.repository / name).rename(self.staging / name)
        self.clean()
        return stale

    def clean(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def _records(self, service: str) -> dict[str, _BuildRecord]:
        folders = sorted(self.repository.glob(f"{model_prefix(service)}*"))
        return {folder.name: record for folder in folders if (record := _read_record(folder))}


@contextlib.contextmanager
def open_repository(path: Path) -> Iterator[RepositoryWriter]:
    repository = path.resolve()
    try:
        repository.mkdir(parents=True, exist_ok=True)
        lock = os.open(repository, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"{path} cannot be used as a repository ({error.strerror}); name another folder") from None
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock)
        while not _try_lock(lock, fcntl.LOCK_EX):
            if is_being_written(repository):
                raise UserError(f"another build is writing to {path}; wait for it to end")
            time.sleep(0.01)  # A server holds a shared lock for a moment, in `is_being_written`.
        for leftover in (
            _sibling_staging(repository),
            repository / STAGING_SUFFIX,
            *repository.glob(f"*/{STAGING_SUFFIX}"),
        ):
            shutil.rmtree(leftover, ignore_errors=True)
        writer = RepositoryWriter(repository, repository / STAGING_SUFFIX)
        stack.callback(writer.clean)
        yield writer


def is_being_written(repository: Path) -> bool:
    """Whether a build holds the repository's lock."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        lock = os.open(repository, os.O_RDONLY)
        stack.callback(os.close, lock)
        return not _try_lock(lock, fcntl.LOCK_SH)
    return False


def _try_lock(lock: int, kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sibling_staging(repository: Path) -> Path:
    return repository.parent / f".{repository.name}{STAGING_SUFFIX}"


def _staging_folder(repository: Path) -> Path:
    """Triton loads every folder in a repository, even a hidden one, so a killed build must not leave one there."""
    if os.access(repository.parent, os.W_OK) and not _is_mounted(repository):
        return _sibling_staging(repository)
    # Inside a model's folder, Triton ignores anything that is not a version.
    # An empty repository has no such folder, so there a killed build leaves a broken model until the next build.
    host = next((folder for folder in sorted(repository.iterdir()) if _read_record(folder)), repository)
    return host / STAGING_SUFFIX


def _is_mounted(repository: Path) -> bool:
    """A rename cannot cross a mount. Trying one is the only way to detect a bind mount within one file system."""
    try:
        os.rename(repository / f"{STAGING_SUFFIX}-absent", repository.parent / f"{STAGING_SUFFIX}-absent")
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _read_record(folder: Path) -> _BuildRecord | None:
    try:
        value = json.loads((folder / RECORD).read_text())
        if value["format"] == _FORMAT and value["model"] == folder.name and not folder.is_symlink():
            files = {RECORD, *(value.get("files") or presumed_files(folder))}
            return _BuildRecord(value["fingerprint"], value["contents"], ModelReport.from_json(value), files)
    except (OSError, ValueError, KeyError, TypeError, ManifestError):
        pass
    return None


def _digest_model(folder: Path) -> str:
    """A hash that changes if one of the model's files is edited, truncated or removed."""
    return digest_files(folder, (file for file in list_files(folder) if is_loaded(file.relative_to(folder))))


def replace_model(staged: Path, target: Path) -> None:
    """Swap a model in, with the files that others put into the one that it replaces."""
    if record := _read_record(target):
        save_foreign_files(target, record.files, staged)
    swap_in(staged, target)


def swap_in(staged: Path, target: Path) -> None:
    """Rename `staged` to `target`. If `target` exists, the two are exchanged."""
    if not target.exists():
        staged.rename(target)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange is None or exchange(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) != 0:
        # Some file systems, NFS among them, cannot exchange. The model is then absent between two renames.
        replaced = target.rename(staged.with_name(f"{staged.name}.replaced"))
        staged.rename(target)
        replaced.rename(staged)
