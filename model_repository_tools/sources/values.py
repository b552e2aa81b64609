"""Parses the values of flags, variables and keys, so that a number or a switch is written the same way everywhere.

A parser raises ValueError with what it expected. It never repeats the text, in which a slip may have put a secret.
"""

import re
from collections.abc import Callable
from decimal import Decimal

MAX_INT32 = 2**31 - 1
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}\.\d{3}")
"""8.000 is eight thousand in much of the world."""


def integer(minimum: int, maximum: int = MAX_INT32) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if _GROUPED.fullmatch(text):
            raise ValueError("a point before three digits is ambiguous; write the number without a separator")
        if not _NUMBER.fullmatch(text) or not minimum <= (value := Decimal(text)) <= maximum or value != int(value):
            raise ValueError(f"expected a whole number from {minimum} to {maximum}, with no unit or separator")
        return int(value)

    return parse


def number(minimum: float, maximum: float, unit: str = "") -> Callable[[str], float]:
    """The `unit` may follow the number."""

    def parse(text: str) -> float:
        text = text.removesuffix(unit).rstrip()
        if not _NUMBER.fullmatch(text) or not minimum <= float(text) <= maximum:
            raise ValueError(f"expected a plain number from {minimum:.9g} to {maximum:.9g}, with a point for decimals")
        return float(text)

    return parse


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text.lower()]


def choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse
