"""Answers an admitted call with our models: its protocol decodes it, the dispatcher runs it, and it is encoded."""

from typing import Any

from gateway.dispatch.context import RequestContext
from gateway.dispatch.dispatcher import Dispatcher
from gateway.protocols.call import Call, Decoded
from gateway.protocols.exchange import Reply
from tritongate_core.errors import CallError
from tritongate_core.request_files.recording import RecordedRequest


async def answer(dispatcher: Dispatcher, call: Call, context: RequestContext) -> Reply:
    """Raises CallError."""
    if call.refusal:
        raise call.refusal
    if context.is_bound and context.service.policy.rate_limit and not call.is_rate_counted:
        call.is_rate_counted = True
        dispatcher.limiter.take(context.service)
    decoded = await call.protocol.decode(call, context)
    if isinstance(decoded, Reply):
        return decoded
    results: list[Any] = []
    for signature, inputs, outputs, instances in decoded.inferences:
        if instances is None:
            results.append(await dispatcher.predict(context, signature, inputs, outputs, call.protocol.tolerance))
        else:
            results.append(await dispatcher.run_method(context, signature, instances))
    return await decoded.encode(*results)


async def decode_for_recording(call: Call) -> list[RecordedRequest]:
    """For a call whose body was kept. The list is empty if we cannot decode it, or have no room to. Nothing is run."""
    if call.refusal:
        return []
    try:
        with call.exchange.context.fork(for_caller=False) as context:
            decoded = await call.protocol.decode(call, context)
    except CallError:
        return []
    service = context.service
    return [
        RecordedRequest(
            service.name, service.version, name or service.default_signature or "", inputs, outputs, rows or ()
        )
        for name, inputs, outputs, rows in (decoded.inferences if isinstance(decoded, Decoded) else ())
    ]
