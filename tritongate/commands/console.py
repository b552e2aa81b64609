"""All output goes through here. It escapes control characters, so that a name or a path cannot control the terminal."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import TextIO


def say(text: str = "", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    shown = "".join(char if char == "\n" or char.isprintable() else ascii(char)[1:-1] for char in text)
    print(shown.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def error(cause: object) -> None:
    say(f"error: {cause}", sys.stderr)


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
