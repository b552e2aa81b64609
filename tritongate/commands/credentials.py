"""The token and TLS flags of `predict` and `compare`. `compare` has one set for each side."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongate.client import Client
from tritongate.commands import console, flags
from tritongate_core.errors import UserError
from tritongate_core.text import file_errors, read_text


@dataclass(frozen=True, repr=False)
class TlsOptions:
    ca: str | None = flags.option(str, "FILE", "the authority that signed the server's certificate, as PEM")
    certificate: str | None = flags.option(str, "FILE", "our own certificate, for mutual TLS")
    private_key: str | None = flags.option(str, "FILE", "its key")


@dataclass(frozen=True, repr=False)
class CredentialOptions(TlsOptions):
    token: str | None = flags.option(str, "TOKEN", "the service's token; also from this flag's TRITONGATE_ variable")
    token_file: Path | None = flags.option(Path, "FILE", "a file that holds the token")

    def open_client(self, url: str, side: str = "", **settings: Any) -> Client:
        """`side` is "old" or "new" for `compare`. `settings` are further arguments of `Client`."""
        token = self._read_token(side)
        try:
            return Client(
                url, token=token, ca=self.ca, certificate=self.certificate, private_key=self.private_key, **settings
            )
        except ValueError as error:
            raise UserError(f"{side.upper()}: {error}" if side else str(error)) from None

    def _read_token(self, side: str) -> str | None:
        if not self.token_file:
            token = os.environ.get(_variable(side)) if self.token is None else self.token
            if token == "":  # Usually a shell variable that is not set.
                source = _variable(side) if self.token is None else _flag(side, "token")
                console.warn(f"{source} is empty, so no token is sent")
            return token
        if self.token is not None:
            raise UserError(f"give either {_flag(side, 'token')} or {_flag(side, 'token-file')}")
        with file_errors(f"{_flag(side, 'token-file')}: "):  # Not the path: it may be the token, by mistake.
            token = read_text(self.token_file).strip()
        if not token or "\n" in token:
            raise UserError(f"{self.token_file}: expected one line that holds the token; check the file")
        return token


def token_advice(side: str = "") -> str:
    return f"give the token with {_flag(side, 'token')}, {_flag(side, 'token-file')} or {_variable(side)}"


def _flag(side: str, name: str) -> str:
    return f"--{side}-{name}" if side else f"--{name}"


def _variable(side: str) -> str:
    return f"TRITONGATE_{side.upper()}_TOKEN" if side else "TRITONGATE_TOKEN"
