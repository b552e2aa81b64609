"""Builds services into a repository: fetch, find the versions, skip what is unchanged, make the rest, commit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tritongate_core.manifest
from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.repository import version
from model_repository_tools.repository.writer import Writer, open_repository
from model_repository_tools.servable_build import build as servables
from model_repository_tools.servable_build.contents import find_files
from model_repository_tools.sources import locations, tf_serving_config
from model_repository_tools.sources.download import fetch
from model_repository_tools.sources.exports import Export, find_exports
from model_repository_tools.sources.service import ServiceConfig, Versions
from tritongate_core.errors import UserError
from tritongate_core.files import digest_files, list_files

_BATCHING_FILES = ("assets.extra/batching_params.pbtxt", "batching_params.pbtxt")
_LARGE_EXPORT = 64 << 20  # bytes


@dataclass(frozen=True)
class BuiltService:
    service: ServiceConfig
    reports: Sequence[ModelReport]
    changed: bool
    notes: Sequence[str]


def build(services: Sequence[ServiceConfig], repository: Path, size_limit: int) -> Iterator[BuiltService | UserError]:
    """Yield each service's outcome as it is known. One that fails leaves its earlier models as they were."""
    child = FrameworkProcess()
    with open_repository(repository) as writer:
        try:
            for service in services:
                try:
                    with tempfile.TemporaryDirectory(prefix="tritongate-") as downloads:
                        outcome: BuiltService | UserError = _build_service(
                            service, writer, child, Path(downloads), size_limit
                        )
                except (UserError, OSError) as error:
                    remedy = "; check the files' permissions and the free space" if isinstance(error, OSError) else ""
                    outcome = UserError(f"{service.name} ({locations.shown(service.location)}): {error}{remedy}")
                yield outcome
        finally:
            child.stop()


def _build_service(
    service: ServiceConfig, writer: Writer, child: FrameworkProcess, downloads: Path, limit: int
) -> BuiltService:
    if not service.location:
        raise UserError("it has no source; set one")
    if service.device != "gpu" and (service.tensorrt or service.mixed_precision):
        raise UserError("TensorRT and mixed precision need a GPU; add --device gpu")
    path = fetch(service.location, downloads / "model", limit, service.oss_endpoint)
    exports, notes = find_exports(service, path, downloads / "unpacked", limit)
    servable = any(export.format == "servable" for export in exports)
    if service.distributed and not servable:
        raise UserError("only a servable can have `distributed`; remove it")
    if service.warmup and servable:
        notes.append("the warm-up file is not used: a servable's models are warmed with synthesised inputs")
    sample_file = None if servable else _fetch_sample(service, downloads / "sample", limit, notes)
    staging = writer.stage()
    built: list[tuple[str, ModelReport]] = []
    kept: list[ModelReport] = []
    faults = []
    for export in exports:
        try:
            settings = _for_child(service, export)
            files = _files_of(export, child, limit)
            fingerprint = _fingerprint(settings, export, files, sample_file)
            if unchanged := writer.unchanged(service.name, fingerprint):
                kept += unchanged
                continue
            # Custom ops stay registered for good, and the memory of a large model is not all given back.
            size = sum(path.stat().st_size for path in files.values())
            alone = bool(service.op_libraries or service.packages or size > _LARGE_EXPORT)
            with _workspace(child, staging, alone=alone) as scratch:
                if export.format == "servable":
                    made = servables.make_models(child, settings, export, files, scratch, staging)
                else:
                    made = child.call(version.make_models, settings, export, sample_file, scratch, staging)
            built += [(fingerprint, report) for report in made]
        except UserError as error:
            faults.append(f"version {export.version}: {error}" if len(exports) > 1 else str(error))
    if faults:
        raise UserError("\n  ".join(faults))
    reports = sorted([*kept, *(report for _, report in built)], key=lambda report: report.manifest.version)
    _check_named(service, reports)
    removed = writer.commit(service.name, built, kept)
    notes += [f"removed {name}, which these settings no longer ask for" for name in removed]
    return BuiltService(service, reports, bool(built or removed), [*service.notes, *notes])


def _check_named(service: ServiceConfig, reports: Sequence[ModelReport]) -> None:
    """Versions may differ, so it is enough that one has each signature that the settings name."""
    present = sorted({name for report in reports for name in report.manifest.signatures})
    for name in (*service.signatures, *filter(None, [service.default_signature]), *service.signature_scheduling):
        if name not in present:
            remedy = f"choose among {', '.join(present)}" if present else "a servable has none, so name none"
            raise UserError(f"the settings name the signature {name!r}; {remedy}")


@contextlib.contextmanager
def _workspace(child: FrameworkProcess, staging: Path, *, alone: bool) -> Iterator[Path]:
    """An empty scratch folder and, if `alone`, a child that serves nothing else."""
    scratch = staging / ".scratch"
    scratch.mkdir()
    try:
        if alone:
            child.stop()
        yield scratch
    finally:
        if alone:
            child.stop()
        shutil.rmtree(scratch)


def _fetch_sample(service: ServiceConfig, folder: Path, limit: int, notes: list[str]) -> Path | None:
    if service.warmup is None:
        return None
    try:
        path = fetch(service.warmup, folder, limit, service.oss_endpoint)
        if not path.is_file():
            raise UserError("there is no such file")
    except UserError as error:
        notes.append(f"the warm-up file {locations.shown(service.warmup)} is not used: {error}")
        return None
    return path


def _for_child(service: ServiceConfig, export: Export) -> ServiceConfig:
    """Only what shapes this version's models: no token, and nothing about where the export came from."""
    scheduling = service.scheduling
    if found := next((export.path / name for name in _BATCHING_FILES if (export.path / name).is_file()), None):
        scheduling = scheduling.over(tf_serving_config.read_batching(found))
    labels = {label: target for label, target in service.labels.items() if target == export.version}
    return dataclasses.replace(
        service,
        location="",
        entry=None,
        oss_endpoint=None,
        versions=Versions(),
        labels=labels,
        warmup=None,
        scheduling=scheduling,
        tokens=(),
        notes=(),
    )


def _files_of(export: Export, child: FrameworkProcess, limit: int) -> dict[str, Path]:
    """By a name that does not depend on where the export lies."""
    if export.format == "servable":
        return find_files(export, limit)
    version.require_framework(export.format)
    if export.format == "savedmodel":
        paths = list_files(export.path)
    else:
        paths = [export.path, *filter(Path.is_file, child.call(version.data_files, export.path))]
    return {os.path.relpath(path, export.path): path for path in paths}


def _fingerprint(settings: ServiceConfig, export: Export, files: Mapping[str, Path], sample: Path | None) -> str:
    others = [*([sample] if sample else []), *(path for path in map(Path, settings.op_libraries) if path.is_file())]
    parts = (
        _own_code(),
        repr(settings),
        str(export.version),
        *(
            f"{name} {os.access(path, os.X_OK)} {path.is_dir() or digest_files(path, [path])}"
            for name, path in files.items()
        ),
        *(digest_files(path.parent, [path]) for path in others),
    )
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()


@functools.cache
def _own_code() -> str:
    """Another release may decide differently, so it builds again."""
    here = Path(__file__).parent
    return digest_files(here, [*sorted(here.rglob("*.py")), Path(tritongate_core.manifest.__file__)])
