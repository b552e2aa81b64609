"""Paths and URLs as users write them."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_SUFFIX = re.compile(r"\.(onnx|zip|tgz|tbz2?|(tar\.)?(gz|bz2|xz)|tar)$", re.IGNORECASE)


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def resolve(location: str, base: Path) -> str:
    """Make a path absolute, from the folder of the file that names it. A URL stays as it is."""
    if location.lower().startswith("file://"):
        location = unquote(location[len("file://") :])
    if is_url(location):
        return location
    if sys.getfilesystemencoding() == "ascii":  # The names on disk are UTF-8 all the same.
        location = os.fsdecode(location.encode(errors="surrogateescape"))
    path = os.path.join(base, os.path.expanduser(location))
    if not os.path.exists(path) and os.path.exists(path.replace("\\", "/")):
        path = path.replace("\\", "/")  # Written on Windows.
    return os.path.abspath(path)


def shown(location: str) -> str:
    """For messages: a URL's password and query may be secrets."""
    return re.sub(r"(?<=://)[^/]*@", "", location.partition("?")[0]) if is_url(location) else location


def default_name(location: str) -> str:
    """The folder's or file's own name; for a version folder, its parent's."""
    path = Path(unquote(urlsplit(location).path) if is_url(location) else location)
    if path.name.startswith(("saved_model.pb", "servable_config.py")):
        path = path.parent
    if path.name.isdecimal() and path.parent.name:
        path = path.parent
    return _SUFFIX.sub("", path.name)
