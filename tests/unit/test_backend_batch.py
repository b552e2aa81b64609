from functools import partial
from types import SimpleNamespace

import numpy as np

from model_repository_tools.backends.batch import Job, TimedRunner, run_batch, run_group
from model_repository_tools.backends.runner import InputRejectedError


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
