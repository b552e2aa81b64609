"""Checks that the machine has the shared memory and the GPU memory that a model repository will need.

Both needs are estimates from the configs, since nothing is loaded. They leave out what cannot be known beforehand: the
length of an axis that varies, and a model's activations. So a machine that passes may still run out.
"""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tritongate.doctor.machine import Gpu
from tritongate.supervisor.process import preflight
from tritongate.supervisor.triton.repository import ModelFolder, read_models
from tritongate_core.contract import parameters
from tritongate_core.errors import UserError
from tritongate_core.manifest import SignatureSpec

_FIRST_REGION_BYTES = 1 << 20
_CUDA_CONTEXT_BYTES = 256 << 20  # Each process that uses a GPU takes at least about this much of it.


def check_shared_memory(repository: Path) -> str:
    """Each instance's region grows to fit its largest call and reply. A reload needs the largest one twice more."""
    regions = [(_region_bytes(model), model.min_processes) for model in _read(repository) if model.min_processes]
    needed = sum(size * count for size, count in regions) + 2 * max((size for size, _ in regions), default=0)
    free = preflight.check_shared_memory()
    found = f"full batches need about {needed >> 20} MB, and {free >> 20} MB are free"
    if 0 < free < needed:  # A tmpfs without a limit reports no size at all.
        raise UserError(
            f"{found}; enlarge /dev/shm (Docker: --shm-size; the chart: triton.sharedMemory), or lower max_batch_size"
        )
    return found


def check_gpu_memory(repository: Path, gpus: Sequence[Gpu]) -> str:
    needed: Counter[int] = Counter()
    for model in _read(repository):
        for group in model.config.instance_group:
            for index in (group.gpus or range(len(gpus))) if group.kind == group.KIND_GPU else ():
                if index >= len(gpus):
                    raise UserError(f"{model.name} is placed on GPU {index}, which is absent; correct its `gpus`")
                needed[index] += (group.count or 1) * _gpu_bytes(model)
    findings = []
    for index, size in sorted(needed.items()):
        findings.append(f"GPU {index} needs at least {size >> 20} of its {gpus[index].memory_bytes >> 20} MB")
        if size > gpus[index].memory_bytes:
            raise UserError(
                f"{findings[-1]}; spread the services with `gpus`, lower `instances`, or give `gpu_memory_mb` to a "
                "service whose tables stay on the CPU"
            )
    return "; ".join(findings) or "no model is placed on a GPU; build with --device gpu to change that"


def _read(repository: Path) -> list[ModelFolder]:
    if not (models := [model for model in read_models(repository) if model.config.ListFields()]):
        raise UserError(f"{repository} holds no model; name the folder that `tritongate build` wrote")
    return models


def _region_bytes(model: ModelFolder) -> int:
    def batch_bytes(signature: SignatureSpec) -> int:
        rows, tensors = signature.max_batch_size or 1, (*signature.inputs, *signature.outputs)
        return rows * sum(math.prod(map(abs, one.shape or ())) * one.dtype.numpy.itemsize for one in tensors)

    return max([_FIRST_REGION_BYTES, *map(batch_bytes, model.manifest.signatures if model.manifest else ())])


def _gpu_bytes(model: ModelFolder) -> int:
    """An instance may grow to its cap. Without one, it holds at least its weights."""
    weights = sum(file.size for file in model.files if "warmup" not in Path(file.path).relative_to(model.folder).parts)
    cap = model.config.parameters[parameters.GPU_MEMORY].string_value
    return (int(cap) if cap.isdecimal() else weights) + (_CUDA_CONTEXT_BYTES if model.min_processes else 0)
