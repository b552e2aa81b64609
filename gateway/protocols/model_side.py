"""Answers an admitted call with our models: its protocol decodes it, the dispatcher runs it, and it is encoded."""

from collections.abc import Callable
from typing import Any

from gateway.dispatch.context import RequestContext
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.offload import offload
from gateway.dispatch.services import Service
from gateway.protocols.call import Call, Decoded
from gateway.protocols.exchange import Reply
from tritongate_core.errors import CallError, ReplyTooLargeError
from tritongate_core.request_files.recording import RecordedRequest
from tritongate_core.tensor import count_strings
from tritongate_core.wire.grpc_frames import PREFIX_BYTES

_QUICK_BYTES = 16 << 10  # Results of this size are encoded within a few milliseconds, whatever they hold.


async def answer(dispatcher: Dispatcher, call: Call, context: RequestContext) -> Reply:
    """Raises CallError."""
    if call.refusal:
        raise call.refusal
    if context.is_bound and context.service.policy.rate_limit and not call.is_rate_counted:
        call.is_rate_counted = True
        dispatcher.limiter.take(context.service)
    decoded = await call.protocol.decode(call, context)
    if isinstance(decoded, Reply):
        decoded.service = context.service if context.is_bound else None
        return decoded
    results: list[Any] = []
    tolerance, limit = call.protocol.tolerance, call.exchange.body_limit
    for one in decoded.inferences:
        if context.timeline:
            context.timeline.enter("queue")
        if one.instances is None:
            results.append(await dispatcher.predict(context, one.signature, one.inputs, one.outputs, tolerance))
        else:
            results.append(await dispatcher.run_method(context, one.signature, one.instances))
    if context.timeline:
        context.timeline.leave_model()
    if (size := context.result_weight) <= _QUICK_BYTES:
        reply = _encode_within(limit, decoded.encode, context.service, results)
    else:
        strings = sum([count_strings(result) for result in results if isinstance(result, dict)])
        cost, values = size * decoded.cost, strings + int(size * decoded.values_per_byte)
        reply = await offload(cost, values, _encode_within, limit, decoded.encode, context.service, results)
    reply.service = context.service
    return reply


def _encode_within(limit: int, encode: Callable[..., Reply], service: Service, results: list[Any]) -> Reply:
    """A reply may be far larger than its tensors were. As in a request, gRPC's length prefix does not count."""
    reply = encode(service, *results)
    if len(reply.body) > (limit + PREFIX_BYTES if reply.trailers else limit):
        raise ReplyTooLargeError
    return reply


async def decode_for_recording(call: Call) -> list[RecordedRequest]:
    """For a call whose body was kept. The list is empty if we cannot decode it, or have no room to. Nothing is run."""
    if call.refusal:
        return []
    try:
        with call.exchange.context.fork(for_caller=False) as context:
            decoded = await call.protocol.decode(call, context)
    except CallError:
        return []
    name, version, default = context.service.name, context.service.version, context.service.default_signature or ""
    return [
        RecordedRequest(name, version, one.signature or default, one.inputs, one.outputs, one.instances or ())
        for one in (decoded.inferences if isinstance(decoded, Decoded) else ())
    ]
