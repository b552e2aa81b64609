"""Recognises how TensorFlow's sequence columns measure, mask and zero padded lists. histories.py has the rules.

An idiom says only which values a tensor holds. The facts about each of its ops still show that they stay in their rows.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from model_repository_tools.row_check.facts import Op
from model_repository_tools.row_check.trace import closure

_RESHAPE = ("ExpandDims", "Identity", "Reshape", "Squeeze", "StridedSlice")
_WIDE_TYPES = {dtype.as_datatype_enum for dtype in (tf.int32, tf.int64, tf.float32, tf.float64)}
_VALUE_INPUTS = {
    **dict.fromkeys("OnesLike Sigmoid Softmax Tanh ZerosLike".split(), slice(0)),
    **dict.fromkeys("BroadcastTo Gather GatherV2 Reshape ResourceGather Slice StridedSlice Tile".split(), slice(1)),
    **dict.fromkeys("SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum".split(), slice(1)),
    **dict.fromkeys("Fill Select SelectV2".split(), slice(1, None)),
}
"""The inputs that the size of an op's values can come from, where those are not all its inputs."""


class Idioms:
    """A split is named by the tensor with its indices."""

    def __init__(self, ops: Sequence[Op], nodes: Mapping[str, Any]) -> None:
        self._producers = {tensor: op for op in ops for tensor in op.outputs}
        self._nodes = nodes

    def node(self, op: Op) -> Any:
        return self._nodes[op.outputs[0].rpartition(":")[0]]

    def never_empty(self, op: Op) -> bool:
        """Whether the op splits at a separator, so that even an empty string gives one item."""
        return op.type == "StringSplitV2" and bool(self._constant(op.inputs[1]))

    def is_wide_cast(self, op: Op) -> bool:
        return op.type == "Cast" and self.node(op).attr["DstT"].type in _WIDE_TYPES

    def split_behind(self, indices: str) -> str | None:
        """The split whose indices these are, perhaps reshaped."""
        indices = self._behind(indices, ("Identity", "SparseReshape"))
        op = self._producers[indices]
        return indices if self.never_empty(op) and indices == op.outputs[0] else None

    def lengths_of(self, tensor: str) -> str | None:
        """The split of which the tensor counts each row's items, as the last item's place plus one."""
        op = self._producers[self._behind(tensor, (*_RESHAPE, "Ceil"))]
        if (
            self.is_wide_cast(op)
            or (op.type == "RealDiv" and self._constant(op.inputs[1]) == 1)
            or (op.type == "ConcatV2" and self._pads_missing_rows(op))
        ):
            return self.lengths_of(op.inputs[0])
        if op.type != "SegmentMax" or (add := self._producers[op.inputs[0]]).type not in ("Add", "AddV2"):
            return None
        places, ones = (self._producers[one] for one in add.inputs)
        if ones.type != "OnesLike" and self._constant(ones.inputs[1] if ones.type == "Fill" else add.inputs[1]) != 1:
            return None
        is_column_1 = list(map(self._constant, places.inputs[1:])) == [[0, 1], [0, 2], [1, 1]]
        return self.split_behind(places.inputs[0]) if places.type == "StridedSlice" and is_column_1 else None

    def mask_of(self, tensor: str) -> str | None:
        """The split whose items the tensor marks, as `tf.sequence_mask` does."""
        op = self._producers[self._behind(tensor, _RESHAPE)]
        if op.type != "Less" or (places := self._producers[op.inputs[0]]).type != "Range":
            return None
        return self.lengths_of(op.inputs[1]) if self._constant(places.inputs[0]) == 0 else None

    def masks_bounded_scores(self, tensor: str) -> bool:
        """Whether each row's first place holds a score that no number in a request can make arbitrarily low."""
        op = self._producers[self._behind(tensor, ("Identity", "Transpose"))]
        if op.type not in ("Select", "SelectV2") or not self.mask_of(op.inputs[0]):
            return False
        return all(self._producers[one].type != "_Arg" for one in closure(op.inputs[1:2], self._value_inputs))

    def zeroes_empty_places(self, tensor: str) -> bool:
        """Whether the tensor is zero wherever a sparse lookup found no item, as in TensorFlow's "safe" lookup."""
        op = self._producers[self._behind(tensor, ("Identity",))]
        if op.type not in ("Select", "SelectV2") or self._producers[op.inputs[1]].type != "ZerosLike":
            return False
        is_empty = self._behind(op.inputs[0], (*_RESHAPE, "Tile"))
        return self._producers[is_empty].type == "SparseFillEmptyRows" and is_empty.endswith(":2")

    def _pads_missing_rows(self, concat: Op) -> bool:
        """`sequence_length` appends a zero for each row after the last that has an item. Here there is no such row."""
        return [self._producers[concat.inputs[1]].type, *map(self._constant, concat.inputs[2:])] == ["Fill", 0]

    def _value_inputs(self, tensor: str) -> Sequence[str]:
        op = self._producers[tensor]
        if op.type.endswith("DynamicStitch"):
            return op.inputs[len(op.inputs) // 2 :]
        return (*op.inputs[_VALUE_INPUTS.get(op.type, slice(None))], op.feedback)

    def _behind(self, tensor: str, kinds: Collection[str]) -> str:
        while (op := self._producers[tensor]).type in kinds and tensor == op.outputs[0]:
            tensor = op.inputs[0]
        return tensor

    def _constant(self, tensor: str) -> object:
        """The value of a constant, perhaps cast. None for any other tensor."""
        op = self._producers[self._behind(tensor, ("Cast", "Identity"))]
        return tf.make_ndarray(self.node(op).attr["value"].tensor).tolist() if op.type == "Const" else None
