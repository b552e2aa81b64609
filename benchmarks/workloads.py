"""The models that are measured, and requests for them."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from model_repository_tools.backends.runner import Loader, Runner, Runtime
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.model_formats import ONNX, SAVEDMODEL
from tritongate_core.tensor import Arrays

_FEATURES = 10  # string features, and as many integer ones


@dataclass(frozen=True)
class Workload:
    name: str
    export: Callable[[Path], Path]
    request: Callable[[np.random.Generator], Arrays]
    """Makes a request of one row."""


def open_runner(export: Path) -> Runner:
    """Load an export in this process, without Triton. Only its own framework is imported."""
    backend = (ONNX if export.is_file() else SAVEDMODEL).backend
    load: Loader = importlib.import_module(f"model_repository_tools.backends.{backend}_runner").load
    return load(export, Runtime(), {}).runner(DEFAULT_SIGNATURE, stateless=False)


def _weights(*shapes: tuple[int, ...]) -> list[Any]:
    random = np.random.default_rng(0)
    return [(random.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32) for shape in shapes]


def _save_onnx(path: Path, nodes: list[Any], width: list[int], weights: dict[str, Any]) -> Path:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", *width])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 10])
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, path.stem, [x], [y], initializers)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def mlp_onnx(folder: Path, inputs: int = 784, hidden: int = 256) -> Path:
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("MatMul", ["b", "w2"], ["c"]),
        helper.make_node("Softmax", ["c"], ["y"]),
    ]
    w1, w2 = _weights((inputs, hidden), (hidden, 10))
    return _save_onnx(folder / "mlp.onnx", nodes, [inputs], {"w1": w1, "w2": w2})


def image_onnx(folder: Path) -> Path:
    """Computes almost nothing, so that the benchmark measures the cost of moving the tensor."""
    nodes = [
        helper.make_node("GlobalAveragePool", ["x"], ["a"]),
        helper.make_node("Flatten", ["a"], ["b"]),
        helper.make_node("MatMul", ["b", "w"], ["y"]),
    ]
    return _save_onnx(folder / "image.onnx", nodes, [3, 224, 224], {"w": _weights((3, 10))[0] * 100})


def _save_tensorflow(path: Path, weights: list[Any], function: Callable[..., Any], specs: dict[str, Any]) -> Path:
    import tensorflow as tf

    module = tf.Module()
    module.weights = [tf.Variable(array) for array in weights]
    serve = tf.function(lambda **inputs: {"y": function(inputs, *module.weights)})
    typed = {name: tf.TensorSpec(shape, dtype, name) for name, (shape, dtype) in specs.items()}
    tf.saved_model.save(module, str(path), serve.get_concrete_function(**typed))
    return path


def mlp_savedmodel(folder: Path, inputs: int = 784, hidden: int = 256) -> Path:
    import tensorflow as tf

    def mlp(given: dict[str, Any], w1: Any, w2: Any) -> Any:
        return tf.nn.softmax(tf.nn.relu(given["x"] @ w1) @ w2)

    weights = _weights((inputs, hidden), (hidden, 10))
    return _save_tensorflow(folder / "mlp", weights, mlp, {"x": ([None, inputs], "float32")})


def features_savedmodel(folder: Path) -> Path:
    import tensorflow as tf

    def score(given: dict[str, Any], table: Any, dense: Any) -> Any:
        ids = [tf.strings.to_hash_bucket_fast(v, 1000) if v.dtype == tf.string else v % 1000 for v in given.values()]
        return tf.sigmoid(tf.concat([tf.gather(table, column) for column in ids], axis=1) @ dense * 30)

    specs = {f"{dtype}{index}": ([None], dtype) for dtype in ("string", "int64") for index in range(_FEATURES)}
    return _save_tensorflow(folder / "features", _weights((1000, 8), (16 * _FEATURES, 1)), score, specs)


def _floats(*shape: int) -> Callable[[np.random.Generator], Arrays]:
    return lambda random: {"x": random.random((1, *shape), np.float32)}


def _features(random: np.random.Generator) -> Arrays:
    strings = {f"string{i}": np.array([b"item_%d" % random.integers(10**6)], object) for i in range(_FEATURES)}
    return strings | {f"int64{i}": random.integers(2**40, size=1) for i in range(_FEATURES)}


MLP = Workload("mlp-onnx", mlp_onnx, _floats(784))
IMAGE = Workload("image-600kb", image_onnx, _floats(3, 224, 224))
WORKLOADS = (
    MLP,
    Workload("mlp-savedmodel", mlp_savedmodel, _floats(784)),
    IMAGE,
    Workload("features-20", features_savedmodel, _features),
)
