"""Takes a batch of rows through their methods' stages. Each stage sees all of its instances before the next starts."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tritongate_core.contract import rows
from tritongate_core.contract.rows import BYTES, FAILED, INVALID_INPUT, STAGE_FAILED, STR, Failure

from .binding import Binding, all_methods
from .deadline import BatchTimeout, Deadline
from .functions import StageFunction, argmax
from .mindspore_api.definition import MethodDefinition, Stage
from .mindspore_api.register import Registry
from .mindspore_api.values import NUMPY_TYPES, TYPE_NAMES, Blob, Instances, Outcome, Value
from .models import BoundModel, Infer


@dataclass(frozen=True)
class _Step:
    """A stage, ready to run."""

    inputs: tuple[int, ...]
    run: Callable[[Instances], Iterable[Outcome]]
    error_prefix: str


class StagePipeline:
    def __init__(self, registry: Registry, binding: Binding, infer: Infer, deadline: Deadline, width: int) -> None:
        self._registry = registry
        self._deadline = deadline
        self._within_deadline = f"within the deadline of {deadline.seconds * 1000:.0f} ms"
        self._width = width
        self._logged: set[tuple[str, type]] = set()
        self._models = {key: [BoundModel(graph, infer) for graph in graphs] for key, graphs in binding.models.items()}
        methods = all_methods(registry.definition, binding.models)
        self._methods = {method.name: method for method in methods}
        self._steps = {
            method.name: [self._make_step(method, stage, number) for number, stage in enumerate(method.stages, 1)]
            for method in methods
        }
        registry.call_model = self._call_model

    def answer(self, instances: Sequence[Sequence[bytes]]) -> list[list[bytes]]:
        """Return a row of results for each row of inputs."""
        results: dict[int, Outcome] = {}
        groups: dict[str, dict[int, list[Value]]] = {}
        for number, row in enumerate(instances):
            try:
                name, values = _decode_instance(row)
                if name not in self._methods or len(values) != len(self._methods[name].input_names):
                    raise ValueError(f"there is no method {name!r:.100} with {len(values)} inputs")
            except ValueError as error:
                results[number] = Failure(INVALID_INPUT, f"The instance cannot be read: {error}")
            else:
                groups.setdefault(name, {})[number] = values
        self._deadline.batch_instances = sum(map(len, groups.values()))
        try:
            with self._deadline:
                for name, group in groups.items():
                    self._run(self._methods[name], group, results)
        except BatchTimeout:
            # Skip the remaining instances: their requests arrived before the batch began, and have timed out.
            late = Failure(FAILED, f"The instance was not done {self._within_deadline}")
            results = {number: results.get(number, late) for number in range(len(instances))}
        return [_encode_outcome(results[number], self._width) for number in range(len(instances))]

    def _run(self, method: MethodDefinition, pending: dict[int, list[Value]], results: dict[int, Outcome]) -> None:
        for step in self._steps[method.name]:
            numbers, done = list(pending), 0
            instances = [[values[index] for index in step.inputs] for values in pending.values()]
            try:
                for outcome in step.run(instances):
                    if isinstance(outcome, Failure):
                        results[numbers[done]] = outcome
                        del pending[numbers[done]]
                    else:
                        pending[numbers[done]] += outcome
                    done += 1
            except BatchTimeout as error:
                if done < len(numbers):  # This instance was running, so its failure names the stage.
                    self._log(step.error_prefix, error)
                    text = f"{step.error_prefix}it did not return {self._within_deadline}"
                    results[numbers[done]] = Failure(STAGE_FAILED, text)
                raise
        for number, values in pending.items():
            results[number] = [values[index] for index in method.outputs]

    def _make_step(self, method: MethodDefinition, stage: Stage, number: int) -> _Step:
        definition = self._registry.definition
        what = f"Model '{stage.name}'" if stage.kind == "model" else f"Function '{definition.name}.{stage.name}'"
        error_prefix = f"Call {what} Failed, method: '{method.name}', stage index(begin with 1): {number}, error msg: "
        if stage.kind == "model":
            return _Step(stage.inputs, self._models[stage.name][stage.subgraph].run, error_prefix)
        if stage.kind == "builtin":
            return _Step(stage.inputs, argmax, error_prefix)
        to_failure = functools.partial(self._to_failure, error_prefix)
        function = StageFunction(definition.functions[stage.name], stage.outputs_count, to_failure, self._deadline)
        if stage.batch_size is None:
            return _Step(stage.inputs, function.run_each, error_prefix)
        size = stage.batch_size or self._automatic_batch_size(method, stage)
        return _Step(stage.inputs, functools.partial(function.run_batches, size), error_prefix)

    def _automatic_batch_size(self, method: MethodDefinition, stage: Stage) -> int:
        """For `batch_size=0`, which follows the batch sizes of the method's models."""
        sizes = [self._models[other.name][0].graph.batch_size for other in method.stages if other.kind == "model"]
        from_inputs = all(index < len(method.input_names) for index in stage.inputs)
        return (min if from_inputs else max)(sizes or [1])

    def _call_model(self, key: str, subgraph: int, instances: Instances) -> list[Outcome]:
        if subgraph >= len(self._models[key]):
            raise ValueError(f"its last subgraph is {len(self._models[key]) - 1}")
        return self._models[key][subgraph].run(instances)

    def _to_failure(self, error_prefix: str, error: BaseException) -> Failure:
        self._log(error_prefix, error)
        try:
            text = f"it called sys.exit({error.code!r})" if isinstance(error, SystemExit) else str(error)
        except Exception:
            text = ""
        return Failure(STAGE_FAILED, error_prefix + (text or type(error).__name__))

    def _log(self, error_prefix: str, error: BaseException) -> None:
        """Log the file and line, which callers do not see. Once per stage and error type, to prevent log flooding."""
        if (error_prefix, type(error)) not in self._logged:
            self._logged.add((error_prefix, type(error)))
            if location := self._registry.user_location(traceback.extract_tb(error.__traceback__)):
                print(f"{error_prefix}{type(error).__name__} at {location}", file=sys.stderr, flush=True)


def _decode_instance(row: Sequence[bytes]) -> tuple[str, list[Value]]:
    """Return the method's name and its inputs. Raises ValueError for a malformed row."""
    method, layout = rows.decode_instance_header(row[0])
    if len(row) <= len(layout):
        raise ValueError(f"it describes {len(layout)} inputs, and holds {len(row) - 1}")
    values: list[Value] = []
    for column, (kind, shape) in enumerate(layout, 1):
        data = row[column]
        if kind in NUMPY_TYPES:  # Copied into a bytearray, because a stage may write to its arguments.
            values.append(np.frombuffer(bytearray(data), NUMPY_TYPES[kind]).reshape(shape))
        elif kind == BYTES:
            values.append(Blob(kind, shape, bytearray(data)))
        elif kind == STR:
            data.decode()  # Reject invalid UTF-8 here, as the caller's mistake.
            values.append(Blob(kind, shape, data))
        else:
            raise ValueError(f"its first column is not as specified (there is no type {kind!r:.80})")
    return method, values


def _encode_outcome(outcome: Outcome, width: int) -> list[bytes]:
    row = [b""] * width
    if isinstance(outcome, Failure):
        return [rows.encode_failure_header(outcome), *row[1:]]
    layout = []
    for column, value in enumerate(outcome, 1):
        if isinstance(value, Blob):
            layout.append((value.type, value.shape))
            row[column] = bytes(value.data)
        else:
            layout.append((TYPE_NAMES[value.dtype], value.shape))
            row[column] = value.tobytes()
    row[0] = rows.encode_result_header(tuple(layout))
    return row
