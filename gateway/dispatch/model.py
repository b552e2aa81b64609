"""A Triton model as the gateway sees it, read from its config."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import model_config_pb2

from tritongate_core.contract import parameters as keys
from tritongate_core.manifest import DEFAULT_SIGNATURE, PREDICT_METHOD, Manifest, ManifestError, TensorSpec
from tritongate_core.tensor import TRITON_DTYPES


@dataclass(frozen=True, slots=True)
class TritonModel:
    name: str
    manifest: Manifest
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    max_rows: int
    """Triton's max_batch_size; 0 if the model is not batched."""
    merges: bool
    """Whether Triton itself may merge its requests."""
    waits: bool
    """Whether Triton holds requests back to fill a batch."""
    instances: int
    native: bool
    """Whether a C++ backend runs it. Such a backend ignores the envelope."""
    lenient: bool = False
    """Whether its graph can be fed shapes other than those declared."""
    stamp: str = ""
    """Tells this config from another under the same name. backends/stamps.py is the other half."""


def read_model(config: Any, version: int) -> TritonModel:
    text = config.parameters[keys.MANIFEST].string_value if keys.MANIFEST in config.parameters else ""
    manifest = Manifest.loads(text) if text else _implied_manifest(config, version)
    native = config.runtime != "model.py"
    return TritonModel(
        name=config.name,
        manifest=manifest,
        inputs={spec.name: spec for spec in manifest.inputs},
        outputs={spec.name: spec for spec in manifest.outputs},
        max_rows=config.max_batch_size,
        merges=config.max_batch_size > 0 and config.HasField("dynamic_batching"),
        waits=config.dynamic_batching.max_queue_delay_microseconds > 0,
        instances=sum(max(group.count, 1) * max(len(group.gpus), 1) for group in config.instance_group) or 1,
        native=native,
        lenient=not native and config.backend == "tensorflow",
        stamp=f"{zlib.crc32(f'{config.max_batch_size} {text}'.encode()):08x}" if text else "",
    )


def _implied_manifest(config: Any, version: int) -> Manifest:
    """A model that we did not build is a service of its own name, with the tensors that its config lists."""

    def spec(tensor: Any, *, optional: bool = False) -> TensorSpec:
        label = model_config_pb2.DataType.Name(tensor.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")
        if label not in TRITON_DTYPES:
            raise ManifestError(f"its tensor {tensor.name!r} has type {label}, which the gateway cannot carry")
        rows = (-1,) if config.max_batch_size else ()
        return TensorSpec(tensor.name, TRITON_DTYPES[label], (*rows, *tensor.dims), optional)

    return Manifest(
        service=config.name,
        version=version,
        signatures={DEFAULT_SIGNATURE: PREDICT_METHOD},
        default_signature=DEFAULT_SIGNATURE,
        models=(config.name,),
        inputs=tuple(spec(tensor, optional=tensor.optional) for tensor in config.input),
        outputs=tuple(spec(tensor) for tensor in config.output),
    )
