"""The error that a user of the command line sees."""

from __future__ import annotations

import importlib.util


class UserError(Exception):
    """Shown without a traceback. The message names the cause and the remedy."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise unless the modules that an optional part needs are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UserError(
                f"{purpose} needs {module}, which is not installed; install Tritongate with its [{extra}] extra, "
                f"as in: pip install '.[{extra}]'"
            )
