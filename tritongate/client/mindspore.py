"""MindSpore Serving's call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tritongate.client import errors
from tritongate.client.endpoints import Call
from tritongate.client.urls import Target
from tritongate_core.contract.rows import Failure
from tritongate_core.wire.mindspore import grpc_codec
from tritongate_core.wire.mindspore.instance_values import from_value, to_value

_GENERAL, _INVALID_INPUT, _STAGE_FAILED, _WORKER_LOST, _NO_WORKER = range(1, 6)


def predict(
    target: Target, method: str, instances: Sequence[Mapping[str, Any]]
) -> Call[list[dict[str, Any] | errors.ClientError]]:
    if not (method or target.method):
        raise errors.InputError(f"name the method, as in mindspore://HOST:PORT/{target.service}/METHOD")
    if not all(isinstance(instance, Mapping) and all(instance) for instance in instances):
        raise errors.InputError("give each input its name: MindSpore Serving does not describe its methods")
    values = [{name: to_value(name, value) for name, value in instance.items()} for instance in instances]

    def read(reply: bytes) -> list[dict[str, Any] | errors.ClientError]:
        answers = grpc_codec.decode_reply(reply)
        if isinstance(answers, Failure):
            error = _error(answers, whole=True)
            if isinstance(error, errors.NotFoundError | errors.UnavailableError | errors.OverloadedError):
                raise error
            answers = [answers] * len(values)
        if len(answers) != len(values):
            raise ValueError(f"it holds {len(answers)} instances for the {len(values)} that were sent")
        return [
            _error(answer, whole=False)
            if isinstance(answer, Failure)
            else {name: from_value(answer[name]) for name in sorted(answer)}
            for answer in answers
        ]

    spec = grpc_codec.ServableSpec(target.service, method or target.method, target.version or 0)
    return Call(grpc_codec.PREDICT, grpc_codec.encode_request(spec, values), read)


def _error(failure: Failure, *, whole: bool) -> errors.ClientError:
    code, text = failure
    if code == _INVALID_INPUT and text.startswith("Request servable(") and "is not available" in text:
        return errors.NotFoundError(text, code)
    if code in (_INVALID_INPUT, _STAGE_FAILED):
        return errors.BadRequestError(text, code)
    if code in (_WORKER_LOST, _NO_WORKER):
        return errors.UnavailableError(text, code, retryable=whole and code == _NO_WORKER)
    if code == _GENERAL and errors.tells_of_overload(text):
        return errors.OverloadedError(text, code, retryable=whole)
    if code == _GENERAL and "deadline" in text:
        return errors.DeadlineError(text, code)
    return errors.ServerError(text, code)
