"""The one way that every call takes through a worker.

1. Its protocol identifies it, and it is admitted: admission.py.
2. Our models answer it (protocols/model_side.py), or the side that a cut-over chooses does (cutover/traffic.py).
3. The reply is sent: sending.py.
4. The call is counted, logged, and perhaps recorded (logs.py) or kept for the release check (recent.py).
"""

from dataclasses import dataclass

from gateway.cutover.plan import CutoverPlan
from gateway.cutover.traffic import Cutover
from gateway.dispatch.dispatcher import Dispatcher
from gateway.protocols import model_side
from gateway.protocols.call import Call
from gateway.protocols.exchange import Exchange, Reply, Send
from gateway.protocols.mindspore import INSTANCE_FAILED
from gateway.protocols.routing import Router
from gateway.protocols.runner import Runner
from gateway.server import logs
from gateway.server.admission import Admission
from gateway.server.recent import RecentRequests
from gateway.server.sending import send_reply
from tritongate_core.compare.replies import SIDE_HEADER

_SIDE = SIDE_HEADER.encode()


@dataclass(frozen=True)
class Pipeline:
    router: Router
    admission: Admission
    dispatcher: Dispatcher
    runner: Runner
    cutover: Cutover
    recorder: logs.Recorder | None
    access_log: logs.LogFile | None
    recent: RecentRequests

    async def serve(self, exchange: Exchange, send: Send) -> None:
        call = Call(self.router.handler_for(exchange), exchange)
        plan = self.cutover.plan  # The call keeps it, even if an edit arrives meanwhile.
        call.sampled = self.recorder is not None and self.recorder.wants_sample()
        exchange.keeps_body = call.sampled or plan is not None
        with exchange.context as context:
            reply = await self.runner.run(call, context, self._answer(call, plan))
            if not reply.side:
                self.runner.count(call, reply)
            if plan:
                reply.headers = (*reply.headers, (_SIDE, (reply.side or "new").encode()))
            if self.access_log:
                await logs.log_around(self.access_log, call, reply, send_reply(exchange, reply, send))
            else:
                await send_reply(exchange, reply, send)
            if exchange.keeps_body and call.runs_model and reply.outcome in (200, INSTANCE_FAILED):
                if self.recorder and call.sampled:
                    self.recorder.add_sample(await model_side.decode_for_recording(call))
                if self.recent.wants(exchange):
                    self.recent.add(await model_side.decode_for_recording(call))

    async def _answer(self, call: Call, plan: CutoverPlan | None) -> Reply:
        await self.admission.admit(call, plan)
        call.exchange.keeps_body |= self.recent.wants(call.exchange)
        if plan and (reply := await self.cutover.answer(call, plan)):
            return reply
        return await model_side.answer(self.dispatcher, call, call.exchange.context)
