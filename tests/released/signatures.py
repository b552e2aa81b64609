"""Describes a Python API as JSON. A servable imports this file too, so it needs only the standard library."""

import importlib
import inspect


def describe(path):
    """The parameters of `module:name.attribute`, or None if it states none."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    if not callable(found):
        return None
    return [
        {"name": one.name, "kind": one.kind.name, "default": None if one.default is one.empty else repr(one.default)}
        for one in inspect.signature(found).parameters.values()
    ]
