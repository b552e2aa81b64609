"""Makes requests of the INPUT arguments."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tritongate_core.errors import CallError, UserError
from tritongate_core.manifest import Policy
from tritongate_core.request_files import Sample, read_samples
from tritongate_core.request_files.json_requests import from_json
from tritongate_core.request_files.reading import JSON, LARGEST, NUMPY, format_of, read_bytes
from tritongate_core.text import read_json


def read_requests(arguments: Sequence[str], service: str, eas_body: str) -> list[Sample]:
    """Each request file gives its requests. All the other arguments together are one more."""
    requests: list[Sample] = []
    given: dict[str, list[Any]] = {}
    for argument in arguments:
        name, text = _split(argument)
        with _about(text):
            if not name and _is_file(text) and format_of(Path(text)):
                requests += read_samples(Path(text), Policy(eas_body=eas_body), service=service)
            elif not name and not _is_file(text):
                requests += from_json(_parse(text))
            else:
                given.setdefault(name, []).append(_value(text))
    if given:
        requests.append(_join(given))
    if not requests:
        raise UserError(f"there is no request in {', '.join(arguments)}; check the file")
    return requests


def files_of(arguments: Sequence[str]) -> list[Path]:
    return [Path(text) for _, text in map(_split, arguments) if _is_file(text)]


def _split(argument: str) -> tuple[str, str]:
    """The input's name, if there is one, and the rest. As with curl, a file's name may follow an @."""
    name, found, text = argument.partition("=")
    if not found or _is_file(argument) or argument.lstrip().startswith(("{", "[", '"')):
        name, text = "", argument
    return name, text if _is_file(text) else text.removeprefix("@")


def _is_file(text: str) -> bool:
    return os.path.exists(text) and not os.path.isdir(text)  # A pipe too, as from <(...).


@contextlib.contextmanager
def _about(text: str) -> Iterator[None]:
    shown = "standard input" if text == "-" else text if len(text) <= 80 else text[:80] + "..."
    try:
        yield
    except (UserError, CallError, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error).removeprefix(text).lstrip(":, ")
        raise UserError(f"{shown}: {cause}") from None


def _parse(text: str) -> Any:
    if text == "-":
        return read_json(Path("/dev/stdin"), LARGEST) if os.name == "posix" else _parse(sys.stdin.read() or " ")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise UserError(f"it is not valid JSON ({error}); check the shell's quotes") from None
        raise UserError("there is no such file, and it is not JSON; to send text, write NAME='\"text\"'") from None


def _value(text: str) -> Any:
    if not _is_file(text):
        return _parse(text)
    path = Path(text)
    if format_of(path) == JSON:
        return read_json(path, LARGEST)
    if format_of(path) != NUMPY:
        return read_bytes(path)
    arrays = list(read_samples(path)[0].values.values())
    if len(arrays) != 1:
        raise UserError(f"it holds {len(arrays)} arrays; give it without NAME=")
    return arrays[0]


def _join(given: dict[str, list[Any]]) -> Sample:
    """An input that is given several times has a row, or an instance, for each."""
    count = max(map(len, given.values()))
    if count == 1:
        values = {name: value for name, (value,) in given.items()}
        return Sample("", values, rows=[values])
    if any(len(values) != count for values in given.values()):
        raise UserError("the inputs are not given equally often; give each once, or each once for every row")
    rows = [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]

    return Sample("", given, rows=rows)
