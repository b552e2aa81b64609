"""Runs requests on a built version, with the backends' own code but without Triton, and says how each one fared.

This runs in a child process, on a copy of the model of its own. So no live state is touched.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format, text_format
from numpy.typing import NDArray
from tritonclient.grpc import model_config_pb2

from model_repository_tools.backends.deployment import Deployment
from model_repository_tools.backends.runner import LoadedExport, Runner
from model_repository_tools.backends.servable import binding, loading
from model_repository_tools.backends.servable.deadline import Deadline
from model_repository_tools.backends.servable.models import ModelError
from model_repository_tools.backends.servable.pipeline import StagePipeline
from model_repository_tools.formats.child import time_limit
from model_repository_tools.formats.export import Signature
from tritongate_core.contract import packed, parameters, rows
from tritongate_core.errors import first_line
from tritongate_core.manifest import DEFAULT_SIGNATURE, Manifest, SignatureSpec
from tritongate_core.request_files import Sample
from tritongate_core.strings import pack_strings, unpack_strings
from tritongate_core.tensor import STRING, Tensor, to_array
from tritongate_core.wire.mindspore import instances
from tritongate_core.wire.mindspore.instance_values import from_value, to_value

_MAX_INSTANCES = 8  # Of each request to a servable, whose stages may be slow.
_MIN_STAGE_SECONDS = 60  # A first run is slow, and the check is about answers.


@dataclass(frozen=True)
class Outcome:
    """How one request fared on one signature or method."""

    error: str = ""
    oddities: frozenset[tuple[str, str]] = field(default_factory=frozenset)
    """Each output that holds something other than numbers, with the words for that."""


Outcomes = dict[tuple[int, str], Outcome]
"""By the request's position, and the name of the signature or method."""


def _find_oddities(outputs: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """A mask of infinities is ordinary, so an output with no finite value at all is told apart from that."""
    found = set()
    for name, array in outputs.items():
        if isinstance(array, np.ndarray) and array.dtype.kind in "fc" and array.size:
            finite = np.isfinite(array).any()
            tests = {"NaN": np.isnan(array).any(), "infinity": np.isinf(array).any(), "no finite value": not finite}
            found |= {(name, words) for words, holds in tests.items() if holds}
    return frozenset(found)


def gives_nan(signatures: Sequence[Signature], requests: Sequence[Sample]) -> bool:
    """For an export that the build has open anyway. Most do not, and so need no comparison at a first start."""
    for signature in (one for one in signatures if not one.state_changed):
        for request in (one for one in requests if one.signature in (signature.name, "")):
            if any(oddity == "NaN" for _, oddity in _outcome(_run, signature.runner, signature, request).oddities):
                return True
    return False


def replay(folders: Sequence[Path], requests: Sequence[Sample]) -> Outcomes:
    """`folders` are the Triton models of one version. A version that cannot be opened here has no outcomes."""
    outcomes: Outcomes = {}
    try:
        models = {folder.name: _read_model(folder) for folder in folders}
        for model in models.values():
            if (manifest := model.manifest) and manifest.methods:
                outcomes |= _replay_servable(model, manifest, models, requests)
            elif manifest and not manifest.internal:
                outcomes |= _replay_graph(model, manifest, requests)
    except Exception:  # It may need a GPU, for one. Whether it loads is for Triton to say.
        return {}
    return outcomes


def read_warmups(folder: Path) -> Iterator[Sample]:
    """The requests with which Triton warms the model up."""
    model = _read_model(folder)
    if not model.manifest or model.manifest.internal:
        return
    signature = model.manifest.signatures[0]
    scalars = {spec.name for spec in signature.inputs if spec.shape == ()}  # Triton has no rank 0.
    for warmup in model.config["model_warmup"]:
        inputs = model.warm_up_inputs(warmup)
        if model.manifest.packed:
            call = packed.decode_call(inputs[packed.INPUT].tobytes())
            yield Sample(call.signature, {name: to_array(one) for name, one in call.inputs.items()}, call.outputs)
        else:
            batch = {name: np.repeat(row, warmup["batch_size"], 0) for name, row in inputs.items()}
            yield Sample(signature.name, {name: a.reshape(()) if name in scalars else a for name, a in batch.items()})


def _read_model(folder: Path) -> Deployment:
    config = text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    config.ClearField("optimization")  # The check runs on the CPU.
    fields = json_format.MessageToDict(
        config, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    arguments = {"model_repository": str(folder), "model_version": "1", "model_instance_kind": "CPU"}
    return Deployment.from_triton({"model_config": json.dumps(fields), **arguments})


def _replay_graph(model: Deployment, manifest: Manifest, requests: Sequence[Sample]) -> Outcomes:
    export = model.load()
    outcomes: Outcomes = {}
    for signature in manifest.signatures:
        runner = _runner(export, model, signature)
        for number, request in enumerate(requests):
            # A request that names no signature is tried on each, and those that refuse it in both versions don't count.
            if names := [name for name in signature.names if request.signature in (name, "")]:
                outcome = _outcome(_run, runner, signature, request)
                outcomes |= {(number, name): outcome for name in names}
    return outcomes


def _runner(export: LoadedExport, model: Deployment, signature: SignatureSpec) -> Runner:
    packed_name = signature.name if model.manifest and model.manifest.packed else DEFAULT_SIGNATURE
    return export.runner(model.parameters.get(parameters.SIGNATURE, packed_name), stateless=False)


def _run(runner: Runner, signature: Signature | SignatureSpec, request: Sample) -> Mapping[str, Any]:
    inputs, outputs = ([spec.name for spec in specs] for specs in (signature.inputs, signature.outputs))
    with time_limit():
        return runner.run(request.arrays(signature.inputs), request.named(inputs, outputs).outputs or outputs)


def _outcome(run: Callable[..., Mapping[str, Any]], *arguments: object) -> Outcome:
    try:
        return Outcome(oddities=_find_oddities(run(*arguments)))
    except Exception as error:
        return Outcome(first_line(error) or type(error).__name__)


def _replay_servable(
    model: Deployment, manifest: Manifest, models: Mapping[str, Deployment], requests: Iterable[Sample]
) -> Outcomes:
    declared = {name: one for name, one in models.items() if one is not model and one.manifest}
    runners = {name: _runner(one.load(), one, manifest.signatures[0]) for name, one in declared.items()}

    def infer(graph: binding.BoundGraph, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        inputs = {port.name: array for port, array in zip(graph.inputs, arrays, strict=True)}
        try:
            outputs = runners[graph.model].run(inputs, [port.name for port in graph.outputs])
        except Exception as error:
            raise ModelError(f"Model {graph.model} failed: {error}") from None
        return [outputs[port.name] for port in graph.outputs]

    def call(name: str, instance: Mapping[str, Any]) -> dict[str, Any]:
        method = manifest.methods[name]
        row = instances.pack(name, [{key: to_value(key, instance[key]) for key in method.inputs}])
        (results,) = pipeline.answer([unpack_strings(row.data)])
        (answer,) = instances.unpack(Tensor(STRING, (1, len(results)), pack_strings(results)), method.outputs)
        if isinstance(answer, rows.Failure):
            raise ValueError(answer.text)
        return {key: from_value(value) for key, value in answer.items()}

    bound, outcomes = binding.Binding.loads(model.parameters[parameters.BINDING]), {}
    deadline = Deadline(max(manifest.policy.deadline_ms / 1000, _MIN_STAGE_SECONDS))
    registry = loading.load(model.version_folder / binding.DIRECTORY / bound.parent, bound.name)
    pipeline = StagePipeline(registry, bound, infer, deadline, int(model.config["output"][0]["dims"][0]))
    calls = ((one.signature, instance) for one in requests for instance in one.instances()[:_MAX_INSTANCES])
    for number, (called, instance) in enumerate(calls):
        for name in (name for name in manifest.methods if called in (name, "")):
            outcomes[number, name] = _outcome(call, name, instance)
    return outcomes
