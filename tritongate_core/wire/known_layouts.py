"""Reads a protobuf message without parsing it, if it differs from an earlier one only in its raw values.

Most requests to a service do. A run of raw values is opaque to protobuf, so a message that equals a known one
everywhere outside those runs has the same names, types and shapes. For a small request, parsing it would be a tenth
of the gateway's work.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

from tritongate_core.tensor import Buffer

_T = TypeVar("_T")
_FixedPieces = list[tuple[Buffer, int]]
"""The bytes around the values, with their offsets."""

MAX_FIXED_BYTES = 2048
"""The most that a message may hold besides its values, to be learned."""
_MAX_LAYOUTS = 1024  # Callers choose the names and the shapes.


class KnownLayouts(Generic[_T]):
    """Safe to use from several threads."""

    def __init__(self) -> None:
        # By a message's length and its first two bytes, which in a tensor are the type.
        self._layouts: dict[tuple[int, bytes], tuple[_FixedPieces, _T]] = {}

    def read(self, message: bytes) -> _T | None:
        """What a message with this layout was learned to mean."""
        layout = self._layouts.get((len(message), message[:2]))
        if layout is None:
            return None
        fixed, meaning = layout
        for piece, offset in fixed:
            if not message.startswith(piece, offset):
                return None
        return meaning

    def learn(self, message: bytes, pieces: Sequence[Buffer], describe: Callable[[list[slice]], _T]) -> None:
        """Learn from a valid message, unless it was written in another way than as `pieces`.

        Those are fixed bytes and runs of values in turn. A run must be valid whatever its bytes are. `describe`
        is told where the runs lie, and returns the meaning.
        """
        offsets = list(accumulate(map(len, pieces), initial=0))
        fixed = [(piece, offset) for piece, offset in zip(pieces[::2], offsets[::2], strict=False) if piece]
        if offsets[-1] != len(message) or sum(map(len, pieces[::2])) > MAX_FIXED_BYTES:
            return
        if all(message.startswith(piece, offset) for piece, offset in fixed):
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            runs = list(map(slice, offsets[1::2], offsets[2::2]))
            self._layouts[len(message), message[:2]] = fixed, describe(runs)
