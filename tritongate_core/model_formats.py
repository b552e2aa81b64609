"""The table of model formats. A format is one row here, one folder and one runner: see docs/architecture.md."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFormat:
    name: str
    """Its folder in model_repository_tools/formats."""
    title: str
    """What messages call such a model."""
    backend: str
    """The Triton backend that its configs name. Ours runs it with model_repository_tools/backends/<backend>_runner."""
    platform: str
    """The config's `platform`; empty if Triton has no native backend for it."""
    filename: str
    """What the export is called in a Triton model's version folder."""
    extra: str
    """The extra of Tritongate that installs its framework."""
    modules: tuple[str, ...]
    """What must be importable to build it."""
    threads_parameter: str = ""
    """The config parameter that sets the threads of one operation, as the native backend names it."""
    checks_own_shapes: bool = False
    """Whether our backend can feed the graph shapes other than the declared ones, and leave it to object."""


SAVEDMODEL = ModelFormat(
    name="savedmodel",
    title="a SavedModel",
    backend="tensorflow",
    platform="tensorflow_savedmodel",
    filename="model.savedmodel",
    extra="tensorflow",
    modules=("tensorflow",),
    threads_parameter="TF_NUM_INTRA_THREADS",
    checks_own_shapes=True,
)
ONNX = ModelFormat(
    name="onnx",
    title="an ONNX model",
    backend="onnxruntime",
    platform="onnxruntime_onnx",
    filename="model.onnx",
    extra="onnx",
    modules=("onnx", "onnxruntime"),
    threads_parameter="intra_op_thread_count",
)
MINDIR = ModelFormat(
    name="mindir",
    title="a MindIR model",
    backend="mindir",
    platform="",
    filename="model.mindir",
    extra="mindir",
    modules=("mindspore",),
)
FORMATS = (SAVEDMODEL, ONNX, MINDIR)
BY_BACKEND = {model_format.backend: model_format for model_format in FORMATS}

SERVABLE_BACKEND = "servable"
"""Runs a servable's Python stages. A servable is not a model format: it declares models of the formats above."""
