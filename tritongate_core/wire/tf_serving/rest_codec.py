"""TensorFlow Serving's REST bodies for predict, classify and regress."""

import contextlib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import orjson
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tritongate_core.errors import InvalidArgumentError, InvalidTensorError, quote, quote_all, wrong_names
from tritongate_core.strings import pack_strings, proto_strings
from tritongate_core.tensor import DTYPES, STRING, Arrays, DType, Tensor, element_count, to_array
from tritongate_core.wire import json_values
from tritongate_core.wire.generated import tf_serving_pb2

InputTypes = Mapping[str, tuple[DType, tuple[int, ...] | None]]
"""The signature's inputs: type and shape by name."""

_FLOAT32 = DTYPES["float32"]
_JSON_TYPES: dict[str, set[type]] = {"f": {float, int}, "i": {int}, "u": {int}, "b": {bool}, "O": {str, dict}}


def parse(body: bytes) -> tuple[str, dict[str, Any]]:
    """Returns the signature's name and the parsed request."""
    request = json_values.parse(body, lenient=True)
    if not isinstance(request, dict) or not isinstance(signature := request.get("signature_name", ""), str):
        raise InvalidArgumentError("expected a JSON object, with signature_name as a string if it has one")
    return signature, request


def read_inputs(
    request: Mapping[str, Any], declared: InputTypes, required: Collection[str] = (), unfed: Collection[str] = ()
) -> dict[str, Tensor]:
    """`unfed` are inputs of the export that we cannot feed."""
    if ("instances" in request) == ("inputs" in request):
        raise InvalidArgumentError("expected exactly one of the keys 'instances' and 'inputs'")
    if "inputs" in request:
        given = request["inputs"]
        values = {name: given[name] for name in declared if name in given} if _is_named(given) else None
        # TensorFlow Serving ignores unknown keys, but only beside all the inputs. Otherwise a misspelt optional input
        # would silently get its default.
        has_unknown = values is not None and declared and len(values) < len(given)
        if has_unknown and (any(name not in given for name in declared) or any(name in given for name in unfed)):
            raise wrong_names("input", given, declared, required)
    else:
        given = request["instances"]
        if not isinstance(given, list) or not given:
            raise InvalidArgumentError("expected 'instances' to be a list that is not empty")
        values = _columns(given, declared, required) if _is_named(given[0]) else None
    if values is None:
        if len(declared) != 1:
            raise InvalidArgumentError(f"expected the inputs by name, in an object: {quote_all(declared)}")
        values = dict.fromkeys(declared, given)
    return {name: _tensor(name, value, *declared[name]) for name, value in values.items()}


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _is_base64(value: dict[str, Any]) -> bool:
    return len(value) == 1 and isinstance(value.get("b64"), str)


def _columns(rows: list[Any], declared: InputTypes, required: Collection[str]) -> dict[str, list[Any]]:
    names = rows[0].keys()
    if not names <= declared.keys() or not names >= set(required):
        raise InvalidArgumentError(f"instance 0: {wrong_names('input', names, declared, required)}")
    order = list(names)
    with contextlib.suppress(TypeError):  # Most clients write the keys in one order, which is quicker to compare.
        if all(map(order.__eq__, map(list, rows))):
            return dict(zip(order, map(list, zip(*map(dict.values, rows), strict=True)), strict=True))
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            raise InvalidArgumentError(f"instance {number}: expected an object, as instance 0 is")
        if row.keys() != names:
            cause = wrong_names("input", row, names, names)
            raise InvalidArgumentError(f"expected the same keys in every instance; instance {number}: {cause}")
    return {name: [row[name] for row in rows] for name in names}


def _tensor(name: str, value: Any, dtype: DType, declared: tuple[int, ...] | None) -> Tensor:
    flat = json_values.flatten(name, value)
    if not flat.kinds <= _JSON_TYPES[dtype.numpy.kind]:
        raise InvalidTensorError(name, f"expected {dtype.name} values, got {flat.describe_kinds()}")
    if not element_count(name, flat.shape, dtype):  # JSON cannot show the axes after an empty one.
        return Tensor(dtype, (*flat.shape, *(max(size, 0) for size in (declared or ())[len(flat.shape) :])), b"")
    if dtype is STRING:
        with contextlib.suppress(TypeError, UnicodeEncodeError):  # Plain text needs no Python loop.
            return Tensor(dtype, flat.shape, proto_strings(map(str.encode, flat.items)))
        return Tensor(dtype, flat.shape, pack_strings([_string(name, item) for item in flat.items]))
    # TensorFlow Serving takes any number for a float32, and makes one that is out of range an infinity.
    return Tensor(dtype, flat.shape, json_values.pack_numbers(name, flat.items, dtype, overflowing=dtype is _FLOAT32))


def _string(name: str, item: str | dict[str, Any]) -> bytes:
    if isinstance(item, dict):
        if not _is_base64(item):
            raise InvalidTensorError(name, 'expected a string or {"b64": "..."}, got another object')
        # TensorFlow Serving skips white space in base64, and does not need its padding.
        text = "".join(item["b64"].split())
        return json_values.from_base64(name, text + "=" * (-len(text) % 4))
    try:
        return item.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidTensorError(name, "a string holds half of a surrogate pair; send it as b64") from None


def read_examples(request: Mapping[str, Any]) -> tuple[bytes, list[bytes]]:
    """The context and the examples of a classify or regress request, each as a serialized tf.Example."""
    examples = request.get("examples")
    if not isinstance(examples, list):
        raise InvalidArgumentError("expected 'examples' to be a list of objects")
    element_count("examples", (len(examples),), STRING)
    return _example(request.get("context", {})), [_example(features) for features in examples]


def _example(features: Any) -> bytes:
    """A feature's type depends on how its values are written: 1 and true are int64, 1.0 is a float."""
    if not isinstance(features, dict):
        raise InvalidArgumentError("expected the context and each example to be an object of features")
    example = tf_serving_pb2.Example()
    for name, value in features.items():
        flat = json_values.flatten(name, value)
        if len(flat.shape) > 1:
            raise InvalidArgumentError(f"feature {quote(name)}: expected a value or a flat list")
        try:
            feature = example.features.feature[name]
            if flat.kinds == {float}:
                feature.float_list.value.extend(flat.items)
            elif flat.items and flat.kinds <= {int, bool}:
                feature.int64_list.value.extend(map(int, flat.items))
            elif flat.items and flat.kinds <= {str, dict}:
                feature.bytes_list.value.extend([_string(name, item) for item in flat.items])
            elif flat.items:
                kinds = flat.describe_kinds()
                raise InvalidArgumentError(f"feature {quote(name)}: expected values of one kind, got {kinds}")
        except ValueError:
            raise InvalidArgumentError(
                f"feature {quote(name)}: expected a UTF-8 name, and integers within int64"
            ) from None
    return example.SerializeToString()


def encode_outputs(outputs: Mapping[str, Tensor], *, by_row: bool) -> bytes:
    values = {name: to_json_value(to_array(tensor), base64=name.endswith("_bytes")) for name, tensor in outputs.items()}
    if by_row and (len(counts := {tensor.shape[:1] for tensor in outputs.values()}) > 1 or () in counts):
        shapes = ", ".join(f"{quote(name)} {list(tensor.shape)}" for name, tensor in outputs.items())
        raise InvalidArgumentError(
            f"the outputs have no common first axis ({shapes}); send 'inputs' instead of 'instances'"
        )
    reply: Any = values
    if len(values) == 1:
        (reply,) = values.values()
    elif by_row:
        reply = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    return dumps({"predictions" if by_row else "outputs": reply})


def to_json_value(array: NDArray[Any], *, base64: bool = False) -> Any:
    """A value that `dumps` prints as nested lists. Each float gets the fewest digits that parse back to it."""
    if not array.size:
        return array.tolist()
    if array.dtype == object:
        items = np.array([json_values.to_base64(item) if base64 else _text(item) for item in array.flat], object)
    elif array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
        values = array.reshape(-1)
        items = json_values.shortest_floats(values).astype(object)
        for word, is_word in (("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf)):
            items[is_word(values)] = orjson.Fragment(word)
    else:
        return np.ascontiguousarray(array) if array.ndim else array[()]
    return items.reshape(array.shape).tolist()


def _text(data: bytes) -> Any:
    """TensorFlow Serving writes a string's bytes into the JSON unchanged, even if they are not UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return orjson.Fragment(json.dumps(data.decode("latin-1"), ensure_ascii=False).encode("latin-1"))


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def encode_inputs(signature: str, inputs: Mapping[str, Tensor]) -> bytes:
    """A predict request in columnar form, which unlike the row form can carry tensors of any shapes."""
    return _request(signature, inputs={name: to_json_value(to_array(one), base64=True) for name, one in inputs.items()})


def encode_examples(signature: str, examples: Iterable[bytes]) -> bytes:
    """A classify or regress request, from serialized tf.Examples."""
    try:
        parsed = [tf_serving_pb2.Example.FromString(example).features.feature for example in examples]
    except DecodeError:
        raise InvalidArgumentError("expected serialized tf.Examples, got other bytes") from None
    return _request(signature, examples=[{name: _feature_values(one[name]) for name in sorted(one)} for one in parsed])


def _feature_values(feature: tf_serving_pb2.Feature) -> Any:
    if feature.HasField("float_list"):
        return to_json_value(np.array(feature.float_list.value[:], np.float32))
    return feature.int64_list.value[:] or list(map(json_values.to_base64, feature.bytes_list.value))


def _request(signature: str, **content: Any) -> bytes:
    try:
        return dumps({"signature_name": signature, **content} if signature else content)
    except orjson.JSONEncodeError:
        raise InvalidArgumentError("expected the names of the signature and the inputs to be valid Unicode") from None


def decode_reply(body: bytes, call: str) -> Arrays:
    """Classify and regress give the outputs that gRPC does. A predict's only output is named after the reply's key."""
    match call, json_values.parse(body, lenient=True):
        case "predict", {"predictions": list(rows)} if rows and _is_named(rows[0]):
            values = _columns(rows, rows[0], ())
        case "predict", {"predictions": list(rows)}:
            values = {"predictions": rows}
        case "predict", {"outputs": outputs}:
            values = outputs if _is_named(outputs) else {"outputs": outputs}
        case "regress", {"results": list(rows)}:
            values = {"outputs": rows}
        case "classify", {"results": list(rows)}:
            return _classes_and_scores(rows)
        case _:
            raise InvalidArgumentError(f"expected the JSON reply to a {call} call")
    return {name: _output(name, value) for name, value in values.items()}


def _classes_and_scores(rows: list[Any]) -> Arrays:
    """Each row is a list of [label, score] pairs."""
    pairs = np.array(rows, object) if any(rows) else np.empty((len(rows), 0, 2), object)
    if pairs.ndim != 3 or pairs.shape[2] != 2:
        raise InvalidArgumentError("expected the same number of [label, score] pairs for each example")
    return {name: _output(name, pairs[..., column].tolist()) for column, name in enumerate(("classes", "scores"))}


def _output(name: str, value: Any) -> NDArray[Any]:
    array = json_values.to_array(name, value)
    if array.dtype != object:
        return array
    items = [item if isinstance(item, bytes) else _string(name, item) for item in array.flat]
    return np.array(items, object).reshape(array.shape)
