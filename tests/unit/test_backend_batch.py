import numpy as np

from model_repository_tools.backends.batch import Job, run_batch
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
    return Job({"x": np.array(rows)}, outputs, mergeable)


def test_a_batch_is_one_framework_call_for_each_shape():
    runner = Doubler()
    results = run_batch(runner, [job([[1]]), job([[7, 8]]), job([[2], [3]]), job([[4]], mergeable=False)])
    assert [result["y"].tolist() for result in results] == [[[2]], [[14, 16]], [[4], [6]], [[8]]]
    assert runner.calls == [(3, 1), (1, 2), (1, 1)]


def test_only_the_request_at_fault_fails():
    first, failed, last = run_batch(Doubler(), [job([1]), job([-1]), job([3])])
    assert (first["y"].tolist(), type(failed), last["y"].tolist()) == ([2], InputRejectedError, [6])


def test_an_output_without_a_row_for_each_input_row_is_computed_for_each_request_alone():
    results = run_batch(Doubler(), [job([1, 2], ("first",)), job([3, 4], ("first",))])
    assert [result["first"].tolist() for result in results] == [[1], [3]]
