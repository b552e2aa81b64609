"""The flags that say who calls a service. `compare` has a set for each side."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from tritongate_core.errors import UserError
from tritongate_core.text import read_text

_FILES = {
    "ca": "the authority that signed the server's certificate, as PEM",
    "certificate": "our own certificate, for mutual TLS",
    "private-key": "its key",
}


def add_arguments(parser: argparse._ActionsContainer, side: str = "") -> None:
    add = parser.add_argument
    add(_flag(side, "token"), metavar="TOKEN", help=f"the service's token; also from {_variable(side)}")
    add(_flag(side, "token-file"), type=Path, metavar="FILE", help="a file that holds the token")
    for name, text in _FILES.items():
        add(_flag(side, name), metavar="FILE", help=text)


def read(arguments: argparse.Namespace, side: str = "") -> dict[str, Any]:
    """As keyword arguments of `Client`."""

    def given(name: str) -> Any:
        return getattr(arguments, _flag(side, name)[2:].replace("-", "_"))

    token, file = given("token"), given("token-file")
    if file and token is not None:
        raise UserError(f"give either {_flag(side, 'token')} or {_flag(side, 'token-file')}")
    if file:
        token = read_text(file).strip()
        if not token or "\n" in token:
            raise UserError(f"{file}: expected one line that holds the token; check the file")
    files = {name.replace("-", "_"): given(name) for name in _FILES}
    return {"token": os.environ.get(_variable(side)) if token is None else token, **files}


def token_advice(side: str = "") -> str:
    return f"give the token with {_flag(side, 'token')}, {_flag(side, 'token-file')} or {_variable(side)}"


def _flag(side: str, name: str) -> str:
    return f"--{side}-{name}" if side else f"--{name}"


def _variable(side: str) -> str:
    return f"TRITONGATE_{side.upper()}_TOKEN" if side else "TRITONGATE_TOKEN"
