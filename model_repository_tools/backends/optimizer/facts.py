"""Derives what is known about each tensor from its op and its inputs. It holds for every call, and no run is needed.

Each function below covers some ops. It states the output's shape, and whether the op treats the rows alike, so that
repeating its inputs' rows repeats its output's. `infer` then withdraws a claim that the shape does not bear out. An op
without a function, or in a form that its function does not expect, has no facts, and no rule rewrites around it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tritongate_core.tensor import MAX_RANK

from .graph import INPUT, ORIGINAL, PARTITIONED_GATHER, Node, Value, has_effects
from .sizes import Facts, Repeat, Shape, Size, growth, product, quotient, unknown

SAME, TILED, SHIFTED, SIZES = Repeat.SAME, Repeat.TILED, Repeat.SHIFTED, Repeat.SIZES

# These work on each element alone, broadcast their inputs, and accept every value.
ELEMENTWISE = frozenset({
    "Abs", "Add", "AddV2", "AsString", "Bucketize", "Cast", "Ceil", "Elu", "Equal", "Erf", "Exp", "Floor", "Greater",
    "GreaterEqual", "Identity", "IsNan", "LeakyRelu", "Less", "LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot",
    "LogicalOr", "Maximum", "Minimum", "Mul", "Neg", "NotEqual", "OnesLike", "Relu", "Relu6", "Round", "Rsqrt",
    "SelectV2", "Selu", "Sigmoid", "Sign", "Softplus", "Sqrt", "Square", "SquaredDifference", "StopGradient",
    "StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong", "Sub", "Tanh", "ZerosLike",
})  # fmt: skip
# These are the same, but may refuse a value, or inputs of unlike shapes.
_MAY_REFUSE = (
    "AddN", "BiasAdd", "CheckNumerics", "ClipByValue", "Div", "DivNoNan", "FloorDiv", "FloorMod", "Mod", "Pow",
    "RealDiv", "StaticRegexReplace", "StringJoin", "StringLower", "StringStrip", "StringToNumber",
)  # fmt: skip
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "AddV2": np.add,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Mul": np.multiply,
    "Sub": np.subtract,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
}
_INTEGERS = (tf.int32, tf.int64)
_PLAIN_TYPES = (*_INTEGERS, tf.float32, tf.float64, tf.bool, tf.string)
_MAX_CONTENT = 1 << 20

_Function = Callable[..., Facts | list[Facts]]
_functions: dict[str, _Function] = {}


class _UnknownError(Exception):
    """An input's shape or content is needed, and is not known."""


def _covers(*ops: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        _functions.update(dict.fromkeys(ops, function))
        return function

    return register


def infer(node: Node) -> list[Facts]:
    if node.op in (INPUT, ORIGINAL):
        return []
    try:
        derived = _functions[node.op](node, *node.inputs) if node.op in _functions else []
    except (_UnknownError, ValueError, IndexError):  # The last two mean that the op is bound to fail.
        derived = []
    found = [*(derived if isinstance(derived, list) else [derived]), *[Facts()] * len(node.outputs)]
    return [_checked(node, facts) for facts in found[: len(node.outputs)]]


def is_understood(node: Node) -> bool:
    """Whether it is known what repeating the rows does to the node. One without outputs, such as an Assert, counts."""
    return all(value.facts.repeat for value in node.outputs) if node.outputs else _is_unaffected(node)


def _is_unaffected(node: Node) -> bool:
    is_plain = not has_effects(node.op) and not node.op.endswith(("Switch", "SwitchN", "Merge"))
    return is_plain and all(one.facts.repeat is SAME for one in node.inputs) and all(map(is_understood, node.after))


def _checked(node: Node, facts: Facts) -> Facts:
    repeat = facts.repeat
    if not all(map(is_understood, node.sources)):
        repeat = None
    elif _is_unaffected(node):
        repeat = SAME
    elif facts.content is not None:
        repeat = SIZES if any(map(growth, facts.content.flat)) else SAME
    elif repeat in (TILED, SHIFTED):
        shape = facts.shape or (0,)
        repeat = repeat if growth(shape[0]) == 1 and not any(map(growth, shape[1:])) else None
    # A constant that waits for another node may be in a branch, and so have no value at all.
    return dataclasses.replace(facts, repeat=repeat, content=None if node.after else facts.content)


def _shape(value: Value) -> Shape:
    if value.shape is None:
        raise _UnknownError
    return value.shape


def _content(value: Value) -> NDArray[Any]:
    if value.facts.content is None:
        raise _UnknownError
    return value.facts.content


def _sizes(value: Value) -> Shape:
    return tuple(_content(value).ravel().tolist())


def _integers(value: Value) -> list[int]:
    if _content(value).dtype.kind != "i":
        raise _UnknownError
    return list(_content(value).ravel().tolist())


def _axis(value: Value, rank: int) -> int:
    (axis,) = _integers(value)
    return range(rank)[axis]


def _holding(sizes: Any) -> Facts:
    content = np.asarray(sizes, object)
    is_known = all(isinstance(size, int) for size in content.flat)
    return Facts(content.shape, content=content.astype(np.int64) if is_known else content)


def _hold_sizes(*values: Value) -> bool:
    return all(value.dtype in _INTEGERS and value.facts.content is not None for value in values)


def _tiled(*values: Value, given: bool = True, same: Sequence[Value] = ()) -> Repeat | None:
    """TILED, if these values are, and those in `same` do not change."""
    holds = all(value.facts.repeat is TILED for value in values) and all(one.facts.repeat is SAME for one in same)
    return TILED if given and holds else None


@_covers("Const")
def _constant(node: Node) -> Facts:
    tensor = node.attrs["value"].parse().tensor
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    is_plain = tensor.dtype in _PLAIN_TYPES and math.prod(shape) <= _MAX_CONTENT
    return Facts(shape, content=tf.make_ndarray(tensor) if is_plain else None)


@_covers("ReadVariableOp")
def _variable(node: Node, handle: Value) -> Facts:
    """A handle has the shape of its variable."""
    return Facts(handle.shape)


@_covers(*ELEMENTWISE, *_MAY_REFUSE)
def _elementwise(node: Node, *inputs: Value) -> Facts:
    if node.op == "Identity":
        return inputs[0].facts
    if node.attrs.get("data_format", b"NHWC") != b"NHWC" or not node.attrs.get("incompatible_shape_error", True):
        raise _UnknownError
    shapes = [_shape(value) for value in inputs]
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    shape = tuple(_broadcast(set(sizes)) for sizes in axes)[::-1]
    varying = [value for value in inputs if value.facts.repeat is not SAME]
    return Facts(shape, _tiled(*varying, given=all(len(_shape(v)) == len(shape) for v in varying)), _computed(node))


def _broadcast(sizes: set[Size]) -> Size:
    sizes = sizes - {1} or {1}
    known = {size for size in sizes if isinstance(size, int)} or sizes
    return known.pop() if len(known) == 1 else unknown()


def _computed(node: Node) -> NDArray[Any] | None:
    """The content of an elementwise op, for the constants of a column and the arithmetic of a batch norm."""
    contents = [value.facts.content for value in node.inputs if value.facts.content is not None]
    (output,) = node.outputs
    if len(contents) < len(node.inputs) or output.dtype not in _PLAIN_TYPES:
        return None
    is_cast = node.op == "Cast" and node.inputs[0].dtype in _INTEGERS and not node.attrs["Truncate"]
    if any(content.dtype == object for content in contents):
        return contents[0] if is_cast and output.dtype in _INTEGERS else None
    may_fail = node.op.startswith("Floor") and not (contents[-1] > 0).all()
    if not is_cast and (node.op not in _ARITHMETIC or may_fail):
        return None
    with np.errstate(all="ignore"):
        result = contents[0] if is_cast else _ARITHMETIC[node.op](*contents)
        return np.asarray(result).astype(tf.as_dtype(output.dtype).as_numpy_dtype)


@_covers("Select")
def _select(node: Node, condition: Value, chosen: Value, other: Value) -> Facts:
    return Facts(_shape(chosen), _tiled(condition, chosen, other))


@_covers("LookupTableFindV2")
def _table_lookup(node: Node, table: Value, keys: Value, default: Value) -> Facts:
    """Only a table of scalars takes a scalar default."""
    return Facts(keys.shape, _tiled(keys, same=[table, default])) if _shape(default) == () else Facts()


@_covers("LookupTableSizeV2")
def _table_size(node: Node, table: Value) -> Facts:
    return Facts(())


@_covers("Softmax", "LogSoftmax")
def _along_last_axis(node: Node, value: Value) -> Facts:
    return Facts(value.shape, _tiled(value, given=len(_shape(value)) > 1))


@_covers("Shape", "Size", "Rank")
def _measure(node: Node, value: Value) -> Facts:
    shape = _shape(value)
    return _holding({"Shape": shape, "Size": product(shape), "Rank": len(shape)}[node.op])


@_covers("Fill")
def _fill(node: Node, sizes: Value, value: Value) -> Facts:
    if _hold_sizes(sizes, value) and _content(sizes).tolist() == [1]:
        return _holding(_sizes(value))
    return Facts(_sizes(sizes), _tiled(same=[value]))


@_covers("Range")
def _range(node: Node, start: Value, limit: Value, step: Value) -> Facts:
    if not _hold_sizes(start, limit, step) or (*_sizes(start), *_sizes(step)) != (0, 1):
        return Facts((unknown(),))
    (count,) = _sizes(limit)
    if isinstance(count, int) and 0 < count <= MAX_RANK:
        return _holding(list(range(count)))
    return Facts((count,), SHIFTED, bounds=(count,))


@_covers("Pack")
def _stack(node: Node, *values: Value) -> Facts:
    shape = _shape(values[0])
    axis = range(len(shape) + 1)[node.attrs["axis"]]
    if _hold_sizes(*values):
        return _holding(np.stack([_content(value).astype(object) for value in values], axis))
    return Facts((*shape[:axis], len(values), *shape[axis:]), _tiled(*values))


@_covers("ConcatV2")
def _concatenate(node: Node, *inputs: Value) -> Facts:
    values, shape = inputs[:-1], _shape(inputs[0])
    axis = _axis(inputs[-1], len(shape))
    if _hold_sizes(*values):
        return _holding(np.concatenate([_content(value).astype(object) for value in values], axis))
    parts = [_shape(value)[axis] for value in values]
    known = [size for size in parts if isinstance(size, int)]
    size = sum(known) if len(known) == len(parts) else unknown()
    return Facts((*shape[:axis], size, *shape[axis + 1 :]), _tiled(*values))


@_covers("ExpandDims")
def _expand(node: Node, value: Value, place: Value) -> Facts:
    shape = _shape(value)
    axis = _axis(place, len(shape) + 1)
    if _hold_sizes(value):
        return _holding(np.expand_dims(_content(value), axis))
    return Facts((*shape[:axis], 1, *shape[axis:]), _tiled(value))


@_covers("Squeeze")
def _squeeze(node: Node, value: Value) -> Facts:
    """Without a list of axes, it would also squeeze the rows of a call that has one."""
    shape = _shape(value)
    axes = {range(len(shape))[axis] for axis in node.attrs["squeeze_dims"].parse().list.i}
    return Facts(tuple(size for axis, size in enumerate(shape) if axis not in axes), _tiled(value)) if axes else Facts()


def _resolved(wanted: Shape, total: Size) -> tuple[Shape, bool]:
    """The sizes with their -1 worked out, and whether that is exact. TensorFlow skips sizes of 0 when it does so."""
    missing = quotient(total, product(size for size in wanted if size != -1)) if -1 in wanted else 0
    return tuple((unknown() if missing is None else missing) if s == -1 else s for s in wanted), missing is not None


@_covers("Reshape")
def _reshape(node: Node, value: Value, sizes: Value) -> Facts:
    shape, is_exact = _resolved(_sizes(sizes), product(_shape(value)))
    if value.facts.bounds and len(value.facts.bounds) == 1 and len(shape) == 1:
        return dataclasses.replace(value.facts, shape=shape)
    return Facts(shape, _tiled(value, given=is_exact))


@_covers("Transpose")
def _transpose(node: Node, value: Value, order: Value) -> Facts:
    return Facts(tuple(_shape(value)[axis] for axis in _integers(order)), _tiled(value))


@_covers("Tile")
def _tile(node: Node, value: Value, times: Value) -> Facts:
    shape = tuple(map(product, zip(_shape(value), _sizes(times), strict=True)))
    return Facts(shape, TILED if value.facts.repeat is SAME else _tiled(value, given=_sizes(times)[:1] == (1,)))


@_covers("Slice")
def _slice(node: Node, value: Value, begin: Value, size: Value) -> Facts:
    (start,), (count,), (length,) = _integers(begin), _integers(size), _content(value).shape
    end = length if count == -1 else start + count
    return _holding(_content(value)[start:end]) if _hold_sizes(value) and 0 <= start <= end <= length else Facts()


@_covers("StridedSlice")
def _strided_slice(node: Node, value: Value, *ranges: Value) -> Facts:
    index = _python_index(node, len(_shape(value)), *map(_integers, ranges))
    if _hold_sizes(value):
        return _holding(_content(value).astype(object)[index])
    if (bounds := value.facts.bounds) and index[0] == slice(None) and index[1:] in [(n,) for n in range(len(bounds))]:
        is_shifted = value.facts.repeat is SHIFTED  # Only the first column of indices points at a row.
        if index[1]:
            return Facts(_shape(value)[:1], TILED if is_shifted else None)
        return Facts(_shape(value)[:1], SHIFTED if is_shifted else None, bounds=bounds[:1])
    shape: list[Size] = []
    sizes = iter(_shape(value))
    for part in index:
        size = 1 if part is None else next(sizes)
        if part is None or part == slice(None):
            shape.append(size)
        elif isinstance(part, slice):
            shape.append(len(range(size)[part]) if isinstance(size, int) else unknown())
    return Facts(tuple(shape), _tiled(value))


def _python_index(node: Node, rank: int, begin: list[int], end: list[int], strides: list[int]) -> tuple[Any, ...]:
    """As NumPy would write it, with one entry for each axis, and None for each new one."""
    index: list[Any] = []
    for place, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        is_set = {key.removesuffix("_mask"): mask >> place & 1 for key, mask in node.attrs.items() if "_mask" in key}
        if is_set["ellipsis"] or is_set["new_axis"]:
            index.append(... if is_set["ellipsis"] else None)
        elif step != 1:
            raise _UnknownError
        else:
            whole = slice(None if is_set["begin"] else start, None if is_set["end"] else stop)
            index.append(start if is_set["shrink_axis"] else whole)
    at = index.index(...) if ... in index else len(index)
    rest = rank - sum(part is not None and part is not ... for part in index)
    if rest < 0 or index.count(...) > 1:
        raise _UnknownError
    return (*index[:at], *[slice(None)] * rest, *index[at + 1 :])


@_covers("Sum", "Mean", "Prod", "Max", "Min", "All", "Any")
def _reduce(node: Node, value: Value, listed: Value) -> Facts:
    shape, keeps = _shape(value), node.attrs["keep_dims"]
    axes = {range(len(shape))[axis] for axis in _integers(listed)}
    if node.op == "Prod" and _hold_sizes(value) and len(shape) == len(axes) == 1 and not keeps:
        return _holding(product(_sizes(value)))
    left = tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keeps or axis not in axes)
    ignores_repeats = 0 in axes and node.op in ("Max", "Min", "All", "Any") and value.facts.repeat is TILED
    return Facts(left, SAME if ignores_repeats else _tiled(value))


@_covers("MatMul")
def _matrix_product(node: Node, left: Value, right: Value) -> Facts:
    shape = _shape(left)[int(node.attrs["transpose_a"])], _shape(right)[not node.attrs["transpose_b"]]
    return Facts(shape, _tiled(left, same=[right]))


@_covers("BatchMatMul", "BatchMatMulV2")
def _matrix_products(node: Node, left: Value, right: Value) -> Facts:
    (*batch, height, width), (*others, depth, length) = _shape(left), _shape(right)
    if batch != others:
        raise _UnknownError
    shape = (*batch, width if node.attrs["adj_x"] else height, depth if node.attrs["adj_y"] else length)
    return Facts(shape, _tiled(left, right, given=bool(batch)))


@_covers("GatherV2", "ResourceGather")
def _gather(node: Node, table: Value, ids: Value, axis: Value | None = None) -> Facts:
    if node.attrs["batch_dims"] or (axis and _integers(axis) != [0]):
        raise _UnknownError
    if _hold_sizes(table, ids) and min(_integers(ids), default=0) >= 0:
        return _holding(_content(table).astype(object)[_content(ids)])
    shape = (*_shape(ids), *_shape(table)[1:])
    if ids.facts.bounds == _shape(table)[:1] and len(_shape(ids)) == 1:  # It keeps some entries, in their order.
        is_known = ids.facts.repeat is SHIFTED and table.facts.repeat in (TILED, SHIFTED)
        return Facts(shape, table.facts.repeat if is_known else None, bounds=table.facts.bounds)
    return Facts(shape, _tiled(ids, same=[table]))


@_covers(PARTITIONED_GATHER)
def _partitioned_gather(node: Node, ids: Value, *parts: Value) -> Facts:
    return Facts((*_shape(ids), *_shape(parts[0])[1:]), _tiled(ids, same=parts))


@_covers("GatherNd")
def _gather_entries(node: Node, dense: Value, indices: Value) -> Facts:
    if indices.facts.bounds != _shape(dense) or len(_shape(indices)) != 2:
        raise _UnknownError
    return Facts(_shape(indices)[:1], _tiled(dense, given=indices.facts.repeat is SHIFTED))


def _sparse(count: Size, bounds: Shape, repeat: Repeat | None) -> list[Facts]:
    """The indices, values and dense shape of a sparse tensor. `repeat` is that of the values."""
    is_tiled = repeat and growth(bounds[0]) == 1 and not any(map(growth, bounds[1:]))
    indices = Facts((count, len(bounds)), SHIFTED if is_tiled else None, bounds=bounds)
    return [indices, Facts((count,), repeat), _holding(bounds)]


@_covers("Where")
def _where(node: Node, mask: Value) -> Facts:
    shape = _shape(mask)
    count = product(shape) if is_all_true(mask) else unknown(shape[0])
    return _sparse(count, shape, _tiled(mask))[0]


def is_all_true(mask: Value) -> bool:
    filling = mask.node.inputs[1].facts.content if mask.node.op == "Fill" else None
    return filling is not None and filling.dtype == bool and bool(filling.all())


@_covers("Unique")
def _distinct(node: Node, values: Value) -> list[Facts]:
    return [Facts((unknown(),)), Facts(values.shape)]


@_covers("StringSplit", "StringSplitV2")
def _split(node: Node, text: Value, delimiter: Value) -> list[Facts]:
    (rows,) = _shape(text)
    return _sparse(unknown(rows), (rows, unknown()), _tiled(text, same=[delimiter]))


@_covers("SparseCross")
def _cross(node: Node, *inputs: Value) -> list[Facts]:
    """Its inputs are all the sparse indices, all their values, all their shapes, and then the dense tensors."""
    count = node.attrs["N"]
    indices, values, shapes = inputs[:count], inputs[count : 2 * count], inputs[2 * count : 3 * count]
    dense = inputs[3 * count :]
    rows = _sizes(shapes[0])[0] if count else _shape(dense[0])[0]
    are_known = all(_is_shifted(one, _sizes(shape)) for one, shape in zip(indices, shapes, strict=True))
    return _sparse(unknown(rows), (rows, unknown()), _tiled(*values, *dense, given=are_known))


@_covers("ParseExample", "ParseExampleV2")
def _parse_examples(node: Node, examples: Value, *settings: Value) -> list[Facts]:
    """Its outputs are all the sparse indices, all their values, all their shapes, and then the dense tensors.

    The first setting may name each example, which fixes their number.
    """
    (rows,), repeat = _shape(examples), _tiled(examples, same=settings, given=settings[0].shape == (0,))
    sparse = [_sparse(unknown(rows), (rows, unknown()), repeat) for _ in node.attrs["sparse_types"].parse().list.type]
    declared = [[dim.size for dim in shape.dim] for shape in node.attrs["dense_shapes"].parse().list.shape]
    dense = [Facts((rows, *(size if size >= 0 else unknown() for size in shape)), repeat) for shape in declared]
    return [*itertools.chain(*zip(*sparse, strict=True)), *dense]


def _is_shifted(indices: Value, bounds: Shape) -> bool:
    return indices.facts.repeat is SHIFTED and indices.facts.bounds == bounds


@_covers("SparseReshape")
def _sparse_reshape(node: Node, indices: Value, old: Value, new: Value) -> list[Facts]:
    (count, _), (rank,) = _shape(indices), _shape(new)
    if not _hold_sizes(old, new) or indices.facts.bounds != _sizes(old):
        return [Facts((count, rank)), Facts((rank,))]
    bounds, is_exact = _resolved(_sizes(new), product(_sizes(old)))
    return _sparse(count, bounds, TILED if is_exact and indices.facts.repeat is SHIFTED else None)[::2]


@_covers("SparseToDense")
def _to_dense(node: Node, indices: Value, sizes: Value, values: Value, default: Value) -> Facts:
    return Facts(_sizes(sizes), _tiled(values, given=_is_shifted(indices, _sizes(sizes)), same=[default]))


@_covers("UnsortedSegmentMax")
def _reduce_segments(node: Node, data: Value, segments: Value, count: Value) -> Facts:
    shape = (*_sizes(count), *_shape(data)[len(_shape(segments)) :])
    return Facts(shape, _tiled(data, given=_is_shifted(segments, _sizes(count))))


@_covers(*(f"SparseSegment{name}WithNumSegments" for name in ("Sum", "Mean", "SqrtN")))
def _gather_and_reduce(node: Node, data: Value, ids: Value, segments: Value, count: Value) -> Facts:
    rows = _sizes(count) if _hold_sizes(count) else (unknown(),)
    repeat = _tiled(data) if _is_shifted(ids, _shape(data)[:1]) else _tiled(ids, same=[data])
    return Facts((*rows, *_shape(data)[1:]), repeat if _is_shifted(segments, rows) else None)
