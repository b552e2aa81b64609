"""Shows from a graph that a row's answer does not depend on the other rows of its call, or says why it cannot.

Theory of operation

A probe misses a coupling that only rare values set off. So this check does not look for couplings: it follows the rows
from the inputs to the outputs, and keeps one fact about each tensor (facts.py). The main ones are:

- FIXED: it depends on neither the rows' values nor their number. Weights are fixed, and so is a text's length,
  because only requests of one length are merged.
- Rows: one axis runs over the rows, and each row's part of the tensor is what that row would get alone. The axis may be
  merged with others, or list the entries of a sparse tensor. The values may be indexes that stay within their own row.
- Numbers: a shape, followed element by element, so that the number of rows can size a tensor but not enter its values.
- Grid: rows whose lists are padded to the longest in the call (savedmodel/histories.py).
- Doubt: nothing is known.

Each op's rule derives the facts about its outputs from those about its inputs. An op with no rule, or whose rule does
not apply, gives a doubt, and so does every op that reads one. The exception is an op that reads only fixed tensors and
no state: whatever it does, the result is fixed. A loop is followed until its facts stop changing. Rows are independent
if each output has the same fact as the inputs.

The rules take ranks, and the sizes of the other axes, from a traced run. That is safe, because no rule lets these
depend on the rows. A second run, with more rows, guards against a mistake in a rule: each shape has to grow as its
fact says. The result holds for all values and row counts, at the lengths that were traced.

An imported batching setting may settle a doubt about an unknown op, but never a coupling. So that such an op cannot
hide a coupling behind it, the rows are then followed once more, presuming that the op keeps them apart. A graph
that takes only one number of rows is searched for a coupling with the same presumption.
"""

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from model_repository_tools.row_check.facts import (
    ACROSS_ROWS,
    COUNTS_ROWS,
    DEAD,
    FIXED,
    NOT_KNOWN,
    NOT_TRACED,
    ONE_PER_ROW,
    OWN,
    SEES_PADDING,
    Doubt,
    Fact,
    Grid,
    Mark,
    Numbers,
    OneRow,
    Op,
    Rows,
    Step,
    UnprovenError,
    is_fixed,
    worst_doubt,
)
from model_repository_tools.row_check.sizes import ROW, ROW_COUNT
from model_repository_tools.row_check.trace import Trace

TRACED_ROWS = (3, 5)


def find_doubt(few: Trace, many: Trace) -> Doubt | None:
    """Given runs at TRACED_ROWS, say what might couple rows, or return None if they are proven independent."""
    doubt = _doubt_about_results(few, follow_rows(few, many))
    if doubt and not doubt.is_coupling:
        behind = _doubt_about_results(few, follow_rows(few, many, trust_unknown_ops=True))
        return behind if behind and behind.is_coupling else doubt
    return doubt


def _doubt_about_results(trace: Trace, facts: Mapping[str, Fact]) -> Doubt | None:
    # TensorFlow lists results in no fixed order, and a build must give the same reason every time.
    return worst_doubt(sorted(filter(None, (_doubt_about(facts[result]) for result in trace.results)), key=str))


def _doubt_about(fact: Fact) -> Doubt | None:
    if isinstance(fact, Doubt):
        return fact
    if isinstance(fact, Grid):
        return Doubt("output", SEES_PADDING)
    if isinstance(fact, Numbers) or (isinstance(fact, Rows) and fact.content is not OWN):
        return Doubt("answers", COUNTS_ROWS)
    return None if fact == ONE_PER_ROW else Doubt("output", "does not have one entry for each row, in their order")


def follow_rows(few: Trace, many: Trace, *, trust_unknown_ops: bool = False) -> dict[str, Fact]:
    """The fact about each tensor that the results need. With `trust_unknown_ops`, the facts are no proof."""

    def derive_and_check(step: Step) -> list[Fact]:
        outputs = _derive(step)
        if trust_unknown_ops and (doubt := worst_doubt(outputs[:1])) and not doubt.is_coupling:
            varying = [fact for fact in step.given if not is_fixed(fact)]
            if step.op.stateful and not varying:  # No row has a say in it, as in the handle of a custom table.
                outputs = step.for_all_outputs(FIXED)
            elif all(isinstance(fact, Rows) and fact.size.unit == ROW and fact.content is OWN for fact in varying):
                outputs = _presumed(step, dict(zip(TRACED_ROWS, (few, many), strict=True)))
        return [
            fact if _grows_as_stated(fact, tensor, few, many) else Doubt(step.op.type, ACROSS_ROWS)
            for tensor, fact in zip(step.op.outputs, outputs, strict=False)
        ]

    return _propagate(few, derive_and_check)


def find_coupling(trace: Trace, rows: int) -> Doubt | None:
    """Look for a coupling in a graph that takes only this number of rows. Finding none proves nothing.

    Such a graph has that number in its constants, as in a reshape to [4, -1], and the rules reject these. So an op is
    presumed to keep rows apart unless its rule sees it work across them, with no constant that repeats their number.
    """

    def derive_or_presume(step: Step) -> list[Fact]:
        doubt = worst_doubt((outputs := _derive(step))[:1])
        if not doubt or worst_doubt(step.given) or (doubt.problem == ACROSS_ROWS and not _repeats(step, rows)):
            return outputs
        if step.op.feedback:  # A loop might never settle on a presumed fact.
            return step.for_all_outputs(Doubt(step.op.type, NOT_TRACED))
        return _presumed(step, {rows: trace})

    facts = _propagate(trace, derive_or_presume)
    doubts = (fact for result in trace.results if isinstance(fact := facts[result], Doubt))
    return min((doubt for doubt in doubts if doubt.problem == ACROSS_ROWS), key=str, default=None)


def _repeats(step: Step, rows: int) -> bool:
    """Whether a constant input has an axis as long as the rows, or holds a multiple of their number."""
    for tensor, fact in zip(step.op.inputs, step.given, strict=True):
        values = fact.flat if isinstance(fact, Numbers) else ()
        is_multiple = any(isinstance(value, int) and value > 0 and value % rows == 0 for value in values)
        if is_fixed(fact) and (is_multiple or rows in (step.shapes.get(tensor) or ())):
            return True
    return False


def _propagate(trace: Trace, facts_of: Callable[[Step], list[Fact]]) -> dict[str, Fact]:
    """Apply `facts_of` to each op that the results need, until no fact changes."""
    needed, fed = trace.needed(), set(trace.inputs.values())
    ops = _in_order([op for op in trace.ops if needed.intersection(op.outputs) and fed.isdisjoint(op.outputs)])
    facts: dict[str, Fact] = dict.fromkeys(needed.difference(*(op.outputs for op in ops)), FIXED)
    facts |= dict.fromkeys(fed, ONE_PER_ROW)
    producers = {tensor: op for op in trace.ops for tensor in op.outputs}
    readers: dict[str, list[int]] = defaultdict(list)
    for place, op in enumerate(ops):
        for tensor in filter(None, (*op.inputs, *op.conditions, *op.after, op.feedback)):
            readers[tensor].append(place)
    # Always take the earliest op that is pending, so that a loop settles before what follows it is looked at.
    pending, queued = list(range(len(ops))), set(range(len(ops)))
    while pending:
        queued.remove(place := heapq.heappop(pending))
        op = ops[place]
        for tensor, fact in zip(op.outputs, facts_of(Step(op, facts, trace.shapes, producers)), strict=False):
            # Only a loop's variable ends a round, since an idiom may read past an op whose own fact has not changed.
            if tensor and not (op.feedback and (facts.get(tensor) == fact or isinstance(facts.get(tensor), Doubt))):
                facts[tensor] = fact
                for reader in set(readers[tensor]) - queued:
                    queued.add(reader)
                    heapq.heappush(pending, reader)
    return facts


def _in_order(ops: Sequence[Op]) -> list[Op]:
    producers = {tensor: place for place, op in enumerate(ops) for tensor in op.outputs if tensor}
    earlier = {
        place: [producers[tensor] for tensor in (*op.inputs, *op.conditions, *op.after) if tensor in producers]
        for place, op in enumerate(ops)
    }
    return [ops[place] for place in graphlib.TopologicalSorter(earlier).static_order()]


def _derive(step: Step) -> list[Fact]:
    """The facts about all of an op's outputs."""
    op = step.op
    conditions = [fact for name in op.conditions if isinstance(fact := step.facts[name], Mark | Doubt | OneRow)]
    given = [*(step.facts[tensor] for tensor in op.inputs if tensor), *conditions]
    if DEAD in given and (not op.joins_branches or set(given) == {DEAD}):
        return step.for_all_outputs(DEAD)
    if doubt := worst_doubt(given):
        return step.for_all_outputs(doubt)
    if op.stateful:
        return step.for_all_outputs(Doubt(op.type, NOT_KNOWN))
    varying = [fact for fact in given if not is_fixed(fact) and fact is not DEAD]
    # Within one turn of a loop over the rows, any op may work on that row.
    if varying and isinstance(varying[0], OneRow) and len(set(varying)) == 1 and not op.feedback:
        return step.for_all_outputs(varying[0])
    problem = NOT_KNOWN
    facts: list[Fact] = []
    if any(isinstance(fact, OneRow) for fact in conditions):
        problem = ACROSS_ROWS
    elif op.rule:
        try:
            derived = op.rule(step)
            facts = derived if isinstance(derived, list) else [derived]
        except UnprovenError as error:
            problem = str(error)
        except (ValueError, IndexError):  # The op was not run, or has a form that its rule does not expect.
            problem = NOT_TRACED
    return [*facts, *step.for_all_outputs(Doubt(op.type, problem) if varying or op.feedback else FIXED)]


def _presumed(step: Step, traces: Mapping[int, Trace]) -> list[Fact]:
    """The facts about an op's outputs if it keeps rows apart. `traces` are by their number of rows.

    The rows are on the axis that has their number in each trace. If several have it, they stay where they were.
    """
    input_axis = next((fact.axis for fact in step.given if isinstance(fact, Rows)), 0)
    presumed: list[Fact] = []
    for tensor in step.op.outputs:
        sizes = list(zip(*(trace.shapes.get(tensor) or () for trace in traces.values()), strict=False))
        axes = [axis for axis, size in enumerate(sizes) if size == tuple(traces)]
        axes = [input_axis] if input_axis in axes else axes
        is_clear = len(axes) == 1 and all(len(set(size)) == 1 for axis, size in enumerate(sizes) if axis not in axes)
        presumed.append(Rows(axes[0], ROW_COUNT) if is_clear else Doubt(step.op.type, NOT_TRACED))
    return presumed


def _grows_as_stated(fact: Fact, tensor: str, few: Trace, many: Trace) -> bool:
    before, after = few.shapes.get(tensor), many.shapes.get(tensor)
    if before is None or after is None or not (fact is FIXED or isinstance(fact, Rows | Numbers)):
        return True
    if not isinstance(fact, Rows):
        return before == after
    axis = fact.axis
    if axis >= len(before) or before[:axis] != after[:axis] or before[axis + 1 :] != after[axis + 1 :]:
        return False
    return fact.size.unit != ROW or [before[axis], after[axis]] == [fact.size.factor * rows for rows in TRACED_ROWS]
