"""A request in JSON: a REST body of TensorFlow Serving or MindSpore Serving, a recorded one, or just the inputs."""

from typing import Any

from tritongate_core.errors import UserError
from tritongate_core.request_files import recording
from tritongate_core.request_files.sample import Sample
from tritongate_core.tensor import to_array
from tritongate_core.wire.mindspore.instance_values import from_value
from tritongate_core.wire.tf_serving import ranking
from tritongate_core.wire.values import is_b64, to_columns


def from_json(value: Any) -> list[Sample]:
    """A list of objects is several requests. Raises UserError or CallError."""
    several = isinstance(value, list) and value and all(map(_is_object, value))
    return [_request(one) for one in (value if several else [value])]


def from_record(record: recording.RecordedRequest) -> Sample:
    values = {name: to_array(tensor) for name, tensor in record.inputs.items()}
    rows = [{name: from_value(value) for name, value in one.items()} for one in record.instances]
    return Sample(record.signature, values, tuple(record.output_filter), record.service, rows)


def _request(value: Any) -> Sample:
    if not _is_object(value):
        return Sample("", {"": value})
    if value.keys() >= {"format", "service", "version", "signature"}:  # From a recording that someone has edited.
        return from_record(recording.from_json(value, "it"))
    given = dict(value)
    keywords = {_normalized(key): item for key, item in given.items() if _normalized(key) != "signaturename"}
    rest_body = "instances" in keywords or _is_object(keywords.get("inputs"))
    # Like the servers, ignore a REST body's unknown keys, except for those that clearly name the signature.
    signature = _pop_signature(given, ("signaturename", "signature", "method") if rest_body else ("signaturename",))
    if "instances" in keywords and "inputs" in keywords:
        raise UserError("expected either 'instances' or 'inputs', got both; remove one")
    if "instances" in keywords:
        return _from_instances(signature, keywords["instances"])
    if rest_body:
        return Sample(signature, keywords["inputs"])
    if _is_list_with_context(keywords):
        return Sample(signature, {"": ranking.pack_examples(keywords["examples"], keywords.get("context") or {})})
    if list(keywords) == ["inputs"]:
        return Sample(signature, {"": keywords["inputs"]}, rows=[given])
    return Sample(signature, given)


def _pop_signature(given: dict[str, Any], words: tuple[str, ...]) -> str:
    signature = next((given.pop(key) for key in list(given) if _normalized(key) in words), None) or ""
    if not isinstance(signature, str):
        raise UserError(f"expected text as signature_name, got {signature!r}; put it in quotes")
    return signature.strip()


def _normalized(key: str) -> str:
    return key.strip().lower().replace("_", "")


def _is_object(value: Any) -> bool:
    """An object of named values, as opposed to `{"b64": ...}`, which is one string."""
    return isinstance(value, dict) and not is_b64(value)


def _is_list_with_context(value: dict[str, Any]) -> bool:
    """Tells a ranking request from an ordinary input that is called `examples`, which would hold no objects."""
    examples = value.get("examples")
    return (
        set(value) <= {"examples", "context"}
        and isinstance(examples, list)
        and bool(examples)
        and all(map(_is_object, examples))
        and isinstance(value.get("context") or {}, dict)
    )


def _from_instances(signature: str, instances: Any) -> Sample:
    rows = [instances] if isinstance(instances, dict) else instances
    if not isinstance(rows, list) or not rows:
        raise UserError("expected a list of one or more values under 'instances'; correct it")
    if not all(map(_is_object, rows)):
        return Sample(signature, {"": rows})
    if all(map(_is_list_with_context, rows)):
        return Sample(signature, {"": [ranking.pack_list(row["examples"], row.get("context") or {}) for row in rows]})
    return Sample(signature, to_columns(rows), rows=rows)
