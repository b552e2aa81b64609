"""Chooses between Triton's native backend and ours, and refuses a model that the one it must use cannot load.

| Target     | Without a release                          | With --triton-release                                |
| portable   | native; a warning if that will not load it | native; refused if that will not load it             |
| tritongate | ours, since Triton may have no native one  | native, unless it will not load it or could crash    |

The setting `backend` overrides this. Where a release has no native backend for a format, only ours is left.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from model_repository_tools.formats.releases import LAST_WITH_TENSORFLOW, find_release
from model_repository_tools.sources.service import ServiceConfig, Target
from tritongate_core.errors import UserError
from tritongate_core.model_formats import SAVEDMODEL, ModelFormat

_USE_OURS = "build with --target tritongate, or set backend: tritongate"
_NO_TENSORRT = (
    f"TensorRT for a SavedModel needs the native backend, which NVIDIA's image has only up to {LAST_WITH_TENSORFLOW}"
)


@dataclass(frozen=True)
class BackendChoice:
    ours: bool
    """If not, the config leaves it to Triton, which takes the native backend where it has one."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def choose_backend(
    service: ServiceConfig, model_format: ModelFormat, limits: Sequence[str], risks: Sequence[str]
) -> BackendChoice:
    """`limits` keep a model off the native backend. With `risks` it loads there, but a request can do harm."""
    release = find_release(service.triton_release)
    has_native = release.has_native_backend(model_format)
    for_gateway = service.target is Target.TRITONGATE
    needs_native = service.tensorrt and model_format is SAVEDMODEL
    if service.backend == "tritongate":
        return _ours(service, model_format, notes=[_contained(risk) for risk in risks])
    if not service.triton_release:
        if for_gateway:
            unused = ["backend: native has no effect without --triton-release"] if service.backend else []
            return _ours(service, model_format, notes=unused, risks=risks)
        if has_native:
            return _native(release.name, limits, risks)
        return BackendChoice(ours=False, warnings=(_NO_TENSORRT,) if needs_native else ())
    if not has_native:
        absent = f"Triton {release.name} has no native backend for {model_format.title}"
        if service.backend:
            raise UserError(f"{absent}; remove backend: native")
        notes = [] if for_gateway else [f"{absent}, so it needs Tritongate's backends installed, as in our image"]
        return _ours(service, model_format, notes=notes)
    if for_gateway and not service.backend:
        if limits or risks:
            notes = [f"it runs on Tritongate's backend, because on the native one, {limit}" for limit in limits]
            return _ours(service, model_format, notes=notes, risks=risks)
        if model_format is SAVEDMODEL and not service.tensorrt:  # The native one loads it once for each signature.
            return _ours(service, model_format)
    if limits:
        remedy = "remove backend: native" if for_gateway else _USE_OURS
        raise UserError(
            f"the native backend of Triton {release.name} cannot serve it: {'; '.join(limits)}. "
            f"Export it again, or use Tritongate's backend: {remedy}"
        )
    return _native(release.name, (), risks)


def _ours(
    service: ServiceConfig, model_format: ModelFormat, *, notes: Sequence[str] = (), risks: Sequence[str] = ()
) -> BackendChoice:
    if service.tensorrt and model_format is SAVEDMODEL:
        raise UserError(f"{_NO_TENSORRT}; build without --tensorrt")
    warnings = tuple(f"{_contained(risk)}; set backend: tritongate to accept that" for risk in risks)
    return BackendChoice(ours=True, notes=tuple(notes), warnings=warnings)


def _contained(risk: str) -> str:
    return f"{risk}. Tritongate's backend keeps that to this model's own process"


def _native(release: str, limits: Sequence[str], risks: Sequence[str]) -> BackendChoice:
    warnings = [
        f"{risk}. On the native backend, that can end or mislead the whole Triton; {_USE_OURS}" for risk in risks
    ]
    if limits:
        warnings.append(f"the native backend of Triton {release} cannot serve it; export it again, {_USE_OURS}")
    return BackendChoice(ours=False, warnings=tuple(warnings))
