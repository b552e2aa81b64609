"""A side is anything that can answer a call. No side raises: a failure is a reply too."""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

from gateway.cutover.old_access import OldAccess
from gateway.cutover.old_server import BrokenCallError, Relay
from gateway.cutover.plan import OldServer
from gateway.dispatch.context import RequestContext
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.services import ServiceRef
from gateway.protocols import model_side
from gateway.protocols.call import Call
from gateway.protocols.exchange import Reply
from gateway.protocols.runner import Runner, refuse
from tritongate_core.errors import CallError


class Side(Protocol):
    async def answer(self, call: Call, read_ahead: int) -> Reply:
        """For the caller. A body of more than `read_ahead` bytes may be streamed."""

    async def copy(self, call: Call, read_ahead: int) -> Reply:
        """For a comparison. It counts against no rate limit, and as no request."""


class OldSide(Side, Protocol):
    async def admits(self, call: Call) -> bool:
        """Whether we know that it would not refuse the caller, so that the other side may answer in its place."""

    def was_just_unreachable(self, call: Call) -> bool: ...


@dataclass(frozen=True)
class OurModels:
    dispatcher: Dispatcher
    runner: Runner
    is_old_side: bool = False
    """Whether the call's `old_version` answers, in place of the version that it was admitted to."""

    async def answer(self, call: Call, _read_ahead: int) -> Reply:
        reply = await self._run(call, for_caller=True)
        self.runner.count(call, reply)
        return reply

    async def copy(self, call: Call, _read_ahead: int) -> Reply:
        call.is_rate_counted = True
        return await self._run(call, for_caller=False)

    async def admits(self, _call: Call) -> bool:
        return True

    def was_just_unreachable(self, _call: Call) -> bool:
        return False

    async def _run(self, call: Call, *, for_caller: bool) -> Reply:
        """The run has a context of its own, because it may go on after the caller has had the other side's answer."""
        with call.exchange.context.fork(for_caller=for_caller) as context:
            if self.is_old_side and (earlier := call.old_version):
                context.bind(ServiceRef(earlier.name, earlier.version), earlier)
            return await self.runner.run(call, context, model_side.answer(self.dispatcher, call, context))


@dataclass(frozen=True)
class OldServerSide:
    relay: Relay
    access: OldAccess
    server: OldServer

    async def answer(self, call: Call, read_ahead: int) -> Reply:
        return await self._ask(call, call.exchange.context, read_ahead)

    async def copy(self, call: Call, read_ahead: int) -> Reply:
        with call.exchange.context.fork(for_caller=False) as context:
            reply = await self._ask(call, context, read_ahead)
        if reply.rest:
            await reply.rest.close()
        return reply

    async def admits(self, call: Call) -> bool:
        return await self.access.admits(call, self.server)

    def was_just_unreachable(self, call: Call) -> bool:
        return self.relay.was_just_unreachable(self.server, call)

    async def _ask(self, call: Call, context: RequestContext, read_ahead: int) -> Reply:
        ask = partial(self.relay.ask, self.server, call, context, read_ahead)
        try:
            try:
                reply = await ask()
            except BrokenCallError:
                if not (call.listed and call.action and call.is_repeatable):
                    raise
                reply = await ask()
        except CallError as error:
            reply = refuse(call, error)
            reply.may_have_run = isinstance(error, BrokenCallError)
            return reply
        self.access.note_reply(call, self.server, reply)
        return reply
