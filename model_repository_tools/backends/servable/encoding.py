"""Triton starts Python in the C locale, whatever the environment says. Servables expect UTF-8, as anywhere else."""

from __future__ import annotations

import codecs
import contextlib
import io
import locale
import sys
from typing import Any


def use_utf8() -> None:
    """For what `open` reads, what `print` writes, and the names of files."""
    for name in ("", "C.UTF-8"):
        if codecs.lookup(locale.getencoding()).name == "ascii":
            with contextlib.suppress(locale.Error):
                locale.setlocale(locale.LC_CTYPE, name)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    if sys.getfilesystemencoding() == "ascii":
        # That encoding is fixed at start, but what it cannot encode goes to this handler.
        handler = sys.getfilesystemencodeerrors()
        original = codecs.lookup_error(handler)

        def as_utf8(error: Any) -> tuple[str | bytes, int]:
            if isinstance(error, UnicodeEncodeError) and error.encoding == "ascii":
                return error.object[error.start : error.end].encode("utf-8", handler), error.end
            return original(error)

        codecs.register_error(handler, as_utf8)
