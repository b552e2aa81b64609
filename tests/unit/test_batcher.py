"""Merging and splitting, with a function in Triton's place."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.dispatch.batcher import ModelBatcher
from gateway.dispatch.inference import InferenceResult
from tests.support.models import served, spec
from tritongate_core.errors import (
    AbandonedError,
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    NotReadyError,
    QueueFullError,
    TooLargeError,
)
from tritongate_core.manifest import Policy
from tritongate_core.tensor import DTYPES, STRING, from_array, size_of, to_array

INPUTS = [spec("x", "int64", [-1, -1]), spec("text", "string", [-1])]
OUTPUTS = [spec("twice", "int64", [-1, -1]), spec("loud", "string", [-1])]
POISON = -1


@dataclass(eq=False)
class Caller:
    deadline: float = float("inf")
    left: bool = False
    trace: tuple = ()
    asked: int = 0
    reserved: int = 0
    calls_sent: int = 0
    timeline: None = None

    def reserve(self, size):
        self.reserved = max(self.reserved, size)

    def refuse_if_overdrawn(self):
        pass

    async def is_disconnected(self):
        self.asked += 1
        return self.left


def compute(x, text):
    return {"twice": x * 2, "loud": np.array([item + b"!" for item in text], object)}


def tensors(arrays):
    return {name: from_array(array, DTYPES.get(array.dtype.name, STRING)) for name, array in arrays.items()}


def request(tag, rows=1, width=1):
    x = np.arange(rows * width).reshape(rows, width) + tag * 1000 if tag != POISON else np.full((rows, width), POISON)
    return {"x": x, "text": np.array([b"%d" % tag * row for row in range(rows)], object)}


@pytest.fixture(autouse=True, scope="module")
def _infer_in_the_rig():
    with mock.patch("gateway.dispatch.batcher.infer", lambda pool, *call: pool.infer(*call)):
        yield


class Rig:
    def __init__(self, function=compute, **config):
        self.calls, self.traces = [], []
        self.seconds_per_row, self.concurrency = 1e-5, 1
        self.open = asyncio.Event()
        self.open.set()
        self._function = function
        pool = SimpleNamespace(infer=self._infer, live_replicas=1, max_reply_bytes=4 << 20)
        metrics = SimpleNamespace(observe=lambda *_: None, increase=lambda *_: None)
        self.batcher = ModelBatcher(
            served(INPUTS, OUTPUTS, **{"max_batch_size": 8, **config}), pool, metrics, lambda *_: None
        )

    async def _infer(self, _signature, inputs, _size, outputs, _rows, _undeclared, trace, _pin):
        self.traces.append(trace)
        arrays = {name: to_array(tensor) for name, tensor in inputs.items()}
        self.calls.append(arrays["x"])
        await self.open.wait()
        for _ in range(len(self.calls) * 7 % 5):  # So that calls end out of order.
            await asyncio.sleep(0)
        if (arrays["x"] == POISON).any():
            raise InvalidArgumentError("poison")
        answer = {name: array for name, array in self._function(**arrays).items() if name in outputs or not outputs}
        return InferenceResult(tensors(answer), self.seconds_per_row * len(arrays["x"]), self.concurrency)

    def start(self, arrays, outputs=(), caller=None):
        inputs = tensors(arrays)
        return asyncio.create_task(self.batcher.run(inputs, size_of(inputs), outputs, caller or Caller()))

    async def prime(self):
        """Show what a call costs, without which nothing is merged."""
        await self.start(request(0))
        self.calls.clear()

    async def block(self):
        """Hold every call that may be in flight, so that what comes next has to wait."""
        await self.prime()
        self.open.clear()
        held = [self.start(request(0, rows=8)) for _ in range(2)]
        await turns()
        assert len(self.calls) == 2
        return held

    @property
    def rows_sent(self):
        return [len(call) for call in self.calls]


async def turns(count=30):
    for _ in range(count):
        await asyncio.sleep(0)


def run(test):
    return asyncio.run(asyncio.wait_for(test, 30))


arrivals = st.fixed_dictionaries(
    {
        "rows": st.integers(0, 20),
        "width": st.integers(0, 2),
        "outputs": st.sampled_from([(), ("loud",)]),
        "pause": st.integers(0, 6),
        "fate": st.sampled_from(["fine"] * 5 + ["poison", "cancelled"]),
    }
)


@given(st.lists(arrivals, max_size=25), st.integers(1, 16), st.integers(1, 2), st.booleans())
def test_merging_and_splitting_give_each_caller_its_own_answer(plan, max_rows, instances, waits):
    async def test():
        rig = Rig(max_batch_size=max_rows, instances=instances, has_queue_delay=waits)
        started = []
        for tag, arrival in enumerate(plan):
            arrays = request(POISON if arrival["fate"] == "poison" else tag, arrival["rows"], arrival["width"])
            task = rig.start(arrays, arrival["outputs"])
            await turns(arrival["pause"])
            if arrival["fate"] == "cancelled":
                task.cancel()
            else:
                started.append((arrays, arrival["outputs"], task))
        for arrays, outputs, task in started:
            if (arrays["x"] == POISON).any():
                with pytest.raises(InvalidArgumentError):
                    await task
                continue
            expected = {name: array for name, array in compute(**arrays).items() if name in outputs or not outputs}
            assert {name: (t.shape, to_array(t).tolist()) for name, t in (await task).items()} == {
                name: (array.shape, array.tolist()) for name, array in expected.items()
            }
        assert max(rig.rows_sent, default=0) <= max_rows

    run(test())


def test_a_lone_request_leaves_on_the_next_turn_of_the_loop():
    async def test():
        rig = Rig()
        task = rig.start(request(1))
        await turns(2)
        assert rig.rows_sent == [1]
        await task

    run(test())


@pytest.mark.parametrize(("merges", "expected"), [(True, [5]), (False, [1] * 5)])
def test_what_arrives_meanwhile_leaves_as_one_call_only_if_triton_may_batch(merges, expected):
    async def test():
        rig = Rig(dynamic_batching=merges)
        tasks = [*await rig.block(), *(rig.start(request(tag)) for tag in range(5))]
        await turns()
        rig.open.set()
        await asyncio.gather(*tasks)
        assert rig.rows_sent[2:] == expected

    run(test())


def test_a_small_request_does_not_wait_for_all_parts_of_a_large_one():
    async def test():
        rig = Rig()
        tasks = [*await rig.block(), rig.start(request(1, rows=80)), rig.start(request(2))]
        await turns()
        rig.open.set()
        await asyncio.gather(*tasks)
        assert rig.rows_sent[2:] == [8, 1] + [8] * 9

    run(test())


def test_a_queue_of_large_requests_is_full_sooner():
    async def test():
        rig = Rig()
        held = await rig.block()
        large = request(1, width=100_000)
        *queued, refused = (rig.start(large) for _ in range(65))
        with pytest.raises(QueueFullError, match="64 requests"):
            await refused
        rig.open.set()
        await asyncio.gather(*held, *queued)
        await asyncio.gather(*(rig.start(request(2)) for _ in range(200)))

    run(test())


def test_a_full_queue_refuses_at_once_and_a_withdrawn_request_frees_its_place():
    async def test():
        rig = Rig(policy=Policy(max_queue=2))
        held = await rig.block()
        first, second, refused = (rig.start(request(tag, rows=20)) for tag in range(3))
        with pytest.raises(QueueFullError):
            await refused
        first.cancel()
        await turns()
        third = rig.start(request(4))
        await turns()
        rig.open.set()
        await asyncio.gather(*held, second, third)
        assert sum(rig.rows_sent) == 16 + 20 + 1

    run(test())


def test_a_queue_of_zero_still_serves_whoever_finds_the_model_free():
    async def test():
        rig = Rig(policy=Policy(max_queue=0))
        for tag in range(3):
            assert to_array((await rig.start(request(tag)))["twice"]).tolist() == [[tag * 2000]]

    run(test())


@pytest.mark.parametrize(
    ("caller", "error"), [(Caller(deadline=0), DeadlineExceededError), (Caller(left=True), AbandonedError)]
)
def test_an_expired_or_abandoned_request_is_not_sent_on(caller, error):
    async def test():
        rig = Rig()
        held = await rig.block()
        gone, alive = rig.start(request(1, rows=3), caller=caller), rig.start(request(2))
        await asyncio.sleep(0.06)
        rig.open.set()
        await asyncio.gather(*held, alive)
        with pytest.raises(error):
            await gone
        assert rig.rows_sent[2:] == [1]

    run(test())


def test_a_caller_that_left_gives_up_its_place():
    async def test():
        rig = Rig(policy=Policy(max_queue=1))
        held = await rig.block()
        gone = rig.start(request(1, rows=3), caller=Caller(left=True))
        await asyncio.sleep(0.25)
        alive = rig.start(request(2))
        with pytest.raises(AbandonedError):
            await gone
        rig.open.set()
        await asyncio.gather(*held, alive)

    run(test())


def test_a_long_full_queue_is_not_asked_again_at_every_refusal():
    async def test():
        rig, caller = Rig(policy=Policy(max_queue=4000)), Caller()
        tasks = [*await rig.block(), *(rig.start(request(1), caller=caller) for _ in range(4000))]
        for _ in range(2):
            await asyncio.sleep(0.25)
            with pytest.raises(QueueFullError):
                await rig.start(request(2))
        assert caller.asked <= 1
        rig.open.set()
        await asyncio.gather(*tasks)

    run(test())


@pytest.mark.parametrize(("config", "sent"), [({}, [2]), ({"has_queue_delay": True}, [2, 2, 2, 2])])
def test_triton_is_given_no_more_than_it_can_start_on_even_after_callers_give_up(config, sent):
    async def test():
        rig = Rig(**config)
        rig.open.clear()
        for tag in range(10):
            task = rig.start(request(tag, rows=2))
            await turns()
            task.cancel()
        await turns()
        rig.open.set()
        await turns()
        assert rig.rows_sent == sent

    run(test())


def test_a_model_without_dynamic_batching_is_not_given_part_of_a_request():
    async def test():
        with pytest.raises(TooLargeError, match="at most 8 rows, got 9"):
            await Rig(dynamic_batching=False).start(request(1, rows=9))

    run(test())


def test_a_merged_call_is_not_tried_again_when_triton_is_away():
    def away(**_):
        raise NotReadyError("away")

    async def test():
        rig = Rig()
        await rig.prime()
        rig._function = away
        results = await asyncio.gather(*(rig.start(request(tag)) for tag in range(4)), return_exceptions=True)
        assert ([type(result) for result in results], rig.rows_sent) == ([NotReadyError] * 4, [4])

    run(test())


def test_outputs_that_do_not_follow_the_rows_are_never_cut_or_joined():
    async def test():
        rig = Rig(lambda x, text: {"twice": x.sum(axis=0, keepdims=True)})
        await rig.prime()
        answers = await asyncio.gather(*(rig.start(request(tag)) for tag in range(4)))
        assert [to_array(answer["twice"]).item() for answer in answers] == [0, 1000, 2000, 3000]
        with pytest.raises(InternalError, match="cannot be batched"):
            await rig.start(request(1, rows=9))

    run(test())


def test_nothing_is_merged_until_a_call_of_that_shape_has_been_measured():
    async def test():
        rig = Rig()
        await rig.prime()
        await asyncio.gather(*(rig.start(request(tag, width=3)) for tag in range(7)))
        assert rig.rows_sent == [1, 1, 5]

    run(test())


@pytest.mark.parametrize(("seconds_left", "sent"), [(5, [3, 3, 1]), (1.7, [2, 2, 2, 1]), (0.9, [1] * 7)])
def test_a_merged_call_is_bounded_by_its_measured_time_against_the_deadline(seconds_left, sent):
    async def test():
        rig = Rig(policy=Policy(deadline_ms=5000))
        rig.seconds_per_row = 0.7
        await rig.prime()
        caller = Caller(deadline=asyncio.get_running_loop().time() + seconds_left)
        await asyncio.gather(*(rig.start(request(tag), caller=caller) for tag in range(7)))
        assert rig.rows_sent == sent

    run(test())


def test_a_merged_call_is_bounded_by_the_bytes_of_its_reply():
    async def test():
        rig = Rig(lambda x, text: {"twice": np.tile(x, 200_000)})  # 1.6 MB a row
        await rig.prime()
        await asyncio.gather(*(rig.start(request(tag)) for tag in range(5)))
        assert rig.rows_sent == [2, 2, 1]

    run(test())


def test_a_request_that_would_run_far_too_long_in_one_call_is_split():
    async def test():
        rig = Rig(policy=Policy(deadline_ms=5000))
        rig.seconds_per_row = 1.1
        await rig.prime()
        await rig.start({"x": np.zeros((8, 1), int), "text": np.array([b""] * 8, object)})
        assert rig.rows_sent == [4, 4]

    run(test())


@pytest.mark.parametrize(("seconds", "at_once"), [(1, [1, 1, 1]), (1e-5, [1])], ids=["slow", "trivial"])
def test_as_many_calls_are_in_flight_as_the_model_runs_at_once_unless_merging_is_cheaper(seconds, at_once, monkeypatch):
    async def test():
        rig = Rig()
        rig.seconds_per_row, rig.concurrency = seconds, 3
        await rig.prime()
        rig.open.clear()
        tasks = []
        for tag in range(5):
            tasks.append(rig.start(request(tag)))
            await turns()
        assert rig.rows_sent == at_once
        rig.open.set()
        await asyncio.gather(*tasks)

    monkeypatch.setattr("gateway.dispatch.batch_policy.OVERDUE_SECONDS", 60)
    run(test())


def test_one_call_after_another_passes_a_call_that_turns_out_long_on_a_trivial_model():
    async def test():
        rig = Rig()
        rig.concurrency = 2
        await rig.prime()
        held, rig.open = rig.open, asyncio.Event()
        long = rig.start(request(1))
        await turns()
        held, rig.open = rig.open, held
        for tag in (2, 3, 4):
            assert to_array((await rig.start(request(tag)))["twice"]).tolist() == [[2000 * tag]]
        assert not long.done()
        held.set()
        await long

    run(test())


def test_waiting_requests_are_shared_evenly_among_the_calls_that_run_at_once():
    async def test():
        rig = Rig(max_batch_size=64)
        rig.concurrency, rig.seconds_per_row = 2, 0.06
        await rig.prime()
        rig.open.clear()
        tasks = [rig.start(request(tag)) for tag in range(16)]
        await turns()
        assert rig.rows_sent == [8, 8]
        rig.open.set()
        await asyncio.gather(*tasks)

    run(test())


def test_a_small_call_that_was_slow_does_not_get_ordinary_requests_split():
    async def test():
        rig = Rig(max_batch_size=512)
        await rig.start(request(1, rows=450))
        rig.seconds_per_row = 3
        await rig.start(request(2))
        rig.seconds_per_row = 1e-5
        await rig.start(request(3, rows=450))
        assert rig.rows_sent == [450, 1, 450]

    run(test())


@pytest.mark.parametrize(("flags", "kept"), [(["02", "01"], "01"), (["00", "03", "0a"], "03"), ([None, "00"], "00")])
def test_a_merged_call_joins_a_sampled_trace_if_there_is_one(flags, kept):
    async def test():
        rig = Rig()
        await rig.prime()
        traces = [(("traceparent", f"00-1-1-{one}"),) if one else () for one in flags]
        await asyncio.gather(*(rig.start(request(1), caller=Caller(trace=trace)) for trace in traces))
        assert rig.traces[1:] == [(("traceparent", f"00-1-1-{kept}"),)]

    run(test())


def test_a_split_request_is_charged_for_its_parts_and_ends_once_they_pass_the_limit():
    async def test():
        rig, caller = Rig(lambda x, text: {"twice": np.tile(x, 16_384)}), Caller()  # 1 MB a part
        with pytest.raises(TooLargeError, match="--max-body-mb"):
            await rig.start(request(1, rows=800), caller=caller)
        assert (caller.reserved >> 20, len(rig.calls) < 10) == (4, True)

    run(test())
