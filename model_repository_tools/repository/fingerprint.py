"""Hashes everything that decides a version's Triton models, so that a build can skip an unchanged version."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import model_repository_tools
import tritongate_core
from model_repository_tools.sources import tf_serving_config
from model_repository_tools.sources.exports import Export
from model_repository_tools.sources.service import ServiceConfig, Versions
from tritongate_core.files import digest_files


def version_settings(service: ServiceConfig, export: Export) -> ServiceConfig:
    """Only the settings that affect this version's models: no token, and nothing about where the export came from."""
    only_by_name = service.pinned is not None and export.version > service.pinned
    return dataclasses.replace(
        service,
        location="",
        entry=None,
        oss_endpoint=None,
        versions=Versions(),
        pinned=None,
        poll_seconds=None,
        policy=dataclasses.replace(service.policy, only_by_name=only_by_name),
        labels={label: version for label, version in service.labels.items() if version == export.version},
        warmup=None,
        scheduling=service.scheduling.over(tf_serving_config.read_bundled_batching(export.path)),
        tokens=(),
        declared_open=False,
        token_doubt=None,
        notes=(),
    )


def fingerprint_version(settings: ServiceConfig, version: int, files: Mapping[str, Path], sample: Path | None) -> str:
    """`files` are the export's, by names that do not depend on where it is stored."""
    parts = [_digest_own_code(), repr(settings), str(version)]
    for name, path in files.items():
        parts.append(f"{name} {os.access(path, os.X_OK)} {path.is_dir() or digest_files(path, [path])}")
    others = (sample, *map(Path, settings.op_libraries))
    parts += [digest_files(file.parent, [file]) for file in others if file and file.is_file()]
    return hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()


@functools.cache
def _digest_own_code() -> str:
    """Another release may write other models from the same export, so an upgrade builds everything again."""
    roots = (Path(package.__file__ or "").parent for package in (model_repository_tools, tritongate_core))
    return " ".join(digest_files(root, sorted(root.rglob("*.py"))) for root in roots)
