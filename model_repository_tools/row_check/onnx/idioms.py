"""The rule for PyTorch's `x[rows, columns]`, which it exports as a Gather at `columns + rows * width` in a flat x.

Hugging Face's transformers read their attention mask in this way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from model_repository_tools.row_check import compute, sizes
from model_repository_tools.row_check.facts import Fact, Numbers, Op, Rows, Step, is_constant
from model_repository_tools.row_check.sizes import ROW_COUNT, Count


def with_flat_indexes(ops: Sequence[Op]) -> list[Op]:
    producers = {tensor: op for op in ops for tensor in op.outputs}
    return [_recognise(op, producers) if op.type == "Add" else op for op in ops]


def _recognise(add: Op, producers: Mapping[str, Op]) -> Op:
    columns, product = (producers.get(tensor) for tensor in add.inputs)
    while columns and _keeps_values(columns, producers):
        columns = producers.get(columns.inputs[0])
    if not (columns and columns.type == "Range" and product and product.type == "Mul"):
        return add
    return add._replace(inputs=(*add.inputs, *product.inputs, *columns.inputs, *columns.outputs), rule=_flat_index)


def _keeps_values(op: Op, producers: Mapping[str, Op]) -> bool:
    if op.type == "Add":
        return op.inputs[1] in producers and is_constant(producers[op.inputs[1]], 0)
    return op.type in ("Identity", "Reshape", "Unsqueeze")


def _flat_index(step: Step) -> Fact:
    """After its own two inputs, the op has the two factors, the range's start, limit and step, and the range."""
    result = compute.elementwise(replace(step, op=step.op._replace(inputs=step.op.inputs[:2])), sizes.add)
    rows, width = step.fact(2), step.fact(3)
    if not (isinstance(result, Rows) and isinstance(rows, Rows) and rows.content == ROW_COUNT):
        return result
    if not (isinstance(width, Numbers) and len(width.flat) == 1 and width.fixed):
        return result
    flat = sizes.multiply(ROW_COUNT, width.flat[0])
    counts_up = step.vector(4) == [0] and sizes.is_fixed(step.vector(5)[0]) and step.vector(6) == [1]
    if isinstance(flat, Count) and counts_up and step.shape(7)[0] <= flat.factor:
        return replace(result, content=flat)
    return result
