"""Runs a SavedModel's signatures in a TensorFlow session."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, rewriter_config_pb2

from tritongate_core.contract import parameters as keys

from .optimizer.plan import rewrite_signature
from .runner import LoadedExport, LoadError, NotOptimizedError, Runtime, ServingRunner
from .tensorflow_devices import place
from .tensorflow_graph import endpoints, error_text, read_meta_graph
from .tensorflow_loader import make_loadable, open_session
from .tensorflow_optimized import OptimizedRunner
from .tensorflow_signature import SignatureRunner


def load(path: Path, runtime: Runtime, parameters: Mapping[str, str]) -> LoadedExport:
    model = SavedModel(path, read_meta_graph(path, parameters.get(keys.TAGS, "serve").split(",")), runtime)
    optimized = json.loads(parameters.get(keys.OPTIMIZE, "[]")) if runtime.gpu is None else []
    return _OptimizedModel(model, optimized) if optimized else model


@dataclass(frozen=True)
class _OptimizedModel:
    model: SavedModel
    signatures: Sequence[str]
    """Those that the build found fit to be rewritten."""

    def runner(self, signature: str, *, stateless: bool) -> ServingRunner:
        if signature in self.signatures:
            try:
                return self.model.optimized_runner(signature)
            except NotOptimizedError as reason:  # The build may have had another release of TensorFlow.
                print(f"signature {signature!r} runs as it was exported, because {reason}", file=sys.stderr)
        return self.model.runner(signature, stateless=stateless)


class SavedModel:
    """A loaded MetaGraph."""

    def __init__(self, path: Path, meta_graph: Any, runtime: Runtime, config: Any = None) -> None:
        make_loadable(meta_graph, runtime)
        # TensorFlow's default is on. The switch is for the whole process, and each model has its own.
        tf.config.experimental.enable_tensor_float_32_execution(runtime.tf32)
        self._on_gpu = runtime.gpu is not None
        session_config = _session_config(runtime)
        if config is not None:
            session_config.MergeFrom(config)
        place(meta_graph.graph_def, on_gpu=self._on_gpu)
        self._signatures, self._graph_def = meta_graph.signature_def, meta_graph.graph_def
        self.session = open_session(path, meta_graph, session_config)

    def runner(self, signature: str, *, stateless: bool = False) -> SignatureRunner:
        if signature not in self._signatures:
            raise LoadError(f"it has no signature {signature!r}; it has {', '.join(sorted(self._signatures))}")
        definition = self._signatures[signature]
        defaults = {name: tf.make_ndarray(value) for name, value in definition.defaults.items()}
        inputs, outputs = endpoints(definition.inputs), endpoints(definition.outputs)
        return SignatureRunner(self.session, inputs, outputs, defaults, stateless=stateless, on_gpu=self._on_gpu)

    def optimized_runner(self, signature: str) -> OptimizedRunner:
        """Only for a model whose state no call changes. Raises NotOptimizedError; the original can still serve."""
        original = self.runner(signature, stateless=True)
        try:
            plan = rewrite_signature(self.session, self._graph_def, original.inputs, original.outputs)
            return OptimizedRunner(original, plan)
        except (tf.errors.OpError, ValueError, KeyError, TypeError, AttributeError, OSError) as error:
            raise NotOptimizedError(f"it could not be rewritten ({error_text(error)})") from error


def _session_config(runtime: Runtime) -> Any:
    config = config_pb2.ConfigProto(allow_soft_placement=True, intra_op_parallelism_threads=runtime.threads)
    # Threads that spin while they wait for an op take the cores that Triton and the gateway need.
    config.experimental.disable_thread_spinning = True
    if runtime.gpu is None:
        config.device_count["GPU"] = 0
        return config
    if runtime.gpu >= len(tf.config.list_physical_devices("GPU")):
        raise LoadError(
            f"Triton assigned GPU {runtime.gpu}, but TensorFlow cannot use it; "
            "install tensorflow[and-cuda], or build with --device cpu"
        )
    if runtime.tensorrt:
        raise LoadError("TensorRT for a SavedModel needs Triton's native TensorFlow backend; build without --tensorrt")
    config.gpu_options.visible_device_list = str(runtime.gpu)
    config.gpu_options.allow_growth = True
    if runtime.gpu_bytes:
        config.gpu_options.experimental.virtual_devices.add(memory_limit_mb=[runtime.gpu_bytes / 2**20])
    if runtime.mixed_precision:
        config.graph_options.rewrite_options.auto_mixed_precision = rewriter_config_pb2.RewriterConfig.ON
    return config
