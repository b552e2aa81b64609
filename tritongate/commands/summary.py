"""A built service, as text for a person."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from model_repository_tools.build import BuiltService
from model_repository_tools.planning.report import ModelReport
from tritongate.commands import console
from tritongate_core.manifest import Manifest


def show_decisions(built: BuiltService) -> None:
    _show(built, tensors=False, suffix="" if built.changed else " (unchanged)")


def show_everything(built: BuiltService) -> None:
    _show(built, tensors=True, suffix="")


def _show(built: BuiltService, *, tensors: bool, suffix: str) -> None:
    lines = [f"{built.service.name}{suffix}", *(f"  note: {note}" for note in built.notes)]
    for report in built.reports:
        manifest = report.manifest
        labels = f" ({', '.join(manifest.labels)})" if manifest.labels else ""
        lines.append(f"  version {manifest.version}{labels}, {_role(manifest)} -> {report.name}")
        rows = [*(_tensor_rows(report) if tensors else ()), *_decision_rows(report)]
        lines += [f"    {label:<10}{text}" for label, text in rows]
    console.say("\n".join(line.replace("\n", "\\n") for line in lines))


def _role(manifest: Manifest) -> str:
    if manifest.internal:
        return "declared model"
    if manifest.methods:
        return f"method {', '.join(name for name in manifest.methods if not name.startswith('@'))}"
    names = [f"{name} (default)" if name == manifest.default_signature else name for name in manifest.signatures]
    return f"signature {', '.join(names)}"


def _tensor_rows(report: ModelReport) -> Iterator[tuple[str, str]]:
    manifest = report.manifest
    if manifest.methods:
        for name, method in manifest.methods.items():
            yield "method", f"{name}({', '.join(method.inputs)}) -> {', '.join(method.outputs)}"
        return
    width = max(len(spec.name) for spec in (*manifest.inputs, *manifest.outputs))
    for role, specs in (("input", manifest.inputs), ("output", manifest.outputs)):
        for spec in specs:
            yield role, f"{spec.name:<{width}}  {spec}{', optional' if spec.optional else ''}"


def _decision_rows(report: ModelReport) -> Sequence[tuple[str, str]]:
    state = f"on, up to {report.max_batch_size} rows" if report.max_batch_size else "off"
    return [
        ("batching", report.batching if report.manifest.internal else f"{state}: {report.batching}"),
        ("warm-up", report.warmup),
        *(("native", f"needs Tritongate's backend; on Triton's own, {limit}") for limit in report.native_limits),
        *(("note", note) for note in report.notes),
    ]
