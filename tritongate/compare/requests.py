"""Reads the REQUESTS arguments, which are files and folders, and names each request for the report."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tritongate_core.errors import UserError
from tritongate_core.files import is_visible, list_files
from tritongate_core.manifest import Policy
from tritongate_core.request_files import Sample, read_samples
from tritongate_core.request_files.reading import format_of
from tritongate_core.text import file_errors
from tritongate_core.wire.values import to_columns


@dataclass(frozen=True, eq=False)
class Request:
    name: str
    """Its file and, if that holds several, its number from 1."""
    sample: Sample


def read_requests(
    arguments: Sequence[str], services: Sequence[str], eas_body: str, signature: str, warn: Callable[[str], None]
) -> list[Request]:
    """From a recording of several services, takes the requests to the first of `services` that it holds."""
    requests = []
    for path in dict.fromkeys(file for argument in arguments for file in _files(Path(argument), warn)):
        with file_errors(f"{path}: "):
            samples = read_samples(path, Policy(eas_body=eas_body), services=services)
        if not samples:
            raise UserError(f"{path}: it holds no request; check the path")
        for number, sample in enumerate(samples, 1):
            # A servable's recording has only instances. A side that takes tensors gets them as rows.
            values = sample.values or to_columns(sample.rows)
            filled = dataclasses.replace(sample, signature=signature or sample.signature, values=values)
            requests.append(Request(f"{path}#{number}" if len(samples) > 1 else str(path), filled))
    return requests


def _files(path: Path, warn: Callable[[str], None]) -> list[Path]:
    if not path.is_dir():
        return [path]
    try:
        found = list_files(path, is_visible)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}; check its permissions") from None
    if others := [file for file in found if not format_of(file)]:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        warn(f"ignored {others[0]}{more}: in a folder, only files named like requests are read")
    if len(others) == len(found):
        raise UserError(f"{path}: it holds no .bin, .json, .jsonl, .npy, .npz or .tfrecord file; name the files")
    return [file for file in found if format_of(file)]
