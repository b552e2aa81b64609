"""Typed access to the keys of a settings file. A message names the file and the key, and never repeats a value."""

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from model_repository_tools.sources import locations, values
from tritongate_core.errors import UserError

_T = TypeVar("_T")


def key_name(key: str) -> str:
    """A key for a message. It stops at a space or a sign, since a missing colon joins a key to its value."""
    return re.sub(r"[^\w./\[\]-].*", "...", key, flags=re.DOTALL)


def _canonical(key: str) -> str:
    """`maxBatchSize`, `Max-Batch-Size` and `max_batch_size` are one key."""
    return re.sub(r"[\s_-]", "", key).lower()


class Section:
    """One mapping in a settings file. It tracks which keys were read, so that unknown keys can be reported."""

    def __init__(self, value: Any, file: Path, place: str = "") -> None:
        self.file = file
        self._key_path = place
        if not isinstance(value, Mapping):
            raise self.error("", "expected keys with values")
        self._entries: dict[str, tuple[str, Any]] = {}
        for key, item in value.items():
            first = self._entries.setdefault(_canonical(str(key)), (str(key), item))[1]
            if first is not item and first != item:
                raise self.error(str(key), "given twice with different values; remove one")
        self._read: dict[str, str] = {}

    def error(self, key: str, problem: str) -> UserError:
        place = self._path_of(key_name(key))
        return UserError(f"{self.file}{f', at {place}' if place else ''}: {problem}")

    def _path_of(self, key: str) -> str:
        return ".".join(filter(None, (self._key_path, key)))

    def with_values(self, **changes: Any) -> dict[str, Any]:
        """The mapping as it was written, but with these keys, however they were spelt there."""
        return dict((self._entries | {_canonical(key): (key, value) for key, value in changes.items()}).values())

    def has(self, key: str) -> bool:
        return _canonical(key) in self._entries

    def raw(self, key: str) -> Any:
        self._read[_canonical(key)] = key
        value = self._entries.get(_canonical(key), (key, None))[1]
        if isinstance(value, str):
            return value.strip() or None
        return value

    def text(self, key: str) -> str | None:
        value = self.raw(key)
        return None if value is None else self._as_text(key, value)

    def _as_text(self, key: str, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
            raise self.error(key, "expected text; put the value in quotes")
        return str(value).strip()

    def texts(self, key: str) -> tuple[str, ...]:
        """A list, or a single value."""
        value = self.raw(key)
        items = value if isinstance(value, list) else [] if value is None else [value]
        return tuple(self._as_text(key, item) for item in items)

    def location(self, key: str) -> str | None:
        value = self.text(key)
        return None if value is None else locations.resolve(value, self.file.parent)

    def parsed(self, key: str, parse: Callable[[str], _T]) -> _T | None:
        """`parse` is one of the parsers in `values`."""
        value = self.raw(key)
        return None if value is None else self.parse_value(key, value, parse)

    def parse_value(self, key: str, value: Any, parse: Callable[[str], _T]) -> _T:
        try:
            return parse("" if isinstance(value, list | dict) else str(value).strip())
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def choice(self, key: str, choices: Sequence[str]) -> str | None:
        return self.parsed(key, values.choice(*choices))

    def flag(self, key: str) -> bool | None:
        return self.parsed(key, values.boolean)

    def integer(self, key: str, minimum: int, maximum: int = values.MAX_INT32) -> int | None:
        return self.parsed(key, values.integer(minimum, maximum))

    def number(self, key: str, minimum: float, maximum: float, default: float) -> float:
        found = self.parsed(key, values.number(minimum, maximum, "%" if key.endswith("_percent") else ""))
        return default if found is None else found

    def microseconds(self, key: str) -> int | None:
        """Read a delay that is written in milliseconds."""
        found = self.parsed(key, values.number(0, 3_600_000, "ms"))
        return None if found is None else round(found * 1000)

    def named(self, key: str) -> dict[str, Any]:
        """A mapping whose keys are the user's own names, so their case and separators are kept."""
        value = self.raw(key) or {}
        if not isinstance(value, Mapping):
            raise self.error(key, "expected names with values")
        return {str(name): item for name, item in value.items()}

    def child(self, key: str, value: Any) -> "Section":
        return Section({} if value is None else value, self.file, self._path_of(key))

    def unread_keys(self) -> list[str]:
        return [key for canonical, (key, _) in self._entries.items() if canonical not in self._read]

    def reject_unknown_keys(self) -> None:
        for key in self.unread_keys():
            known = sorted(self._read.values())
            close = difflib.get_close_matches(key.lower(), known, 1)
            advice = f"did you mean {close[0]}?" if close else f"use {', '.join(known)}"
            if not close and self._entries[_canonical(key)][1] is None:  # As from {token: before,after}.
                raise self.error("", f"unknown key with no value; put a value that has a comma in quotes, or {advice}")
            raise self.error(key, f"unknown key; {advice}")
