"""The token and TLS flags of `predict` and `compare`. `compare` has one set for each side."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongate.client import Client
from tritongate.commands import console
from tritongate_core.errors import UserError
from tritongate_core.text import file_errors, read_text


@dataclass(frozen=True, repr=False)
class CredentialOptions:
    side: str
    """Which side of `compare` these are for: "old" or "new". Empty for `predict`."""
    token: str | None
    token_file: Path | None
    ca: str | None
    certificate: str | None
    private_key: str | None

    def open_client(self, url: str, **settings: Any) -> Client:
        """`settings` are further arguments of `Client`."""
        token = self._read_token()
        try:
            return Client(
                url, token=token, ca=self.ca, certificate=self.certificate, private_key=self.private_key, **settings
            )
        except ValueError as error:
            raise UserError(f"{self.side.upper()}: {error}" if self.side else str(error)) from None

    def _read_token(self) -> str | None:
        if not self.token_file:
            token = os.environ.get(_variable(self.side)) if self.token is None else self.token
            if token == "":  # Usually a shell variable that is not set.
                source = _variable(self.side) if self.token is None else _flag(self.side, "token")
                console.warn(f"{source} is empty, so no token is sent")
            return token
        if self.token is not None:
            raise UserError(f"give either {_flag(self.side, 'token')} or {_flag(self.side, 'token-file')}")
        with file_errors(f"{_flag(self.side, 'token-file')}: "):  # Not the path: it may be the token, by mistake.
            token = read_text(self.token_file).strip()
        if not token or "\n" in token:
            raise UserError(f"{self.token_file}: expected one line that holds the token; check the file")
        return token


def add_arguments(parser: argparse._ActionsContainer, side: str = "") -> None:
    add = parser.add_argument
    add(_flag(side, "token"), metavar="TOKEN", help=f"the service's token; also from {_variable(side)}")
    add(_flag(side, "token-file"), type=Path, metavar="FILE", help="a file that holds the token")
    add_tls_arguments(parser, side)


def add_tls_arguments(parser: argparse._ActionsContainer, side: str = "") -> None:
    add = parser.add_argument
    add(_flag(side, "ca"), metavar="FILE", help="the authority that signed the server's certificate, as PEM")
    add(_flag(side, "certificate"), metavar="FILE", help="our own certificate, for mutual TLS")
    add(_flag(side, "private-key"), metavar="FILE", help="its key")


def read(namespace: argparse.Namespace, side: str = "") -> CredentialOptions:
    names = ("token", "token_file", "ca", "certificate", "private_key")
    return CredentialOptions(side, **{name: getattr(namespace, f"{side}_{name}" if side else name) for name in names})


def token_advice(side: str = "") -> str:
    return f"give the token with {_flag(side, 'token')}, {_flag(side, 'token-file')} or {_variable(side)}"


def _flag(side: str, name: str) -> str:
    return f"--{side}-{name}" if side else f"--{name}"


def _variable(side: str) -> str:
    return f"TRITONGATE_{side.upper()}_TOKEN" if side else "TRITONGATE_TOKEN"
