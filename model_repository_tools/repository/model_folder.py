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


def write_model(plan: ModelPlan, parent: Path) -> None:
    folder = parent / plan.report.name
    link_tree(plan.artifact, folder / "1" / plan.artifact.name)
    config = _config(plan)
    _write_warmups(config, plan, folder / "warmup")
    if plan.sample_file:
        create_like(plan.sample_file, folder / RECORD, _NOT_EXECUTABLE)  # The writer fills it in.
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    (folder / "config.pbtxt").write_bytes((_HEADER + text).encode())


def _config(plan: ModelPlan) -> Any:
    packed = plan.report.manifest.packed
    # Triton hands over packed calls in batches whatever their signatures. Our backend merges only those that it may.
    max_batch_size = max(plan.report.max_batch_size, int(packed))
    batched = max_batch_size > 0
    config = triton.ModelConfig(
        name=plan.report.name,
        platform=plan.platform,
        backend=plan.backend,
        runtime=plan.runtime,
        max_batch_size=max_batch_size,
        default_model_filename=plan.artifact.name,
    )
    inputs, outputs = _tensors(plan.report.manifest)
    for spec in inputs:
        _describe_tensor(config.input.add(optional=spec.optional, allow_ragged_batch=packed), spec, batched=batched)
    for spec in outputs:
        _describe_tensor(config.output.add(), spec, batched=batched)
    if batched:
        config.dynamic_batching.SetInParent()
        config.dynamic_batching.max_queue_delay_microseconds = plan.batch_delay_us
    _add_instance_group(config, plan)
    for key, value in {**plan.parameters, parameters.MANIFEST: plan.report.manifest.dumps()}.items():
        config.parameters[key].string_value = value
    if plan.op_libraries:
        config.model_operations.op_library_filename.extend(plan.op_libraries)
    return config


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


def _add_instance_group(config: Any, plan: ModelPlan) -> None:
    group = config.instance_group.add(count=plan.instances, kind=triton.ModelInstanceGroup.KIND_CPU)
    if not plan.gpu:
        return
    group.kind = triton.ModelInstanceGroup.KIND_GPU
    # Each GPU gets its own instances, and a graph's state must have only one copy.
    group.gpus.extend((plan.gpus[:1] or [0]) if plan.report.manifest.stateful else plan.gpus)
    for name, settings in plan.accelerators.items():
        config.optimization.execution_accelerators.gpu_execution_accelerator.add(name=name, parameters=settings)


def _write_warmups(config: Any, plan: ModelPlan, folder: Path) -> None:
    """Write each warm-up input to a file in `folder`, and list it in `config`."""
    for number, warmup in enumerate(plan.warmups):
        folder.mkdir(exist_ok=True)
        inputs = {}
        for index, spec in enumerate(_tensors(plan.report.manifest)[0]):
            if (array := warmup.inputs.get(spec.name)) is not None:
                filename = f"sample{number}_input{index}"  # A tensor's name may not be a valid file name.
                if plan.sample_file:
                    create_like(plan.sample_file, folder / filename, _NOT_EXECUTABLE)
                (folder / filename).write_bytes(bytes(from_array(array, spec.dtype).data))
                dims = shapes.config_dims(array.shape, batched=config.max_batch_size > 0)
                inputs[spec.name] = triton.ModelWarmup.Input(
                    data_type=_data_type(spec), dims=dims, input_data_file=filename
                )
        for size in warmup.batch_sizes:
            config.model_warmup.add(name=f"sample{number}_batch{size}", batch_size=size, inputs=inputs)
