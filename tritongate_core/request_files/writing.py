"""Writes requests in the format that a file's name indicates. reading.py reads them back."""

import base64
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tritongate_core.errors import CallError, UserError
from tritongate_core.files import private_opener
from tritongate_core.request_files import recording
from tritongate_core.request_files.reading import EAS_BODY, JSON, LINES, TF_RECORDS, format_of
from tritongate_core.request_files.recording import RecordedRequest
from tritongate_core.request_files.tf_records import TF_SERVING_FILE, write_log
from tritongate_core.tensor import to_array
from tritongate_core.wire.eas import EasRequest
from tritongate_core.wire.eas.bodies import BODIES
from tritongate_core.wire.json_values import shortest_floats


def check_name(path: Path, requests: int, *, servable: bool) -> None:
    """Raises UserError unless a file of this name can hold the requests."""
    kind = format_of(path)
    if servable and kind != LINES:
        raise UserError("a servable's requests are saved as a recording; end the name with .jsonl")
    if kind not in (EAS_BODY, JSON, LINES, TF_RECORDS):
        raise UserError(
            f"its name gives no format; end it with .bin, .json, .jsonl or .tfrecord, or use {TF_SERVING_FILE}"
        )
    if requests > 1 and kind in (EAS_BODY, JSON):
        raise UserError(f"such a file holds one request, and there are {requests}; end the name with .jsonl")


def write_file(path: Path, records: Sequence[RecordedRequest], eas_body: str, *, private: bool) -> None:
    """Never replaces other content, which may be a recording or the user's own. Raises UserError or OSError."""
    content = encode_file(path, records, eas_body)
    if path.is_file() and path.stat().st_size in (0, len(content)) and path.read_bytes() in (b"", content):
        path.unlink()
    if os.path.lexists(path):
        raise UserError("it exists, and holds something else; remove it, or choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=private_opener if private else None) as file:
        try:
            file.write(content)
            file.flush()
        except OSError:
            path.unlink()
            raise


def encode_file(path: Path, records: Sequence[RecordedRequest], eas_body: str) -> bytes:
    """Raises UserError."""
    kind, first = format_of(path), records[0]
    if kind in (LINES, TF_RECORDS):
        return b"".join(map(recording.encode if kind == LINES else write_log, records))
    if kind == JSON:
        inputs = {name: to_json(to_array(tensor)) for name, tensor in first.inputs.items()}
        return json.dumps({"signature_name": first.signature, "inputs": inputs}).encode() + b"\n"
    try:
        return BODIES[eas_body].encode_request(EasRequest(first.signature, first.inputs, tuple(first.output_filter)))
    except CallError as error:
        raise UserError(f"{error}; end the name with .jsonl") from None


def to_json(value: Any) -> Any:
    """Converts arrays to nested lists. Bytes become text if they are printable UTF-8, else `{"b64": ...}`."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f" and value.dtype.itemsize < 8:
            value = shortest_floats(value)
        return to_json(value.tolist()) if value.dtype.kind == "O" else value.tolist()
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        return {name: to_json(item) for name, item in value.items()}
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return text if text.replace("\n", "").isprintable() else {"b64": base64.b64encode(value).decode()}
    return value
