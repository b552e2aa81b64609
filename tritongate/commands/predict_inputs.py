"""Turns the INPUT arguments of `tritongate predict` into requests."""

import json
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritongate_core.errors import UserError, shorten
from tritongate_core.manifest import Policy
from tritongate_core.request_files import Sample, read_samples
from tritongate_core.request_files.json_requests import from_json
from tritongate_core.request_files.reading import JSON, MAX_BYTES, NUMPY, format_of, read_bytes
from tritongate_core.text import file_errors, read_json


def read_requests(arguments: Sequence[str], service: str, eas_body: str) -> list[Sample]:
    """A request file or inline JSON gives whole requests. All the single inputs together make one more request."""
    requests: list[Sample] = []
    given: dict[str, list[Any]] = {}
    for argument in arguments:
        name, text = _split(argument)
        with file_errors("standard input: " if text == "-" else f"{shorten(text, 80)}: "):
            if not name and _is_file(text) and format_of(Path(text)):
                requests += read_samples(Path(text), Policy(eas_body=eas_body), services=[service])
            elif not name and not _is_file(text):
                requests += from_json(_parse(text))
            else:
                given.setdefault(name, []).append(_value(text))
    if given:
        requests.append(_join(given))
    if not requests:
        raise UserError(f"there is no request in {', '.join(arguments)}; check the file")
    return requests


def has_private_source(arguments: Sequence[str]) -> bool:
    """Whether an input comes from a file that not everybody may read. Standard input may, so it counts as one."""
    texts = [text for _, text in map(_split, arguments)]
    return "-" in texts or any(_is_file(text) and not os.stat(text).st_mode & stat.S_IROTH for text in texts)


def _split(argument: str) -> tuple[str, str]:
    """Splits NAME=INPUT; the name may be absent. As with curl, a file's name may start with an @."""
    name, found, text = argument.partition("=")
    if not found or _is_file(argument) or argument.lstrip().startswith(("{", "[", '"')):
        name, text = "", argument
    return name, text if _is_file(text) else text.removeprefix("@")


def _is_file(text: str) -> bool:
    return os.path.exists(text) and not os.path.isdir(text)  # Unlike isfile(), this accepts a pipe, such as <(...).


def _parse(text: str) -> Any:
    if text == "-":
        return read_json(Path("/dev/stdin"), MAX_BYTES) if os.name == "posix" else _parse(sys.stdin.read() or " ")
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
        return read_json(path, MAX_BYTES)
    if format_of(path) != NUMPY:
        return read_bytes(path)
    arrays = list(read_samples(path)[0].values.values())
    if len(arrays) != 1:
        raise UserError(f"it holds {len(arrays)} arrays; give it without NAME=")
    return arrays[0]


def _join(given: dict[str, list[Any]]) -> Sample:
    """If the inputs are given several times, each repetition is a row, or a servable's instance."""
    count = max(map(len, given.values()))
    if count == 1:
        values = {name: value for name, (value,) in given.items()}
        return Sample("", values, rows=[values])
    if any(len(values) != count for values in given.values()):
        raise UserError("the inputs are not given equally often; give each once, or each once for every row")
    rows = [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]
    return Sample("", given, rows=rows)
