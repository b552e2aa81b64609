"""Looks in a graph for anything that couples rows.

A probe can miss a coupling that only rare values trigger, such as clipping by the largest value in the call.
The graph shows it whatever the values. So the graph is run at two row counts and every shape is recorded. Then:

- Each tensor between the inputs' values and the outputs must have exactly one axis that grew with the rows.
  None means that rows were reduced or selected, and two that they were paired.
- No op may work along that axis, as a softmax over rows would. An op that we have no rule for is a doubt.
- The number of rows may size tensors, but must not reach an output's values.
"""

from collections.abc import Iterator, Sequence

from model_repository_tools.formats.trace import Op, OpKind, Trace, places

TRACED_ROWS = (3, 5)
_IGNORE_VALUES = (OpKind.MEASURES, OpKind.MIMICS)


def find_coupling(few: Trace, many: Trace) -> str | None:
    """Given runs at TRACED_ROWS, say what might couple rows, or return None."""
    # TensorFlow lists ops in no fixed order, and a build must give the same reason every time.
    if finding := min(_mixing_ops(few, many), default=None):
        return f"the graph's {finding[1]} {finding[2]}"
    if _row_count_tensors(few, many).intersection(few.results):
        return "the graph's answers may depend on the number or the order of the rows"
    return None


def _row_axes(few: Trace, many: Trace, tensor: str) -> list[int] | None:
    """The axes that grew with the rows: None if the tensor was never computed, and [] if it grew in another way."""
    before, after = few.shapes.get(tensor), many.shapes.get(tensor)
    if before is None or after is None:
        return None if before is after else []
    if len(before) != len(after):
        return []
    grown = [axis for axis in range(len(before)) if before[axis] != after[axis]]
    return grown if all(before[axis] * TRACED_ROWS[1] == after[axis] * TRACED_ROWS[0] for axis in grown) else []


def _mixing_ops(few: Trace, many: Trace) -> Iterator[tuple[int, str, str]]:
    """Yield (priority, op type, problem). The most informative finding has the lowest priority number."""
    dependent = few.downstream(few.inputs.values(), lambda op: () if op.rule.kind in _IGNORE_VALUES else op.inputs)
    suspects = few.needed() & dependent
    for op in few.ops:
        outputs = suspects.intersection(op.outputs)
        if not outputs or op.rule.kind is OpKind.CARRIER or outputs.issubset(few.inputs.values()):
            continue
        if op.rule.kind is OpKind.UNKNOWN:
            yield 2, op.type, "is an op whose effect on rows is not known"
        elif any((axes := _row_axes(few, many, tensor)) is not None and len(axes) != 1 for tensor in outputs):
            had_them = any(_row_axes(few, many, tensor) for tensor in suspects.intersection(op.inputs))
            yield 0 if had_them else 3, op.type, "combines or selects rows"
        elif op.inputs and op.inputs[0] in dependent:
            mixed = places(op.rule.axes, len(few.shapes.get(op.inputs[0], ())))
            if any(axis in mixed for axis in _row_axes(few, many, op.inputs[0]) or ()):
                yield 1, op.type, "works across rows"


def _row_count_tensors(few: Trace, many: Trace) -> set[str]:
    """The tensors whose values may depend on how many rows there are."""
    # For each measurement that includes the rows: which of its sizes vary.
    varying: dict[str, Sequence[bool]] = {}
    for op in few.ops:
        if op.rule.kind is OpKind.MEASURES:
            before, after = (trace.shapes.get(op.inputs[0], ()) for trace in (few, many))
            differs = [before[axis : axis + 1] != after[axis : axis + 1] for axis in places(op.rule.axes, len(before))]
            varying |= dict.fromkeys(op.outputs if any(differs) else (), differs)
    for op in few.ops:
        if op.type == "Cast" and op.inputs[0] in varying:
            varying |= dict.fromkeys(op.outputs, varying[op.inputs[0]])

    def reads(op: Op) -> Sequence[str]:
        if op.rule.kind in _IGNORE_VALUES:
            return ()
        if op.rule.picks is not None and (sizes := varying.get(op.inputs[0])):
            picked = places(op.rule.picks, len(sizes))
            return op.inputs if any(varies and place in picked for place, varies in enumerate(sizes)) else ()
        sizing = places(op.rule.sizing, len(op.inputs))
        return [tensor for place, tensor in enumerate(op.inputs) if place not in sizing]

    return few.downstream(varying, reads)
