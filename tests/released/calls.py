"""Sends the stored requests. Their messages come from the release's own descriptors, not from today's code."""

import json
import zlib

import grpc
from google.protobuf import descriptor_pb2, json_format, message_factory

from tests.released.stored import DATA, assert_keeps
from tests.support import commands, eas

_MESSAGES = message_factory.GetMessages(
    descriptor_pb2.FileDescriptorSet.FromString((DATA / "messages.desc").read_bytes()).file
)


def assert_answered_as_stored(port, call):
    answer = send(port, call)
    if call["method"] == "GET":  # A description may gain keys. A prediction may not gain outputs.
        assert_keeps(answer, call["answer"])
    else:
        assert answer == call["answer"]


def send(port, call):
    """Returns the status and the reply, without error texts."""
    status, reply = (_grpc if call["method"] == "gRPC" else _http)(port, call)
    return {"status": status, "reply": _without_texts(reply)}


def _grpc(port, call):
    with commands.open_channel(port) as channel:
        try:
            body = channel.unary_unary(call["path"])(_encode(call), 60, list(call.get("headers", {}).items()))
        except grpc.RpcError as error:
            return error.code().name, None
    return "OK", _decode(call, body)


def _http(port, call):
    body = _encode(call) if "request" in call else None
    response = eas.Client(port).request(call["method"], call["path"], body, call.get("headers", {}))
    if "reply_type" in call and response.status == 200:
        return 200, _decode(call, response.body)
    return response.status, json.loads(response.body) if call.get("json_reply") else None


def _encode(call):
    if "request_type" not in call:
        return json.dumps(call["request"]).encode()
    body = json_format.ParseDict(call["request"], _MESSAGES[call["request_type"]]()).SerializeToString()
    return zlib.compress(body) if call.get("zlib") else body


def _decode(call, body):
    return json_format.MessageToDict(_MESSAGES[call["reply_type"]].FromString(body), preserving_proto_field_name=True)


def _without_texts(value):
    if isinstance(value, list):
        return [_without_texts(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "any text" if key in ("error", "error_msg") and item and isinstance(item, str) else _without_texts(item)
        for key, item in value.items()
    }
