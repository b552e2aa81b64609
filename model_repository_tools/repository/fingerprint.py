"""Hashes everything that decides a version's Triton models, so that a build can skip an unchanged version."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import model_repository_tools
import tritongate_core
from model_repository_tools.repository.source_copy import VersionSource
from model_repository_tools.sources import tf_serving_config
from model_repository_tools.sources.exports import Export
from model_repository_tools.sources.service import Scheduling, ServiceConfig, Versions
from tritongate_core.files import digest_files
from tritongate_core.manifest import Policy


class Fingerprint(NamedTuple):
    """Its text is in the build record. That of an earlier release never matches, so its builds are no cache."""

    export: str
    """The hash of the export's files."""
    model: str
    """The hash of all that the running model depends on: the export, our code, and the settings that it needs."""
    settings: str
    """The hash of all settings, and of who may read the files."""

    def __str__(self) -> str:
        return "-".join(self)


def version_settings(service: ServiceConfig, export: Export) -> ServiceConfig:
    """Only the settings that affect this version's models: no token, and nothing about where the export came from."""
    return dataclasses.replace(
        service,
        location="",
        entry=None,
        oss_endpoint=None,
        versions=Versions(),
        pinned=None,
        poll_seconds=None,
        policy=dataclasses.replace(service.policy, only_by_name=service.is_only_by_name(export.version)),
        labels={label: version for label, version in service.labels.items() if version == export.version},
        warmup=None,
        scheduling=service.scheduling.over(tf_serving_config.read_bundled_batching(export.path)),
        tokens=(),
        declared_open=False,
        token_doubt=None,
        notes=(),
        warnings=(),
        release_check=True,
        unserved=None,
    )


def fingerprint_version(service: ServiceConfig, source: VersionSource) -> Fingerprint:
    settings, files = version_settings(service, source.export), source.files
    export = _digest(
        f"{name} {os.access(path, os.X_OK)} {path.is_dir() or digest_files(path, [path])}"
        for name, path in files.items()
    )
    others = (source.sample_file, *map(Path, settings.op_libraries))
    parts = [_digest_own_code(), repr(_needed_by_model(settings, source.export)), str(source.export.version), export]
    parts += [digest_files(file.parent, [file]) for file in others if file and file.is_file()]
    return Fingerprint(export, _digest(parts), _digest([repr(settings), repr(source.private_modes)]))


def _needed_by_model(settings: ServiceConfig, export: Export) -> ServiceConfig:
    """Without the settings that only the gateway reads. Stages need the deadline, and a watchdog needs a long one."""

    def without_queue(scheduling: Scheduling) -> Scheduling:
        return dataclasses.replace(scheduling, max_queue=None)

    own = {name: without_queue(scheduling) for name, scheduling in settings.signature_scheduling.items()}
    return dataclasses.replace(
        settings,
        policy=Policy(deadline_ms=max(settings.policy.deadline_ms, 0 if export.is_servable else Policy().deadline_ms)),
        labels={},
        default_signature=None,
        scheduling=without_queue(settings.scheduling),
        signature_scheduling={name: scheduling for name, scheduling in own.items() if scheduling != Scheduling()},
    )


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:32]


@functools.cache
def _digest_own_code() -> str:
    """Another release may write other models from the same export, so an upgrade builds everything again."""
    roots = (Path(package.__file__ or "").parent for package in (model_repository_tools, tritongate_core))
    return " ".join(digest_files(root, sorted(root.rglob("*.py"))) for root in roots)
