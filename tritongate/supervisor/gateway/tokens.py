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

from gateway.dispatch.admission import TokenDoubts
from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.access import is_markup, split_line, token_problem
from model_repository_tools.sources.service import ServiceConfig
from tritongate.supervisor.gateway.kept_file import KeptFile
from tritongate_core.errors import UserError
from tritongate_core.text import read_text

_log = logging.getLogger(__name__)
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_UNGUESSABLE = secrets.token_hex()
_NAMES_HEADING = "# Format 1. Tritongate keeps these services closed if they have no token."


class _Entry(NamedTuple):
    name: str | None
    """None means every service."""
    token: str
    origin: str
    is_line: bool = False
    """Whether it is one of several lines, and so may be a heading rather than a token."""


class TokenSources:
    def __init__(
        self,
        given: Sequence[str],
        services: Sequence[ServiceConfig],
        files: Sequence[str],
        *,
        all_known: bool = False,
        on_loopback: bool = True,
        yaml_files: Collection[Path] = (),
    ) -> None:
        """`all_known` says that there are no services but these, which is not so in front of a remote Triton."""
        self.given = given
        self.services = {service.name: service for service in services}
        self.files = tuple(map(Path, files))
        self._all_known = all_known
        self._on_loopback = on_loopback
        self._names_seen: set[str] = set()
        """Of past services too, case-folded. The token of a service that was removed is no slip."""
        self._warnings: set[str] = set()
        self._kept = [
            KeptFile(file, "guarded") for file in (*self.files, *yaml_files) if not all_known and file.is_file()
        ]
        """A separate Triton may still hold a service when the gateway restarts without that service's token."""
        paths = filter(None, (kept.find() for kept in self._kept))
        self._once_guarded = {name for path in paths for name in read_text(path).splitlines()[1:]}
        self.read_files()

    def read_files(self) -> None:
        """If this raises, the lines that were read before stay in use."""
        names = [*self.services, *filter(None, (one.policy.group for one in self.services.values()))]
        self._from_files = [entry for file in self.files for entry in _read_file(file, names)]

    def has_token_for(self, service: str) -> bool:
        names = (entry.name or service for entry in self._entries(self.given))
        return bool(self.services[service].tokens) or any(name.casefold() == service.casefold() for name in names)

    def why_closed(self, settings: WorkerSettings, name: str) -> str | None:
        """If a service of the settings has no token and yet is not open, the cause and the remedy."""
        service = self.services.get(name)
        return settings.token_checker().why_closed(name, service.policy, ()) if service else None

    def apply(self, settings: WorkerSettings) -> WorkerSettings:
        """Return the settings with the current tokens. A service that `settings` protects stays protected."""
        entries = [_Entry(one.name, token, "the YAML") for one in self.services.values() for token in one.tokens]
        entries += self._entries(self.given)
        self._remember_guarded({entry.name.casefold() for entry in entries if entry.name})
        with_source = [name for name, one in self.services.items() if one.location]
        self._names_seen.update(map(str.casefold, with_source))
        unmatched = [entry for entry in entries if entry.name and entry.name.casefold() not in self._names_seen]
        doubts = TokenDoubts(
            on_loopback=self._on_loopback,
            unmatched_names=[str(entry.name).casefold() for entry in unmatched],
            bare_lines=[entry.token for entry in entries if entry.is_line and not entry.name],
            fleet=list(self.services) if self._names_seen and not self._all_known else None,
            once_guarded=sorted(self._once_guarded.difference(map(str.casefold, with_source))),
            declared_open=[name for name, one in self.services.items() if one.declared_open],
        )
        found: dict[str | None, list[str]] = {}
        for entry in entries:
            for name in self._names_meant(entry):
                found.setdefault(name, []).append(entry.token)
        warnings = self._replace_removed_tokens(settings, found, doubts.declared_open)
        common = found.pop(None, [])
        by_service = {str(name): tokens for name, tokens in found.items()}
        settings = dataclasses.replace(settings, tokens=common, service_tokens=by_service, token_doubts=doubts)
        if self._all_known:  # Otherwise the workers report these, since they know the services.
            warnings += [f"{entry.origin}: its token names no service; check the name" for entry in unmatched]
            if not settings.cutover:  # Otherwise the old server decides.
                doubted = [name for name in with_source if not self.services[name].policy.token_required]
                warnings += filter(None, (self.why_closed(settings, name) for name in doubted))
        for warning in warnings:
            if warning not in self._warnings:
                _log.warning("%s", warning)
        self._warnings = set(warnings)
        return settings

    def _remember_guarded(self, names: set[str]) -> None:
        if self._kept and not names <= self._once_guarded:
            self._once_guarded |= names
            for kept in self._kept:
                kept.replace("\n".join([_NAMES_HEADING, *sorted(self._once_guarded)]).encode(errors="replace"))

    def _replace_removed_tokens(
        self, before: WorkerSettings, found: dict[str | None, list[str]], declared_open: Collection[str]
    ) -> list[str]:
        """Removing the last token must not open a service, so a random one takes its place. Returns the warnings."""
        if None in found:
            return []
        if before.tokens:
            found[None] = [_UNGUESSABLE]
            return ["no token for every service is left; those without one of their own now refuse all callers"]
        warnings = []
        for name in sorted(before.service_tokens.keys() - found.keys() - set(declared_open)):
            if name in self.services or not self._all_known:
                found[name] = [_UNGUESSABLE]
                shown = name if name in self.services else "a service"
                remedy = "until it has one, or `token_required: false` in the YAML"
                warnings.append(f"no token for {shown} is left; it refuses all callers {remedy}")
        return warnings

    def _entries(self, given: Sequence[str]) -> list[_Entry]:
        return [*(_Entry(*split_line(text), "--token", is_line=len(given) > 1) for text in given), *self._from_files]

    def _names_meant(self, entry: _Entry) -> Sequence[str | None]:
        """A name in the wrong letter case still guards its service."""
        if entry.name is None or entry.name in self.services:
            return [entry.name]
        return [name for name in self.services if name.casefold() == entry.name.casefold()] or [entry.name]


def _read_file(file: Path, services: Collection[str]) -> Iterator[_Entry]:
    texts = [(number, line.strip()) for number, line in enumerate(read_text(file).split("\n"), 1)]
    lines = [
        (f"{file}, line {number}", *split_line(line)) for number, line in texts if line and not line.startswith("#")
    ]
    if not lines:
        raise UserError(f"{file}: it holds no token; write one a line")
    names = {_unquoted(name).casefold() for name in (*services, *(name for _, name, _ in lines if name))}
    for origin, name, text in lines:
        token = _unquoted(text)
        if not name and re.split(r"[:=,;|\uff1a]", token)[0].casefold() in names:
            raise UserError(f"{origin}: expected NAME: TOKEN after a service's name, with a space after the colon")
        if (
            " " in token
            or not token.isprintable()
            or (token == text and is_markup(token, alone=bool(name) or len(lines) == 1))
        ):
            raise UserError(
                f"{origin}: expected TOKEN or NAME: TOKEN, with a space after the colon and no other; "
                "start a heading or a comment with #, and put a token that looks like one in quotes"
            )
        if problem := token_problem(token, quoted=token != text):
            raise UserError(f"{origin}: {problem}")
        yield _Entry(name and _unquoted(name), token, origin, is_line=True)


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[2] if quoted else text
