"""A request in JSON: a REST body of TensorFlow Serving or MindSpore Serving, or just the inputs."""

from __future__ import annotations

from typing import Any

from tritongate_core.errors import UserError
from tritongate_core.request_files.sample import Sample
from tritongate_core.wire.tf_serving import ranking
from tritongate_core.wire.values import is_b64


def from_json(value: Any) -> list[Sample]:
    """A list of objects is several requests. Raises UserError or CallError."""
    several = isinstance(value, list) and value and all(map(_names_inputs, value))
    return [_request(one) for one in (value if several else [value])]


def _request(value: Any) -> Sample:
    if not _names_inputs(value):
        return Sample("", {"": value})
    given = dict(value)
    keywords = {_word(key): item for key, item in given.items() if _word(key) != "signaturename"}
    rest_body = "instances" in keywords or _names_inputs(keywords.get("inputs"))
    # A REST body's other keys are passed over, as its server does; but not one that plainly means the signature.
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
    signature = next((given.pop(key) for key in list(given) if _word(key) in words), None) or ""
    if not isinstance(signature, str):
        raise UserError(f"expected text as signature_name, got {signature!r}; put it in quotes")
    return signature.strip()


def _word(key: str) -> str:
    return key.strip().lower().replace("_", "")


def _names_inputs(value: Any) -> bool:
    return isinstance(value, dict) and not is_b64(value)


def _is_list_with_context(value: dict[str, Any]) -> bool:
    """An input that happens to be called `examples` holds no objects."""
    examples = value.get("examples")
    return (
        set(value) <= {"examples", "context"}
        and isinstance(examples, list)
        and bool(examples)
        and all(map(_names_inputs, examples))
        and isinstance(value.get("context") or {}, dict)
    )


def _from_instances(signature: str, instances: Any) -> Sample:
    rows = [instances] if isinstance(instances, dict) else instances
    if not isinstance(rows, list) or not rows:
        raise UserError("expected a list of one or more values under 'instances'; correct it")
    if not all(map(_names_inputs, rows)):
        return Sample(signature, {"": rows})
    if all(map(_is_list_with_context, rows)):
        return Sample(signature, {"": [ranking.pack_list(row["examples"], row.get("context") or {}) for row in rows]})
    names = dict.fromkeys(name for row in rows for name in row)
    return Sample(signature, {name: [row.get(name) for row in rows] for name in names}, rows=rows)
