"""Imports the modules that bring in a framework."""

import functools
import gc
import importlib
from types import ModuleType


@functools.cache
def import_framework_module(name: str) -> ModuleType:
    """Import it with the garbage collector off, and keep what it made out of every later collection.

    TensorFlow makes 450,000 objects that live as long as the process. Scanning them again and again, while they are
    made and at exit, would be a third of the CPU time that it takes to start and stop a model's process.
    """
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
