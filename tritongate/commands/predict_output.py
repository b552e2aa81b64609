"""What `tritongate predict` prints: answers, descriptions and errors."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tritongate.client import ClientError, Description, UnauthorizedError, UnreachableError
from tritongate.client.calls import select_outputs
from tritongate.client.client import InstanceResults
from tritongate.commands import console, credentials
from tritongate_core.request_files.writing import to_json

_MAX_VALUES = 200
_MIN_CLASSES = 5
_MAX_STRING_LENGTH = 200


def print_outputs(outputs: Mapping[str, Any], *, as_json: bool) -> None:
    console.say(json.dumps({"outputs": to_json(outputs)}) if as_json else format_outputs(outputs))


def print_instances(results: InstanceResults, output_filter: Sequence[str], *, as_json: bool) -> None:
    listed: list[dict[str, Any]] = []
    for number, result in enumerate(results):
        if isinstance(result, ClientError):
            listed.append({"error_msg": str(result)})
            console.error(f"instance {number}: {explain(result)}")
            continue
        listed.append(select_outputs(result, output_filter, "method"))
        if not as_json:
            text = format_outputs(listed[-1])
            console.say(f"instance {number}\n{textwrap.indent(text, '  ')}" if len(results) > 1 else text)
    if as_json:
        console.say(json.dumps({"instances": to_json(listed)}))


def explain(error: ClientError) -> str:
    """The error's message, with the server's status and any advice that the command line can give."""
    status = "" if error.status is None else f" ({_status_name(error.status)} {error.status})"
    if isinstance(error, UnauthorizedError):
        return f"{error}{status}; {credentials.token_advice()}"
    if isinstance(error, UnreachableError):
        return f"{error}; check that the server runs, the URL's scheme and port, and any certificates"
    return f"{error}{status}"


def _status_name(status: int | str) -> str:
    """MindSpore's own codes are all below HTTP's."""
    return "gRPC" if isinstance(status, str) else "HTTP" if status >= 100 else "code"


def format_outputs(outputs: Mapping[str, Any]) -> str:
    return "\n".join(_format_output(name, value) for name, value in outputs.items())


def _format_output(name: str, value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return f"{name}: {_format_string(value)}"
    head = f"{name}: {'string' if value.dtype.kind == 'O' else value.dtype.name} {list(value.shape)}"
    text = np.array2string(
        value,
        max_line_width=110,
        precision=6,
        separator=", ",
        threshold=_MAX_VALUES,
        formatter={"object": _format_string},
    )
    one_row = value.size >= _MIN_CLASSES and value.size == value.shape[-1]
    if one_row and value.dtype.kind == "f" and not np.isnan(value).any():
        # Probably class scores. Show the best one, which may be in the part of a long row that is not printed.
        best = int(value.argmax())
        head += f", largest {value.flat[best]:.6g} at index {best}"
    return f"{head}\n{textwrap.indent(text, '  ')}"


def _format_string(value: Any) -> str:
    try:
        shown = repr(value.decode() if isinstance(value, bytes) else value)
    except UnicodeDecodeError:
        shown = repr(value)
    return shown if len(shown) <= _MAX_STRING_LENGTH else f"{shown[:_MAX_STRING_LENGTH]}... ({len(value)} in all)"


def format_description(found: Description) -> str:
    lines = [f"signature {found.signature}"]
    for role, infos in (("input ", found.inputs), ("output", found.outputs)):
        for name, info in infos.items():
            lines.append(f"  {role} {name}: {info.dtype} {'of any shape' if info.shape is None else list(info.shape)}")
    return "\n".join(lines)
