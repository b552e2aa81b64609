"""Rules for the TensorFlow ops that keep indexes in their rows only because of the op that comes before them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from model_repository_tools.row_check import compute, move, sizes
from model_repository_tools.row_check.facts import Fact, Op, Rows, Step, expect, is_constant, require
from model_repository_tools.row_check.index import entries_of
from model_repository_tools.row_check.sizes import Count


def with_idioms(ops: Sequence[Op]) -> list[Op]:
    producers = {tensor: op for op in ops for tensor in op.outputs}
    return [_recognise(op, producers) for op in ops]


def _recognise(op: Op, producers: Mapping[str, Op]) -> Op:
    sources = [producers[tensor] for tensor in op.inputs if tensor]
    if op.type == "Mul":
        for place, source in enumerate(sources):
            if source.type == "OnesLike" or (source.type == "Fill" and is_constant(producers[source.inputs[1]], 1)):
                return op._replace(rule=partial(_times_ones, index=1 - place))
    if op.type == "Transpose" and sources[0].type == "Pack":
        return op._replace(inputs=op.inputs + sources[0].inputs, rule=_transposed_stack)
    if op.type.endswith("DynamicStitch") and (split := sources[0]).type == "DynamicPartition":
        all_parts = split.outputs == op.inputs[: len(op.inputs) // 2]
        return op._replace(rule=_stitch) if all_parts and producers[split.inputs[0]].type == "Range" else op
    return op


def _times_ones(step: Step, index: int) -> Fact:
    """TensorFlow Ranking spreads row numbers over a tensor's shape in this way."""
    result, source = compute.elementwise(step, sizes.multiply), step.fact(index)
    return replace(result, content=source.content) if isinstance(result, Rows) and isinstance(source, Rows) else result


def _transposed_stack(step: Step) -> Fact:
    """A bucketized column makes its indices in this way. The stacked tensors follow the op's own two inputs."""
    order, stacked = step.integers(1), step.fact(0)
    if order == [1, 0] and isinstance(stacked, Rows) and stacked.axis == 1:
        return move.stack(step, range(2, step.arity), 1)
    return move.transpose(replace(step, op=step.op._replace(inputs=step.op.inputs[:2])), order)


def _stitch(step: Step) -> Fact:
    """A partitioned table splits the ids, and their positions likewise, and then puts the vectors back in order."""
    count = step.arity // 2
    require(all(entries_of(step, part).layout == step.own_rows(count + part).layout for part in range(count)))
    return Rows(0, expect(step.rows(0).content, Count))
