"""Looks for a coupling in a graph that takes only one number of rows. Finding none proves nothing.

Such a graph has that number in its constants, as in a reshape to [4, -1], and the rules reject these. So an op is
presumed to keep rows apart unless its rule sees it work across them, and none of its constants repeats their number.
"""

from model_repository_tools.row_check.coupling import derive, propagate
from model_repository_tools.row_check.facts import (
    ACROSS_ROWS,
    NOT_TRACED,
    Doubt,
    Fact,
    Numbers,
    Rows,
    Step,
    is_fixed,
    worst_doubt,
)
from model_repository_tools.row_check.sizes import ROW_COUNT
from model_repository_tools.row_check.trace import Trace


def find_coupling(trace: Trace, rows: int) -> Doubt | None:
    def derive_or_presume(step: Step) -> list[Fact]:
        outputs, given = derive(step), [step.fact(index) for index in range(step.arity)]
        doubt = worst_doubt(outputs[:1])
        if not doubt or worst_doubt(given) or (doubt.problem == ACROSS_ROWS and not _repeats(step, rows)):
            return outputs
        if step.op.feedback:  # A loop might never settle on a presumed fact.
            return step.for_all_outputs(Doubt(step.op.type, NOT_TRACED))
        axis = next((fact.axis for fact in given if isinstance(fact, Rows)), 0)
        return [_presumed(step, tensor, rows, axis) for tensor in step.op.outputs]

    facts = propagate(trace, derive_or_presume)
    doubts = (fact for result in trace.results if isinstance(fact := facts[result], Doubt))
    return min((doubt for doubt in doubts if doubt.problem == ACROSS_ROWS), key=str, default=None)


def _repeats(step: Step, rows: int) -> bool:
    """Whether a constant input has an axis as long as the rows, or holds a multiple of their number."""
    for index, tensor in enumerate(step.op.inputs):
        if is_fixed(fact := step.fact(index)):
            values = fact.flat if isinstance(fact, Numbers) else ()
            is_multiple = any(isinstance(value, int) and value > 0 and value % rows == 0 for value in values)
            if is_multiple or rows in (step.shapes.get(tensor) or ()):
                return True
    return False


def _presumed(step: Step, tensor: str, rows: int, input_axis: int) -> Fact:
    """The rows are on the axis that has their number. If several have it, they stay where they were."""
    axes = [axis for axis, size in enumerate(step.shapes.get(tensor) or ()) if size == rows]
    if input_axis in axes:
        return Rows(input_axis, ROW_COUNT)
    return Rows(axes[0], ROW_COUNT) if len(axes) == 1 else Doubt(step.op.type, NOT_TRACED)
