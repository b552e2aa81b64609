"""Makes the Triton models of one version of a service. Runs in the child process: it opens the export."""

from __future__ import annotations

import importlib
from pathlib import Path

from model_repository_tools.backends.runner import LoadError
from model_repository_tools.formats.signature import OpenedExport
from model_repository_tools.planning.plan import Plan, Samples, plan_version
from model_repository_tools.planning.report import ModelReport
from model_repository_tools.repository.config import model_files
from model_repository_tools.sources.exports import Export
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError, require_extra
from tritongate_core.files import link_tree
from tritongate_core.request_files import TF_SERVING_FILE, read_warmup

_FRAMEWORKS = {
    "savedmodel": ("tensorflow", "a SavedModel", "tensorflow"),
    "onnx": ("onnx", "an ONNX model", "onnx", "onnxruntime"),
    "mindir": ("mindir", "a MindIR model", "mindspore"),
}


def make_models(
    service: ServiceConfig, export: Export, sample_file: Path | None, scratch: Path, target: Path
) -> list[ModelReport]:
    """Write each model's folder into `target`. `scratch` is an empty folder on the same file system."""
    opened = open_export(export.format, export.path, service, scratch)
    plans = plan_version(service, export.version, opened.signatures, _samples(service, opened, sample_file))
    for plan in plans:
        write_model(plan, opened, service, target)
    return [plan.report for plan in plans]


def require_framework(kind: str) -> None:
    require_extra(*_FRAMEWORKS[kind])


def open_export(kind: str, path: Path, service: ServiceConfig, scratch: Path) -> OpenedExport:
    require_framework(kind)
    module = importlib.import_module(f"model_repository_tools.formats.{kind}.export")
    try:
        opened: OpenedExport = module.open_export(path, service, scratch)
    except LoadError as error:
        raise UserError(str(error).replace(f"{scratch}/", "")) from None
    return opened


def write_model(plan: Plan, opened: OpenedExport, service: ServiceConfig, target: Path) -> None:
    folder = target / plan.report.name
    link_tree(opened.artifact, folder / "1" / opened.artifact.name)
    for name, content in model_files(plan, opened, service).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _samples(service: ServiceConfig, opened: OpenedExport, sample_file: Path | None) -> Samples:
    """The user's file if it can be read, else the one in the SavedModel."""
    candidates = {sample_file.name: sample_file} if sample_file else {}
    if (bundled := opened.artifact / "assets.extra" / TF_SERVING_FILE).is_file():
        candidates[f"assets.extra/{TF_SERVING_FILE}"] = bundled
    notes = []
    for origin, path in candidates.items():
        try:
            items = read_warmup(path, service.policy, [spec.name for spec in opened.signatures[0].inputs], service.name)
        except UserError as error:
            notes.append(f"{origin} is not used: {error}")
        else:
            return Samples(origin, items, tuple(notes))
    return Samples(notes=tuple(notes))


def data_files(path: Path) -> list[Path]:
    """The files beside an ONNX model that hold its weights."""
    from model_repository_tools.formats.onnx import files
    from model_repository_tools.sources.archives import inside

    return [inside(path.parent, name) for name in files.data_files(files.read(path))]
