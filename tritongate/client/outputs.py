"""The output filter, for protocols whose requests have none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from tritongate.client.errors import NotFoundError

_T = TypeVar("_T")


def pick(answer: Mapping[str, _T], names: Sequence[str], giver: str) -> dict[str, _T]:
    """No `names` means all of them."""
    if unknown := set(names).difference(answer):
        raise NotFoundError(f"there is no output {min(unknown)!r}; the {giver} gives {list(answer)}")
    return {name: answer[name] for name in names or answer}
