"""Opens small graphs in the test's own process, which is quick enough to decide on batching for hundreds of them."""

import functools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from model_repository_tools.backends.batch import row_count
from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.batching import decide_batching
from model_repository_tools.planning.probe import find_difference
from model_repository_tools.planning.synthesis import find_synthesiser
from model_repository_tools.planning.trial import Trial, take_rows
from model_repository_tools.row_check.onnx.tracer import Tracer
from model_repository_tools.sources.service import Scheduling
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import DTYPES


class OnnxGraph:
    """`graph.Add(x, 1.0)` adds a node and returns its output's name. Any input but a name becomes a constant."""

    def __init__(self):
        self.nodes, self.constants = [], []

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, list(map(self._name, inputs)), names, **attributes))
            return names[0]

        return add

    def _name(self, value):
        if isinstance(value, str):
            return value
        array, name = np.asarray(value), f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array.astype("f") if array.dtype.kind == "f" else array, name))
        return name

    def run(self, inputs, outputs):
        return dict(zip(outputs, self._session.run(outputs, inputs), strict=True))

    def signature(self, inputs, result):
        """`inputs` gives each name its type and its shape after the rows."""
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["n", *shape])
            for name, (dtype, shape) in inputs.items()
        ]
        nodes = [*self.nodes, helper.make_node("Identity", [result], ["y"])]
        output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(nodes, "graph", declared, [output], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
        tracer, options = Tracer(model, list(inputs)), onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return _signature(inputs, self, functools.partial(tracer.trace, self))


def tensorflow_signature(inputs, function):
    """`function` makes the output from a placeholder for each input."""
    import tensorflow as tf

    from model_repository_tools.backends.tensorflow_graph import endpoints
    from model_repository_tools.backends.tensorflow_signature import SignatureRunner
    from model_repository_tools.row_check.savedmodel import tracer

    v1 = tf.compat.v1
    with tf.Graph().as_default():
        fed = {name: v1.placeholder(dtype, [None, *shape], name) for name, (dtype, shape) in inputs.items()}
        ends = {name: v1.saved_model.build_tensor_info(end) for name, end in fed.items()}
        definition = v1.MetaGraphDef().signature_def["y"]
        definition.MergeFrom(type(definition)(inputs=ends, outputs={"y": {"name": function(*fed.values()).name}}))
        session = v1.Session(config=tracer.session_config())
    sides = endpoints(definition.inputs), endpoints(definition.outputs)
    runner = SignatureRunner(session, *sides, {}, stateless=False, on_gpu=False)
    return _signature(inputs, runner, functools.partial(tracer.trace, session, runner))


def _signature(inputs, runner, trace):
    specs = tuple(
        TensorSpec(name, DTYPES[dtype], (-1, *(-1 if size is None else size for size in shape)))
        for name, (dtype, shape) in inputs.items()
    )
    outputs = (TensorSpec("y", DTYPES["float32"], (-1,)),)
    return Signature("test", "", specs, outputs, runner, trace, rows_declared_equal=True)


def batching(signature, mode=None):
    """Return "on", or the reason why batching is off."""
    decision = decide_batching(Trial(signature, synthesiser=find_synthesiser(signature)[0]), Scheduling(mode))
    return "on" if decision.max_batch_size else decision.reason


def merging_changes_answers(signature, inputs):
    alone = [signature.run(take_rows(inputs, [row]))["y"] for row in range(row_count(inputs))]
    return find_difference({"y": np.concatenate(alone)}, signature.run(inputs)) is not None
