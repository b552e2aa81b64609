"""Reads the keys that guard a service. A slip in them closes the service, and no placeholder becomes a token."""

from __future__ import annotations

import dataclasses
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` imports this module, and must not import NumPy.
    from model_repository_tools.sources.section import Section
    from model_repository_tools.sources.service import ServiceConfig

_NAMED = re.compile(r"([^:]+?)\s*:\s+(\S+)")  # NAME: TOKEN. A service's name cannot contain a colon.
_MARKUP = re.compile(r"""[\W_]+|\[.*\]|(#|;|//|```)[A-Za-z_-]+|\{?["'].*["'][,}]?|([-=*]{2,}).+\2|.*:|\w*TOKEN=.+""")
"""A rule, a section's heading, a comment, or a piece of JSON, YAML or an environment file."""
_HEADING = re.compile(
    r"((all|api|auth|access|service|name|eas)[\W_]?)*(tokens?|services?)|common|default|prod(uction)?|staging",
    re.IGNORECASE,
)
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"
_TEMPLATE = re.compile(
    r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}"
    r"|\A(\$[A-Z_][A-Z0-9_]*|(?i:\$\w*(token|secret)\w*)|%\w+%|%\(\w+\)s|@[A-Z_]+@|__[A-Z_]+__|<.+>|\{\w+\}|\*{3,})\Z"
)
_STAND_IN = re.compile(
    r"(?i:true|false|null|nil|none|undefined|todo|tbd|placeholder|redacted|(change|replace)[_-]?(me|this)"
    r"|your[\w-]*token[\w-]*|[a-z_-]*token[_-]here)|([A-Z]+_)*TOKEN"
)
"""What a template writes for an unset variable, and what an example has in place of a token."""


def split_line(line: str) -> tuple[str | None, str]:
    """The name and the token of NAME: TOKEN. A line without a name holds a token for every service."""
    named = _NAMED.fullmatch(line)
    return (named[1], named[2]) if named else (None, line)


def is_markup(text: str, *, alone: bool) -> bool:
    """Whether the text rather structures a list of tokens. A word is no heading if it stands `alone`."""
    return bool(_MARKUP.fullmatch(text) or (not alone and _HEADING.fullmatch(text)))


def token_problem(token: str, *, quoted: bool = False) -> str | None:
    """Why this text is no token that a user chose. Quotes in a token file show that a mere word is meant."""
    if not token:
        return "the token is empty; give one, or remove the setting"
    if _TEMPLATE.search(token):
        return "the token is a placeholder, which nothing expands here; put the token itself there, or in --token-file"
    if token[0] in _CURLY_QUOTES and token[-1] in _CURLY_QUOTES:
        return "the token is in curly quotes, as a word processor writes them; use straight quotes, or none"
    if _STAND_IN.fullmatch(token) and not quoted:
        return "the token is a word that usually stands in for one; if it is the token, quote it in a --token-file"
    return None


def check_token_option(text: str) -> str:
    """For a value of --token, which may be NAME: TOKEN. Raises ValueError."""
    if problem := token_problem(split_line(text)[1]):
        raise ValueError(problem)
    if text.endswith(":"):  # An unset variable in "NAME: $TOKEN" would make the name a token for every service.
        raise ValueError("the token after NAME: is empty; give one, and put NAME: TOKEN in quotes")
    return text


def token_lines(text: str) -> list[str]:
    """Divide a variable's text. Several lines are read like those of a token file. Raises ValueError."""
    lines = re.split(r"\s*\n\s*", text.strip())
    if len(lines) > 1:
        lines = [line for line in lines if not line.startswith("#")] or [""]
        if any(" " in token or is_markup(token, alone=bool(name)) for name, token in map(split_line, lines)):
            raise ValueError("expected TOKEN or NAME: TOKEN on each line; start a heading with #")
    return lines


def with_access(service: ServiceConfig, keys: Section) -> ServiceConfig:
    """Apply the keys `token` and `token_required`. A token guards its service whatever `token_required` says."""
    tokens, required = keys.texts("token"), keys.flag("token_required")
    if problem := next(filter(None, map(token_problem, tokens)), None):
        raise keys.error("token", problem)
    if required is None and keys.has("token_required"):
        raise keys.error("token_required", "it is empty; write true or false")
    if tokens := tokens or service.tokens:
        required = True
    if required is None:
        return service
    policy = dataclasses.replace(service.policy, token_required=required, token_presumed=False)
    doubt = None if tokens or not required else service.token_doubt
    return dataclasses.replace(service, policy=policy, tokens=tokens, declared_open=not required, token_doubt=doubt)
