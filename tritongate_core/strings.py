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

_FIELD_NAMES = {6: "eas", 8: "tf_serving"}
PROTO_FIELDS = tuple(_FIELD_NAMES)
"""The number of `string_val` in EAS's tensors, and in TensorFlow's."""

_LENGTH = struct.Struct("<I")
LENGTH_BYTES = _LENGTH.size


@dataclass(slots=True)
class ProtoStrings:
    """A serialized protobuf message with the strings in one of PROTO_FIELDS. Its other fields mean nothing."""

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
        strings: list[bytes] = getattr(_message_class().FromString(data.message), _FIELD_NAMES[data.field])[:]
        return strings
    # The iterators are lazy, so the reads alternate: a length, that many bytes, the next length.
    read = io.BytesIO(data).read
    return list(starmap(read, map(_LENGTH.unpack, iter(functools.partial(read, LENGTH_BYTES), b""))))


def join_strings(parts: Sequence[Any]) -> bytes | ProtoStrings:
    """Protobuf reads one message after another as their merge, so strings in the same field join as bytes."""
    fields = {part.field if isinstance(part, ProtoStrings) else 0 for part in parts}
    if len(fields) == 1 and (field := fields.pop()):
        return ProtoStrings(field, b"".join([part.message for part in parts]))
    return b"".join(map(bytes, parts))


def to_proto_strings(data: bytes | memoryview | ProtoStrings, field: int) -> ProtoStrings:
    if isinstance(data, ProtoStrings) and data.field == field:
        return data
    return proto_strings(unpack_strings(data), field)


def proto_strings(items: Iterable[bytes], field: int = PROTO_FIELDS[-1]) -> ProtoStrings:
    return ProtoStrings(field, _message_class()(**{_FIELD_NAMES[field]: items}).SerializeToString())


def strings_schema() -> Any:
    """A protobuf file with one message, which has PROTO_FIELDS.

    It is made at run time, because generated code would demand a newer protobuf than a Triton host may have.
    """
    from google.protobuf import descriptor_pb2

    file = descriptor_pb2.FileDescriptorProto(name="strings.proto", syntax="proto3")
    message = file.message_type.add(name="Strings")
    for number, name in _FIELD_NAMES.items():
        field = message.field.add(name=name, number=number)
        field.type, field.label = field.TYPE_BYTES, field.LABEL_REPEATED
    return file


@functools.cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pool, message_factory

    pool = descriptor_pool.DescriptorPool()
    pool.Add(strings_schema())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Strings"))
