"""Parses a service's URL into the protocol, the server's address, and the service, version and method to call."""

import re
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from tritongate_core.wire.eas.bodies import BODIES

EAS, TF_SERVING, MINDSPORE = "eas", "tf_serving", "mindspore"
PREDICT, CLASSIFY, REGRESS = "predict", "classify", "regress"


class _Form(NamedTuple):
    protocol: str
    rest: bool
    scheme: str
    path: str


_PLAIN_SCHEMES = {"https": "http", "grpcs": "grpc", "mindspore+tls": "mindspore"}
"""Each scheme with TLS, and the same without."""
_NAME, _NUMBER = r"[^/:]+", r"(?P<version>[0-9]{1,18})"
_VERSION_OR_LABEL = rf"(?:/versions?/{_NUMBER}|/labels/(?P<label>{_NAME}))?"
_REST_VERSION_OR_LABEL = _VERSION_OR_LABEL.replace("versions?", "versions")
_CALL = rf":(?P<call>{PREDICT}|{CLASSIFY}|{REGRESS})"
_EAS_ROUTE = r".*?/api/predict/(?P<service>[^/]+)"
# The first that matches counts. `base` is the part of a REST path that a call or a method is appended to.
_FORMS = (
    _Form(TF_SERVING, True, "http", rf"(?P<base>{_EAS_ROUTE}/v1/models/{_NAME}{_REST_VERSION_OR_LABEL}){_CALL}"),
    _Form(EAS, False, "http", rf"{_EAS_ROUTE}.*"),
    _Form(
        TF_SERVING, True, "http", rf"(?P<base>.*?/v1/models/(?P<service>{_NAME}){_REST_VERSION_OR_LABEL})(?:{_CALL}|/)?"
    ),
    _Form(
        MINDSPORE,
        True,
        "http",
        rf"(?P<base>.*?/model/(?P<service>{_NAME})(?:/version/{_NUMBER})?)(?::(?P<method>[^/]+))?",
    ),
    _Form(TF_SERVING, False, "grpc", rf"(?:/v1/models)?/(?P<service>{_NAME}){_VERSION_OR_LABEL}(?:{_CALL}|/)?"),
    _Form(
        MINDSPORE, False, "mindspore", rf"/(?P<service>{_NAME})(?:/versions?/{_NUMBER})?(?:[/:](?P<method>[^/]+))?/?"
    ),
)
_SYNOPSES = {
    "EAS": "http[s]://HOST[:PORT]/api/predict/SERVICE",
    "TensorFlow Serving": "grpc[s]://HOST:PORT/MODEL[/versions/N|/labels/LABEL]",
    "its REST API": "http[s]://HOST[:PORT]/v1/models/MODEL[/versions/N|/labels/LABEL]",
    "MindSpore Serving": "mindspore[+tls]://HOST:PORT/SERVABLE[/versions/N][/METHOD]",
    "MindSpore's REST API": "http[s]://HOST[:PORT]/model/SERVABLE[/version/N][:METHOD]",
}
FORMS_HELP = "\n".join(
    [
        *(f"  {synopsis:<66}{title}" for title, synopsis in _SYNOPSES.items()),
        f"  TensorFlow Serving's URLs may end with :{PREDICT}, :{CLASSIFY} or :{REGRESS}.",
    ]
)


class CallTarget(NamedTuple):
    """What to call. It is the same for all the endpoints of a client."""

    protocol: str
    service: str
    version: int | None
    label: str | None
    method: str
    """A servable's."""
    rest: bool = False
    """Whether it is the REST API of TensorFlow Serving or MindSpore Serving."""
    call: str = PREDICT
    eas_body: str = "tensorflow"

    @property
    def by_position(self) -> bool:
        """Whether a request may give its tensors by position, as in `#0`. Such a request names no signature."""
        return self.protocol == EAS and BODIES[self.eas_body].by_position


class Url(NamedTuple):
    target: CallTarget
    tls: bool
    host: str
    port: int
    resource: str
    """The path and the query. A REST path stops before the colon of its call or method."""

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _invalid(text: str) -> ValueError:
    # A password or a query may be a secret.
    shown = "the text" if "@" in text else repr(re.split("[?#]", text)[0][:200])
    forms = ", ".join(f"{synopsis} for {title}" for title, synopsis in _SYNOPSES.items())
    return ValueError(f"{shown} is not a service's URL; use one of {forms}")


def parse_url(text: str) -> Url:
    """Raises ValueError."""
    try:
        parts = urlsplit(text.strip())
        port = parts.port
    except ValueError:
        raise _invalid(text) from None
    if "@" in parts.netloc:
        raise ValueError("a service's URL takes no user or password; give a token instead")
    tls, scheme = parts.scheme in _PLAIN_SCHEMES, _PLAIN_SCHEMES.get(parts.scheme, parts.scheme)
    for form in _FORMS:
        if form.scheme == scheme and (found := re.fullmatch(form.path, parts.path)):
            break
    else:
        raise _invalid(text)
    if not text.strip().isprintable() or not _well_formed(parts, form, port):
        raise _invalid(text)
    named = {key: unquote(value) for key, value in found.groupdict().items() if value}
    version = int(named["version"]) if "version" in named else None
    method, call = named.get("method", ""), named.get("call", PREDICT)
    target = CallTarget(form.protocol, named["service"], version, named.get("label"), method, form.rest, call)
    path = found["base"] if form.rest else parts.path
    resource = f"{path}?{parts.query}" if parts.query else path
    return Url(target, tls, parts.hostname or "", port or (443 if tls else 80), resource)


def _well_formed(parts: SplitResult, form: _Form, port: int | None) -> bool:
    if not re.fullmatch(r"[\w.:%-]+", parts.hostname or "") or port == 0 or parts.fragment:
        return False
    # Both REST APIs would take a query for a part of the path.
    return (form.scheme == "http" or port is not None) and (form.protocol == EAS or not parts.query)
