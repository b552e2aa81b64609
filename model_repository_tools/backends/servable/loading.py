"""Imports a servable_config.py as MindSpore Serving does. Nothing is undone, so a process loads only one servable."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from pathlib import Path

from ..runner import LoadError
from .deadline import BatchTimeout
from .mindspore_api import substitutes
from .mindspore_api.definition import CONFIG_FILE, Definition
from .mindspore_api.register import Registry


def load(directory: Path, name: str) -> Registry:
    """Import the servable in `directory / name`. Raises LoadError."""
    directory = directory.resolve()
    os.chdir(directory)  # MindSpore Serving's start script is usually run from there.
    os.environ.setdefault("SERVING_DEVICE_ID", "0")
    sys.path += [str(directory), str(directory / name)]
    sys.dont_write_bytecode = True  # Write no __pycache__ into the model repository.
    substitutes.install()
    registry = Registry.importing = Registry(Definition(name), directory)
    try:
        _import(directory, name)
    except BaseException as error:
        raise LoadError(_explain(error, registry)) from None
    Registry.importing = None
    if not registry.definition.methods:
        raise LoadError(f"{name}/{CONFIG_FILE} has no method; put @register.register_method(...) on a function")
    return registry


def _import(directory: Path, name: str) -> None:
    folder = directory / name
    found = None if "." in name or name in sys.modules else importlib.util.find_spec(name)
    if found is None or str(folder) not in (found.submodule_search_locations or ()):
        # The folder's name is taken by an installed package, or is not a valid package name.
        name = "tritongate_servable"
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{name}.{Path(CONFIG_FILE).stem}")


def _explain(error: BaseException, registry: Registry) -> str:
    """The message for a failed import: the user's file and line, the cause, and the remedy if we know one."""
    frames = list(traceback.extract_tb(error.__traceback__))
    cause = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        frames.append(traceback.FrameSummary(error.filename or "", error.lineno or 1, ""))
        cause = f"{type(error).__name__}: {error.msg}"
        if "null bytes" in cause or "(unicode error) 'utf-8'" in cause:
            cause += "; save the file as UTF-8"
    elif isinstance(error, ImportError) and (
        isinstance(error, ModuleNotFoundError) or substitutes.is_substitute(error.name or "")
    ):  # A substitute has only some of the original's names.
        cause = f"{cause.removesuffix(' (unknown location)')}; {substitutes.remedy(error.name or '')}"
    elif isinstance(error, TypeError | AttributeError) and "'Placeholder'" in cause:
        cause += "; a method's body only connects stages, so do this in a function and pass that to add_stage"
    elif isinstance(error, FileNotFoundError):
        cause += "; keep the file in the servable's folder, or build its path from __file__ and literal names"
    elif isinstance(error, SystemExit):
        cause = f"it calls sys.exit({error.code!r}) when it is imported"
    elif isinstance(error, BatchTimeout):
        cause = "the import does not end; move work that waits or loops into a stage"
    location = registry.user_location(frames) or f"{registry.definition.name}/{CONFIG_FILE}"
    return f"{location}: {cause}".replace(f"{registry.directory}{os.sep}", "")
