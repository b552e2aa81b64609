"""The TFRecord framing: a length, its checksum, the data, and its checksum."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tritongate_core.errors import UserError

_HEAD = 12  # bytes


def read_records(data: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(data):
        length, checksum = data[position : position + 8], data[position + 8 : position + _HEAD]
        start = position + _HEAD
        stop = start + int.from_bytes(length, "little")
        if checksum != _checksum(length) or data[stop : stop + 4] != _checksum(data[start:stop]):
            raise UserError(f"it is damaged at byte {position}, or not an uncompressed TFRecord file; write it again")
        yield data[start:stop]
        position = stop + 4


def frame(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _table() -> NDArray[np.uint32]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    return table


def crc32c(data: bytes) -> int:
    """A CRC is linear, so NumPy can take the data as many pieces side by side, and they are joined afterwards."""
    table, width = _table(), math.isqrt(len(data)) + 1
    odd = len(data) % width
    crc = 0xFFFFFFFF
    for byte in data[:odd]:
        crc = int(table[(crc ^ byte) & 0xFF]) ^ crc >> 8
    # The first 32 pieces are zeros, which show what a piece's length does to each bit of the CRC before it.
    pieces = np.frombuffer(bytes(32 * width) + data[odd:], np.uint8).reshape(-1, width)
    states = np.zeros(len(pieces), np.uint32)
    states[:32] = [1 << bit for bit in range(32)]
    for column in pieces.T:
        states = table[(states ^ column) & 0xFF] ^ states >> 8
    shifted_bits = states[:32].tolist()
    for piece in states[32:].tolist():
        before, crc = crc, piece
        for bit, shifted in enumerate(shifted_bits):
            crc ^= shifted * (before >> bit & 1)
    return crc ^ 0xFFFFFFFF
