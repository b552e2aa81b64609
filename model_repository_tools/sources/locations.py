"""Paths and URLs as users write them."""

import ipaddress
import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from model_repository_tools.backends.servable.mindspore_api.definition import CONFIG_FILE
from tritongate_core.errors import UserError
from tritongate_core.model_formats import STANDALONE

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
# These two also match in a URL that was mistyped, and so was taken for a path.
_CREDENTIALS = re.compile(r"(?<![^/])[^/:?@\[]*:(?!\d*/).*@|(?:(?<=://)|(?<=:/))[^/?]*@")
_QUERY = re.compile(r"\?|%3F|[&#;\s][\w-]+=|\s-*token\b", re.IGNORECASE)
_MAX_SHOWN = 4096
_FILE_FORMATS = "|".join(model_format.suffix[1:] for model_format in STANDALONE if not model_format.marker_files)
_SUFFIX = re.compile(rf"\.({_FILE_FORMATS}|zip|tgz|tbz2?|(tar\.)?(gz|bz2|xz)|tar)$", re.IGNORECASE)

MARKER_FILES = (CONFIG_FILE, *(name for model_format in STANDALONE for name in model_format.marker_files))
"""A path to one of these files means the folder that holds it."""


def scheme(location: str) -> str:
    """In lower case. Empty for a path."""
    return found[1].lower() if (found := _URL.match(location)) else ""


def is_url(location: str) -> bool:
    return bool(scheme(location))


def is_server_url(text: str) -> bool:
    """Whether it is http[s]://HOST[:PORT], with no user, path or query."""
    try:
        url = urlsplit(text)
        host, port = url.hostname or "", url.port
        if ":" in host or host.rstrip(".").rpartition(".")[2].isdecimal():  # Clients read such a host as an address.
            ipaddress.ip_address(host)
    except ValueError:
        return False
    is_plain = text.partition("://")[2].removesuffix("/") == url.netloc and "@" not in url.netloc and port != 0
    return url.scheme in ("http", "https") and is_plain and bool(re.fullmatch(r"[\w:-]+(\.[\w-]+)*\.?", host, re.ASCII))


def resolve(location: str, base: Path) -> str:
    """Make a path absolute, starting from `base`. A URL stays as it is."""
    if is_url(location.strip()):
        location = location.strip()
    if scheme(location) == "file":
        if not re.match(r"file://(localhost)?/", location, re.IGNORECASE):
            raise UserError("a file:// URL must name this machine; write file:///PATH, or the plain path")
        location = unquote(urlsplit(location).path)
    if is_url(location):
        return location
    if sys.getfilesystemencoding() == "ascii":  # File names on disk are UTF-8 even in such a locale.
        location = os.fsdecode(location.encode(errors="surrogateescape"))
    path = os.path.join(base, os.path.expanduser(location))
    if not os.path.exists(path) and os.path.exists(path.replace("\\", "/")):
        path = path.replace("\\", "/")  # Written on Windows.
    return os.path.abspath(path)


def local_file(location: str) -> Path:
    """For a settings file, which is never downloaded."""
    if is_url(location):
        raise UserError(f"{redacted(location)}: a settings file cannot be a URL; copy it to this machine")
    if redacted(location) != location:
        raise UserError(f"{redacted(location)}...: there is no such file; check the path")
    return Path(location)


def redacted(location: str) -> str:
    """The location for messages, without a URL's credentials and query, which may be secrets."""
    if os.path.exists(location):
        return location
    return _QUERY.split(_CREDENTIALS.sub("", location[:_MAX_SHOWN]), maxsplit=1)[0]


def has_model_suffix(path: Path) -> bool:
    """Whether it is named like a model's file, or an archive."""
    return bool(_SUFFIX.search(path.name))


def default_name(location: str) -> str:
    """The default service name: that of the folder or file, or of a version folder's parent."""
    shown = redacted(location)
    path = Path(unquote(re.sub(r"^[^/]*//[^/]*|#.*", "", shown)) if is_url(shown) else shown)
    if path.name.startswith(MARKER_FILES):
        path = path.parent
    if path.name.isdecimal() and path.parent.name:
        path = path.parent
    return _SUFFIX.sub("", path.name)
