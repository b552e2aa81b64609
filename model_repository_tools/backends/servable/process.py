"""Undoes what sets Triton's Python process apart from the ordinary one that servables were written for."""

from __future__ import annotations

import codecs
import contextlib
import io
import locale
import os
import signal
import sys
from pathlib import Path
from typing import Any


def make_ordinary() -> None:
    _use_utf8()
    _free_the_name_model()
    # Triton's process ignores SIGTERM. A child that inherited this could not be ended, as multiprocessing ends its own.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _free_the_name_model() -> None:
    """Triton imports the backend as `model`, which is also what many servables call a module of their own."""
    if entry := sys.modules.pop("model", None):
        folder = Path(entry.__file__ or "").parent
        sys.path[:] = [path for path in sys.path if Path(path) != folder]


def _use_utf8() -> None:
    """For `open`, `print` and the names of files. Triton starts Python in the C locale, whatever it is told."""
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
