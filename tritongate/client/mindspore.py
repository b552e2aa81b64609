"""Encodes calls to MindSpore Serving, and decodes its replies."""

from collections.abc import Mapping, Sequence
from typing import Any

from tritongate.client import errors
from tritongate.client.calls import PreparedCall
from tritongate.client.transport import RawReply
from tritongate.client.urls import Target
from tritongate_core.contract import rows
from tritongate_core.wire import causes
from tritongate_core.wire.mindspore import grpc_codec
from tritongate_core.wire.mindspore.instance_values import from_value, to_value

InstanceResults = list[dict[str, Any] | errors.ClientError]


@errors.encoding_request()
def predict(target: Target, method: str, instances: Sequence[Mapping[str, Any]]) -> PreparedCall[InstanceResults]:
    if not (method or target.method):
        raise errors.InputError(f"name the method, as in mindspore://HOST:PORT/{target.service}/METHOD")
    if not all(isinstance(instance, Mapping) and all(instance) for instance in instances):
        raise errors.InputError("give each input its name: MindSpore Serving does not describe its methods")
    values = [{name: to_value(name, value) for name, value in instance.items()} for instance in instances]

    def decode(reply: RawReply) -> InstanceResults:
        answers = grpc_codec.decode_reply(reply.body)
        if isinstance(answers, rows.Failure):
            error = _error(answers, reply.cause, whole_request=True)
            if isinstance(error, errors.NotFoundError | errors.UnavailableError | errors.OverloadedError):
                raise error
            answers = [answers] * len(values)
        if len(answers) != len(values):
            raise ValueError(f"it holds {len(answers)} instances for the {len(values)} that were sent")
        return [
            _error(answer, reply.cause, whole_request=False)
            if isinstance(answer, rows.Failure)
            else {name: from_value(answer[name]) for name in sorted(answer)}
            for answer in answers
        ]

    spec = grpc_codec.ServableSpec(target.service, method or target.method, target.version or 0)
    return PreparedCall(grpc_codec.PREDICT, grpc_codec.encode_request(spec, values), decode)


def _error(failure: rows.Failure, cause: int | None, *, whole_request: bool) -> errors.ClientError:
    code, text = failure
    error = errors.error_for(cause or causes.of_mindspore(failure) or 500, text, code)
    error.retryable &= whole_request  # If only one instance failed, the others have already run.
    return error
