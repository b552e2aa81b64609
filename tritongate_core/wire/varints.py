"""Protobuf's varints and length prefixes, with no Python loop over values.

A short run goes through protobuf's own codec. A long one is worked on by NumPy, a block at a time, which is
several times faster, keeps the temporary arrays small and lets other threads run.
"""

import functools
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tritongate_core.wire.generated.eas_pb2 import Integers

_SHORT = 1024
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))
_BLOCK = 1 << 16
_MAX_VARINT_BYTES = 10
_OWN_BITS = np.array([int.from_bytes(b"\x7f" * min(length, 8)) for length in range(_MAX_VARINT_BYTES + 1)], np.int64)


@functools.lru_cache(maxsize=4096)
def prefix(field: int, length: int) -> bytes:
    """The tag and length that precede a length-delimited field."""
    return encode_one(field << 3 | 2) + encode_one(length)


def map_entry_head(field: int, key: str, head: bytes, length: int) -> bytes:
    """The start of a map's entry, whose value is `head` and then `length` more bytes."""
    name = key.encode()
    entry = prefix(1, len(name)) + name + prefix(2, len(head) + length) + head
    return prefix(field, len(entry) + length) + entry


def encode_one(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def join_pieces(pieces: Sequence[bytes]) -> bytes:
    """A field may be written in millions of pieces. `bytes.join` would take 80 bytes for each, and keep the GIL."""
    if len(pieces) == 1:
        return pieces[0]
    whole = io.BytesIO()
    for piece in pieces:
        whole.write(piece)
    return whole.getvalue()


def join_runs(runs: Sequence[bytes]) -> bytes:
    """Make one packed run of a repeated field that was written as several."""
    for run in runs:
        if run and run[-1] & 0x80:
            raise DecodeError("a varint does not end")
    return join_pieces(runs)


def decode_each(runs: Mapping[str, bytes]) -> Iterable[tuple[str, NDArray[np.int64]]]:
    """Read named runs from `join_runs` in one pass, since each pass has a fixed cost of many NumPy calls."""
    if not runs:
        return ()
    values = decode(b"".join(runs.values()))
    if len(runs) == 1:
        return zip(runs, [values], strict=True)
    # Every varint has exactly one byte below 0x80.
    ends = accumulate([len(run.translate(None, _CONTINUATION_BYTES)) for run in runs.values()], initial=0)
    return zip(runs, [values[start:stop] for start, stop in pairwise(ends)], strict=True)


def decode(packed: bytes) -> NDArray[np.int64]:
    """Read a packed run. Raises DecodeError if it is malformed."""
    if len(packed) <= _SHORT:
        return np.array(Integers.FromString(prefix(1, len(packed)) + packed).values[:], np.int64)
    stream = np.frombuffer(packed, np.uint8)
    values = np.empty(np.count_nonzero(stream < 0x80), np.int64)
    position = filled = 0
    while position < len(stream):
        block, used = _decode_block(stream[position : position + _BLOCK])
        values[filled : filled + len(block)] = block
        filled += len(block)
        position += used
    return values


def _decode_block(stream: NDArray[np.uint8]) -> tuple[NDArray[np.int64], int]:
    """Decode the whole varints at the start of `stream`; also return the bytes that they take."""
    ends = np.flatnonzero(stream < 0x80)
    lengths = np.diff(ends, prepend=-1)
    if not len(ends) or (longest := lengths.max()) > _MAX_VARINT_BYTES:
        raise DecodeError("a varint does not end")
    # Read 8 bytes at the start of each varint, keep its own 7-bit groups, and close the gaps between them in pairs.
    padded = np.concatenate((stream, np.zeros(_MAX_VARINT_BYTES, np.uint8)))
    starts = ends - lengths + 1
    values = np.ndarray(len(stream), "<i8", padded, strides=(1,))[starts] & _OWN_BITS[lengths]
    for gap, low_halves in ((1, 0x007F007F007F007F), (2, 0x00003FFF00003FFF), (4, 0x000000000FFFFFFF)):
        low = values & low_halves
        values = low | (values ^ low) >> gap
    for index in range(8, longest):
        values |= (padded[starts + index] & 0x7F).astype(np.int64) * (lengths > index) << 7 * index
    return values, int(ends[-1]) + 1


def encode(values: NDArray[Any]) -> bytes:
    """Write a flat array of integers or bools as a packed run."""
    if len(values) > _SHORT // 4:
        return b"".join([_encode_block(values[start : start + _BLOCK]) for start in range(0, len(values), _BLOCK)])
    field: bytes = Integers(values=values.astype(np.int64).tolist()).SerializeToString()
    return field[2:] if len(field) < 0x80 + 2 else field[3:]


def _encode_block(values: NDArray[Any]) -> bytes:
    rest = values.astype(np.int64).view(np.uint64)
    width = len(encode_one(int(rest.max())))
    groups = np.empty((len(rest), width), np.uint8)
    used = np.ones((len(rest), width), bool)
    for index in range(width):
        groups[:, index] = rest & np.uint64(0x7F)
        rest >>= np.uint64(7)
        if index + 1 < width:
            used[:, index + 1] = more = rest != 0
            groups[:, index] |= more.view(np.uint8) << 7
    return bytes(groups[used])
