"""How gRPC puts a message into an HTTP body, and the parsing of such a message."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from tritongate_core.errors import InvalidArgumentError

_M = TypeVar("_M", bound=Message)

PREFIX_BYTES = 5
"""One byte that says whether the message is compressed, and four with its length."""
CODECS = {"gzip": "gzip", "deflate": "zlib"}
"""Our name for each value of `grpc-encoding`."""


def holds_one_message(body: bytes) -> bool:
    return int.from_bytes(body[1:PREFIX_BYTES]) == len(body) - PREFIX_BYTES


def parse(kind: type[_M], body: bytes) -> _M:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise InvalidArgumentError(f"the message ({len(body)} bytes) is not valid protobuf for this call") from None
