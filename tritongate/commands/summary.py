"""Prints summaries of services: what the build decided, and where each protocol's clients find them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from urllib.parse import quote

from model_repository_tools.build import BuiltService
from model_repository_tools.planning.report import ModelReport
from tritongate.commands import console
from tritongate_core.manifest import Manifest, own_methods


def show_decisions(built: BuiltService) -> None:
    _show(built, detailed=False, suffix="" if built.changed else " (unchanged)")


def show_everything(built: BuiltService) -> None:
    _show(built, detailed=True, suffix="")


def _show(built: BuiltService, *, detailed: bool, suffix: str) -> None:
    lines = [f"{built.service.name}{suffix}", *(f"  note: {note}" for note in built.notes)]
    lines += [f"  warning: {warning}" for warning in built.warnings]
    for report in (one for model in built.reports for one in model.signatures or [model]):
        manifest = report.manifest
        labels = f" ({', '.join(manifest.labels)})" if manifest.labels else ""
        lines.append(f"  version {manifest.version}{labels}, {_role(manifest)} -> {report.name}")
        rows = [*(_tensor_rows(report) if detailed else ()), *_decision_rows(report)]
        rows += [("optimize", report.optimization)] if detailed and report.optimization else []
        lines += [f"    {label:<10}{text}" for label, text in rows]
    console.say("\n".join(line.replace("\n", "\\n") for line in lines))


def _role(manifest: Manifest) -> str:
    if manifest.internal:
        return "declared model"
    if manifest.methods:
        return f"method {', '.join(own_methods(manifest.methods))}"
    names = [f"{name} (default)" if name == manifest.default_signature else name for name in manifest.signature_names]
    return f"signature {', '.join(names)}"


def _tensor_rows(report: ModelReport) -> Iterator[tuple[str, str]]:
    manifest = report.manifest
    if manifest.methods:
        for name, method in manifest.methods.items():
            yield "method", f"{name}({', '.join(method.inputs)}) -> {', '.join(method.outputs)}"
        return
    (signature,) = manifest.signatures
    width = max(len(spec.name) for spec in (*signature.inputs, *signature.outputs))
    for role, specs in (("input", signature.inputs), ("output", signature.outputs)):
        for spec in specs:
            yield role, f"{spec.name:<{width}}  {spec}{', optional' if spec.optional else ''}"


def _decision_rows(report: ModelReport) -> Sequence[tuple[str, str]]:
    state = f"on, up to {report.max_batch_size} rows" if report.max_batch_size else "off"
    return [
        ("batching", report.batching if report.manifest.internal else f"{state}: {report.batching}"),
        ("warm-up", report.warmup),
        *(("native", f"needs Tritongate's backend; on Triton's own, {limit}") for limit in report.native_limits),
        *(("note", note) for note in report.notes),
        *(("warning", warning) for warning in report.warnings),
    ]


def show_addresses(
    url: str, manifests: Iterable[Manifest], is_protected: Callable[[str], bool], *, mutual_tls: bool
) -> None:
    public = (one for one in manifests if not one.internal)
    ordered = sorted(public, key=lambda one: (one.service, not one.policy.only_by_name, one.version))
    newest = {manifest.service: manifest for manifest in ordered}
    lines = [f"\nReady on {url}"]
    for name, manifest in newest.items():
        access = "client certificate" if mutual_tls else "token" if is_protected(name) else "no token"
        lines.append(f"  {name} (version {manifest.version}, {access})")
        lines += _servable_addresses(url, name, manifest.methods) if manifest.methods else _model_addresses(url, name)
    if first := next((name for name, manifest in newest.items() if not manifest.methods), None):
        token = ' -H "Authorization: $TOKEN"' if is_protected(first) else ""
        lines.append(f"Try: curl{' --cert CERT --key KEY' if mutual_tls else token} {url}/api/predict/{_in_url(first)}")
    console.say("\n".join(lines))


def show_address_patterns(url: str) -> None:
    """For a gateway in front of a remote Triton, whose services are not known yet."""
    console.say("\n".join([*_model_addresses(url, "NAME"), *_servable_addresses(url, "NAME", ["METHOD"])]))


def _model_addresses(url: str, name: str) -> Iterator[str]:
    yield f"    EAS              {url}/api/predict/{_in_url(name)}"
    yield f"    TF Serving REST  {url}/v1/models/{_in_url(name)}:predict"
    yield f"    TF Serving gRPC  {url.partition('://')[2]}, model {name}"


def _servable_addresses(url: str, name: str, methods: Iterable[str]) -> Iterator[str]:
    for method in own_methods(methods):
        yield f"    MindSpore REST   {url}/model/{_in_url(name)}:{_in_url(method)}"
    yield f"    MindSpore gRPC   {url.partition('://')[2]}, servable {name}"


def _in_url(name: str) -> str:
    return quote(name, safe="")
