"""Parses a service's URL into the protocol, the server's address, and the service, version and method to call."""

import re
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

EAS, TF_SERVING, MINDSPORE = "eas", "tf_serving", "mindspore"

_SCHEMES = {
    "http": (EAS, False),
    "https": (EAS, True),
    "grpc": (TF_SERVING, False),
    "grpcs": (TF_SERVING, True),
    "mindspore": (MINDSPORE, False),
    "mindspore+tls": (MINDSPORE, True),
}
_VERSION = r"/versions?/(?P<version>[0-9]{1,18})"
_PATHS = {
    EAS: r".*?/api/predict/(?P<service>[^/]+).*",
    TF_SERVING: rf"(?:/v1/models)?/(?P<service>[^/:]+)(?:{_VERSION}|/labels/(?P<label>[^/:]+))?/?",
    MINDSPORE: rf"/(?P<service>[^/:]+)(?:{_VERSION})?(?:[/:](?P<method>[^/]+))?/?",
}
FORMS = {
    EAS: "http[s]://HOST[:PORT]/api/predict/SERVICE",
    TF_SERVING: "grpc[s]://HOST:PORT/MODEL[/versions/N|/labels/LABEL]",
    MINDSPORE: "mindspore[+tls]://HOST:PORT/SERVABLE[/versions/N][/METHOD]",
}
_TITLES = {EAS: "EAS", TF_SERVING: "TensorFlow Serving", MINDSPORE: "MindSpore Serving"}
FORMS_HELP = "\n".join(f"  {form:<61}{_TITLES[protocol]}" for protocol, form in FORMS.items())


class Target(NamedTuple):
    """What to call. It is the same for all the endpoints of a client."""

    protocol: str
    service: str
    version: int | None
    label: str | None
    method: str


class Url(NamedTuple):
    target: Target
    tls: bool
    host: str
    port: int
    resource: str
    """The path and the query."""

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class InvalidUrlError(ValueError):
    """Its one argument is the URL, in the form in which it may be shown."""

    def __str__(self) -> str:
        return (
            f"{self.args[0][:200]!r} is not a service's URL; use {FORMS[EAS]} for EAS, {FORMS[TF_SERVING]} for "
            f"TensorFlow Serving, or {FORMS[MINDSPORE]} for MindSpore Serving"
        )


def parse_url(text: str) -> Url:
    """Raises ValueError."""
    try:
        parts = urlsplit(text.strip())
        port = parts.port
    except ValueError:
        raise InvalidUrlError(text) from None
    if "@" in parts.netloc:
        raise ValueError("a service's URL takes no user or password; give a token instead")
    protocol, tls = _SCHEMES.get(parts.scheme, ("", False))
    found = re.fullmatch(_PATHS[protocol], parts.path) if protocol else None
    if not found or not text.strip().isprintable() or not _well_formed(parts, protocol, port):
        raise InvalidUrlError(text)
    named = {key: unquote(value) for key, value in found.groupdict().items() if value}
    version = int(named["version"]) if "version" in named else None
    target = Target(protocol, named["service"], version, named.get("label"), named.get("method", ""))
    resource = f"{parts.path}?{parts.query}" if parts.query else parts.path
    return Url(target, tls, parts.hostname or "", port or (443 if tls else 80), resource)


def _well_formed(parts: SplitResult, protocol: str, port: int | None) -> bool:
    if not re.fullmatch(r"[\w.:%-]+", parts.hostname or "") or port == 0 or parts.fragment:
        return False
    return protocol == EAS or (port is not None and not parts.query)
