"""Writes one planned Triton model: its export, its warm-up files, and config.pbtxt through Triton's own message."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from model_repository_tools.planning.report import ModelPlan
from model_repository_tools.repository.writer import RECORD
from tritongate_core.contract import parameters, shapes
from tritongate_core.contract.packed import INPUT, OUTPUT
from tritongate_core.files import link_tree
from tritongate_core.manifest import Manifest, TensorSpec
from tritongate_core.permissions import create_like
from tritongate_core.tensor import DTYPES, STRING, from_array

_NOT_EXECUTABLE = 0o666
_HEADER = "# Written by `tritongate build`, which overwrites any change. Put settings in the YAML instead.\n"


def write_model(plan: ModelPlan, parent: Path, sample_file: Path | None = None) -> None:
    """`sample_file` has the user's requests, which the warm-ups hold and the record's warnings may quote."""
    folder, config, manifest = parent / plan.report.name, plan.config, plan.report.manifest
    link_tree(plan.artifact, folder / "1" / plan.artifact.name)
    config.name, config.default_model_filename = plan.report.name, plan.artifact.name
    # Triton hands over packed calls in batches whatever their signatures. Our backend merges only those that it may.
    config.max_batch_size = max(plan.report.max_batch_size, int(manifest.packed))
    if not (batched := config.max_batch_size > 0):
        config.ClearField("dynamic_batching")
    inputs, outputs = _tensors(manifest)
    for spec in inputs:
        tensor = config.input.add(optional=spec.optional, allow_ragged_batch=manifest.packed)
        _describe_tensor(tensor, spec, batched=batched)
    for spec in outputs:
        _describe_tensor(config.output.add(), spec, batched=batched)
    for key, value in {**plan.parameters, parameters.MANIFEST: manifest.dumps()}.items():
        config.parameters[key].string_value = value
    _write_warmups(plan, inputs, folder / "warmup", sample_file)
    if sample_file:
        create_like(sample_file, folder / RECORD, _NOT_EXECUTABLE)  # The writer fills it in.
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    (folder / "config.pbtxt").write_bytes((_HEADER + text).encode())


def _tensors(manifest: Manifest) -> tuple[Sequence[TensorSpec], Sequence[TensorSpec]]:
    """The inputs and the outputs that Triton sees."""
    if manifest.packed:
        return [TensorSpec(INPUT, DTYPES["uint8"], (-1, -1))], [TensorSpec(OUTPUT, DTYPES["uint8"], (-1, -1))]
    return manifest.signatures[0].inputs, manifest.signatures[0].outputs


def _data_type(spec: TensorSpec) -> Any:
    return triton.DataType.Value("TYPE_STRING" if spec.dtype is STRING else f"TYPE_{spec.dtype.triton}")


def _describe_tensor(tensor: Any, spec: TensorSpec, *, batched: bool) -> None:
    tensor.name, tensor.data_type = spec.name, _data_type(spec)
    tensor.dims.extend(shapes.config_dims(spec.shape, batched=batched))
    if shapes.needs_reshape(spec.shape, batched=batched):
        tensor.reshape.SetInParent()


def _write_warmups(plan: ModelPlan, specs: Sequence[TensorSpec], folder: Path, sample_file: Path | None) -> None:
    """Write each warm-up input to a file in `folder`, and list it in the config."""
    config = plan.config
    for number, warmup in enumerate(plan.warmups):
        folder.mkdir(exist_ok=True)
        inputs = {}
        for index, spec in enumerate(specs):
            if (array := warmup.inputs.get(spec.name)) is not None:
                filename = f"sample{number}_input{index}"  # A tensor's name may not be a valid file name.
                if sample_file:
                    create_like(sample_file, folder / filename, _NOT_EXECUTABLE)
                (folder / filename).write_bytes(bytes(from_array(array, spec.dtype).data))
                dims = shapes.config_dims(array.shape, batched=config.max_batch_size > 0)
                inputs[spec.name] = {"data_type": _data_type(spec), "dims": dims, "input_data_file": filename}
        for size in warmup.batch_sizes:
            config.model_warmup.add(name=f"sample{number}_batch{size}", batch_size=size, inputs=inputs)
