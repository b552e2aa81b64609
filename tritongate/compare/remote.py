"""A side that is a running service."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tritongate import client
from tritongate.client.urls import MINDSPORE, Target
from tritongate.compare.answers import Answer, Failure, Kind, Outputs
from tritongate.compare.requests import named_values
from tritongate_core.request_files import Sample


class RemoteSide:
    remote = True

    def __init__(
        self, caller: client.Client, target: Target, *, onnx: bool, as_tensors: bool, token_advice: str
    ) -> None:
        """`as_tensors` says that the other side knows no instances, so a servable's must be joined into rows."""
        self._client = caller
        self._target = target
        self._onnx = onnx
        self._as_tensors = as_tensors
        self._token_advice = token_advice

    def answer(self, sample: Sample) -> Answer:
        started = time.perf_counter()
        try:
            parts = self._instances(sample) if self._target.protocol == MINDSPORE else [self._tensors(sample)]
        except (client.ClientError, ValueError) as error:
            return Answer([self._failure(error)])
        return Answer(parts, time.perf_counter() - started)

    def _tensors(self, sample: Sample) -> Outputs:
        signature = "" if self._onnx else sample.signature  # An ONNX body names none, although its recording does.
        values = named_values(sample, lambda: self._client.describe(signature).inputs)
        return self._client.predict(values, signature=signature, outputs=sample.outputs)

    def _instances(self, sample: Sample) -> Sequence[Outputs | Failure]:
        answers = self._client.predict_instances(sample.instances(), method=self._target.method or sample.signature)
        parts = [
            self._failure(answer) if isinstance(answer, client.ClientError) else self._outputs(answer, sample)
            for answer in answers
        ]
        return [_join(parts)] if self._as_tensors and sample.rows else parts

    def _outputs(self, answer: dict[str, Any], sample: Sample) -> Outputs:
        def array(value: Any) -> Any:
            if isinstance(value, str) and self._as_tensors:
                value = value.encode()
            return np.array(value, object) if isinstance(value, str | bytes) else value

        return {name: array(value) for name, value in answer.items() if name in (sample.outputs or answer)}

    def _failure(self, error: Exception) -> Failure:
        kinds = (
            (ValueError, Kind.UNSENT, ""),
            (client.BadRequestError, Kind.REFUSED, ""),
            (client.NotFoundError, Kind.NOT_FOUND, ""),
            (client.ServerError, Kind.FAILED, ""),
            (client.UnauthorizedError, Kind.SILENT, self._token_advice),
            (client.UnreachableError, Kind.SILENT, "check that the server runs, and the URL's scheme and port"),
            (client.OverloadedError, Kind.SILENT, "lower --concurrency, or raise the service's limits"),
            (client.DeadlineError, Kind.SILENT, "raise --timeout, or the service's deadline"),
            (client.ClientError, Kind.SILENT, "if it was ready before, see its log for a crash"),
        )
        kind, advice = next((kind, advice) for cause, kind, advice in kinds if isinstance(error, cause))
        return Failure(kind, f"{error}; {advice}" if advice else str(error))


def _join(parts: Sequence[Outputs | Failure]) -> Outputs | Failure:
    """Instance i is row i. A call on tensors fails as a whole."""
    rows = []
    for part in parts:
        if isinstance(part, Failure):
            return part
        rows.append(part)
    forms = [{name: (array.dtype, array.shape) for name, array in row.items()} for row in rows]
    if any(form != forms[0] for form in forms):
        return Failure(Kind.UNSENT, "its instances' outputs do not make rows of one tensor; send one at a time")
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
