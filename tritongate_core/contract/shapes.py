"""How tensors travel when a Triton config cannot express their shapes.

| The client's tensor                                 | Travels as                                         |
| a scalar                                            | [1]                                                |
| [N], on a batched model                             | [N, 1]                                             |
| of unknown rank                                     | flat; its shape goes in the envelope               |
| no rows, or rows unlike another input's, if batched | padded with zeros; its shape goes in the envelope  |
| of another shape than is declared                   | zeros; its shape and its values go in the envelope |

The envelope is a request parameter: a JSON object with an entry for each such input. Only our backends read it.
"""

import base64
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritongate_core.tensor import NUMPY_DTYPES, STRING, Tensor, raw_bytes, to_array

Shape = tuple[int, ...]
Envelope = Mapping[str, Any]


def config_dims(declared: Shape | None, *, batched: bool) -> list[int]:
    """The tensor's `dims` in a config, which allows no unknown rank, no rank 0 and no axis of size 0."""
    dims = (-1,) if declared is None else declared[1:] if batched else declared
    return [size or -1 for size in dims] or [1]


def needs_reshape(declared: Shape | None, *, batched: bool) -> bool:
    """Whether the config needs an empty `reshape`, with which Triton gives the graph [N] for [N, 1]."""
    return batched and declared is not None and len(declared) == 1


def sent_shape(declared: Shape | None, shape: Shape, *, batched: bool) -> Shape:
    """The shape in which an input goes to Triton."""
    if batched:
        return shape if len(shape) > 1 else (*shape, 1)
    return shape if declared else (math.prod(shape),)


def received_shape(declared: Shape | None, shape: Shape, *, batched: bool) -> Shape:
    """The true shape of an output that Triton returned with `shape`."""
    if declared == () and shape == (1,):
        return ()
    return shape[:1] if batched and declared == (-1,) else shape


def entry_with_values(tensor: Tensor) -> dict[str, Any]:
    """The envelope's entry for an input that does not have its declared shape. Any other entry is just a shape."""
    return {"shape": tensor.shape, "b64": base64.b64encode(raw_bytes(tensor.data)).decode()}


def carries_values(envelope: Envelope) -> bool:
    """If so, the outputs may not have their declared shapes either, and each comes back through `prefix_shape`."""
    return any(isinstance(entry, dict) for entry in envelope.values())


def restore_input(sent: NDArray[Any], entry: Any) -> NDArray[Any]:
    """The input that the client gave, from what Triton delivered and its entry in the envelope."""
    if isinstance(entry, list):
        return sent.reshape(-1)[: math.prod(entry)].reshape(entry)
    return to_array(Tensor(NUMPY_DTYPES[sent.dtype], tuple(entry["shape"]), base64.b64decode(entry["b64"])))


def prefix_shape(output: NDArray[Any]) -> NDArray[Any]:
    """The output flat, after its rank and sizes as int64. In an output of strings, those bytes are one more string.

    The shape goes with the values because Triton overwrites some outputs' shapes with the declared ones.
    """
    shape = np.array([output.ndim, *output.shape], "<i8")
    head = np.array([shape.tobytes()], object) if output.dtype == object else shape.view(output.dtype)
    return np.concatenate([head, output.reshape(-1)])


def split_shape(output: Tensor) -> Tensor:
    """Undoes `prefix_shape`."""
    start, data = 4 if output.dtype is STRING else 0, raw_bytes(output.data)
    (rank,) = struct.unpack_from("<q", data, start)
    shape = struct.unpack_from(f"<{rank}q", data, start + 8)
    return Tensor(output.dtype, shape, data[start + 8 + 8 * rank :])


def length_axes(declared: Shape | None) -> tuple[int, ...]:
    """The axes along which an input is padded: its dynamic ones, other than the first."""
    return tuple(axis for axis, size in enumerate(declared or ()) if axis and size == -1)


def shared_length(axes: Mapping[str, Sequence[int]], inputs: Mapping[str, Any]) -> int:
    """The one size that the inputs, tensors or arrays, have along all their `length_axes`; 0 if they have several."""
    sizes = {inputs[name].shape[axis] for name, own in axes.items() for axis in own}
    return int(sizes.pop()) if len(sizes) == 1 else 0


def with_length(shape: Shape, axes: Sequence[int], length: int) -> Shape:
    return tuple([length if axis in axes else size for axis, size in enumerate(shape)])
