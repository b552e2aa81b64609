"""Collects the tokens from options, services and token files. No message here may quote a token."""

import dataclasses
import logging
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.text import read_text

_log = logging.getLogger(__name__)
_NAMED = re.compile(r"([^:]+?)\s*:\s+(\S+)")  # NAME: TOKEN. A service's name cannot contain a colon.
_QUOTED = re.compile(r"""(["'])(.+)\1""")


class TokenSources:
    def __init__(self, given: Sequence[str], services: Sequence[ServiceConfig], files: Sequence[str]) -> None:
        self._fixed = [*map(_split, given), *((one.name, token) for one in services for token in one.tokens)]
        self._names = {service.name for service in services}
        self.files = tuple(map(Path, files))

    def apply(self, settings: WorkerSettings) -> WorkerSettings:
        """Return the settings with the current tokens. A service that `settings` protects stays protected."""
        found: dict[str | None, list[str]] = {}
        for name, token in (*self._fixed, *(entry for file in self.files for entry in _read_file(file, self._names))):
            found.setdefault(name, []).append(token)
        common = found.pop(None, [])
        # Removing the last token must close a service rather than open it, so a random token takes its place.
        if settings.tokens and not common:
            _log.warning("no token for every service is left; those without one of their own now refuse all callers")
            common = [secrets.token_hex()]
        for name in sorted(settings.service_tokens.keys() - found.keys()):
            if not common:
                _log.warning("no token for %s is left; it now refuses all callers", name)
                found[name] = [secrets.token_hex()]
        return dataclasses.replace(settings, tokens=common, service_tokens={str(n): own for n, own in found.items()})


def _split(entry: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(entry)
    return (named[1], named[2]) if named else (None, entry)


def _read_file(file: Path, services: Collection[str]) -> Iterator[tuple[str | None, str]]:
    lines = [(number, line.strip()) for number, line in enumerate(read_text(file).split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not lines:
        raise UserError(f"{file}: it holds no token; write one a line")
    for number, line in lines:
        name, token = _split(line)
        lacks_space = not name and any(token.startswith((f"{service}:", f"{service}=")) for service in services)
        if lacks_space or " " in token or not token.isprintable() or token.endswith(":"):
            raise UserError(
                f"{file}, line {number}: expected TOKEN or NAME: TOKEN, with a space after the colon and no other"
            )
        yield name and _unquoted(name), _unquoted(token)


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[2] if quoted else text
