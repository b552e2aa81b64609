"""How a servable's instances travel to Triton and back: one row of strings for each.

A row's first string is a JSON header with the type and shape of each value. The other strings are the values' bytes.
"""

import functools
import json
from typing import NamedTuple

INPUT, OUTPUT = "instances", "results"
"""The names of the Triton model's two tensors."""

STR, BYTES = "str", "bytes"
"""The types of a value that is not numeric. Any other type has NumPy's name."""

# MindSpore Serving's error codes.
FAILED, INVALID_INPUT, STAGE_FAILED, WORKER_LOST, NO_WORKER = range(1, 6)

Layout = tuple[tuple[str, tuple[int, ...]], ...]
"""The type and the shape of each value in a row."""

_LONGEST_ERROR = 8000  # characters


class Failure(NamedTuple):
    """Why one instance, or a whole request, has no answer."""

    code: int
    text: str


@functools.lru_cache(maxsize=1024)
def encode_instance_header(method: str, inputs: Layout) -> bytes:
    return json.dumps({"method": method, "inputs": inputs}).encode()


@functools.lru_cache(maxsize=1024)
def decode_instance_header(header: bytes) -> tuple[str, Layout]:
    """Return the method and its inputs. Raises ValueError, since any Triton client may have written the header."""
    try:
        fields = json.loads(header)
        inputs = tuple((str(kind), tuple(map(int, shape))) for kind, shape in fields["inputs"])
        if any(size < 0 for _, shape in inputs for size in shape):
            raise ValueError("a shape is negative")
        return str(fields["method"]), inputs
    except (KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"its first column is not as specified ({error!r})") from None


@functools.lru_cache(maxsize=1024)
def encode_result_header(outputs: Layout) -> bytes:
    return json.dumps({"outputs": outputs}).encode()


def encode_failure_header(failure: Failure) -> bytes:
    text = failure.text[:_LONGEST_ERROR].encode(errors="backslashreplace").decode()
    return json.dumps({"code": failure.code, "error": text}).encode()


def decode_result_header(header: bytes) -> Layout | Failure:
    if header.startswith(b'{"code"'):  # Failures rarely repeat, so they stay out of the cache.
        fields = json.loads(header)
        return Failure(fields["code"], fields["error"])
    return _decode_outputs(header)


@functools.lru_cache(maxsize=1024)
def _decode_outputs(header: bytes) -> Layout:
    return tuple((kind, tuple(shape)) for kind, shape in json.loads(header)["outputs"])
