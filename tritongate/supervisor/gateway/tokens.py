"""Collects the tokens from options, services and token files.

No message here may quote a token, nor a name that is not a service's: on a line typed the wrong way round, that is
the token.
"""

import dataclasses
import logging
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.text import read_text

_log = logging.getLogger(__name__)
_NAMED = re.compile(r"([^:]+?)\s*:\s+(\S+)")  # NAME: TOKEN. A service's name cannot contain a colon.
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_UNGUESSABLE = secrets.token_hex()


class _Entry(NamedTuple):
    name: str | None
    """None means every service."""
    token: str
    origin: str


class TokenSources:
    def __init__(
        self, given: Sequence[str], services: Sequence[ServiceConfig], files: Sequence[str], *, all_known: bool = False
    ) -> None:
        """`all_known` says that there are no services but these, which is not so in front of a remote Triton."""
        self.given = given
        self.services = {service.name: service for service in services}
        self.files = tuple(map(Path, files))
        self._all_known = all_known
        self._warned: set[tuple[_Entry, str]] = set()
        self.read_files()

    def read_files(self) -> None:
        """If this raises, the lines that were read before stay in use."""
        self._from_files = [entry for file in self.files for entry in _read_file(file, self.services)]

    def has_token_for(self, service: ServiceConfig, given: Sequence[str] | None = None) -> bool:
        """Whether the service would have a token, if the option's were `given`."""
        names = (entry.name or service.name for entry in self._entries(self.given if given is None else given))
        return bool(service.tokens) or any(name.casefold() == service.name.casefold() for name in names)

    def apply(self, settings: WorkerSettings) -> WorkerSettings:
        """Return the settings with the current tokens. A service that `settings` protects stays protected."""
        found: dict[str | None, list[str]] = {
            name: list(one.tokens) for name, one in self.services.items() if one.tokens
        }
        for entry in self._entries(self.given):
            for name in self._names_meant(entry):
                found.setdefault(name, []).append(entry.token)
        common = found.pop(None, [])
        # Removing the last token must close a service rather than open it, so a random token takes its place.
        if settings.tokens and not common:
            if settings.tokens != [_UNGUESSABLE]:
                _log.warning(
                    "no token for every service is left; those without one of their own now refuse all callers"
                )
            common = [_UNGUESSABLE]
        for name in sorted(settings.service_tokens.keys() - found.keys()):
            if not common and (name in self.services or not self._all_known):
                if settings.service_tokens[name] != [_UNGUESSABLE]:
                    shown = name if name in self.services else "a service"
                    _log.warning(
                        "no token for %s is left; it refuses all callers until it has one, or a restart", shown
                    )
                found[name] = [_UNGUESSABLE]
        return dataclasses.replace(settings, tokens=common, service_tokens={str(n): own for n, own in found.items()})

    def _entries(self, given: Sequence[str]) -> list[_Entry]:
        return [*(_Entry(*_split(text), "--token") for text in given), *self._from_files]

    def _names_meant(self, entry: _Entry) -> Sequence[str | None]:
        if entry.name is None or entry.name in self.services:
            return [entry.name]
        similar = [name for name in self.services if name.casefold() == entry.name.casefold()]
        if similar:
            self._warn_once(entry, f"its name differs from {similar[0]!r} in letter case, and is taken to mean that")
        elif self._all_known:
            self._warn_once(entry, "it names no service, so its token guards nothing; check the name before the colon")
        return similar or [entry.name]

    def _warn_once(self, entry: _Entry, text: str) -> None:
        if (entry, text) not in self._warned:
            self._warned.add((entry, text))
            _log.warning("%s: %s", entry.origin, text)


def _split(entry: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(entry)
    return (named[1], named[2]) if named else (None, entry)


def _read_file(file: Path, services: Collection[str]) -> Iterator[_Entry]:
    lines = [(number, line.strip()) for number, line in enumerate(read_text(file).split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if not lines:
        raise UserError(f"{file}: it holds no token; write one a line")
    names_and_marks = tuple(service.casefold() + mark for service in services for mark in ":=")
    for number, line in lines:
        (name, token), origin = _split(line), f"{file}, line {number}"
        lacks_space = not name and token.casefold().startswith(names_and_marks)
        if lacks_space or " " in token or not token.isprintable() or token.endswith(":"):
            raise UserError(f"{origin}: expected TOKEN or NAME: TOKEN, with a space after the colon and no other")
        if not _unquoted(token):
            raise UserError(f"{origin}: the token is empty; give one, or remove the line")
        yield _Entry(name and _unquoted(name), _unquoted(token), origin)


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[2] if quoted else text
