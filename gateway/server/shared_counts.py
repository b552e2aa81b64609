"""Tables of counts that each process keeps for itself, and that a reader combines over all of them.

Counting takes no lock, since a table is a plain dictionary of one process. Each process saves its tables to a file of
its own in the shared folder.

Saving needs no free space: a file is overwritten in place, and kept larger than its content. A process that replaces a
dead one takes over its file and its counts. The content is a zlib stream, which marks its own end and has a checksum.
"""

import contextlib
import fcntl
import itertools
import json
import os
import time
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SAVE_SECONDS = 1.0
_SPARE_BYTES = 32 << 10  # The least room that is kept for new rows, each of which takes some tens of bytes.
_READ_ATTEMPTS = 5

Labels = tuple[str | int, ...]
Cells = list[Any]
"""A counter or a gauge has one cell. A histogram has a count for each bucket, one for +Inf, and then the sum."""
Rows = dict[Labels, Cells]


def add_cells(one: Cells, other: Cells) -> Cells:
    return [first + second for first, second in zip(one, other, strict=True)]


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...] = ()
    """The upper bounds, if its rows are histograms."""
    combine: Callable[[Cells, Cells], Cells] = add_cells
    """Makes one row of two processes' rows."""
    expires: bool = False
    """Whether it describes the present, and so is ignored once its process has stopped saving."""


Tables = defaultdict[Table, Rows]


def observe(rows: Rows, labels: Labels, buckets: tuple[float, ...], value: float) -> None:
    cells = rows.get(labels)
    if cells is None:
        cells = rows[labels] = empty_histogram(buckets)
    cells[bisect_left(buckets, value)] += 1
    cells[-1] += value


def empty_histogram(buckets: tuple[float, ...]) -> Cells:
    return [0] * (len(buckets) + 2)


def increase(rows: Rows, labels: Labels, amount: int = 1) -> None:
    rows.setdefault(labels, [0])[0] += amount


def merge_row(table: Table, rows: Rows, labels: Labels, cells: Cells) -> None:
    rows[labels] = table.combine(rows[labels], cells) if labels in rows else cells


class CountsFile:
    """One process's tables. Only a process of the same `role` takes them over."""

    def __init__(self, folder: Path, role: str, tables: Sequence[Table]) -> None:
        path, self._file = _claim_file(folder, role)
        self.tables: Tables = defaultdict(dict)
        _merge_file(path, [table for table in tables if not table.expires], self.tables)
        self.save()

    def save(self) -> None:
        content = {table.name: list(rows.items()) for table, rows in self.tables.items()}
        data = zlib.compress(json.dumps(content).encode(), 1)
        with contextlib.suppress(OSError):
            if (size := os.fstat(self._file).st_size) < len(data) + _SPARE_BYTES:
                os.pwrite(self._file, bytes(len(data) + 2 * _SPARE_BYTES), size)
        with contextlib.suppress(OSError):
            if len(data) <= os.fstat(self._file).st_size:  # A write that stopped halfway would lose the earlier counts.
                os.pwrite(self._file, data, 0)

    def close(self) -> None:
        for table, rows in self.tables.items():
            if table.expires:
                rows.clear()
        self.save()
        os.close(self._file)


def read_all(folder: Path, tables: Sequence[Table]) -> Tables:
    """These tables, combined over all processes. A dead one's counts are kept, so that no counter decreases."""
    combined: Tables = defaultdict(dict)
    for path in folder.glob("*.metrics"):
        alive = time.time() - path.stat().st_mtime < 5 * SAVE_SECONDS
        _merge_file(path, [table for table in tables if alive or not table.expires], combined)
    return combined


def _claim_file(folder: Path, role: str) -> tuple[Path, int]:
    """The first file that no live process holds. The lock lasts until the file is closed, or the process ends."""
    for number in itertools.count():
        path = folder / f"{role}{number}.metrics"
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(file)
    return path, file


def _merge_file(path: Path, tables: Sequence[Table], into: Tables) -> None:
    saved = _read(path)
    for table in tables:
        for labels, cells in saved.get(table.name, ()):
            merge_row(table, into[table], tuple(labels), cells)


def _read(path: Path) -> Any:
    """A read that overlaps a save fails the checksum, and is repeated."""
    for _ in range(_READ_ATTEMPTS):
        with contextlib.suppress(zlib.error):
            return json.loads(zlib.decompress(path.read_bytes()))
    return {}
