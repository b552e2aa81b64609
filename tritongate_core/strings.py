"""The two layouts in which a tensor holds strings. Neither is converted by a Python loop.

Triton's layout is a 4-byte little-endian length and then the bytes, for each string. Getting there from a protobuf
request means touching every string, and a ranker's request has tens of thousands. So strings that arrive in protobuf
stay as they were written, until something needs them one by one.
"""

import functools
import io
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

_LENGTH = struct.Struct("<I")


@dataclass(slots=True)
class ProtoStrings:
    """A serialized protobuf message with the strings in one repeated field. Its other fields mean nothing."""

    field: int
    message: bytes

    def __len__(self) -> int:
        """Its size in bytes."""
        return len(self.message)

    def __bytes__(self) -> bytes:
        """The strings in Triton's layout."""
        return pack_strings(unpack_strings(self))


def pack_strings(items: Iterable[bytes]) -> bytes:
    """Write strings in Triton's layout."""
    strings = list(items)
    parts = strings * 2
    parts[::2], parts[1::2] = map(_LENGTH.pack, map(len, strings)), strings
    return b"".join(parts)


def unpack_strings(data: bytes | memoryview | ProtoStrings) -> list[bytes]:
    if isinstance(data, ProtoStrings):
        strings: list[bytes] = _message_class(data.field).FromString(data.message).strings[:]
        return strings
    # The iterators are lazy, so the reads alternate: a length, that many bytes, the next length.
    read = io.BytesIO(data).read
    return list(starmap(read, map(_LENGTH.unpack, iter(functools.partial(read, _LENGTH.size), b""))))


def join_strings(parts: Sequence[Any]) -> bytes | ProtoStrings:
    """Protobuf reads one message after another as their merge, so strings in the same field join as bytes."""
    fields = {part.field if isinstance(part, ProtoStrings) else 0 for part in parts}
    if len(fields) == 1 and (field := fields.pop()):
        return ProtoStrings(field, b"".join([part.message for part in parts]))
    return b"".join(map(bytes, parts))


@functools.cache
def _message_class(field: int) -> Any:
    """Made at run time, because generated code would demand a newer protobuf than a Triton host may have."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="strings.proto", syntax="proto3")
    strings = file.message_type.add(name="Strings").field.add(name="strings", number=field)
    strings.type, strings.label = strings.TYPE_BYTES, strings.LABEL_REPEATED
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Strings"))
