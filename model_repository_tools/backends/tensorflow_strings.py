"""Decodes a packed call's strings inside the TensorFlow graph, so that none of them becomes a Python object.

Making an object of each string, for TensorFlow to copy it out again, costs a wide ranker about as much as running it.
So a few ops are added beside the graph: one DecodeProto reads the strings of many inputs, and a split hands each input
its own. The original graph is not edited. A callable connects those outputs to the input tensors in place of feeds.

The split copies each string, and a rewritten graph avoids that in two ways. Inputs that are only hashed, and hashed
alike, are hashed together first, and their ids are split and connected in place of their own hashes. Lists of tags are
long enough that each input gets a DecodeProto of its own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2

from tritongate_core.strings import PROTO_FIELDS, ProtoStrings, strings_schema, to_proto_strings
from tritongate_core.tensor import Tensor

_STRING_TO_NUMBER = ("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong", "NotEqual")
"""These work on each string alone, and accept every string."""
_MIN_ALIKE = 4  # Fewer inputs do not pay for a DecodeProto of their own.

_Use = tuple[str, str, tuple[str, ...]]
"""An op's type, its attributes, and its other inputs."""


class StringDecoder:
    def __init__(self, graph: Any, ranks: Mapping[str, int | None], *, is_rewritten: bool) -> None:
        """`ranks` has the declared rank of each string input, by its tensor's name in the graph.

        A rewritten graph gets only calls in which every input has a row.
        """
        self._ranks = dict(ranks)
        self._shape_feeds: dict[str, str] = {}
        self._groups: list[tuple[Sequence[str], str, str | None]] = []
        """Some inputs, the feed for their messages, and the feed for their counts if they are decoded together."""
        self.connections: dict[str, str] = {}
        """For each tensor that is replaced, the tensor that stands in for it."""
        readers: dict[str, list[Any]] = {
            name: graph.get_tensor_by_name(name).consumers() if is_rewritten and rank == 1 else []
            for name, rank in ranks.items()
        }
        lists = [name for name, ops in readers.items() if any(op.type.startswith("StringSplit") for op in ops)]
        uses = {name: _uses(ops) for name, ops in readers.items() if name not in lists}
        groups, sizes = defaultdict(list), Counter(map(frozenset, uses.values()))
        for name, found in uses.items():
            groups[frozenset(found if sizes[frozenset(found)] >= _MIN_ALIKE else ())].append(name)
        with graph.as_default(), tf.name_scope("tritongate_strings"), tf.device("/CPU:0"):
            self._field_index = tf.compat.v1.placeholder(tf.int32, [])
            for kind, names in groups.items():
                self._decode_together(names, [[uses[name][use] for name in names] for use in sorted(kind)])
            if lists:
                self._decode_each(lists)

    def _decode_each(self, names: Sequence[str]) -> None:
        encoded = tf.compat.v1.placeholder(tf.string, [len(names)])
        self._groups.append((names, encoded.name, None))
        for name, message in zip(names, tf.unstack(encoded), strict=True):
            self.connections[name] = _decode(message, self._field_index).name

    def _decode_together(self, names: Sequence[str], alike_ops: Sequence[Sequence[Any]]) -> None:
        """Each of `alike_ops` has the same op for every input."""
        encoded = tf.compat.v1.placeholder(tf.string, [])
        counts = tf.compat.v1.placeholder(tf.int64, [len(names) + 1])
        self._groups.append((names, encoded.name, counts.name))
        strings = _decode(encoded, self._field_index)

        def split(values: Any) -> Any:
            """The last piece takes the default value that an empty field is decoded as."""
            return tf.split(values, counts, num=len(names) + 1)[:-1]

        for name, piece in zip(names, split(strings), strict=True):
            if self._ranks[name] == 1:
                self.connections[name] = piece.name
            else:
                shape = tf.compat.v1.placeholder(tf.int64, [self._ranks[name]])
                self._shape_feeds[name], self.connections[name] = shape.name, tf.reshape(piece, shape).name
        for ops in alike_ops:
            first = ops[0]
            (joined,) = first.graph.create_op(
                first.type, [strings, *first.inputs[1:]], attrs=first.node_def.attr
            ).outputs
            self.connections |= {op.outputs[0].name: piece.name for op, piece in zip(ops, split(joined), strict=True)}

    def feed_names(self, tensors: tuple[str, ...]) -> tuple[str, ...]:
        """The keys of what `encode` returns, given values for these tensors."""
        own = [feed for _, *feeds in self._groups for feed in feeds if feed]
        others = [tensor for tensor in tensors if tensor not in self._ranks]
        return (*others, *own, *self._shape_feeds.values(), self._field_index.name)

    def encode(self, values: Mapping[str, Any]) -> dict[str, Any] | None:
        """The feeds for a call; None if a string input is absent or has another rank than it declares."""
        feeds, field = dict(values), 0
        for names, message_feed, counts_feed in self._groups:
            messages, counts = [], []
            for name in names:
                if type(value := feeds.pop(name, None)) is not Tensor:
                    return None
                _, shape, data = value
                if self._ranks[name] not in (len(shape), None):
                    return None
                if type(data) is not ProtoStrings or data.field != field:
                    field = field or getattr(data, "field", PROTO_FIELDS[0])
                    data = to_proto_strings(data, field)
                messages.append(data.message)
                counts.append(math.prod(shape))
            feeds[message_feed] = np.array(b"".join(messages) if counts_feed else messages, object)
            if counts_feed:
                feeds[counts_feed] = np.array([*counts, -1], np.int64)
        feeds |= {feed: np.array(values[name].shape, np.int64) for name, feed in self._shape_feeds.items()}
        feeds[self._field_index.name] = np.array(PROTO_FIELDS.index(field), np.int32)
        return feeds


def _uses(readers: Sequence[Any]) -> dict[_Use, Any]:
    """The ops that read a string input; none unless each of them only turns every string into a number."""
    found = {}
    for op in readers:
        others = op.inputs[1:]
        is_plain = all(other.op.type == "Const" and other.shape.rank == 0 for other in others)
        if op.type not in _STRING_TO_NUMBER or op.control_inputs or not is_plain:
            return {}
        found[op.type, str(sorted(op.node_def.attr.items())), tuple(other.name for other in others)] = op
    return found


def _decode(encoded: Any, field_index: Any) -> Any:
    schema = descriptor_pb2.FileDescriptorSet(file=[strings_schema()])
    (message,) = schema.file[0].message_type
    _, by_field = tf.io.decode_proto(
        encoded,
        message.name,
        [field.name for field in message.field],
        [tf.string] * len(message.field),
        descriptor_source=b"bytes://" + schema.SerializeToString(),
    )
    return _pick(by_field, field_index)


def _pick(vectors: Sequence[Any], index: Any) -> Any:
    """One of these vectors. A list holds them by reference, where a concat or a gather would copy each string."""
    shape = tf.constant([-1])
    held = tf.raw_ops.EmptyTensorList(element_shape=shape, max_num_elements=-1, element_dtype=tf.string)
    for vector in vectors:
        held = tf.raw_ops.TensorListPushBack(input_handle=held, tensor=vector)
    return tf.raw_ops.TensorListGetItem(input_handle=held, index=index, element_shape=shape, element_dtype=tf.string)
