"""gRPC's unary calls over plain HTTP/2: a 5-byte prefix on each message, and the status in trailers."""

import re
from urllib.parse import quote_from_bytes

from grpc import StatusCode

from gateway.protocols.exchange import Exchange, Headers, Reply, unpack
from tritongate_core import errors
from tritongate_core.errors import CallError, InvalidArgumentError, UnimplementedError, quote
from tritongate_core.wire.grpc_frames import CODECS, PREFIX_BYTES, holds_one_message

CONTENT_TYPE = b"application/grpc"
MAX_QUERY_BYTES = 1 << 16
"""The size limit for a request that carries only names."""

_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    405: StatusCode.UNIMPLEMENTED,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    450: StatusCode.UNAVAILABLE,
    499: StatusCode.CANCELLED,
    500: StatusCode.INTERNAL,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
}
OK = ((b"grpc-status", b"0"),)
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_UNITS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_MAX_MESSAGE_BYTES = 2000  # Before escaping. Clients turn long trailers into RESOURCE_EXHAUSTED.
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")


def is_grpc(exchange: Exchange) -> bool:
    return exchange.headers.get(b"content-type", b"").startswith(CONTENT_TYPE)


async def receive(exchange: Exchange) -> bytes:
    """Return the request's one message, decompressed."""
    if (header := exchange.headers.get(b"grpc-timeout")) and (found := _TIMEOUT.fullmatch(header)):
        exchange.context.set_client_timeout(int(found[1]) * _UNITS[found[2]])
    body = await exchange.body(PREFIX_BYTES)
    if not holds_one_message(body):
        raise InvalidArgumentError("expected the body to be exactly one gRPC message")
    if not body[0]:
        return body[PREFIX_BYTES:]
    encoding = exchange.headers.get(b"grpc-encoding", b"").decode("latin-1")
    if encoding not in CODECS:
        raise UnimplementedError(f"the compression {quote(encoding)} is unknown; use gzip or deflate")
    return await unpack(exchange.context, CODECS[encoding], body[PREFIX_BYTES:], exchange.body_limit)


def reply(message: bytes) -> Reply:
    return Reply(200, CONTENT_TYPE, len(message).to_bytes(PREFIX_BYTES) + message, OK)


def error_reply(error: CallError) -> Reply:
    """The status goes in the headers ("Trailers-Only"), since clients retry no call that has had headers before it."""
    return Reply(200, CONTENT_TYPE, b"", headers=error_trailers(error))


def error_trailers(error: CallError) -> Headers:
    code = StatusCode.FAILED_PRECONDITION if isinstance(error, errors.UnknownSignatureError) else _CODES[error.status]
    text = str(error).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore").strip().encode()
    return (b"grpc-status", b"%d" % code.value[0]), (b"grpc-message", quote_from_bytes(text, _UNESCAPED).encode())
