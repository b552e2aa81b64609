"""Encodes calls to MindSpore Serving, over gRPC or REST, and decodes its replies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from numpy.typing import NDArray

from tritongate.client import errors
from tritongate.client.calls import PreparedCall
from tritongate.client.transport import TransportReply
from tritongate.client.urls import CallTarget
from tritongate_core.contract import rows
from tritongate_core.wire import causes
from tritongate_core.wire.mindspore import grpc_codec, rest_codec
from tritongate_core.wire.mindspore.instance_values import from_value, to_value
from tritongate_core.wire.mindspore.instances import Value

InstanceResults = list[dict[str, Any] | errors.ClientError]
_Answers = Sequence[Mapping[str, Value | NDArray[Any]] | rows.Failure] | rows.Failure


@errors.encoding_request()
def predict(target: CallTarget, method: str, instances: Sequence[Mapping[str, Any]]) -> PreparedCall[InstanceResults]:
    if not (method or target.method):
        form = (
            f"http://HOST:PORT/model/{target.service}:" if target.rest else f"mindspore://HOST:PORT/{target.service}/"
        )
        raise errors.InputError(f"name the method, as in {form}METHOD")
    if not all(isinstance(instance, Mapping) and all(instance) for instance in instances):
        raise errors.InputError("give each input its name: MindSpore Serving does not describe its methods")
    values = [{name: to_value(name, value) for name, value in instance.items()} for instance in instances]

    method = method or target.method
    read: Callable[[bytes], _Answers]
    if target.rest:
        route, body, read = f":{quote(method, safe='')}", rest_codec.encode_request(values), rest_codec.decode_reply
    else:
        spec = grpc_codec.ServableSpec(target.service, method, target.version or 0)
        route, body, read = grpc_codec.PREDICT, grpc_codec.encode_request(spec, values), grpc_codec.decode_reply

    def decode(reply: TransportReply) -> InstanceResults:
        answers: _Answers = read(reply.body)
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
            else {name: _output(answer[name]) for name in sorted(answer)}
            for answer in answers
        ]

    return PreparedCall(route, body, decode)


def _output(value: Value | NDArray[Any]) -> Any:
    if isinstance(value, Value):
        return from_value(value)
    return value.item() if value.dtype == object and not value.shape else value


def _error(failure: rows.Failure, cause: int | None, *, whole_request: bool) -> errors.ClientError:
    code = None if failure.code == causes.NO_CODE else failure.code
    cause = cause or causes.of_mindspore(failure)
    error = errors.error_for(cause, failure.text, code) if cause else errors.ClientError(failure.text)
    error.retryable &= whole_request  # If only one instance failed, the others have already run.
    return error
