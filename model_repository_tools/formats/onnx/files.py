"""An ONNX model's files: reading them, and laying them out in the form that Triton loads."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, external_data_helper, helper

from tritongate_core.errors import UserError
from tritongate_core.files import inside, link_file
from tritongate_core.model_formats import ONNX
from tritongate_core.permissions import create_like

_LARGE_TENSOR_BYTES = 1 << 16


def read(path: Path) -> onnx.ModelProto:
    """Read the model without its external data."""
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise UserError("it is damaged or not an ONNX model (a Git LFS pointer, perhaps); copy or export it again")
    return model


def external_data_names(model: onnx.ModelProto) -> list[str]:
    """The files that hold its weights, relative to the model."""
    entries = (entry for tensor in tensors(model) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def lay_out(path: Path, model: onnx.ModelProto, artifact: Path, *, changed: bool) -> Path:
    """Write `artifact`: one file or, with external data, a folder. Returns the model's file."""
    files = external_data_names(model)
    target = artifact / ONNX.filename if files else artifact
    for name in files:
        if not inside(path.parent, name).is_file():
            raise UserError(f"its weights are in {name!r}, which is missing; put that file beside {path.name}")
        link_file(inside(path.parent, name), inside(artifact, name))
    if changed:
        _save(model, target, like=path)
    else:
        link_file(path, target)
    return target


def replace_zipmaps(model: onnx.ModelProto) -> dict[str, tuple[str, ...]]:
    """Replace each ZipMap output by the dense tensor that feeds it. Returns each such output's column labels."""
    columns = {}
    producers = {name: node for node in model.graph.node for name in node.output}
    for output in model.graph.output:
        node = producers.get(output.name)
        while node is not None and node.op_type == "Identity":
            node = producers.get(node.input[0])
        if node is not None and node.op_type == "ZipMap":
            labels = [label for a in node.attribute for label in (*map(bytes.decode, a.strings), *map(str, a.ints))]
            columns[output.name] = tuple(labels)
            node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
            output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, [None, len(labels)]))
    if columns:
        _drop_map_types(model.graph)
    return columns


def _drop_map_types(graph: onnx.GraphProto) -> None:
    for index in reversed(range(len(graph.value_info))):
        if not graph.value_info[index].type.HasField("tensor_type"):
            del graph.value_info[index]


def save_with_external_data(model: onnx.ModelProto, data_folder: Path, folder: Path) -> Path:
    """Save the model with its large weights as external data, which ONNX Runtime memory-maps instead of copying."""
    folder.mkdir()
    for name in external_data_names(model):
        link_file(inside(data_folder, name), inside(folder, name))
    with (folder / "tritongate.weights").open("wb") as file:
        for tensor in tensors(model):
            data = tensor.raw_data
            if len(data) > _LARGE_TENSOR_BYTES:
                offset = file.seek(-file.tell() % 4096, os.SEEK_CUR)
                external_data_helper.set_external_data(tensor, Path(file.name).name, offset, file.write(data))
                tensor.ClearField("raw_data")
    path = folder / "tritongate.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def declare_output_shapes(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Rewrite the model at `path` so that these outputs are declared with these shapes, in which -1 is any size."""
    model = read(path)
    for output in (output for output in model.graph.output if output.name in shapes):
        declared, shape = declared_shape(output) or (), shapes[output.name]
        if any(old not in (-1, new) for old, new in zip(declared, shape, strict=False)):
            model.graph.ClearField("value_info")  # ONNX Runtime could infer the wrong size again from these.
        sizes = [None if size == -1 else size for size in shape]
        output.type.CopyFrom(helper.make_tensor_type_proto(output.type.tensor_type.elem_type, sizes))
    _save(model, path, like=path)


def _save(model: onnx.ModelProto, path: Path, *, like: Path) -> None:
    """Write a new file, since one at `path` may be a hard link to a file that a servable's code reads."""
    create_like(like, path)
    path.write_bytes(model.SerializeToString(deterministic=True))


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int, ...] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in value.type.tensor_type.shape.dim
    )


def infer_values(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """The type and shape of each tensor, in subgraphs too, as far as they are declared or can be inferred."""
    # ONNX Runtime says better what is wrong, if anything.
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model)
    found: dict[str, onnx.ValueInfoProto] = {}
    for graph in graphs(model):
        weights = (helper.make_tensor_value_info(one.name, one.data_type, one.dims) for one in graph.initializer)
        found |= {value.name: value for value in (*weights, *graph.output, *graph.value_info, *graph.input)}
    return found


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for one in node.attribute for graph in ([one.g] if one.HasField("g") else one.graphs)]


def graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    """The main graph and every subgraph, each before those inside it."""
    pending = [graph for function in model.functions for node in function.node for graph in subgraphs(node)]
    pending.append(model.graph)
    while pending:
        graph = pending.pop()
        yield graph
        pending += [inner for node in graph.node for inner in subgraphs(node)]


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from (node for function in model.functions for node in function.node)
    yield from (node for graph in graphs(model) for node in graph.node)


def tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for graph in graphs(model):
        yield from graph.initializer
    for attribute in (attribute for node in nodes(model) for attribute in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def element_types(model: onnx.ModelProto) -> Iterator[int]:
    yield from (tensor.data_type for tensor in tensors(model))
    for graph in graphs(model):
        yield from (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output, *graph.value_info))
    for attribute in (attribute for node in nodes(model) for attribute in node.attribute):
        if attribute.name in ("to", "dtype", "output_dtype"):
            yield attribute.i
