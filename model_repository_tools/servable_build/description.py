"""Learns what a servable declares. Runs in a child process of its own, because it imports the user's code."""

from __future__ import annotations

import dataclasses
import sys
from pathlib import Path

from model_repository_tools.backends.runner import LoadError
from model_repository_tools.backends.servable.deadline import Deadline
from model_repository_tools.backends.servable.loading import load
from model_repository_tools.backends.servable.mindspore_api.definition import Definition
from tritongate_core.errors import UserError

_IMPORT_SECONDS = 600


def describe(directory: Path, name: str) -> Definition:
    """Without the stage functions, which stay in this process."""
    sys.stdin = None  # It carries the parent's calls, and `input()` would wait on it for ever.
    try:
        with Deadline(_IMPORT_SECONDS), load(directory, name) as registry:
            return dataclasses.replace(registry.definition, functions={})
    except LoadError as error:
        raise UserError(str(error)) from None
    finally:
        sys.stdin = sys.__stdin__
