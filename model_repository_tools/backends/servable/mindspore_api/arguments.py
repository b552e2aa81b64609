"""Checks on the arguments of the `register` API. As in MindSpore Serving, a bad one raises RuntimeError."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, TypeVar

_T = TypeVar("_T")


def expect(condition: object, name: str, wanted: str, value: Any) -> None:
    if not condition:
        raise RuntimeError(f"{name} must be {wanted}, not {value!r:.80}")


def text(name: str, value: Any) -> str:
    expect(isinstance(value, str) and value, name, "a string that is not empty", value)
    return str(value)


def flag(name: str, value: Any) -> bool:
    expect(isinstance(value, bool), name, "True or False", value)
    return bool(value)


def number(name: str, value: Any, least: int = 0) -> int:
    whole = isinstance(value, int) and not isinstance(value, bool)
    expect(whole and value >= least, name, f"an integer of at least {least}", value)
    return int(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    expect(isinstance(value, str) and value in choices, name, f"one of {', '.join(choices)}", value)
    return str(value)


def distinct(name: str, value: Any, check: Callable[[str, Any], _T]) -> tuple[_T, ...]:
    """One item, or a list of them."""
    items = tuple(check(name, item) for item in (value if isinstance(value, list | tuple) else [value]))
    expect(len(set(items)) == len(items), name, "free of repeats", value)
    return items
