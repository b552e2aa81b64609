"""A plan as config.pbtxt and its warm-up files, made through Triton's own ModelConfig message."""

from __future__ import annotations

from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from model_repository_tools.formats.signature import OpenedExport
from model_repository_tools.planning.plan import Plan
from model_repository_tools.sources.service import ServiceConfig
from tritongate_core.contract import parameters as keys
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import STRING, from_array

_HEADER = "# Written by `tritongate build`, which overwrites any change. Put settings in the YAML instead.\n"


def model_files(plan: Plan, opened: OpenedExport, service: ServiceConfig) -> dict[str, bytes]:
    """Every file of the Triton model but the export itself, by its path in the model's folder."""
    report = plan.report
    config = triton.ModelConfig(
        name=report.name,
        platform=opened.platform,
        backend=opened.backend,
        max_batch_size=report.max_batch_size,
        default_model_filename=opened.artifact.name,
    )
    for spec in report.manifest.inputs:
        _describe(config.input.add(optional=spec.optional), spec, batched=report.max_batch_size > 0)
    for spec in report.manifest.outputs:
        _describe(config.output.add(), spec, batched=report.max_batch_size > 0)
    if report.max_batch_size:
        config.dynamic_batching.SetInParent()
        config.dynamic_batching.max_queue_delay_microseconds = plan.scheduling.batch_delay_us or 0
    _place(config, plan, service)
    parameters = {**opened.parameters, keys.MANIFEST: report.manifest.dumps()}
    if opened.backend == "tensorflow":
        parameters[keys.SIGNATURE] = plan.signature
    if service.packages:
        parameters[keys.PACKAGES] = ",".join(service.packages)
    for key, value in parameters.items():
        config.parameters[key].string_value = value
    if service.op_libraries:
        config.model_operations.op_library_filename.extend(service.op_libraries)
    files = _add_warmups(config, plan)
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    return {"config.pbtxt": (_HEADER + text).encode(), **files}


def _data_type(spec: TensorSpec) -> Any:
    return triton.DataType.Value("TYPE_STRING" if spec.dtype is STRING else f"TYPE_{spec.dtype.triton}")


def _describe(tensor: Any, spec: TensorSpec, *, batched: bool) -> None:
    """gateway/dispatch/layout.py is the other half of these rules."""
    tensor.name, tensor.data_type = spec.name, _data_type(spec)
    dims = (-1,) if spec.shape is None else spec.shape[1:] if batched else spec.shape
    tensor.dims.extend([size or -1 for size in dims] or [1])
    if batched and not dims:
        tensor.reshape.SetInParent()


def _place(config: Any, plan: Plan, service: ServiceConfig) -> None:
    group = config.instance_group.add(count=plan.scheduling.instances or 1, kind=triton.ModelInstanceGroup.KIND_CPU)
    if service.device != "gpu":
        return
    group.kind = triton.ModelInstanceGroup.KIND_GPU
    if plan.report.manifest.stateful:
        group.gpus.append(0)  # Otherwise each GPU gets an instance, with a state of its own.
    if service.tensorrt:
        accelerator = config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="tensorrt")
        accelerator.parameters["precision_mode"] = "FP16" if service.mixed_precision else "FP32"
    elif service.mixed_precision:
        config.optimization.execution_accelerators.gpu_execution_accelerator.add(name="auto_mixed_precision")


def _add_warmups(config: Any, plan: Plan) -> dict[str, bytes]:
    files = {}
    for number, warmup in enumerate(plan.warmups):
        inputs = {}
        for index, spec in enumerate(plan.report.manifest.inputs):
            if (array := warmup.inputs.get(spec.name)) is not None:
                filename = f"sample{number}_input{index}"  # A tensor's own name may not be fit for a file.
                files[f"warmup/{filename}"] = bytes(from_array(array, spec.dtype).data)
                dims = array.shape[1:] if config.max_batch_size else array.shape
                inputs[spec.name] = triton.ModelWarmup.Input(
                    data_type=_data_type(spec), dims=dims or [1], input_data_file=filename
                )
        for size in warmup.batch_sizes:
            config.model_warmup.add(name=f"sample{number}_batch{size}", batch_size=size, inputs=inputs)
    return files
