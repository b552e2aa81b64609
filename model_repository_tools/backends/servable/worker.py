"""Takes a batch of rows through their methods' stages. Each stage sees all of its instances before the next starts."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from . import rows
from .binding import Binding
from .deadline import Deadline, Expired
from .functions import Function, argmax
from .mindspore_api.definition import MethodDefinition, Stage, model_method
from .mindspore_api.register import Registry
from .mindspore_api.values import FAILED, INVALID_INPUT, STAGE_FAILED, Failure, Outcome, Value
from .models import BoundModel, Infer

_Instances = Sequence[Sequence[Value]]


@dataclass(frozen=True)
class _Step:
    inputs: tuple[int, ...]
    run: Callable[[_Instances], Iterable[Outcome]]
    failed: str
    """How the text of a failure here begins."""


class StagePipeline:
    def __init__(self, registry: Registry, binding: Binding, infer: Infer, deadline: Deadline, width: int) -> None:
        self._registry = registry
        self._deadline = deadline
        self._width = width
        self._logged: set[tuple[str, type]] = set()
        self._models = {key: [BoundModel(graph, infer) for graph in graphs] for key, graphs in binding.models.items()}
        methods = list(registry.definition.methods.values())
        for key, graphs in binding.models.items():
            methods += [model_method(key, index, len(g.inputs), len(g.outputs)) for index, g in enumerate(graphs)]
        self._methods = {method.name: method for method in methods}
        self._steps = {
            method.name: [self._step(method, stage, number) for number, stage in enumerate(method.stages, 1)]
            for method in methods
        }
        registry.call_model = self._call_model

    def answer(self, instances: Sequence[Sequence[bytes]]) -> list[list[bytes]]:
        answers: dict[int, list[bytes]] = {}
        groups: dict[str, dict[int, list[Value]]] = {}
        for number, row in enumerate(instances):
            try:
                name, values = rows.read(row)
                if name not in self._methods or len(values) != len(self._methods[name].input_names):
                    raise ValueError(f"there is no method {name!r:.100} with {len(values)} inputs")
            except ValueError as error:
                failure = Failure(INVALID_INPUT, f"The instance cannot be read: {error}")
                answers[number] = rows.write_failure(failure, self._width)
            else:
                groups.setdefault(name, {})[number] = values
        self._deadline.instances = sum(map(len, groups.values()))
        try:
            with self._deadline:
                for name, group in groups.items():
                    self._run(self._methods[name], group, answers)
        except Expired:
            # Their callers came before this batch began, so they have all given up by now.
            late = rows.write_failure(Failure(FAILED, f"The instance was not done {self._in_time()}"), self._width)
            answers = dict.fromkeys(range(len(instances)), late) | answers
        return [answers[number] for number in range(len(instances))]

    def _run(self, method: MethodDefinition, live: dict[int, list[Value]], answers: dict[int, list[bytes]]) -> None:
        for step in self._steps[method.name]:
            numbers, done = list(live), 0
            instances = [[values[index] for index in step.inputs] for values in live.values()]
            try:
                for outcome in step.run(instances):
                    if isinstance(outcome, Failure):
                        answers[numbers[done]] = rows.write_failure(outcome, self._width)
                        del live[numbers[done]]
                    else:
                        live[numbers[done]] += outcome
                    done += 1
            except Expired as error:
                for number in numbers[done : done + 1]:
                    self._log(step.failed, error)
                    failure = Failure(STAGE_FAILED, f"{step.failed}it did not return {self._in_time()}")
                    answers[number] = rows.write_failure(failure, self._width)
                raise
        for number, values in live.items():
            answers[number] = rows.write([values[index] for index in method.outputs], self._width)

    def _in_time(self) -> str:
        return f"within the deadline of {self._deadline.seconds * 1000:.0f} ms"

    def _step(self, method: MethodDefinition, stage: Stage, number: int) -> _Step:
        definition = self._registry.definition
        what = f"Model '{stage.name}'" if stage.kind == "model" else f"Function '{definition.name}.{stage.name}'"
        failed = f"Call {what} Failed, method: '{method.name}', stage index(begin with 1): {number}, error msg: "
        if stage.kind == "model":
            return _Step(stage.inputs, self._models[stage.name][stage.subgraph].run, failed)
        if stage.kind == "builtin":
            return _Step(stage.inputs, argmax, failed)
        blame = functools.partial(self._blame, failed)
        function = Function(definition.functions[stage.name], stage.outputs_count, blame, self._deadline)
        if stage.batch_size is None:
            return _Step(stage.inputs, function.run_each, failed)
        size = stage.batch_size or self._automatic_size(method, stage)
        return _Step(stage.inputs, functools.partial(function.run_batches, size), failed)

    def _automatic_size(self, method: MethodDefinition, stage: Stage) -> int:
        sizes = [self._models[other.name][0].graph.batch_size for other in method.stages if other.kind == "model"]
        from_inputs = all(index < len(method.input_names) for index in stage.inputs)
        return (min if from_inputs else max)(sizes or [1])

    def _call_model(self, key: str, subgraph: int, instances: _Instances) -> list[Outcome]:
        if subgraph >= len(self._models[key]):
            raise ValueError(f"its last subgraph is {len(self._models[key]) - 1}")
        return self._models[key][subgraph].run(instances)

    def _blame(self, failed: str, error: BaseException) -> Failure:
        self._log(failed, error)
        try:
            text = f"it called sys.exit({error.code!r})" if isinstance(error, SystemExit) else str(error)
        except Exception:
            text = ""
        return Failure(STAGE_FAILED, failed + (text or type(error).__name__))

    def _log(self, failed: str, error: BaseException) -> None:
        """Callers get the text, and the operator the line. Only once, or callers could fill the log."""
        if (failed, type(error)) not in self._logged:
            self._logged.add((failed, type(error)))
            if place := self._registry.place(traceback.extract_tb(error.__traceback__)):
                print(f"{failed}{type(error).__name__} at {place}", file=sys.stderr, flush=True)
