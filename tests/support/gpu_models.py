"""Small models that show the defaults for a GPU, with a stand-in or on a real one."""

import numpy as np
import onnx

from tests.support.small_graphs import OnnxGraph

LOOKUP = """(int32[n] x) => (float[n] y) <float[3] table = {1, 2, 3}>
    { wide = Cast<to = 7>(x) y = Gather(table, wide) }"""
BFLOAT16 = """(float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 0, 0, 1}>
    { a = Cast<to = 16>(x) b = Cast<to = 16>(w) m = MatMul(a, b) y = Cast<to = 1>(m) }"""


def save_onnx(path, graph, inputs, result):
    """`inputs` gives each name its type and shape."""
    declared = [onnx.helper.make_tensor_value_info(name, *spec) for name, spec in inputs.items()]
    output = onnx.helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, ["n", None])
    body = onnx.helper.make_graph(graph.nodes, "graph", declared, [output], graph.constants)
    onnx.save(onnx.helper.make_model(body, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9), path)
    return path


def save_tensorflow(path, function, spec, table=None):
    import tensorflow as tf

    module = tf.Module()
    module.table = table
    signature = tf.function(lambda x: {"y": function(x)}, autograph=False).get_concrete_function(spec)
    tf.saved_model.save(module, str(path), signature)
    return path


def half_precision(path, coupling):
    """Float32 at its ends, and float16 inside."""
    graph, random = OnnxGraph(), np.random.default_rng(0)
    x = graph.Cast("x", to=onnx.TensorProto.FLOAT16)
    for _ in range(6):
        x = graph.Tanh(graph.MatMul(x, graph.Cast(random.normal(0, 1 / 12, (256, 256)), to=onnx.TensorProto.FLOAT16)))
    y = graph.Cast(x, to=onnx.TensorProto.FLOAT)
    y = graph.Add(y, graph.Mul(graph.Cast(graph.Shape(y, end=1), to=1), coupling)) if coupling else y
    return save_onnx(path, graph, {"x": (onnx.TensorProto.FLOAT, ["n", 256])}, y)
