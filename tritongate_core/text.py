"""Reads text and JSON files that people wrote, whatever their Unicode encoding and line endings."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tritongate_core.errors import CallError, UserError

_MAX_BYTES = 4 << 20
_MAX_JSON5_BYTES = 256 << 10  # The json5 parser is slow.


class FileError(UserError):
    """A file cannot be read. The path is kept apart from the reason, for callers that name the file themselves."""

    def __init__(self, path: Path, problem: str, position: str = "") -> None:
        super().__init__(path, problem, position)
        self.reason = f"{position}: {problem}" if position else problem
        self._message = f"{path}{',' if position else ':'} {self.reason}"

    def __str__(self) -> str:
        return self._message


class InvalidJsonError(FileError):
    """The file's text is not one JSON value."""


@contextlib.contextmanager
def file_errors(prefix: str = "") -> Iterator[None]:
    """Reports a failure to read or write a file as a UserError, with `prefix` in place of the file's path."""
    try:
        yield
    except (UserError, CallError, OSError) as error:
        reason = error.reason if isinstance(error, FileError) else getattr(error, "strerror", None) or error
        raise UserError(f"{prefix}{reason}") from None


def read_text(path: Path, limit: int = _MAX_BYTES) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FileError(path, f"{error.strerror}; check the path") from None
    if len(data) > limit:
        raise FileError(path, f"it is larger than the limit of {limit >> 20} MB for such a file; check the path")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(path, "its encoding is ambiguous; save the file as UTF-8", f"line {line}") from None
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit: int = _MAX_BYTES) -> Any:
    return parse_json(read_text(path, limit), path)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Comments and trailing commas are accepted. Errors say that the text starts at `first_line` of `path`."""

    def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise FileError(path, f"{key!r} is given twice with different values; remove one")
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise FileError(path, "it is nested too deeply; check the path") from None
    except json.JSONDecodeError as error:
        if len(text) <= _MAX_JSON5_BYTES:
            with contextlib.suppress(ValueError, RecursionError):
                import json5  # It is slow to import, and most files are plain JSON.

                return json5.loads(text, object_pairs_hook=unique)
        position = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InvalidJsonError(path, f"not valid JSON ({error.msg}); correct it", position) from None
    except ValueError:  # Python limits the digits of an integer.
        raise FileError(path, "it holds a number with too many digits; correct it") from None
