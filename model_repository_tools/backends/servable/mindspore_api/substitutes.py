"""Makes our imitations importable under MindSpore's module names."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

_Modules = Mapping[str, tuple[str, str]]
"""For each module, the file of ours that implements it, and the names that it offers. `a=b` offers our `b` as `a`."""

_PACKAGE = ("", "")
_REGISTER = (
    "register",
    """declare_model Model register_method add_stage Context declare_servable call_servable call_preprocess
    call_postprocess call_preprocess_pipeline call_postprocess_pipeline CPUDeviceInfo=DeviceOptions
    GPUDeviceInfo=DeviceOptions AscendDeviceInfo=DeviceOptions GpuOptions=DeviceOptions AclOptions=DeviceOptions
    PipelineServable=refuse_pipeline register_pipeline=refuse_pipeline""",
)
_VISION = ("vision", "HWC2CHW CenterCrop Decode Inter Normalize Rescale Resize")
_SERVING_MODULES: _Modules = {
    "mindspore_serving": _PACKAGE,
    "mindspore_serving.server": _PACKAGE,
    "mindspore_serving.server.register": _REGISTER,
    "mindspore_serving.server.distributed": ("register", "declare_servable=declare_distributed"),
    # Up to MindSpore Serving 1.2.
    "mindspore_serving.worker": _PACKAGE,
    "mindspore_serving.worker.register": _REGISTER,
    "mindspore_serving.worker.distributed": ("register", "declare_distributed_servable=declare_distributed"),
}
_MINDSPORE_MODULES: _Modules = {
    "mindspore": _PACKAGE,
    "mindspore.dataset": ("dataset", "GeneratorDataset"),
    "mindspore.dataset.transforms": ("dataset", "Compose"),
    "mindspore.dataset.transforms.c_transforms": ("dataset", "Compose"),
    "mindspore.dataset.vision": _VISION,
    "mindspore.dataset.vision.c_transforms": _VISION,
    "mindspore.dataset.vision.utils": _VISION,
}
_EXTRAS = {"cv2": "vision", "PIL": "vision", "mindspore": "mindir"}


def install() -> None:
    _restore_removed_aliases()
    # An installed MindSpore takes precedence. An installed mindspore_serving must not: it would record nothing for us.
    sys.meta_path[:] = [_Finder(_SERVING_MODULES), *sys.meta_path, _Finder(_MINDSPORE_MODULES)]


def is_substitute(module: str) -> bool:
    return isinstance(getattr(sys.modules.get(module), "__loader__", None), _Finder)


def remedy(missing: str) -> str:
    package = missing.partition(".")[0]
    if package == "mindspore_serving":
        return "a servable can use only register and distributed.declare_servable from mindspore_serving.server"
    if package in _EXTRAS:
        return f"install Tritongate with its [{_EXTRAS[package]}] extra, as in: pip install '.[{_EXTRAS[package]}]'"
    return "install it in this environment, or put it in the servable's folder"


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a file of ours only when a servable asks for it, because OpenCV may not be installed."""

    def __init__(self, modules: _Modules) -> None:
        self._modules = modules

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> Any:
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True) if fullname in self._modules else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        file, offered = self._modules[name]
        for theirs, _, ours in (entry.partition("=") for entry in offered.split()):
            setattr(module, theirs, getattr(importlib.import_module(f".{file}", __package__), ours or theirs))

        def missing(member: str) -> Any:
            if f"{name}.{member}" in self._modules:
                return importlib.import_module(f"{name}.{member}")
            parent = name.rpartition(".")[0]
            if parent and not is_substitute(parent) and not member.startswith("_"):
                return getattr(sys.modules[parent], member)  # Recent MindSpore has the operators in the parent.
            raise AttributeError(f"{name}.{member} is not provided; {remedy(name)}")

        vars(module)["__getattr__"] = missing


def _restore_removed_aliases() -> None:
    """MindSpore Serving runs only on old Pythons, so servables use names that NumPy and Pillow have since dropped."""
    for builtin in (bool, int, float, object, str):
        vars(np).setdefault(builtin.__name__, builtin)
    with contextlib.suppress(ImportError):
        image = importlib.import_module("PIL.Image")
        for old, new in (("ANTIALIAS", "LANCZOS"), ("LINEAR", "BILINEAR"), ("CUBIC", "BICUBIC")):
            vars(image).setdefault(old, getattr(image, new))
