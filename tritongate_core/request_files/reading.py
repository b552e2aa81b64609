"""Reads the requests in a file, in the format that the file's name indicates."""

import contextlib
import hashlib
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tritongate_core.errors import CallError, UserError, quote_all
from tritongate_core.manifest import Policy
from tritongate_core.request_files import recording
from tritongate_core.request_files.json_requests import from_json, from_record
from tritongate_core.request_files.sample import Sample
from tritongate_core.request_files.tf_records import TF_SERVING_FILE, read_logs
from tritongate_core.tensor import to_array
from tritongate_core.text import InvalidJsonError, file_errors, parse_json, read_text
from tritongate_core.wire import compression
from tritongate_core.wire.eas import EasRequest
from tritongate_core.wire.eas.bodies import BODIES, EasBody

MAX_BYTES = 256 << 20
JSON, LINES, NUMPY, TF_RECORDS, EAS_BODY = "JSON", "JSON lines", "NumPy", "TFRecord", "EAS"
_FORMATS = {".json": JSON, ".jsonl": LINES, ".ndjson": LINES, ".npy": NUMPY, ".npz": NUMPY, ".bin": EAS_BODY}
_FORMATS |= {".tfrecord": TF_RECORDS, ".tfrecords": TF_RECORDS, ".pb": EAS_BODY}
_BLANK_OR_COMMENT = re.compile(r"\s*(#.*|//.*|/\*((?!\*/).)*\*/\s*)?")
_MAX_PER_SIGNATURE = 32
_DEFAULT_POLICY = Policy()


def format_of(path: Path) -> str | None:
    return TF_RECORDS if path.name == TF_SERVING_FILE else _FORMATS.get(path.suffix.lower())


def read_samples(path: Path, policy: Policy = _DEFAULT_POLICY, *, services: Sequence[str] = ()) -> list[Sample]:
    """Every request in the file. Raises UserError.

    A file with an unknown suffix is read as an EAS body, with the format and compression that `policy` sets. From a
    recording of several services, only the requests to the first of `services` that it holds are returned.
    """
    with _as_user_error():
        return list(_read(path, policy, (), services, whole=True))


def read_warmup(path: Path, policy: Policy, input_names: Sequence[str], service: str) -> list[Sample]:
    """A few distinct requests for each signature. If a recording is past the size limit, its start is read."""
    chosen: dict[bytes, Sample] = {}
    counts: Counter[str] = Counter()
    with _as_user_error():
        for sample in _read(path, policy, input_names, [service], whole=False):
            if counts[sample.signature] < _MAX_PER_SIGNATURE:
                # Skip duplicates, such as health checks: they tell the batching probe nothing new.
                key = hashlib.sha256(pickle.dumps((sample.signature, sample.values, sample.rows))).digest()
                counts[sample.signature] += key not in chosen
                chosen.setdefault(key, sample)
    return list(chosen.values())


@contextlib.contextmanager
def _as_user_error() -> Iterator[None]:
    """Turns any failure into a UserError without the path. The caller adds the name that the user gave."""
    try:
        with file_errors():
            yield
    except UserError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise UserError(f"it is damaged, or not what its name says ({type(error).__name__})") from None


def _read(
    path: Path, policy: Policy, input_names: Sequence[str], services: Sequence[str], *, whole: bool
) -> Iterable[Sample]:
    kind = format_of(path)
    if kind in (JSON, LINES, None) and recording.is_recording(path):
        if whole:
            _check_size(path.stat().st_size)
        with path.open("rb") as file:
            return _of_service(list(map(from_record, recording.decode(file.readlines(MAX_BYTES)))), services)
    if kind in (JSON, LINES):
        return _of_service(_from_text(path, kind), services)
    if kind == NUMPY:
        return [_from_numpy(path)]
    if kind == TF_RECORDS:
        return read_logs(read_bytes(path), MAX_BYTES)
    if path.suffix.lower() == ".txt":
        raise UserError("it holds string requests, which only a custom processor understands")
    return [_from_eas(read_bytes(path), policy, input_names)]


def read_bytes(path: Path) -> bytes:
    _check_size(path.stat().st_size)
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)  # A pipe has no size.
    _check_size(len(data))
    return data


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"it holds more than the limit of {MAX_BYTES >> 20} MB; split it")


def _of_service(samples: list[Sample], services: Sequence[str]) -> list[Sample]:
    """A recording of just one service is accepted for any, since that may have been renamed."""
    held = sorted({sample.service for sample in samples if sample.service})
    if not any(services) or len(held) < 2:
        return samples
    if not (chosen := next((service for service in services if service in held), None)):
        raise UserError(f"it holds no request to {services[0]!r}, only to {quote_all(held)}")
    return [sample for sample in samples if sample.service in (chosen, "")]


def _from_text(path: Path, kind: str) -> list[Sample]:
    """JSON and JSON Lines are often saved under each other's names. An error is about the form that the name says."""
    text = read_text(path, MAX_BYTES)
    named, other = (_from_value, _from_lines) if kind == JSON else (_from_lines, _from_value)
    try:
        return list(named(text, path))
    except InvalidJsonError:
        with contextlib.suppress(UserError, CallError):
            if samples := list(other(text, path)):
                return samples
        raise


def _from_value(text: str, path: Path) -> Iterable[Sample]:
    return from_json(parse_json(text, path))


def _from_lines(text: str, path: Path) -> Iterable[Sample]:
    for number, line in enumerate(text.split("\n"), 1):
        if not _BLANK_OR_COMMENT.fullmatch(line):
            value = parse_json(line, path, number)
            with file_errors(f"line {number}: "):
                yield from from_json(value)


def _from_numpy(path: Path) -> Sample:
    _check_size(path.stat().st_size)
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return Sample("", {"": loaded})
        with loaded:
            _check_size(sum(entry.file_size for entry in loaded.zip.infolist()))
            values = dict(loaded)
    except ValueError as error:
        if str(error).startswith("Object arrays"):  # NumPy has no error type for this.
            raise UserError("it holds Python objects, which are unsafe to load; save strings with dtype=str") from None
        raise
    return Sample("", {"": values["arr_0"]} if list(values) == ["arr_0"] else values)  # From np.savez(file, x).


def _from_eas(body: bytes, policy: Policy, input_names: Sequence[str]) -> Sample:
    expected = BODIES[policy.eas_body]
    try:
        request = _decode_eas(body, expected, policy.decompressor, input_names)
    except CallError:
        _refuse_other_body(body, expected, policy.decompressor)
        raise
    values = {name: to_array(tensor) for name, tensor in request.inputs.items()}
    if not values:  # One format can parse as another, with all its tensors lost.
        _refuse_other_body(body, expected, policy.decompressor)
    if not values and not request.signature:
        raise UserError("it holds no request; a file that is not .json, .jsonl, .npy or .npz must be an EAS body")
    only_input = list(values) == ["#0"] and not request.output_filter
    return Sample(request.signature, {"": values["#0"]} if only_input else values, request.output_filter)


def _decode_eas(body: bytes, body_format: EasBody, codec: str | None, input_names: Sequence[str]) -> EasRequest:
    if codec := codec or body_format.own_codec:
        body = compression.decompress(codec, body, MAX_BYTES)
    return body_format.decode_request(body, input_names, ())


def _refuse_other_body(body: bytes, expected: EasBody, codec: str | None) -> None:
    for other in BODIES.values():
        with contextlib.suppress(CallError):
            if other is not expected and _decode_eas(body, other, codec, ()).inputs:
                raise UserError(
                    f"it looks like {other.title}, and was read as {expected.title}; give --eas-body {other.name} "
                    f"to predict or compare, or set eas_body: {other.name} for a build"
                )
