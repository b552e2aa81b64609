"""The codecs of EAS bodies: a service's `decompressor` reads its requests, and its `compressor` writes its replies.

No header marks a body as compressed, and one Java client sends both compressed and plain bodies. So a body that does
not start like the codec's format is returned unchanged. That is unambiguous: a plain request starts with a protobuf
tag, which is neither a codec's magic number nor the start of a valid snappy or lz4 block.
"""

import gzip
import zlib
from collections.abc import Callable
from typing import Any

import cramjam
import numpy as np

from tritongate_core.errors import InvalidArgumentError, TooLargeError

_LZ4_FRAME_MAGIC = b"\x04\x22\x4d\x18"
_REQUEST_TAGS = (b"\x0a", b"\x12", b"\x1a")
_LZ4_MAX_RATIO = 255
_SNAPPY_MAX_RATIO = 22
_FAST_LEVEL = 1  # Tensors gain little from a higher level, at several times the cost.


def compress(codec: str, body: bytes) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """Also returns the HTTP headers that announce it, under the names that the Java SDK looks for."""
    headers = [(b"content-encoding", b"deflate" if codec == "zlib" else codec.encode())]
    if codec == "lz4":  # With this header, Java's LZ4 mode reads a frame, as its LZ4Frame and Auto modes do.
        headers.append((b"x-lz4-original-length", b"%d" % len(body)))
    return bytes(_COMPRESSORS[codec](body)), headers


def _lz4_frame(body: bytes) -> Any:
    stream = cramjam.lz4.Compressor(block_linked=False)  # Java refuses linked blocks, which are the default.
    stream.compress(body)
    return stream.finish()


def decompress(codec: str, body: bytes, limit: int) -> bytes:
    """Never produces more than `limit` bytes."""
    try:
        plain = _CODECS[codec](body, limit)
    except (zlib.error, cramjam.DecompressionError) as error:
        raise InvalidArgumentError(f"the body is not valid {codec} data ({error})") from None
    if plain is None or len(plain) > limit:
        raise TooLargeError(f"the body unpacks to more than the limit of {limit} bytes; send fewer rows at a time")
    return plain


def _gzip(body: bytes, limit: int) -> bytes:
    return _inflate(body, limit, zlib.MAX_WBITS | 16) if body.startswith(b"\x1f\x8b") else body


def _zlib(body: bytes, limit: int) -> bytes:
    compressed = len(body) >= 2 and body[0] & 0x0F == 8 and int.from_bytes(body[:2]) % 31 == 0
    return _inflate(body, limit, zlib.MAX_WBITS) if compressed else body


def _inflate(body: bytes, limit: int, window: int) -> bytes:
    stream = zlib.decompressobj(window)
    plain = stream.decompress(body, limit + 1)
    if len(plain) <= limit and (not stream.eof or stream.unused_data):
        raise zlib.error("it is cut short, or has bytes after its end")
    return plain


def _zstd(body: bytes, limit: int) -> bytes | None:
    return _frames(cramjam.zstd.decompress_into, body, limit) if body.startswith(b"\x28\xb5\x2f\xfd") else body


def _lz4(body: bytes, limit: int) -> bytes | None:
    if body.startswith(_LZ4_FRAME_MAGIC):
        return _frames(cramjam.lz4.decompress_into, body, limit)
    # A bare block does not state its decompressed size, and the codec does not say why it failed. So if a block that
    # fails is long enough to have exceeded the limit, it is reported as too large.
    capacity = min(limit + 1, len(body) * _LZ4_MAX_RATIO)
    try:
        return _into_buffer(lambda data, out: cramjam.lz4.decompress_block_into(data, out, capacity), body, capacity)
    except cramjam.DecompressionError:
        return None if capacity > limit and not body.startswith(_REQUEST_TAGS) else body


def _snappy(body: bytes, limit: int) -> bytes | None:
    try:
        size = cramjam.snappy.decompress_raw_len(body)
        if size > len(body) * _SNAPPY_MAX_RATIO:
            return body
        if size > limit:
            return None
        plain = bytes(cramjam.snappy.decompress_raw(body))
        # A plain request of a few bytes can be a valid block by chance. What it unpacks to is then no request.
        return body if body.startswith(_REQUEST_TAGS) and not plain.startswith(_REQUEST_TAGS) else plain
    except cramjam.DecompressionError:
        return body


def _frames(decompress: Callable[[Any, Any], int], body: bytes, limit: int) -> bytes | None:
    try:
        return _into_buffer(decompress, body, limit)
    except cramjam.DecompressionError as error:
        if "write whole buffer" in str(error):
            return None
        raise


def _into_buffer(decompress: Callable[[Any, Any], int], body: bytes, capacity: int) -> bytes:
    out = np.empty(capacity, np.uint8)  # Only the pages that are written to take up memory.
    return out[: decompress(body, out)].tobytes()


_COMPRESSORS: dict[str, Callable[[bytes], Any]] = {
    "gzip": lambda body: gzip.compress(body, _FAST_LEVEL, mtime=0),
    "zlib": lambda body: zlib.compress(body, _FAST_LEVEL),
    "zstd": lambda body: cramjam.zstd.compress(body, _FAST_LEVEL),
    "lz4": _lz4_frame,
    "snappy": cramjam.snappy.compress_raw,
}
_CODECS = {"gzip": _gzip, "zlib": _zlib, "zstd": _zstd, "lz4": _lz4, "snappy": _snappy}
"""Each takes the body and the limit. If the result is too large, it may return None instead."""
