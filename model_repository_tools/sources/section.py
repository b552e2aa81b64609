"""Typed access to the keys of a settings file, with messages that name the file and the place."""

import difflib
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from model_repository_tools.sources import locations
from tritongate_core.errors import UserError

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_AFTER_SECRET_WORD = re.compile(r"(token|secret|password)s?\W.*", re.IGNORECASE | re.DOTALL)


def scrubbed(text: str) -> str:
    """A key or a value, for a message. A typing mistake can make a secret part of either."""
    return _AFTER_SECRET_WORD.sub(r"\1...", locations.redacted(text))


def excerpt(value: Any) -> str:
    """A wrong value, for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a mapping"
    return repr(scrubbed(value) if isinstance(value, str) else value)[:80]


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
        place = self._path_of(scrubbed(key))
        return UserError(f"{self.file}{f', at {place}' if place else ''}: {problem}")

    def _path_of(self, key: str) -> str:
        return ".".join(filter(None, (self._key_path, key)))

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

    def choice(self, key: str, choices: Sequence[str]) -> str | None:
        value = self.text(key)
        if value is not None and value.lower() not in choices:
            raise self.error(key, f"expected one of {', '.join(choices)}, got {excerpt(value)}")
        return value and value.lower()

    def flag(self, key: str) -> bool | None:
        value = self.raw(key)
        if value is None:
            return None
        if isinstance(value, list | dict) or str(value).lower() not in BOOLEANS:
            raise self.error(key, "expected true or false" + ("" if "token" in key else f", got {excerpt(value)}"))
        return BOOLEANS[str(value).lower()]

    def integer(self, key: str, minimum: int, maximum: int = 2**31 - 1) -> int | None:
        value = self.raw(key)
        return None if value is None else self.as_integer(key, value, minimum, maximum)

    def as_integer(self, key: str, value: Any, minimum: int, maximum: int = 2**31 - 1) -> int:
        number = _number(value)
        if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value):
            raise self.error(key, f"{value!r} is ambiguous; write the number without a separator")
        if number is None or not minimum <= number <= maximum or number != int(number):
            raise self.error(key, f"expected a whole number from {minimum} to {maximum}, got {excerpt(value)}")
        return int(number)

    def number(self, key: str, minimum: float, maximum: float, default: float) -> float:
        value = self.raw(key)
        if value is None:
            return default
        number = _number(value)
        if number is None or not minimum <= number <= maximum:
            raise self.error(key, f"expected a plain number from {minimum:g} to {maximum:g}, got {excerpt(value)}")
        return float(number)

    def microseconds(self, key: str) -> int | None:
        """Read a delay that is written in milliseconds."""
        value = self.raw(key)
        if value is None:
            return None
        number = _number(value)
        if number is None or not 0 <= number <= 3_600_000:
            raise self.error(key, f"expected milliseconds from 0 to 3600000, got {excerpt(value)}")
        return round(number * 1000)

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


def _number(value: Any) -> Decimal | None:
    if not isinstance(value, str | int | float):
        return None
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None
