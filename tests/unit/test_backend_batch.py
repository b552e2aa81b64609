from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from model_repository_tools.backends.batch import Job, TimedRunner, run_batch, run_group
from model_repository_tools.backends.runner import InputRejectedError
from tritongate_core.tensor import STRING, from_array, to_array


class Doubler:
    def __init__(self):
        self.calls = []

    def run(self, inputs, outputs):
        self.calls.append(inputs["x"].shape)
        if (inputs["x"] < 0).any():
            raise InputRejectedError("negative")
        return {name: inputs["x"] * 2 if name == "y" else inputs["x"][:1] for name in outputs}


def job(rows, outputs=("y",), mergeable=True):
    return Job({"x": np.array(rows)}, outputs, mergeable, len(rows))


def test_a_batch_is_one_framework_call_for_each_shape():
    runner = Doubler()
    results = run_batch(
        partial(run_group, runner), [job([[1]]), job([[7, 8]]), job([[2], [3]]), job([[4]], mergeable=False)]
    )
    assert [result["y"].tolist() for result in results] == [[[2]], [[14, 16]], [[4], [6]], [[8]]]
    assert runner.calls == [(3, 1), (1, 2), (1, 1)]


def test_merged_rows_are_padded_to_a_warmed_size_with_a_real_row():
    seen = []

    def run(inputs, _outputs):
        seen.append((inputs["x"].tolist(), to_array(inputs["text"]).tolist()))
        return {"y": inputs["x"] * 2}

    def with_text(rows, **more):
        text = from_array(np.array([b"%d" % row for row in rows], object), STRING)
        return replace(job(rows, **more), inputs={"x": np.array(rows), "text": text})

    watchdog = SimpleNamespace(run=lambda _seconds, function, *arguments: function(*arguments))
    runner = TimedRunner(SimpleNamespace(run=run, prepare=lambda: None), watchdog, None, (1, 4))
    assert [one["y"].tolist() for one in runner.run_group([with_text([5]), with_text([6, 7])])] == [[10], [12, 14]]
    runner.run_group([with_text([8, 9], mergeable=False)])
    assert seen == [([5, 6, 7, 5], [b"5", b"6", b"7", b"5"]), ([8, 9], [b"8", b"9"])]


def test_only_the_request_at_fault_fails():
    first, failed, last = run_batch(partial(run_group, Doubler()), [job([1]), job([-1]), job([3])])
    assert (first["y"].tolist(), type(failed), last["y"].tolist()) == ([2], InputRejectedError, [6])


def test_an_output_without_a_row_for_each_input_row_is_computed_for_each_request_alone():
    results = run_batch(partial(run_group, Doubler()), [job([1, 2], ("first",)), job([3, 4], ("first",))])
    assert [result["first"].tolist() for result in results] == [[1], [3]]


def test_the_size_of_a_quick_call_is_lowered_only_by_a_slow_call_within_it(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("model_repository_tools.backends.batch.time", clock)

    def run(inputs, _outputs):
        clock.now += abs(inputs["x"][0]) / 2**13  # In about an eighth of a millisecond.
        return Doubler().run(inputs, ["y"])

    watchdog = SimpleNamespace(run=lambda _at_least, function, *arguments: function(*arguments))
    runner = TimedRunner(SimpleNamespace(run=run, prepare=lambda: None), watchdog, 1000)

    def after(size, ticks):
        runner.run_group([job([ticks] * size)])
        return round(runner.quick_bytes)

    assert after(10, 1) == 0, "the first call shows nothing"
    assert after(1, 80) == 0
    assert after(10, 4) == 20
    assert after(1, 3) == 20
    assert after(100, 800) == 20
    assert after(100, -1) == 20, "nor does one that fails"
    assert after(20, 16) == 10
