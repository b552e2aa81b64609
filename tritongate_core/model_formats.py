"""The table of model formats. A format is one row here, one folder and one runner: see the architecture page."""

from dataclasses import dataclass
from pathlib import Path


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
    """Whether our backend can feed the graph shapes other than the declared ones, and let the graph reject them."""
    marker_files: tuple[str, ...] = ()
    """If an export is a folder: the files of which it holds one. Empty if an export is a file, known by its suffix."""
    magic: bytes = b""
    """The first bytes of an export, which identify a file that lacks the suffix, such as a download."""
    standalone: bool = True
    """Whether an export can be a service by itself. If not, only a servable can declare it."""
    orders_tensors: bool = True
    """Whether an export keeps its inputs and outputs in an order. If not, a servable's stages take them by name."""
    strings_are_text: bool = False
    """Whether its string tensors hold UTF-8 text, and not arbitrary bytes."""
    environment: tuple[tuple[str, str], ...] = ()
    """The variables with which a build starts the process that imports its framework."""

    @property
    def own_backend(self) -> str:
        """The name by which a config asks for our backend, even if Triton has a native one.

        A config's `runtime` is not enough. Once Triton has loaded a Python-based backend, it gives that one to every
        later model of the same backend name.
        """
        return f"tritongate_{self.backend}" if self.platform else self.backend

    @property
    def suffix(self) -> str:
        return Path(self.filename).suffix

    def matches(self, path: Path) -> bool:
        if self.marker_files:
            return any((path / name).is_file() for name in self.marker_files)
        return path.suffix.lower() == self.suffix and path.is_file()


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
    marker_files=("saved_model.pb", "saved_model.pbtxt"),
    orders_tensors=False,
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
    magic=b"\x08",
    strings_are_text=True,
)
MINDIR = ModelFormat(
    name="mindir",
    title="a MindIR model",
    backend="mindir",
    platform="",
    filename="model.mindir",
    extra="mindir",
    modules=("mindspore",),
    standalone=False,
    # MindSpore's generated protobuf code is so old that only the pure Python protobuf loads it.
    environment=(("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python"),),
)
FORMATS = (SAVEDMODEL, ONNX, MINDIR)
STANDALONE = tuple(model_format for model_format in FORMATS if model_format.standalone)
BY_NAME = {model_format.name: model_format for model_format in FORMATS}
BY_BACKEND = {name: row for row in FORMATS for name in (row.backend, row.own_backend)}

SERVABLE_BACKEND = "servable"
"""Runs a servable's Python stages. A servable is not a model format: it declares models of the formats above."""


def recognise(path: Path) -> ModelFormat | None:
    """The standalone format of the export at `path`, judged by file names alone."""
    return next((model_format for model_format in STANDALONE if model_format.matches(path)), None)
