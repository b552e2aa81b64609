"""Chooses a model's instances and threads, and the settings of a GPU that give the CPU's answers.

They are written in the native ONNX backend's terms, which our backend reads too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from model_repository_tools.formats.export import OpenedExport
from model_repository_tools.planning.analysis import SignatureAnalysis
from model_repository_tools.planning.report import new_config
from model_repository_tools.sources.service import ServiceConfig, Target
from tritongate_core.contract import parameters as keys
from tritongate_core.files import list_files
from tritongate_core.manifest import Manifest, TensorSpec
from tritongate_core.model_formats import ONNX
from tritongate_core.tensor import STRING

_ENGINE_CACHE = "/tmp/tritongate-engines"  # On Triton's host. A repository is often mounted read-only.
_SMALL_MODEL_BYTES = 1 << 20
_ACTIVATION_BYTES = 1 << 30  # A sixteenth of a T4, the smallest GPU, so that several models fit.
_TF32_VARIABLE = "unless Triton is started with NVIDIA_TF32_OVERRIDE=0"


@dataclass
class Tuning:
    config: Any
    parameters: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def tune(
    service: ServiceConfig,
    opened: OpenedExport,
    name: str,
    manifest: Manifest,
    analyses: Sequence[SignatureAnalysis],
    *,
    ours: bool,
) -> Tuning:
    delays = [analysis.scheduling.batch_delay_us or 0 for analysis in analyses if analysis.batching.max_batch_size]
    instances = max(analysis.scheduling.instances or 1 for analysis in analyses)
    tuning = Tuning(new_config(opened.format.backend, instances, max(delays, default=0)))
    (group,) = tuning.config.instance_group
    if manifest.stateful:
        group.count = 1
    elif service.concurrency and service.target is Target.TRITONGATE and not (ours or manifest.internal):
        group.count *= service.concurrency
        tuning.notes.append(
            f"a native instance runs one call at a time, so concurrency makes {group.count} copies of the weights"
        )
    _tune_threads(tuning, service, opened, ours=ours)
    if service.device != "gpu":
        return tuning
    group.kind = group.KIND_GPU
    # Each GPU gets its own instances, and a graph's state must have only one copy.
    group.gpus.extend((service.gpus[:1] or [0]) if manifest.stateful else service.gpus)
    if service.gpu_memory_mb:
        copies = group.count * (len(manifest.models) - manifest.internal)  # A servable's stages run on the CPU.
        tuning.parameters[keys.GPU_MEMORY] = str((service.gpu_memory_mb << 20) // copies)
        if service.tensorrt or (opened.format is not ONNX and not ours):
            tuning.notes.append("gpu_memory_mb does not limit TensorRT, or the native TensorFlow backend")
    if service.tf32:
        tuning.parameters[keys.TF32] = "1"
    accelerators = tuning.config.optimization.execution_accelerators.gpu_execution_accelerator
    if service.tensorrt:
        accelerators.add(name="tensorrt", parameters={"precision_mode": "FP16" if service.mixed_precision else "FP32"})
    elif service.mixed_precision:
        accelerators.add(name="auto_mixed_precision")
    if opened.format is ONNX:
        _tune_onnx_runtime(tuning, service, analyses[0], f"{name}-{manifest.build}", ours=ours)
    # Neither TensorRT nor the native TensorFlow backend has a setting for it.
    uncontrolled = service.tensorrt or (service.triton_release and opened.format is not ONNX)
    if uncontrolled and not (ours or service.tf32 or service.mixed_precision):
        tuning.notes.append(f"the native backend computes it in TF32, {_TF32_VARIABLE}")
    return tuning


def activation_bytes(service: ServiceConfig) -> int | None:
    """The memory that one call's activations may take on a GPU. None on a CPU."""
    if service.device != "gpu":
        return None
    half_of_limit = (service.gpu_memory_mb or 0) * 2**19 // (service.scheduling.instances or 1)
    return half_of_limit or _ACTIVATION_BYTES  # The other half is for the weights.


def _tune_threads(tuning: Tuning, service: ServiceConfig, opened: OpenedExport, *, ours: bool) -> None:
    parameter = opened.format.threads_parameter
    if parameter and service.threads:
        tuning.parameters[parameter] = str(service.threads)
    elif opened.format is ONNX and not ours:
        # The native backend's further threads spin between calls, on the cores that every other model needs.
        tuning.parameters |= {parameter: "1", keys.DEFAULT_THREADS: "1"}
        size = sum(file.stat().st_size for file in list_files(opened.artifact))
        if service.device == "cpu" and size > _SMALL_MODEL_BYTES:
            tuning.notes.append(
                "on the native backend a call gets one thread, since idle ones would spin; "
                "to use more cores, set instances or threads"
            )


def _tune_onnx_runtime(
    tuning: Tuning, service: ServiceConfig, analysis: SignatureAnalysis, key: str, *, ours: bool
) -> None:
    """`key` is unique to this model and its weights, and safe in a file name."""
    # 1 is the heuristic search. The native backend overwrites the accelerator's own setting of it with this one.
    tuning.parameters["cudnn_conv_algo_search"] = "1"
    if service.tensorrt and not (ours or service.triton_release or service.target is Target.TRITONGATE):
        # A release refuses a TensorRT parameter that it does not know, and such a repository may be for an old one.
        tuning.notes.append(
            "TensorRT may build engines inside requests; --triton-release adds shape profiles and a cache"
        )
        return
    accelerators = tuning.config.optimization.execution_accelerators.gpu_execution_accelerator
    accelerators.add(name="cuda", parameters={"use_tf32": str(int(service.tf32))})
    if not service.tensorrt:
        return
    cache = {"trt_engine_cache_enable": "true", "trt_engine_cache_path": _ENGINE_CACHE, "trt_engine_cache_prefix": key}
    inputs = [spec for spec in analysis.signature.inputs if spec.shape is None or -1 in spec.shape]
    profiles = _shape_profiles(inputs, analysis)
    accelerators[0].parameters.update(cache | profiles)
    if inputs and not profiles:
        tuning.notes.append(
            "its shapes have no known bounds, so TensorRT builds an engine inside each request that exceeds those seen "
            "before; give the smallest and the largest request with --warmup, and set max_batch_size"
        )


def _shape_profiles(inputs: Sequence[TensorSpec], analysis: SignatureAnalysis) -> dict[str, str]:
    """A request outside a profile fails, so there is one only if the batch size bounds every dynamic axis."""
    largest = analysis.batching.max_batch_size
    if not inputs or not largest or not all(map(_fits_a_profile, inputs)):
        return {}
    typical = min(analysis.batching.trial_rows, math.isqrt(largest))
    return {
        f"trt_profile_{bound}_shapes": ",".join(
            f"{spec.name}:{'x'.join(map(str, (rows, *(spec.shape or ())[1:])))}" for spec in inputs
        )
        for bound, rows in (("min", 1), ("opt", typical), ("max", largest))
    }


def _fits_a_profile(spec: TensorSpec) -> bool:
    """A profile's syntax has no escape for the separators in a name."""
    bounded = spec.shape is not None and -1 not in spec.shape[1:]
    return bounded and spec.dtype is not STRING and not {":", ","} & set(spec.name)
