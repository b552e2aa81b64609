"""Builds a request's inputs: sparse features, packed examples, and tensors of the types that a signature takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tritongate.client.errors import InputError, encoding_request
from tritongate_core.errors import CallError, quote_all
from tritongate_core.tensor import DTYPES, STRING, Tensor
from tritongate_core.wire.eas import name_at
from tritongate_core.wire.tf_serving import ranking
from tritongate_core.wire.values import is_b64, is_typed, to_tensor

UNNAMED = ""
"""The key of an input that was given without a name. The signature's only input supplies one."""


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    """NumPy's name for the type, or "string"."""
    shape: tuple[int, ...] | None
    """-1 stands for an axis of any size, and None for any rank."""


@dataclass(frozen=True)
class Description:
    signature: str
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]


@dataclass(frozen=True)
class Sparse:
    """A sparse feature. As the input `name`, it is sent as `name_indices`, `name_values` and `name_dense_shape`."""

    indices: Any
    values: Any
    dense_shape: Any

    @staticmethod
    def from_lists(lists: Sequence[Any], rank: int | None = None) -> "Sparse":
        """From ragged nested lists. `rank` is needed only if the lists may all be empty."""
        items: list[tuple[tuple[int, ...], Any]] = [((), lists)]
        shape: list[int] = []
        while len(shape) < rank if rank else any(_is_list(item) for _, item in items):
            if not all(_is_list(item) for _, item in items):
                raise InputError("a sparse feature's values must all lie equally deep in its lists")
            shape.append(max((len(item) for _, item in items), default=0))
            items = [((*index, place), inner) for index, item in items for place, inner in enumerate(item)]
        indices = np.array([index for index, _ in items], np.int64).reshape(len(items), len(shape))
        return Sparse(indices, [item for _, item in items], np.array(shape, np.int64))


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 0)


@encoding_request()
def pack_list(examples: ranking.Examples, context: ranking.Features | None = None) -> bytes:
    """One serialized ExampleListWithContext, for a ranking model.

    `examples` is a column per feature, with a row per example, or else a list of each example's features. Rows may
    differ in length. A feature holds floats if any of its values is a float, and else int64 or bytes.
    """
    return ranking.pack_list(examples, context or {})


@encoding_request()
def pack_examples(examples: ranking.Examples, context: ranking.Features | None = None) -> list[bytes]:
    """A serialized tf.Example for each example, with the context's features in each. Arguments as in `pack_list`."""
    return ranking.pack_examples(examples, context or {})


def by_name(inputs: Any) -> dict[str, Any]:
    """The caller's inputs as a dictionary, with each sparse feature expanded into its three tensors."""
    named: dict[str, Any] = {}
    for name, value in (inputs if isinstance(inputs, Mapping) and not is_b64(inputs) else {UNNAMED: inputs}).items():
        if not isinstance(name, str):
            raise InputError(f"expected text as an input's name, got {name!r}")
        if isinstance(value, Sparse):
            parts = {"indices": value.indices, "values": value.values, "dense_shape": value.dense_shape}
            named |= {f"{name}_{part}": array for part, array in parts.items()}
        else:
            named[name] = value
    return named


@encoding_request()
def to_tensors(values: Mapping[str, Any], description: Description | None, *, convert: bool) -> dict[str, Tensor]:
    """Names and shapes are not checked here, because some graphs accept more than their signature declares."""
    described = description.inputs if description else {}
    if name_at(0) in values:  # Inputs that are given by position.
        described = {**{name_at(position): info for position, info in enumerate(described.values())}, **described}
    named = {name or _only_input(description, len(values)): value for name, value in values.items()}
    return {name: _to_tensor(name, value, described.get(name), convert) for name, value in named.items()}


def _only_input(description: Description | None, count: int) -> str:
    if description and len(description.inputs) == count == 1:
        return next(iter(description.inputs))
    known = f"the signature takes {quote_all(description.inputs)}" if description else "the service does not say it"
    raise InputError(f"give each input its name: {known}")


def _to_tensor(name: str, value: Any, info: TensorInfo | None, convert: bool) -> Tensor:
    if info is None or (is_typed(value) and not convert):
        return to_tensor(name, value)
    try:
        tensor = to_tensor(name, value, DTYPES.get(info.dtype))
    except CallError:
        if convert:
            raise
        return to_tensor(name, value)
    if tensor.dtype is STRING and not tensor.shape and info.shape and not is_typed(value):
        return tensor._replace(shape=(1,) * len(info.shape))  # One image, or one packed list, is a batch of one.
    if tensor.shape == (0,) and info.shape and not is_typed(value):
        return tensor._replace(shape=(0, *(max(size, 0) for size in info.shape[1:])))  # `[]` does not show its rank.
    return tensor
