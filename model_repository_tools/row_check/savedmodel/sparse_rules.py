"""Rules for TensorFlow's sparse ops and those that make their indices, as tf.feature_column and EasyRec use them.

A sparse tensor is three tensors. Its indices and values list entries, of which each row has its own number. Column 0
of the indices says which row an entry belongs to. The dense shape starts with the number of rows, and its other sizes
are often those of the longest row in the call, so they vary.
"""

from dataclasses import replace

from model_repository_tools.row_check import compute, index, move, sizes
from model_repository_tools.row_check.facts import (
    COUNTS_ROWS,
    NOT_KNOWN,
    ONE_PER_ROW,
    OWN,
    POSITIONAL,
    SEES_PADDING,
    Doubt,
    Fact,
    Grid,
    Rows,
    Step,
    by_column,
    expect,
    is_fixed,
    numbers,
    require,
)
from model_repository_tools.row_check.index import entries_of, selection
from model_repository_tools.row_check.sizes import ROW_COUNT, UNKNOWN, VARIES, Count, Longest, Unit


def where(step: Step) -> Fact:
    mask = entries_of(step, 0)
    entries = Count(1, selection(("where", step.op.inputs[0]), mask))
    return Rows(0, entries, content=by_column([mask.size, *[OWN] * (step.rank(0) - 1)]))


def _sparse_tensor(origin: object, source: Rows) -> list[Fact]:
    """A matrix that gives each element of the vector `source` a list of values."""
    entries = Count(1, selection(origin, source))
    return [Rows(0, entries, content=(source.size, OWN)), Rows(0, entries), numbers([source.size, VARIES])]


def string_split(step: Step) -> list[Fact]:
    step.require_fixed(but=[0])
    return _sparse_tensor(step.op.outputs[0], entries_of(step, 0))


def parse_example(step: Step) -> list[Fact]:
    step.require_fixed(but=[0])
    examples = entries_of(step, 0)
    require(step.rank(0) == 1 and examples.content is OWN)
    features = range(len(step.node.attr["sparse_types"].list.type))
    sparse = [_sparse_tensor((step.op.outputs[0], feature), examples) for feature in features]
    dense = [
        Doubt(step.op.type, SEES_PADDING) if any(dim.size < 0 for dim in shape.dim) else examples
        for shape in step.node.attr["dense_shapes"].list.shape
    ]
    return [*(tensor[part] for part in range(3) for tensor in sparse), *dense]


def _indices(step: Step, indices: int, shape: int, values: int | None = None, first: Count = ROW_COUNT) -> Rows:
    """Check that these inputs form a sparse tensor whose first axis has the size `first`."""
    rows = entries_of(step, indices)
    require(rows.columns(1)[0] == step.vector(shape)[0] == first)
    require(values is None or step.own_rows(values).layout == rows.layout)
    return rows


def _rows_or_places(size: object) -> Count:
    """What entries may be sorted into: the places of padded lists if this is their number, and else the rows."""
    return size if isinstance(size, Count) and isinstance(size.unit.origin, Longest) and size.factor == 1 else ROW_COUNT


def sparse_reshape(step: Step) -> list[Fact]:
    """If the rows stay on the first axis, so does each entry. Another reshape can move an entry to the next row."""
    old, new, indices = step.vector(1), step.vector(2), _indices(step, 0, 1)
    require(new[:1] == [ROW_COUNT])
    if len(old) == len(new) == 2:  # Feature columns reshape a matrix to the shape that it has.
        return [indices, step.fact(1)]
    shape = [VARIES if size == -1 else size for size in new]
    return [replace(indices, content=by_column([ROW_COUNT, *[POSITIONAL] * (len(new) - 1)])), numbers(shape)]


def fill_empty_rows(step: Step) -> list[Fact]:
    step.require_fixed(but=[0, 1, 2])
    first = _rows_or_places(step.vector(2)[0])
    indices = _indices(step, 0, 2, 1, first)
    require(not indices.size.unit.shared)  # So that the padding of a list is known to be empty.
    entries = Count(1, Unit(("filled", indices.size, first), in_every_row=True, shared=first.unit.shared))
    rest = [OWN if column is OWN else POSITIONAL for column in indices.columns(step.shape(0)[1])[1:]]
    return [Rows(0, entries, content=by_column([first, *rest])), Rows(0, entries), Rows(0, first)]


def cross(step: Step) -> list[Fact]:
    count, dense = step.node.attr["N"].i, len(step.node.attr["dense_types"].list.type)
    step.require_fixed(but=range(3 * count + dense))
    for feature in range(count):
        _indices(step, feature, 2 * count + feature, count + feature)
    require(all(step.fact(3 * count + feature) == ONE_PER_ROW for feature in range(dense)))
    return _sparse_tensor(step.op.outputs[0], ONE_PER_ROW)


def unique(step: Step) -> list[Fact]:
    """The distinct values belong to no row, but a row that looks its own up again gets what it would alone."""
    distinct = Count(1, Unit(step.op.outputs[0], shared=True))
    return [Rows(0, distinct), replace(step.own_rows(0), content=distinct)]


def _segments(step: Step, ids: int, total: int | None, into: Count = ROW_COUNT) -> Rows:
    """Check that an input gives each entry its row, or its place, and that the output has every one of those."""
    rows = entries_of(step, ids)
    require(rows.content == into)
    # If no total is given, the output ends with the last one that has an entry.
    in_each = rows.size.unit.in_every_row and rows.size.unit.shared == into.unit.shared
    require(in_each if total is None else step.vector(total) == [into], COUNTS_ROWS)
    return rows


def segment_reduce(step: Step) -> Fact:
    into = _rows_or_places(step.rows(1).content)
    require(step.own_rows(0).layout == _segments(step, 1, 2 if step.has(2) else None, into).layout)
    return Rows(0, into)


def sparse_segment_reduce(step: Step) -> Fact:
    gathered = index.gather(step, 0) if isinstance(step.fact(0), Rows) else step.own_rows(1)
    require(is_fixed(step.fact(0)) or entries_of(step, 0).content is OWN)
    into = _rows_or_places(step.rows(2).content)
    require(gathered == replace(_segments(step, 2, 3 if step.has(3) else None, into), content=OWN))
    return Rows(0, into)


def to_dense(step: Step) -> Fact:
    step.require_fixed(but=[0, 1, 2])
    shape = step.vector(1)
    require(step.rank(0) == 2, NOT_KNOWN)
    pads = [size is VARIES or isinstance(size, Longest) for size in shape]
    if shape[:1] == [ROW_COUNT] and pads == [False, True]:
        index.scatter_nd(step, ONE_PER_ROW, 0, 2)
        length = shape[1] if isinstance(shape[1], Longest) else Longest(frozenset(step.op.outputs))
        return Grid(1, length, padding=step.vector(3)[0])
    require(not any(pads), SEES_PADDING)
    return index.scatter_nd(step, move.fill(shape, UNKNOWN), 0, 2)


def dense_matmul(step: Step) -> Fact:
    step.require_fixed(but=[0, 1, 2])
    require(not step.node.attr["adjoint_a"].b and _indices(step, 0, 2, 1).content == (ROW_COUNT, OWN))
    return ONE_PER_ROW


def ragged_to_dense(step: Step) -> Fact:
    """Its inputs are the shape, the values, the padding, the number of rows, and each value's row."""
    require(list(step.node.attr["row_partition_types"].list.s) == [b"FIRST_DIM_SIZE", b"VALUE_ROWIDS"], NOT_KNOWN)
    step.require_fixed(but=[0, 1, 3, 4])
    shape = step.vector(0)
    require(len(shape) > 1 and isinstance(shape[1], int) and shape[1] >= 0, SEES_PADDING)
    require(shape[0] in (-1, ROW_COUNT) and all(map(sizes.is_fixed, shape[1:])), COUNTS_ROWS)
    require(step.own_rows(1).layout == _segments(step, 4, 3).layout)
    return ONE_PER_ROW


def partition(step: Step) -> list[Fact]:
    data, choices = entries_of(step, 0), entries_of(step, 1)
    require(data.layout == choices.layout and step.rank(1) == 1)
    parts = range(step.node.attr["num_partitions"].i)
    return [replace(data, size=Count(1, selection((step.op.inputs[1], part), choices))) for part in parts]


def stitch(step: Step) -> Fact:
    """A partitioned table splits the ids, and their positions likewise, and then puts the vectors back in order."""
    count, split = step.arity // 2, step.source(0)
    has_all_parts = split.op.type == "DynamicPartition" and split.op.outputs == step.op.inputs[:count]
    require(has_all_parts and split.source(0).op.type == "Range", NOT_KNOWN)
    require(all(entries_of(step, part).layout == step.own_rows(count + part).layout for part in range(count)))
    return Rows(0, expect(step.rows(0).content, Count))


def is_ones(step: Step) -> bool:
    return step.op.type == "OnesLike" or (step.op.type == "Fill" and step.fact(1) == numbers(1))


def multiply(step: Step) -> Fact:
    """TensorFlow Ranking spreads row numbers over a tensor's shape by multiplying them with ones."""
    result = compute.elementwise(step, sizes.multiply)
    kept = next((step.fact(1 - place) for place in (0, 1) if is_ones(step.source(place))), None)
    return replace(result, content=kept.content) if isinstance(result, Rows) and isinstance(kept, Rows) else result


def transpose(step: Step) -> Fact:
    """A bucketized column makes its indices by stacking their columns, and transposing that."""
    order, stacked, source = step.integers(1), step.fact(0), step.source(0)
    if source.op.type == "Pack" and order == [1, 0] and isinstance(stacked, Rows) and stacked.axis == 1:
        return move.stack(source, range(source.arity), 1)
    return move.transpose(step, order)
