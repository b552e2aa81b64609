"""`tritongate doctor` with the embedded Triton. test_deploy_commands.py runs it as in the image."""

import re

from tests.support import commands


def test_doctor_runs_a_model_of_each_framework_and_prints_one_line_a_check():
    _, *lines, last = commands.run("doctor").splitlines()
    assert [tuple(re.split(r"  +", line)[:2]) for line in lines] == [
        *(("ok", title) for title in ("Python", "/dev/shm", "TMPDIR", "Triton")),
        ("skip", "Driver and GPU"),
        *(("ok", title) for title in ("TensorFlow", "TensorFlow model", "ONNX Runtime", "ONNX Runtime model")),
    ]
    assert last == "Every check passed."
