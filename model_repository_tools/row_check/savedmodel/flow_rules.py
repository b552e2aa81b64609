"""Rules for TensorFlow's branches, loops and lists, in the form that a session runs: Switch, Merge, Enter and Exit.

A branch or a loop keeps rows apart if no row has a say in its condition, and its body keeps them apart. A loop over
the rows, as tf.map_fn makes, does if turn i reads only element i, writes only element i, and hands nothing else on.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from model_repository_tools.row_check import move
from model_repository_tools.row_check.facts import (
    COUNTS_ROWS,
    DEAD,
    FIXED,
    NOT_TRACED,
    ONE_PER_ROW,
    Doubt,
    Fact,
    Numbers,
    OneRow,
    OneRowWritten,
    Op,
    RowList,
    Rows,
    Step,
    TensorList,
    Turn,
    UnprovenError,
    is_fixed,
    numbers,
    require,
    worst_doubt,
)
from model_repository_tools.row_check.sizes import ROW, ROW_COUNT
from model_repository_tools.row_check.trace import downstream

_ROW_NUMBERS = replace(ONE_PER_ROW, content=ROW_COUNT)
_CHOOSES = "chooses a branch by all rows of the call"
_HANDS_ON = "hands a value from one row to the next"


def _switch(step: Step, *, constant: bool) -> list[Fact]:
    """`constant` says that a fixed condition is the same in every call, so that the branch not traced is dead."""
    condition = step.fact(1)
    require(is_fixed(condition), _CHOOSES)
    known = constant or (isinstance(condition, Numbers) and isinstance(condition.flat[0], int))
    if known and any(output in step.shapes for output in step.op.outputs):
        return [step.fact(0) if output in step.shapes else DEAD for output in step.op.outputs]
    return step.for_all_outputs(step.fact(0))


def merge(step: Step) -> Fact:
    return _either([fact for fact in step.given if fact is not DEAD])


def _either(facts: Sequence[Fact]) -> Fact:
    """What holds for a tensor that may be any of these."""
    if len(set(facts)) == 1:
        return facts[0]
    if doubt := worst_doubt(facts):
        return doubt
    if len(varying := {fact for fact in facts if not is_fixed(fact)}) == 1 and isinstance(one := varying.pop(), OneRow):
        return one
    if len(lists := [fact for fact in facts if isinstance(fact, TensorList)]) == len(facts):
        element = _either([fact.element for fact in lists if fact.element])
        return TensorList(element if isinstance(element, Rows) else FIXED)
    require(all(map(is_fixed, facts)))
    return FIXED


def _is_over_rows(step: Step) -> bool:
    """A loop's variables and its condition have, after their first input, the limits that its counters stop at."""
    return set(step.given[1:]) == {numbers(ROW_COUNT)}


def _loop_condition(step: Step) -> Fact:
    """Its first input is the condition, unless the limits say all of it."""
    require(_is_over_rows(step) or all(map(is_fixed, step.given)), _CHOOSES)
    return FIXED


def _loop_counter(step: Step, loop: str) -> Fact:
    return Turn(loop) if _is_over_rows(step) else FIXED


def _loop_variable(step: Step, loop: str) -> Fact:
    first = step.fact(0)
    later = [step.facts[tensor] for tensor in (step.op.feedback, step.op.outputs[0]) if tensor in step.facts]
    if not _is_over_rows(step):
        return _either([first, *later])
    if isinstance(doubt := step.facts.get(step.op.feedback), Doubt):
        return doubt
    require(first == RowList(filled=False) and set(later) <= {first, OneRowWritten(loop)}, _HANDS_ON)
    return first


def _loop_exit(step: Step, loop: str, feedback: str) -> Fact:
    fact = step.fact(0)
    require(fact != Turn(loop), COUNTS_ROWS)
    return RowList(filled=True) if step.facts.get(feedback) == OneRowWritten(loop) else fact


def with_control_flow(ops: Sequence[Op], of_any_length: Sequence[str]) -> list[Op]:
    """Give the ops that make up branches and loops their rules. `of_any_length` are the inputs with open sizes."""
    # A condition that no row has a say in can still change with a length, or from one turn of a loop to the next.
    sized_in_the_graph = [op.outputs[0] for op in ops if op.type in ("DecodeRaw", "NextIteration")]
    changing = downstream(ops, [*of_any_length, *sized_in_the_graph])
    ops = [
        op._replace(rule=partial(_switch, constant=op.inputs[1] not in changing))
        if op.type in ("Switch", "_SwitchN")
        else op
        for op in ops
    ]
    producers = {tensor: op for op in ops for tensor in op.outputs}
    switches: dict[str, list[Op]] = defaultdict(list)
    exits: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        if op.type == "Switch" and producers[op.inputs[1]].type == "LoopCond":
            switches[op.inputs[1]].append(op)
        elif op.type == "Exit":
            exits[op.inputs[0]].append(op)
    changed = {
        op.outputs[0]: op
        for condition, members in switches.items()
        for op in _Loop(condition, members, producers).ops(exits)
    }
    return [changed.get(op.outputs[0], op) for op in ops]


class _Loop:
    def __init__(self, condition: str, switches: Sequence[Op], producers: Mapping[str, Op]) -> None:
        self._condition = condition
        self._producers = producers
        self._switches = {op.inputs[0]: op for op in switches if producers[op.inputs[0]].type == "Merge"}
        self._ends = {variable: self._start_and_feedback(variable) for variable in self._switches}
        # Both a variable and its copy in the body stand for it.
        self._variables = {name: op.inputs[0] for op in self._switches.values() for name in (op.inputs[0], *op.outputs)}
        self._unchanged = {name for name, (_, end) in self._ends.items() if self._variable(end) == name}
        self._counters = set(filter(self._counts, self._switches))

    def ops(self, exits: Mapping[str, Sequence[Op]]) -> Iterator[Op]:
        loop, condition = self._condition, self._producers[self._condition]
        limits = self._limits(condition.inputs[0]) or ()
        yield condition._replace(inputs=("", *limits) if limits else condition.inputs, rule=_loop_condition)
        all_feedback = tuple(feedback for _, feedback in self._ends.values())
        for name, (start, feedback) in self._ends.items():
            changing = partial(_loop_counter if name in self._counters else _loop_variable, loop=loop)
            rule = move.carry if name in self._unchanged else changing
            yield Op("loop", (start, *limits), self._producers[name].outputs, rule, feedback=feedback)
            for op in exits.get(self._switches[name].outputs[0], ()):
                yield op._replace(rule=partial(_loop_exit, loop=loop, feedback=feedback), after=all_feedback)

    def _start_and_feedback(self, variable: str) -> tuple[str, str]:
        start, feedback = sorted(self._producers[variable].inputs, key=lambda name: self._producers[name].type)
        return start, feedback  # Enter sorts before NextIteration.

    def _origin(self, tensor: str) -> str:
        while (op := self._producers[tensor]).type in ("Identity", "NextIteration"):
            tensor = op.inputs[0]
        return tensor

    def _variable(self, tensor: str) -> str | None:
        return self._variables.get(self._origin(tensor))

    def _invariant(self, tensor: str) -> str | None:
        """The tensor from outside the loop's turns that has the same value, if there is one."""
        if (variable := self._variable(tensor)) is not None:
            return self._ends[variable][0] if variable in self._unchanged else None
        origin = self._origin(tensor)
        return origin if self._producers[origin].type == "Enter" else None

    def _is(self, tensor: str, value: int) -> bool:
        tensor = self._origin(self._invariant(tensor) or tensor)
        if self._producers[tensor].type == "Enter":
            tensor = self._origin(self._producers[tensor].inputs[0])
        op = self._producers[tensor]
        return op.type == "Const" and op.rule is not None and op.rule(Step(op, {}, {}, {})) == numbers(value)

    def _counts(self, variable: str) -> bool:
        start, feedback = self._ends[variable]
        op = self._producers[self._origin(feedback)]
        if op.type not in ("Add", "AddV2") or self._variable(op.inputs[0]) != variable:
            return False
        return self._is(start, 0) and self._is(op.inputs[1], 1)

    def _limits(self, condition: str) -> tuple[str, ...] | None:
        """The limits, if the condition is only that counters are below them."""
        op = self._producers[self._origin(condition)]
        if op.type == "LogicalAnd":
            left, right = map(self._limits, op.inputs)
            return left + right if left and right else None
        if op.type == "Less" and self._variable(op.inputs[0]) in self._counters:
            return (limit,) if (limit := self._invariant(op.inputs[1])) else None
        return None


def new_list(step: Step, length: int) -> list[Fact]:
    if step.fact(length) == numbers(ROW_COUNT):
        return step.for_all_outputs(RowList(filled=False))
    require(is_fixed(step.fact(length)), COUNTS_ROWS)
    return step.for_all_outputs(TensorList(None))


def list_length(step: Step, source: int) -> Fact:
    fact = step.fact(source)
    require(isinstance(fact, RowList | TensorList))
    return numbers(ROW_COUNT) if isinstance(fact, RowList) else FIXED


def unstack(step: Step, source: int, places: int | None = None) -> Fact:
    """A TensorArray's op also takes the places to write to, and last the array, which has to be new."""
    order, old = (None, None) if places is None else (step.fact(places), step.fact(step.arity - 1))
    if step.fact(source) == ONE_PER_ROW:
        require((order, old) in ((None, None), (_ROW_NUMBERS, RowList(filled=False))))
        return RowList(filled=True)
    require(order is None or (is_fixed(order) and old == TensorList(None)))
    if is_fixed(step.fact(source)):
        return TensorList(FIXED)
    rows = step.own_rows(source)
    require(rows.axis)
    return TensorList(replace(rows, axis=rows.axis - 1))


def stack(step: Step, source: int, places: int | None = None) -> Fact:
    order = None if places is None else step.fact(places)
    if step.fact(source) == RowList(filled=True):
        require(order in (None, _ROW_NUMBERS))
        return ONE_PER_ROW
    require(order is None or is_fixed(order))
    element = _element(step, source)
    return replace(element, axis=element.axis + 1) if isinstance(element, Rows) else element


def read(step: Step, source: int, place: int) -> Fact:
    if isinstance(turn := step.fact(place), Turn):
        require(step.fact(source) == RowList(filled=True), COUNTS_ROWS)
        return OneRow(turn.loop)
    require(is_fixed(turn))
    return _element(step, source)


def _element(step: Step, source: int) -> Fact:
    if not isinstance(fact := step.fact(source), TensorList) or fact.element is None:
        raise UnprovenError(NOT_TRACED)
    return fact.element


def write(step: Step, target: int, place: int, value: int) -> Fact:
    old, element = step.fact(target), step.fact(value)
    turn = step.fact(place)
    if isinstance(turn, Turn):
        require(old == RowList(filled=False) and (element == OneRow(turn.loop) or is_fixed(element)), COUNTS_ROWS)
        return OneRowWritten(turn.loop)
    require(is_fixed(turn) and isinstance(old, TensorList))
    # Sparse entries are known by the op that lists them, which lists others in each turn.
    require(is_fixed(element) or step.own_rows(value).size.unit == ROW)
    return _either([old, TensorList(element if isinstance(element, Rows) else FIXED)])
