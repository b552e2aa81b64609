"""A side is anything that can answer a call. No side raises: a failure is a reply too."""

from dataclasses import dataclass
from typing import Protocol

from gateway.cutover.old_access import OldAccess
from gateway.cutover.old_server import BrokenCallError, Relay
from gateway.cutover.plan import OldServer
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.services import ServiceRef
from gateway.protocols import model_side
from gateway.protocols.call import Call
from gateway.protocols.exchange import Reply
from gateway.protocols.runner import FAILURES, Runner, refuse
from tritongate_core.errors import CallError


class Side(Protocol):
    async def answer(self, call: Call, *, for_caller: bool = True) -> Reply:
        """A run that is not for the caller is a copy to compare. It counts as no request, and against no rate limit."""

    async def admits(self, _call: Call) -> bool:
        """Whether we know that it would not refuse the caller, so that another side may answer in its place."""
        return True

    def was_just_unreachable(self, _call: Call) -> bool:
        return False


@dataclass(frozen=True)
class OurModels(Side):
    dispatcher: Dispatcher
    runner: Runner
    is_old_side: bool = False
    """Whether the call's `old_version` answers, in place of the version that it was admitted to."""

    async def answer(self, call: Call, *, for_caller: bool = True) -> Reply:
        """The run has a context of its own, because it may go on after the caller has had the other side's answer."""
        call.is_rate_counted |= not for_caller
        with call.exchange.context.fork(for_caller=for_caller) as context:
            if self.is_old_side and (earlier := call.old_version):
                context.bind(ServiceRef(earlier.name, earlier.version), earlier)
            self.runner.deadlines.watch(context)
            try:
                reply = await model_side.answer(self.dispatcher, call, context)
            except FAILURES as error:
                reply = self.runner.fail(call, context, error)
            finally:
                self.runner.deadlines.unwatch(context)
        reply.may_have_run = context.may_have_run
        if for_caller:
            self.runner.count(call, reply)
        return reply


@dataclass(frozen=True)
class OldServerSide(Side):
    relay: Relay
    access: OldAccess
    server: OldServer

    async def answer(self, call: Call, *, for_caller: bool = True) -> Reply:
        if for_caller and (timeline := call.exchange.context.timeline):
            timeline.enter("old")
        try:
            try:
                reply = await self.relay.ask(self.server, call, for_caller=for_caller)
            except BrokenCallError:
                if not (call.listed and call.action and call.is_repeatable):
                    raise
                reply = await self.relay.ask(self.server, call, for_caller=for_caller)
        except CallError as error:
            reply = refuse(call, error)
            reply.may_have_run = isinstance(error, BrokenCallError)
            return reply
        self.access.note_reply(call, self.server, reply)
        return reply

    async def admits(self, call: Call) -> bool:
        return await self.access.admits(call, self.server)

    def was_just_unreachable(self, call: Call) -> bool:
        return self.relay.was_just_unreachable(self.server, call)
