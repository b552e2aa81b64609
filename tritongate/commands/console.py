"""All output goes through here. It escapes control characters, so that a name or a path cannot control the terminal."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

_ignored_errors: list[type[Exception]] = []


def say(text: str = "", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    shown = "".join(char if char == "\n" or char.isprintable() else ascii(char)[1:-1] for char in text)
    with contextlib.suppress(*_ignored_errors):
        print(shown.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def error(cause: object) -> None:
    say(f"error: {cause}", sys.stderr)


@contextlib.contextmanager
def dropping_unwritable_lines() -> Iterator[None]:
    """For a server, whose output is only its log: a full disk or a closed pipe must not stop it."""
    _ignored_errors.append(OSError)
    try:
        yield
    finally:
        _ignored_errors.pop()
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try once more as it exits, and then change the exit status to 120.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        show = error if record.levelno >= logging.ERROR else warn if record.levelno >= logging.WARNING else say
        show(record.getMessage())


@contextlib.contextmanager
def printing_supervisor_log() -> Iterator[None]:
    logger, handler = logging.getLogger("tritongate.supervisor"), _ConsoleHandler()
    logger.setLevel(logging.INFO)
    logger.propagate = False  # A library's handler on the root logger would print each line again.
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
