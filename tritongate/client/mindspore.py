"""The call to MindSpore Serving, over gRPC or REST."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from tritongate.client import errors
from tritongate.client.calls import PreparedCall, select_outputs
from tritongate.client.urls import CallTarget
from tritongate_core.compare.answers import Answer, CallFailure
from tritongate_core.compare.replies import RawReply, read_mindspore_grpc, read_mindspore_rest
from tritongate_core.wire.mindspore import grpc_codec, rest_codec
from tritongate_core.wire.mindspore.instance_values import to_value

_ABOUT_THE_SERVICE = (errors.NotFoundError, errors.UnavailableError, errors.OverloadedError)


@errors.encoding_request()
def predict(
    target: CallTarget, method: str, instances: Sequence[Mapping[str, Any]], outputs: Sequence[str]
) -> PreparedCall[Answer]:
    if not (method or target.method):
        form = (
            f"http://HOST:PORT/model/{target.service}:" if target.rest else f"mindspore://HOST:PORT/{target.service}/"
        )
        raise errors.InputError(f"name the method, as in {form}METHOD")
    if not all(isinstance(instance, Mapping) and all(instance) for instance in instances):
        raise errors.InputError("give each input its name: MindSpore Serving does not describe its methods")
    values = [{name: to_value(name, value) for name, value in instance.items()} for instance in instances]

    def read(reply: RawReply) -> Answer:
        answer = (read_mindspore_rest if target.rest else read_mindspore_grpc)(reply, None)
        match answer.parts:
            case [CallFailure() as failure]:  # A refused request looks like instances that all failed alike.
                if isinstance(error := errors.error_for(failure), _ABOUT_THE_SERVICE) or not answer.by_instance:
                    raise error
                return dataclasses.replace(answer, parts=[failure] * len(values))
            case parts if len(parts) != len(values):
                raise ValueError(f"it holds {len(parts)} instances for the {len(values)} that were sent")
        return answer.map_outputs(lambda found: select_outputs(found, outputs, "method"))

    spec = grpc_codec.ServableSpec(target.service, method or target.method, target.version or 0)
    if target.rest:
        return PreparedCall(f":{quote(spec.method, safe='')}", rest_codec.encode_request(values), read)
    return PreparedCall(grpc_codec.PREDICT, grpc_codec.encode_request(spec, values), read)
