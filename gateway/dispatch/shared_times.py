"""A table of points in time, by key, that all of a gateway's workers share.

It is a file of a fixed size whose space is claimed once, so a disk that fills up later does not affect it. A read is a
search of a few mapped bytes. Like a cache, it keeps each key in one small bucket, and a full bucket drops the entry
that expires first. Times are `time.monotonic_ns()`.
"""

import fcntl
import hashlib
import logging
import mmap
import os
import time
from pathlib import Path

_log = logging.getLogger(__name__)

_KEY_BYTES, _ENTRY_BYTES = 16, 24
_BUCKETS, _BUCKET_BYTES = 256, 32 * _ENTRY_BYTES
_SIZE = _BUCKETS * _BUCKET_BYTES


def make_key(*parts: bytes | memoryview) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()[:_KEY_BYTES]


class SharedTimes:
    """Change it only inside `with`, which locks out the other workers."""

    _table: mmap.mmap | bytearray

    def __init__(self, folder: Path) -> None:
        self._file = os.open(folder / "shared.table", os.O_RDWR | os.O_CREAT, 0o600)
        with self:
            try:
                with open(self._file, "ab", closefd=False) as file:
                    file.write(bytes(_SIZE - file.tell()))
                self._table = mmap.mmap(self._file, _SIZE, access=mmap.ACCESS_READ)
            except OSError as error:
                self._stop_sharing(bytes(_SIZE), error)

    def __enter__(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def get(self, key: bytes) -> int:
        """0 if the key is absent."""
        start = key[0] * _BUCKET_BYTES
        at = self._table.find(key, start, start + _BUCKET_BYTES)
        return 0 if at < 0 else self._time_at(at)

    def is_future(self, key: bytes) -> bool:
        """Whether the key has a time that is still to come."""
        # A bucket fills from its start, and its keys all begin with its number. Most are empty, and this shows it.
        return self._table[key[0] * _BUCKET_BYTES] == key[0] and self.get(key) > time.monotonic_ns()

    def put(self, key: bytes, time_ns: int) -> None:
        start, entry = key[0] * _BUCKET_BYTES, key + time_ns.to_bytes(_ENTRY_BYTES - _KEY_BYTES)
        at = self._table.find(key, start, start + _BUCKET_BYTES)
        if at < 0:
            at = min(range(start, start + _BUCKET_BYTES, _ENTRY_BYTES), key=self._time_at)
        if isinstance(self._table, bytearray):
            self._table[at : at + _ENTRY_BYTES] = entry
            return
        try:
            # A copy-on-write file system needs space even for this. Through the mapping, lacking it would be a SIGBUS.
            os.pwrite(self._file, entry, at)
        except OSError as error:
            self._stop_sharing(self._table[:], error)
            self.put(key, time_ns)

    def _time_at(self, at: int) -> int:
        return int.from_bytes(self._table[at + _KEY_BYTES : at + _ENTRY_BYTES])

    def _stop_sharing(self, content: bytes, error: OSError) -> None:
        _log.warning("TMPDIR cannot be written (%s), so this worker now keeps rate limits by itself", error.strerror)
        self._table = bytearray(content)
