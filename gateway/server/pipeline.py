"""The one way that every call takes through a worker.

1. Its protocol identifies it, and it is admitted: admission.py.
2. Our models answer it: protocols/model_side.py. During a cut-over, cutover/traffic.py first chooses one of
   cutover/sides.py, which is either those models or an old server (cutover/old_server.py).
3. The reply is sent: sending.py.
4. The call is counted, logged and traced (logs.py, tracing.py), and perhaps recorded or kept for the release check
   (recent.py). A cut-over may also compare it, in a task that no caller waits for: cutover/comparisons.py.
"""

import time
from dataclasses import dataclass
from typing import Any

from gateway.cutover.traffic import Cutover
from gateway.dispatch.dispatcher import Dispatcher
from gateway.dispatch.timeline import Timeline
from gateway.protocols import model_side
from gateway.protocols.call import Call
from gateway.protocols.exchange import Exchange, Reply, Send
from gateway.protocols.mindspore import INSTANCE_FAILED
from gateway.protocols.routing import Router
from gateway.protocols.runner import FAILURES, Runner
from gateway.server import logs
from gateway.server.admission import Admission
from gateway.server.recent import RecentRequests
from gateway.server.sending import is_listener_gone, send_reply
from gateway.server.tracing import Tracer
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
    tracer: Tracer | None
    recent: RecentRequests

    async def serve(self, exchange: Exchange, send: Send) -> None:
        call, context, runner = Call(self.router.handler_for(exchange), exchange), exchange.context, self.runner
        if plan := self.cutover.plan:  # The call keeps it, even if an edit arrives meanwhile.
            exchange.keeps_body = True
        if self.recorder and self.recorder.wants_sample():
            call.sampled = exchange.keeps_body = True
        span = None
        if self.access_log or self.tracer:
            context.timeline, span = Timeline(exchange.arrived), self.tracer and self.tracer.start(exchange)
        try:
            runner.deadlines.watch(context)
            try:
                await self.admission.admit(call, plan)
                if self.recent.due and self.recent.wants(exchange):
                    exchange.keeps_body = True
                if not (plan and (reply := await self.cutover.answer(call, plan))):
                    reply = await model_side.answer(self.dispatcher, call, context)
            except FAILURES as error:
                reply = runner.fail(call, context, error)
            finally:
                runner.deadlines.unwatch(context)
            if not reply.side:
                runner.count(call, reply)
            if plan:
                reply.headers = (*reply.headers, (_SIDE, (reply.side or "new").encode()))
            if context.timeline:
                await self._send_and_report(call, reply, send, context.timeline, span)
            else:
                await send_reply(exchange, reply, send)
            if exchange.keeps_body and call.runs_model and reply.outcome in (200, INSTANCE_FAILED):
                await self._keep_request(call)
        except BaseException as error:
            if not is_listener_gone(error):
                raise
        finally:
            context.release()

    async def _keep_request(self, call: Call) -> None:
        if self.recorder and call.sampled:
            self.recorder.add_sample(await model_side.decode_for_recording(call))
        if self.recent.wants(call.exchange):
            self.recent.add(await model_side.decode_for_recording(call))

    async def _send_and_report(self, call: Call, reply: Reply, send: Send, timeline: Timeline, span: Any) -> None:
        request_id = logs.assign_request_id(call, reply) if self.access_log else b""
        timeline.enter("reply")
        try:
            await send_reply(call.exchange, reply, send)
        finally:
            ended = time.perf_counter()
            if self.access_log:
                self.access_log.add(logs.access_line(call, reply, request_id, timeline, ended))
            if self.tracer:
                self.tracer.end(span, call, reply, timeline, ended)
