"""Reads settings files however they were saved, into plain dictionaries."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tritongate_core.errors import UserError

_LARGEST = 4 << 20  # bytes
_LARGEST_LENIENT_JSON = 256 << 10  # The lenient parser is slow.


def read_text(path: Path, limit: int = _LARGEST) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from None
    if len(data) > limit:
        raise UserError(f"{path}: it is larger than the limit of {limit >> 20} MB for such a file; check the path")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: its encoding is ambiguous; save the file as UTF-8") from None
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit: int = _LARGEST) -> Any:
    """Comments and trailing commas are accepted."""

    def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise UserError(f"{path}: {key!r} is given twice with different values; remove one")
            found[key] = value
        return found

    text = read_text(path, limit)
    try:
        try:
            return json.loads(text, object_pairs_hook=unique)
        except json.JSONDecodeError as strict:
            problem = f"{path}, line {strict.lineno}, column {strict.colno}: not valid JSON ({strict.msg}); correct it"
        if len(text) <= _LARGEST_LENIENT_JSON:
            import json5  # The base install lacks it.

            return json5.loads(text, object_pairs_hook=unique)
    except RecursionError:
        problem = f"{path}: it is nested too deeply; check the path"
    except (ValueError, ImportError):
        pass
    raise UserError(problem)
