"""Traces a signature with TensorFlow's own step statistics."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tensorflow.core.protobuf import config_pb2

from model_repository_tools.backends.tensorflow_graph import all_nodes, data_inputs, node_name, tensor_name
from model_repository_tools.backends.tensorflow_signature import SignatureRunner
from model_repository_tools.row_check.facts import Op
from model_repository_tools.row_check.savedmodel.flow_rules import with_control_flow
from model_repository_tools.row_check.savedmodel.rules import is_stateful, rule
from model_repository_tools.row_check.trace import Trace
from tritongate_core.tensor import Arrays

_MUST_COMPILE = "_XlaMustCompile"
_ALIAS_PREFIX = re.compile(r"^(_Mkl(Native)?|Ref)")  # oneDNN's ops, and those for TensorFlow 1's variables.


def session_config() -> Any:
    """Inline functions, so that a trace sees inside them, and turn off op fusion and constant folding."""
    config = config_pb2.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = config_pb2.OptimizerOptions.L0
    config.graph_options.optimizer_options.do_function_inlining = True
    return config


def allow_inlining(graph_def: Any) -> None:
    """TensorFlow does not inline a function with device-specific implementations, such as Keras 2's LSTM and GRU."""
    for function in graph_def.library.function:
        function.attr.pop("api_implements", None)


def must_compile(function: Any) -> bool:
    return _MUST_COMPILE in function.attr and bool(function.attr[_MUST_COMPILE].b)


def drop_compilation(graph_def: Any) -> None:
    """Make the functions with `jit_compile` ordinary ones, since a trace cannot see inside what XLA compiles."""
    for function in filter(must_compile, graph_def.library.function):
        function.attr.pop("_noinline", None)
    for holder in (*graph_def.library.function, *all_nodes(graph_def)):
        holder.attr.pop(_MUST_COMPILE, None)


def trace(session: Any, runner: SignatureRunner, inputs: Arrays) -> Trace:
    options = config_pb2.RunOptions(trace_level=config_pb2.RunOptions.SOFTWARE_TRACE, output_partition_graphs=True)
    metadata = config_pb2.RunMetadata()
    session.run([end.tensor for end in runner.outputs.values()], runner.feeds(inputs), options, metadata)
    shapes: dict[str, tuple[int, ...] | None] = {}
    for device in metadata.step_stats.dev_stats:
        for node in device.node_stats:
            for output in node.output:
                shape = tuple(dim.size for dim in output.tensor_description.shape.dim)
                if shapes.setdefault(tensor := f"{node.node_name}:{output.slot}", shape) != shape:
                    shapes[tensor] = None
    nodes = {node.name: node for graph in metadata.partition_graphs for node in graph.node}
    sources = {name: _input_tensors(node) for name, node in nodes.items()}
    # Between devices a tensor goes from a _Send to the _Recv that names it.
    sent = {node.attr["tensor_name"].s: sources[name] for name, node in nodes.items() if node.op.endswith("Send")}
    sources |= {name: sent[node.attr["tensor_name"].s] for name, node in nodes.items() if node.op.endswith("Recv")}
    results = tuple(tensor for name, node in nodes.items() if node.op == "_Retval" for tensor in sources[name])
    # The session feeds the tensor `x:0` through a node named `_arg_x_0_<index>`.
    arguments = {name.rpartition("_")[0]: f"{name}:0" for name, node in nodes.items() if node.op == "_Arg"}
    fed = {key: "_arg_" + "_".join(end.tensor.rsplit(":", 1)) for key, end in runner.inputs.items()}
    used = {key: arguments.pop(name) for key, name in fed.items() if name in arguments}
    if arguments:
        raise LookupError("TensorFlow has changed how it names what it feeds")
    of_any_length = [used[key] for key in used if not (declared := runner.inputs[key].shape) or -1 in declared[1:]]
    return Trace(with_control_flow(_ops(nodes, sources, shapes), of_any_length), used, results, shapes)


def _input_tensors(node: Any) -> tuple[str, ...]:
    return tuple(map(tensor_name, data_inputs(node)))


def _ops(nodes: Mapping[str, Any], sources: Mapping[str, tuple[str, ...]], traced: Iterable[str]) -> list[Op]:
    counts = {name: 2 if node.op.endswith("Switch") else 1 for name, node in nodes.items()}
    for tensor in itertools.chain(traced, *sources.values()):
        name, _, slot = tensor.rpartition(":")
        counts[name] = max(counts.get(name, 1), int(slot) + 1)
    ops: list[Op] = []
    for name, node in nodes.items():
        is_several = node.op in ("ShapeN", "IdentityN")
        kind = node.op.removesuffix("N") if is_several else _ALIAS_PREFIX.sub("", node.op)
        outputs, conditions = tuple(f"{name}:{slot}" for slot in range(counts[name])), _conditions(node, nodes)
        op = Op(kind, sources[name], outputs, rule(kind), node, conditions, is_stateful(kind), kind == "Merge")
        if is_several:  # A doubt about one input says nothing of the other outputs.
            ops += [op._replace(inputs=(one,), outputs=(out,)) for one, out in zip(op.inputs, outputs, strict=False)]
        else:
            ops.append(op)
    return ops


def _conditions(node: Any, nodes: Mapping[str, Any]) -> tuple[str, ...]:
    """The outputs of the Switch ops whose branches the node is in.

    A constant is tied to its branch only by a control edge. The search stops where branches meet again, so
    that an assertion, which only has to run first, is not mistaken for a condition.
    """
    found, seen = set(), set()
    pending = [name for name in node.input if name.startswith("^")]
    while pending:
        reference = pending.pop()
        source = nodes[node_name(reference)]
        if source.op in ("Switch", "RefSwitch", "_SwitchN"):
            found.add(_input_tensors(source)[1] if reference.startswith("^") else tensor_name(reference))
        elif source.op in ("Identity", "NoOp") and source.name not in seen:
            seen.add(source.name)
            pending += source.input
    return tuple(sorted(found))
