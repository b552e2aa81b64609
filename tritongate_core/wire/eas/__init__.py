"""The bodies of PAI-EAS requests and replies. bodies.py has the table of formats.

Some formats give a tensor by its position. Where the signature is not known, as in a file or in a client, such a tensor
is called `#0`, `#1` and so on.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tritongate_core.tensor import Tensor

_POSITION = re.compile(r"#(0|[1-9][0-9]{0,3})")


class EasRequest(NamedTuple):
    signature: str
    inputs: Mapping[str, Tensor]
    output_filter: tuple[str, ...]
    named_reply: bool = False
    """Whether the reply to a TorchRequest gives its outputs by name as well as by position."""


def name_at(position: int, names: Sequence[str] = ()) -> str:
    return names[position] if 0 <= position < len(names) else f"#{position}"


def position_of(name: str) -> int | None:
    """None for a real name."""
    found = _POSITION.fullmatch(name)
    return int(found[1]) if found else None


def real_name(name: str, names: Sequence[str]) -> str:
    """The one of `names` that a position stands for. Any other name is returned as it is."""
    position = position_of(name)
    return name if position is None or name in names else name_at(position, names)
