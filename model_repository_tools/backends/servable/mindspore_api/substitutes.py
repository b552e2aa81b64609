"""The modules that servables import and that are not installed, or no longer exist."""

from __future__ import annotations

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

from . import contexts, legacy, register

_SERVER, _DATASET = "mindspore_serving.server", "mindspore.dataset"
_ON_DEMAND = {
    # The file of ours whose `__all__` each offers. They are imported late, because OpenCV may be absent.
    "mindspore": None,
    _DATASET: "dataset",
    f"{_DATASET}.transforms": "transforms",
    f"{_DATASET}.transforms.c_transforms": "transforms",
    f"{_DATASET}.vision": "vision",
    f"{_DATASET}.vision.c_transforms": "vision",
    f"{_DATASET}.vision.utils": "vision",
}
_EXTRAS = {"cv2": "vision", "PIL": "vision", "mindspore": "mindir"}


@contextlib.contextmanager
def installed() -> Iterator[None]:
    _restore_old_names()
    finder = _Finder()
    serving = _serving_modules()
    sys.modules.update(serving)  # Over an installed mindspore_serving too, whose API would record nothing for us.
    sys.meta_path.append(finder)  # Last, so that a real MindSpore provides what it has.
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in (*serving, *finder.made):
            sys.modules.pop(name, None)


def is_ours(name: str | None) -> bool:
    """Whether the imported module of this name is a substitute, which has only some of the original's names."""
    loader = getattr(sys.modules.get(name or ""), "__loader__", None)
    return isinstance(loader, _Finder) or (name or "").partition(".")[0] == "mindspore_serving"


def remedy(missing: str) -> str:
    """What to do about a module that is not found."""
    package = missing.partition(".")[0]
    if package == "mindspore_serving":
        return "a servable can use only register and distributed.declare_servable from mindspore_serving.server"
    if package in _EXTRAS:
        return f"install Tritongate with its [{_EXTRAS[package]}] extra, as in: pip install '.[{_EXTRAS[package]}]'"
    return "install it in this environment, or put it in the servable's folder"


def _serving_modules() -> dict[str, ModuleType]:
    def taken(module: ModuleType, names: str) -> dict[str, Any]:
        return {name: getattr(module, name) for name in names.split()}

    api = {
        **taken(register, "declare_model Model register_method add_stage"),
        **taken(contexts, "Context CPUDeviceInfo GPUDeviceInfo AscendDeviceInfo GpuOptions AclOptions"),
        **taken(legacy, "declare_servable call_servable call_preprocess call_postprocess"),
        **taken(legacy, "call_preprocess_pipeline call_postprocess_pipeline"),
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
        self.made: list[str] = []

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> Any:
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True) if fullname in _ON_DEMAND else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        self.made.append(name)
        if own := _ON_DEMAND[name]:
            source = importlib.import_module(f".{own}", __package__)
            vars(module).update({member: getattr(source, member) for member in source.__all__})

        def missing(member: str) -> Any:
            if f"{name}.{member}" in _ON_DEMAND:
                return importlib.import_module(f"{name}.{member}")
            parent = name.rpartition(".")[0]
            if parent and parent not in self.made and not member.startswith("_"):
                return getattr(sys.modules[parent], member)  # A current MindSpore keeps its operators there.
            raise AttributeError(f"{name}.{member} needs MindSpore itself; {remedy(name)}")

        vars(module)["__getattr__"] = missing


def _restore_old_names() -> None:
    """MindSpore Serving runs only on old Pythons, so servables use names that NumPy and Pillow have since dropped."""
    for builtin in (bool, int, float, object, str):
        vars(np).setdefault(builtin.__name__, builtin)
    with contextlib.suppress(ImportError):
        image = importlib.import_module("PIL.Image")
        for old, new in (("ANTIALIAS", "LANCZOS"), ("LINEAR", "BILINEAR"), ("CUBIC", "BICUBIC")):
            vars(image).setdefault(old, getattr(image, new))
