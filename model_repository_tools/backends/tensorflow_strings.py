"""Decodes a packed call's strings inside the TensorFlow graph, so that none of them becomes a Python object.

Making an object of each string, for TensorFlow to copy it out again, costs a wide ranker about as much as running it.
So a few ops are added beside the graph: one DecodeProto reads the strings of all inputs, and a split hands each input
its own. The original graph is not edited. A callable connects those outputs to the input tensors in place of feeds.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2

from tritongate_core.strings import PROTO_FIELDS, ProtoStrings, strings_schema, to_proto_strings
from tritongate_core.tensor import Tensor


class StringDecoder:
    def __init__(self, graph: Any, ranks: Mapping[str, int | None]) -> None:
        """`ranks` has the declared rank of each string input, by its tensor's name in the graph."""
        self._ranks = dict(ranks)
        self._shape_feeds: dict[str, str] = {}
        self.connections: dict[str, str] = {}
        """For each input tensor, the tensor that stands in for it."""
        schema = descriptor_pb2.FileDescriptorSet(file=[strings_schema()])
        (message,) = schema.file[0].message_type
        with graph.as_default(), tf.name_scope("tritongate_strings"), tf.device("/CPU:0"):
            encoded = tf.compat.v1.placeholder(tf.string, [])
            counts = tf.compat.v1.placeholder(tf.int64, [len(ranks) + 1])
            field_index = tf.compat.v1.placeholder(tf.int32, [])
            _, by_field = tf.io.decode_proto(
                encoded,
                message.name,
                [field.name for field in message.field],
                [tf.string] * len(message.field),
                descriptor_source=b"bytes://" + schema.SerializeToString(),
            )
            # The last piece takes the default value that an empty field is decoded as.
            pieces = tf.split(_pick(by_field, field_index), counts, num=len(ranks) + 1)[:-1]
            for (tensor, rank), piece in zip(ranks.items(), pieces, strict=True):
                if rank == 1:
                    self.connections[tensor] = piece.name
                else:
                    shape = tf.compat.v1.placeholder(tf.int64, [rank])
                    self._shape_feeds[tensor], self.connections[tensor] = shape.name, tf.reshape(piece, shape).name
        self._feeds = (encoded.name, counts.name, field_index.name, *self._shape_feeds.values())

    def feed_names(self, tensors: tuple[str, ...]) -> tuple[str, ...]:
        """The keys of what `encode` returns, given values for these tensors."""
        return (*(tensor for tensor in tensors if tensor not in self._ranks), *self._feeds)

    def encode(self, values: Mapping[str, Any]) -> dict[str, Any] | None:
        """The feeds for a call; None if a string input is absent or has another rank than it declares."""
        feeds = dict(values)
        strings: list[Tensor] = []
        for tensor, rank in self._ranks.items():
            value = feeds.pop(tensor, None)
            if not isinstance(value, Tensor) or rank not in (None, len(value.shape)):
                return None
            strings.append(value)
        first = strings[0].data
        field = first.field if isinstance(first, ProtoStrings) else PROTO_FIELDS[0]
        message = b"".join([to_proto_strings(value.data, field).message for value in strings])
        counts = np.array([*[math.prod(value.shape) for value in strings], -1], np.int64)
        shapes = [np.array(values[tensor].shape, np.int64) for tensor in self._shape_feeds]
        own = np.array(message, object), counts, np.array(PROTO_FIELDS.index(field), np.int32), *shapes
        feeds.update(zip(self._feeds, own, strict=True))
        return feeds


def _pick(vectors: Sequence[Any], index: Any) -> Any:
    """One of these vectors. A list holds them by reference, where a concat or a gather would copy each string."""
    shape = tf.constant([-1])
    held = tf.raw_ops.EmptyTensorList(element_shape=shape, max_num_elements=-1, element_dtype=tf.string)
    for vector in vectors:
        held = tf.raw_ops.TensorListPushBack(input_handle=held, tensor=vector)
    return tf.raw_ops.TensorListGetItem(input_handle=held, index=index, element_shape=shape, element_dtype=tf.string)
