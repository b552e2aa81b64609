"""Finding calls that died with their process, with a function in place of Triton's replicas."""

import asyncio
import dataclasses

import pytest
from tritonclient.grpc import service_pb2

from gateway.dispatch import lost_calls
from gateway.dispatch.lost_calls import LostCallDetector
from tests.support import models
from tritongate_core.contract import packed
from tritongate_core.errors import DeadlineExceededError, NotSentError, ProcessDiedError


def packed_model(concurrency=0):
    model = models.model([], [], max_batch_size=1)
    manifest = dataclasses.replace(model.manifest, packed=True, concurrency=concurrency)
    return dataclasses.replace(model, manifest=manifest)


def alive(uptime):
    data = b"".join(packed.encode_reply(packed.PackedReply({}, 0, 2, uptime)))
    return service_pb2.ModelInferResponse(raw_output_contents=[data]).SerializeToString()


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(lost_calls, "_OVERDUE_SECONDS", 0.005)


def outcomes(pings):
    """Of a call that stays unanswered until the pings have run out."""

    async def test():
        left, answered = iter(pings), asyncio.Event()

        async def send(_model, _request, _timeout):
            if (ping := next(left, None)) is None:
                answered.set()
            if isinstance(ping, Exception):
                raise ping
            return ping or alive(1000)

        async def call():
            await answered.wait()
            return b"answer"

        try:
            return [await LostCallDetector(send).guard(packed_model(), call())]
        except ProcessDiedError:
            return ["lost"]

    return asyncio.run(asyncio.wait_for(test(), 30))


@pytest.mark.parametrize("ping", [alive(1000), DeadlineExceededError("busy"), NotSentError("being unloaded")])
def test_a_long_call_is_left_alone_while_its_process_may_live(ping):
    assert outcomes([ping] * 3) == [b"answer"]


@pytest.mark.parametrize("ping", [ProcessDiedError(), alive(0)], ids=["dead", "replaced"])
def test_a_call_is_lost_with_its_process(ping):
    assert outcomes([alive(1000), ping]) == ["lost"]


def test_a_model_that_went_away_takes_no_call_until_its_unanswered_ones_are_settled():
    async def test():
        pinged, back = asyncio.Event(), asyncio.Event()

        async def send(_model, _request, _timeout):
            pinged.set()
            if not back.is_set():
                raise NotSentError
            return alive(0)

        detector = LostCallDetector(send)
        first = asyncio.create_task(detector.guard(packed_model(), asyncio.Event().wait()))
        await pinged.wait()
        with pytest.raises(NotSentError):
            await detector.guard(packed_model(), asyncio.sleep(0))
        back.set()
        with pytest.raises(ProcessDiedError):
            await first
        return await detector.guard(packed_model(), asyncio.sleep(0, b"answer"))

    assert asyncio.run(asyncio.wait_for(test(), 30)) == b"answer"


def test_a_model_that_runs_one_call_at_a_time_is_never_pinged():
    async def test():
        return await LostCallDetector(None).guard(packed_model(concurrency=1), asyncio.sleep(0.05, b"answer"))

    assert asyncio.run(test()) == b"answer"


def test_a_call_that_its_own_side_cancels_is_not_taken_for_lost():
    async def test():
        call = asyncio.create_task(LostCallDetector(None).guard(packed_model(), asyncio.Event().wait()))
        await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        return call.cancelled()

    assert asyncio.run(test())
