"""Reads a protobuf message without parsing it, if it differs from an earlier one only in its raw values.

Most requests to a service do. A run of raw values is opaque to protobuf, so a message that equals a known one
everywhere outside those runs has the same names, types and shapes. For a small request, parsing it would be a tenth
of the gateway's work.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

from tritongate_core.tensor import Buffer, DType, Tensor, new_tensor

_T = TypeVar("_T")
_FixedPieces = list[tuple[Buffer, int]]
"""The bytes around the values, with their offsets."""

MAX_FIXED_BYTES = 2048
"""The most that a message may hold besides its values, to be learned."""
_MAX_LAYOUTS = 1024  # Callers choose the names and the shapes.


class KnownLayouts(Generic[_T]):
    """Safe to use from several threads."""

    def __init__(self) -> None:
        # By a message's length and its first `key_size` bytes. In a tensor, the first two are its type.
        self._layouts: dict[tuple[int, bytes], tuple[_FixedPieces, _T]] = {}

    def read(self, message: bytes, key_size: int = 2) -> _T | None:
        """What a message with this layout was learned to mean."""
        layout = self._layouts.get((len(message), message[:key_size]))
        if layout is None:
            return None
        fixed, meaning = layout
        for piece, offset in fixed:
            if not message.startswith(piece, offset):
                return None
        return meaning

    def learn(
        self, message: bytes, pieces: Sequence[Buffer], describe: Callable[[list[slice]], _T], key_size: int = 2
    ) -> None:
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
            self._layouts[len(message), message[:key_size]] = fixed, describe(runs)


class KnownRequests(Generic[_T]):
    """For requests whose inputs are all raw. `_T` is what a request says apart from its inputs."""

    def __init__(self) -> None:
        self._layouts = KnownLayouts[tuple[_T, list[tuple[str, DType, tuple[int, ...], slice]]]]()

    def read(self, body: bytes, key_size: int = 2) -> tuple[_T, dict[str, Tensor]] | None:
        if (known := self._layouts.read(body, key_size)) is None:
            return None
        inputs = {}
        for name, dtype, shape, run in known[1]:
            inputs[name] = new_tensor((dtype, shape, body[run]))
        return known[0], inputs

    def learn(
        self, body: bytes, pieces: Sequence[Buffer], rest: _T, inputs: Mapping[str, Tensor], key_size: int = 2
    ) -> None:
        def describe(runs: list[slice]) -> tuple[_T, list[tuple[str, DType, tuple[int, ...], slice]]]:
            return rest, [
                (name, one.dtype, one.shape, run) for (name, one), run in zip(inputs.items(), runs, strict=True)
            ]

        self._layouts.learn(body, pieces, describe, key_size)
