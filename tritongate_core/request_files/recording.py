"""A recording: the requests that the gateway decoded, as one JSON object per line.

docs/reference/compare.md specifies the format. Each line carries the format's version, so that several workers can
append to one file, and recordings can be joined with `cat`. Request headers are not recorded, so neither are
credentials.
"""

import base64
import codecs
import errno
import json
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritongate_core.errors import InvalidArgumentError
from tritongate_core.files import private_opener
from tritongate_core.tensor import DTYPES, Buffer, Tensor, to_array
from tritongate_core.wire.mindspore.instances import Instance, Value, validated

FORMAT = 1


@dataclass(frozen=True)
class RecordedRequest:
    service: str
    version: int
    signature: str
    """For a servable, the method."""
    inputs: Mapping[str, Tensor] = field(default_factory=dict)
    output_filter: Sequence[str] = ()
    instances: Sequence[Instance] = ()
    """What a servable's request has instead of inputs."""


def is_recording(path: Path) -> bool:
    """Looks at the content, since `serve --record` takes any file name. An EAS body never starts like JSON."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = b"".join(file.read(256).removeprefix(codecs.BOM_UTF8).split())
    return start.startswith(b'{"format":') and b',"service":' in start


def opener(name: str, flags: int) -> int:
    """For `open`, to append. Requests are users' data, so a file that exists is first closed to all but its owner."""
    if (path := Path(name)).is_file():
        status = path.stat()
        if status.st_size and not is_recording(path):
            raise FileExistsError(errno.EEXIST, "it holds something other than a recording")
        if status.st_mode & 0o077:
            path.chmod(status.st_mode & 0o700)
    return private_opener(name, flags)


def encode(record: RecordedRequest) -> bytes:
    def entry(kind: str, shape: tuple[int, ...], data: Buffer) -> dict[str, Any]:
        return {"dtype": kind, "shape": shape, "b64": base64.b64encode(data).decode()}

    line = {"format": FORMAT, "service": record.service, "version": record.version, "signature": record.signature}
    if record.instances:
        line["instances"] = [{name: entry(*value) for name, value in one.items()} for one in record.instances]
    else:
        line["inputs"] = {name: entry(t.dtype.name, t.shape, bytes(t.data)) for name, t in record.inputs.items()}
        line["output_filter"] = record.output_filter
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def decode(lines: Iterable[bytes]) -> Iterator[RecordedRequest]:
    """Takes lines with their endings. An incomplete last line is ignored: a gateway may still be writing it."""
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield from_json(json.loads(line), f"line {number}")
        except (ValueError, RecursionError):
            if line.endswith(b"\n") or number == 1:
                raise InvalidArgumentError(f"line {number} is not a recorded request; remove it") from None


def from_json(line: Any, place: str) -> RecordedRequest:
    try:
        if str(line["format"]) != str(FORMAT):
            raise InvalidArgumentError(
                f"{place} has format {line['format']!r}, and this release reads format {FORMAT}; upgrade Tritongate"
            )
        return _record(line)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, struct.error):
        raise InvalidArgumentError(f"{place} is not a recorded request; remove it") from None


def _record(line: Any) -> RecordedRequest:
    inputs = {name: _tensor(_value(entry)) for name, entry in line.get("inputs", {}).items()}
    return RecordedRequest(
        service=str(line["service"]),
        version=int(line["version"]),
        signature=str(line["signature"] or ""),
        inputs=inputs,
        output_filter=tuple(map(str, line.get("output_filter", ()))),
        instances=[
            {name: validated(name, _value(entry)) for name, entry in instance.items()}
            for instance in line.get("instances", ())
        ],
    )


def _value(entry: Any) -> Value:
    return Value(entry["dtype"], tuple(map(int, entry["shape"])), base64.b64decode(entry["b64"], validate=True))


def _tensor(value: Value) -> Tensor:
    tensor = Tensor(DTYPES[value.type], value.shape, value.data)
    if to_array(tensor).shape != value.shape:
        raise ValueError
    return tensor
