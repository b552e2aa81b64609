"""Everything that the command prints goes through here, so that a name or a path cannot steer the terminal."""

from __future__ import annotations

import sys
from typing import TextIO


def say(text: str = "", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    shown = "".join(char if char == "\n" or char.isprintable() else ascii(char)[1:-1] for char in text)
    print(shown.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}", sys.stderr)


def error(cause: object) -> None:
    say(f"error: {cause}", sys.stderr)


def note(text: str) -> None:
    """For a command whose standard output is data."""
    say(text, sys.stderr)
