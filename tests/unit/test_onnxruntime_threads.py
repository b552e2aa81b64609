"""ONNX Runtime under `taskset`, or in a container with a set of cores."""

import os

import pytest

from model_repository_tools.backends.onnxruntime_runner import OnnxRunner
from model_repository_tools.backends.runner import Runtime
from tests.support import models


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no other core to move to")
def test_its_threads_keep_to_the_cores_that_the_process_may_use(tmp_path):
    model, cores = models.times(tmp_path / "m.onnx", 2), os.sched_getaffinity(0)
    allowed, earlier = cores - {max(cores)}, set(os.listdir("/proc/self/task"))
    os.sched_setaffinity(0, allowed)
    try:
        runner = OnnxRunner(model, Runtime())
    finally:
        os.sched_setaffinity(0, cores)
    assert runner.session.get_session_options().intra_op_num_threads == len(allowed)
    assert all(os.sched_getaffinity(int(thread)) <= allowed for thread in set(os.listdir("/proc/self/task")) - earlier)
