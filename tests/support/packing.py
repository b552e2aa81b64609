"""Each way in which an EAS client packs a body."""

import gzip
import zlib

import cramjam

PACKERS = {
    "gzip": ("gzip", gzip.compress),
    "zlib": ("zlib", zlib.compress),
    "zstd": ("zstd", lambda body: bytes(cramjam.zstd.compress(body))),
    "lz4 frame": ("lz4", lambda body: bytes(cramjam.lz4.compress(body))),
    "lz4 block": ("lz4", lambda body: bytes(cramjam.lz4.compress_block(body, store_size=False))),
    "snappy": ("snappy", lambda body: bytes(cramjam.snappy.compress_raw(body))),
}
