"""Finds the requests that make ONNX Runtime end its process, or answer from memory that it never wrote.

LSTM, GRU, RNN and Einsum do one or the other when an operand is empty, and an integer division by zero is a SIGFPE.
On the native backend, the process is the whole Triton. On a GPU, a Gather gives zeros for an id that a CPU refuses.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence

import onnx
from onnx import TensorProto, helper

from model_repository_tools.formats.onnx import files
from model_repository_tools.row_check.trace import closure

_RECURRENT = ("LSTM", "GRU", "RNN")  # As suffixes, for DynamicQuantizeLSTM and the like.
_DIVISIONS = ("Div", "Mod")
_MOVES = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MEASURES = ("Shape", "Size")
_INTEGERS = {number for name, number in TensorProto.DataType.items() if "INT" in name}


class Hazards:
    def __init__(self, model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        """`model` has no local functions, and `inputs` are those that requests feed."""
        self._model = model
        self._inputs = inputs
        self._measures = {node.output[0] for node in files.nodes(model) if node.op_type in _MEASURES}
        self._sources: dict[str, list[str]] = defaultdict(list)
        """For each tensor, those from which it may take its values or its shape."""
        for node in files.nodes(model):
            subgraphs = files.subgraphs(node)
            for target in (*node.output, *(value.name for graph in subgraphs for value in graph.input)):
                self._sources[target] += (*node.input, *(value.name for graph in subgraphs for value in graph.output))

    def never_empty(self) -> tuple[str, ...]:
        """The inputs whose being empty can make such an operand empty, or a divisor zero."""
        operands = []
        for node in files.nodes(self._model):
            if node.op_type.endswith(_RECURRENT):
                operands.append(node.input[0])
            elif node.op_type == "Einsum":
                operands += node.input
        axes = {value.name: _open_axes(value) for value in self._inputs}
        of_inputs = {axis for own in axes.values() for axis in own} - {""}
        # Where the operand's sizes are all known to be constants or axes of the inputs, only those axes matter.
        by_axes: dict[frozenset[str] | None, list[str]] = defaultdict(list)
        for operand in operands:
            own = _open_axes(self._inferred.get(operand, onnx.ValueInfoProto()))
            by_axes[own if own <= of_inputs else None].append(operand)
        by_axes[None] += self._measures & self._divisor_sources()
        found = {
            name
            for wanted, tensors in by_axes.items()
            for name in closure(tensors, self._sources.__getitem__).intersection(axes)
            if axes[name] and (wanted is None or wanted & axes[name])
        }
        return tuple(name for name in axes if name in found)

    def divisors(self) -> tuple[str, ...]:
        """The inputs whose values reach the divisor of an integer division."""
        reached = self._divisor_sources()
        return tuple(value.name for value in self._inputs if value.name in reached)

    def table_rows(self) -> dict[str, int]:
        """For each input whose values are looked up, as they are, in tables of weights: the rows of the smallest."""
        graph = self._model.graph
        tables = {tensor.name: tensor.dims for tensor in graph.initializer}
        origins = {value.name: value.name for value in self._inputs if value.type.tensor_type.elem_type in _INTEGERS}
        found: dict[str, int] = {}
        for node in graph.node:
            attributes = {attribute.name: attribute.i for attribute in node.attribute}
            keeps_values = node.op_type in _MOVES or (node.op_type, attributes.get("to")) == ("Cast", TensorProto.INT64)
            if keeps_values and node.input[0] in origins:
                origins[node.output[0]] = origins[node.input[0]]
            elif node.op_type == "Gather" and node.input[0] in tables and (name := origins.get(node.input[1])):
                with contextlib.suppress(IndexError):  # ONNX Runtime will say that the axis is wrong.
                    rows = tables[node.input[0]][attributes.get("axis", 0)]
                    found[name] = min(rows, found.get(name, rows))
        return found

    def guard_divisions(self) -> None:
        """Change the model so that an integer division by zero is an error, which a build's trial runs survive."""
        types = {node.output[0]: self._integer_type(node) for node in self._integer_divisions}
        for graph in list(files.graphs(self._model))[::-1]:
            for index in reversed(range(len(graph.node))):
                node = graph.node[index]
                if node.op_type in _DIVISIONS and node.output[0] in types:
                    guard = _guard(node.input[1], types[node.output[0]], f"tritongate/{node.output[0]}")
                    node.input[1] = guard[-1].output[0]
                    for step in reversed(guard):
                        graph.node.insert(index, step)

    def _divisor_sources(self) -> set[str]:
        divisors = (node.input[1] for node in self._integer_divisions)
        return closure(divisors, lambda tensor: () if tensor in self._measures else self._sources[tensor])

    @functools.cached_property
    def _integer_divisions(self) -> list[onnx.NodeProto]:
        """Those whose divisor depends on the request."""
        names = {value.name for value in self._inputs}
        return [
            node
            for node in files.nodes(self._model)
            if node.op_type in _DIVISIONS
            and names & closure([node.input[1]], self._sources.__getitem__)
            and self._integer_type(node)
        ]

    def _integer_type(self, division: onnx.NodeProto) -> int:
        values = (self._inferred[name] for name in (*division.input, *division.output) if name in self._inferred)
        return max(_INTEGERS.intersection(value.type.tensor_type.elem_type for value in values), default=0)

    @functools.cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        return files.infer_values(self._model)


def _open_axes(value: onnx.ValueInfoProto) -> frozenset[str]:
    """The names of the axes that have no fixed size. An axis without a name, or an unknown rank, gives ""."""
    if not value.type.tensor_type.HasField("shape"):
        return frozenset({""})
    return frozenset(dim.dim_param for dim in value.type.tensor_type.shape.dim if dim.dim_value <= 0)


def _guard(divisor: str, element_type: int, prefix: str) -> list[onnx.NodeProto]:
    """Nodes that pass `divisor` on, but look up an index that does not exist wherever it is zero."""
    steps = "table", "wide", "nonzero", "is_zero", "index", "nothing", "sum", "divisor"
    table, wide, nonzero, is_zero, index, nothing, total, checked = (f"{prefix}/{step}" for step in steps)
    return [
        helper.make_node("Constant", [], [table], value=helper.make_tensor(table, TensorProto.INT64, [1], [0])),
        helper.make_node("Cast", [divisor], [wide], to=TensorProto.INT64),
        helper.make_node("Cast", [divisor], [nonzero], to=TensorProto.BOOL),
        helper.make_node("Not", [nonzero], [is_zero]),
        helper.make_node("Cast", [is_zero], [index], to=TensorProto.INT64),
        helper.make_node("Gather", [table, index], [nothing], f"{prefix}: integer division by zero"),
        helper.make_node("Add", [wide, nothing], [total]),
        helper.make_node("Cast", [total], [checked], to=element_type),
    ]
