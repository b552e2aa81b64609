"""How gRPC puts a message into an HTTP body, for the gateway's requests and for the replies that are compared."""

PREFIX_BYTES = 5
"""One byte that says whether the message is compressed, and four with its length."""
CODECS = {"gzip": "gzip", "deflate": "zlib"}
"""Our name for each value of `grpc-encoding`."""


def holds_one_message(body: bytes) -> bool:
    return int.from_bytes(body[1:PREFIX_BYTES]) == len(body) - PREFIX_BYTES
