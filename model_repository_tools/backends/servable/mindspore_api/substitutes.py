"""Makes our imitations importable under MindSpore's module names, while a servable is loaded."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from . import arguments, legacy, register

_SERVER, _DATASET = "mindspore_serving.server", "mindspore.dataset"
_VISION = ("vision", "HWC2CHW CenterCrop Decode Inter Normalize Rescale Resize")
_ON_DEMAND = {
    # For each module, the file of ours that implements it and the names that it offers. These are imported only when
    # a servable asks for them, because OpenCV may not be installed.
    "mindspore": None,
    _DATASET: ("dataset", "GeneratorDataset"),
    f"{_DATASET}.transforms": ("dataset", "Compose"),
    f"{_DATASET}.transforms.c_transforms": ("dataset", "Compose"),
    f"{_DATASET}.vision": _VISION,
    f"{_DATASET}.vision.c_transforms": _VISION,
    f"{_DATASET}.vision.utils": _VISION,
}
_EXTRAS = {"cv2": "vision", "PIL": "vision", "mindspore": "mindir"}


@contextlib.contextmanager
def installed() -> Iterator[None]:
    _restore_removed_aliases()
    finder = _Finder()
    serving = _serving_modules()
    sys.modules.update(serving)  # Overrides an installed mindspore_serving, which would record nothing for us.
    sys.meta_path.append(finder)  # Last, so that an installed MindSpore takes precedence.
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in (*serving, *finder.created):
            sys.modules.pop(name, None)


def is_missing(error: ImportError) -> bool:
    """Whether the module was not found, or is a substitute, which has only some of the original's names."""
    name = error.name or ""
    substituted = isinstance(getattr(sys.modules.get(name), "__loader__", None), _Finder)
    return isinstance(error, ModuleNotFoundError) or substituted or name.partition(".")[0] == "mindspore_serving"


def remedy(missing: str) -> str:
    package = missing.partition(".")[0]
    if package == "mindspore_serving":
        return "a servable can use only register and distributed.declare_servable from mindspore_serving.server"
    if package in _EXTRAS:
        return f"install Tritongate with its [{_EXTRAS[package]}] extra, as in: pip install '.[{_EXTRAS[package]}]'"
    return "install it in this environment, or put it in the servable's folder"


def _members(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _serving_modules() -> dict[str, ModuleType]:
    api = {
        **_members(register, "declare_model Model register_method add_stage"),
        **_members(arguments, "Context CPUDeviceInfo GPUDeviceInfo AscendDeviceInfo GpuOptions AclOptions"),
        **_members(legacy, "declare_servable call_servable call_preprocess call_postprocess"),
        **_members(legacy, "call_preprocess_pipeline call_postprocess_pipeline"),
    }
    contents: dict[str, Mapping[str, Any]] = {
        "mindspore_serving": {},
        _SERVER: {},
        f"{_SERVER}.register": api,
        f"{_SERVER}.distributed": {"declare_servable": register.declare_distributed},
    }
    modules: dict[str, ModuleType] = {}
    for name, members in contents.items():
        modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        vars(modules[name]).update(members)
        parent, _, last = name.rpartition(".")
        if parent:
            setattr(modules[parent], last, modules[name])
    return modules


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.created: list[str] = []

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> Any:
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True) if fullname in _ON_DEMAND else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        self.created.append(name)
        if source := _ON_DEMAND[name]:
            file, names = source
            vars(module).update(_members(importlib.import_module(f".{file}", __package__), names))

        def missing(member: str) -> Any:
            if f"{name}.{member}" in _ON_DEMAND:
                return importlib.import_module(f"{name}.{member}")
            parent = name.rpartition(".")[0]
            if parent and parent not in self.created and not member.startswith("_"):
                return getattr(sys.modules[parent], member)  # Recent MindSpore has the operators in the parent.
            raise AttributeError(f"{name}.{member} needs MindSpore itself; {remedy(name)}")

        vars(module)["__getattr__"] = missing


def _restore_removed_aliases() -> None:
    """MindSpore Serving runs only on old Pythons, so servables use names that NumPy and Pillow have since dropped."""
    for builtin in (bool, int, float, object, str):
        vars(np).setdefault(builtin.__name__, builtin)
    with contextlib.suppress(ImportError):
        image = importlib.import_module("PIL.Image")
        for old, new in (("ANTIALIAS", "LANCZOS"), ("LINEAR", "BILINEAR"), ("CUBIC", "BICUBIC")):
            vars(image).setdefault(old, getattr(image, new))
