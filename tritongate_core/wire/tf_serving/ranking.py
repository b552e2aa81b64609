"""Packs features as tf.Example and as TF Ranking's ExampleListWithContext (ELWC), a column at a time.

    Example { 1 features { 1 repeated entry { 1 key; 2 Feature { 1 bytes_list | 2 float_list | 3 int64_list } } } }
    ExampleListWithContext { 1 repeated Example examples; 2 Example context }

Each list holds its values in field 1.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tritongate_core.errors import InvalidArgumentError, quote
from tritongate_core.strings import unpack_strings
from tritongate_core.tensor import DTYPES, STRING, Tensor, to_array
from tritongate_core.wire import varints
from tritongate_core.wire.values import is_typed, to_columns, to_tensor
from tritongate_core.wire.varints import prefix

Features = Mapping[str, Any]
Examples = Features | Sequence[Features]
"""Either a column per feature, with a row per example; or the features of each example."""

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3


def pack_list(examples: Examples, context: Features) -> bytes:
    parts = [_field(1, _field(1, entries)) for entries in _entries(examples)]
    return b"".join(parts) + _field(2, _field(1, _entries([context])[0]))


def pack_examples(examples: Examples, context: Features) -> list[bytes]:
    """Each example also holds the context's features."""
    if both := set(context).intersection(_columns(examples)[0]):
        raise InvalidArgumentError(
            f"feature {quote(min(both))} is in both the context and the examples; keep it in one"
        )
    (shared,) = _entries([context])
    return [_field(1, entries + shared) for entries in _entries(examples)]


def _field(number: int, data: bytes) -> bytes:
    return prefix(number, len(data)) + data


def _columns(examples: Examples) -> tuple[Features, int]:
    if not isinstance(examples, Mapping):
        if not isinstance(examples, Sequence) or not all(isinstance(example, Mapping) for example in examples):
            raise InvalidArgumentError("expected the examples as columns by name, or as a list of features by name")
        return to_columns(examples), len(examples)
    for name, column in examples.items():
        if not (isinstance(column, list | tuple) or np.ndim(column)):
            raise InvalidArgumentError(
                f"feature {quote(name)}: expected a row per example; put a lone value in the context"
            )
    counts = {name: len(column) for name, column in examples.items()}
    if len(set(counts.values())) > 1:
        raise InvalidArgumentError(f"expected a row per example in every feature, got these numbers of rows: {counts}")
    return examples, max(counts.values(), default=0)


def _entries(examples: Examples) -> list[bytes]:
    """The serialized entries of each example's feature map."""
    columns, count = _columns(examples)
    if not all(isinstance(name, str) for name in columns):
        raise InvalidArgumentError("expected text as each feature's name")
    packed = [_pack_column(name, column) for name, column in columns.items()]
    return [b"".join(row) for row in zip(*packed, strict=True)] if packed else [b""] * count


def _pack_column(name: str, column: Any) -> list[bytes]:
    """One feature's map entry for each example. An empty row gets none: TensorFlow reads it as a missing feature."""
    tensor, lengths = _flatten(name, column)
    spans = list(pairwise(accumulate(lengths, initial=0)))
    if tensor.dtype is STRING:
        items = [_field(1, item) for item in unpack_strings(tensor.data)]
        kind, lists = _BYTES_LIST, [b"".join(items[start:stop]) for start, stop in spans]
    elif tensor.dtype.numpy.kind == "f":
        data = bytes(to_tensor(name, to_array(tensor), DTYPES["float32"]).data)
        kind, lists = _FLOAT_LIST, [_field(1, data[4 * start : 4 * stop]) for start, stop in spans]
    else:
        data = varints.encode(to_array(to_tensor(name, to_array(tensor), DTYPES["int64"])).ravel())
        offsets = [0, *(np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80) + 1).tolist()]
        kind, lists = _INT64_LIST, [_field(1, data[offsets[start] : offsets[stop]]) for start, stop in spans]
    key = _field(1, name.encode())
    heads = {size: _entry_header(key, kind, size) for size in set(map(len, lists))}
    return [heads[len(values)] + values if length else b"" for values, length in zip(lists, lengths, strict=True)]


def _entry_header(key: bytes, kind: int, size: int) -> bytes:
    """The bytes of a map entry that come before its value list, which is `size` bytes long."""
    head = prefix(kind, size)
    head = key + prefix(2, len(head) + size) + head
    return prefix(1, len(head) + size) + head


def _flatten(name: str, column: Any) -> tuple[Tensor, list[int]]:
    """Returns all the column's values as one tensor, so that they share a type, and the length of each row."""
    if not isinstance(column, list | tuple) and (array := np.asarray(column)).dtype.kind != "O":
        return to_tensor(name, array), [array.size // max(len(array), 1)] * len(array)
    rows = [_pieces(row) for row in column]
    pieces = [piece for row in rows for piece in row]
    lengths = [sum([len(piece) for piece in row]) for row in rows]
    kinds = {piece.dtype.kind if isinstance(piece, np.ndarray) else "plain" for piece in pieces}
    if "f" in kinds and kinds <= set("biuf"):  # Unlike plain floats, those in arrays are not rounded.
        return to_tensor(name, np.concatenate(pieces)), lengths
    plain = [piece.tolist() if isinstance(piece, np.ndarray) else piece for piece in pieces]
    return to_tensor(name, [value for piece in plain for value in piece]), lengths


def _pieces(row: Any) -> list[Any]:
    """Splits a row into non-empty flat arrays, and one-item lists for its plain values."""
    if isinstance(row, list | tuple):
        return [piece for item in row for piece in _pieces(item)]
    if is_typed(row):
        return [np.ravel(row)] if np.size(row) else []
    return [] if row is None else [[row]]
