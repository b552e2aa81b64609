"""What a build says about warnings and crashes, and how it exits."""

import json
import subprocess

import numpy as np
import pytest

from model_repository_tools.formats.child import FrameworkProcess
from tests.support import commands, models
from tritongate_core.errors import UserError


def test_strict_fails_on_a_warning_also_when_nothing_is_rebuilt(tmp_path):
    np.savez(tmp_path / "sample.npz", x=np.ones((1, 5), np.float32))
    source = (models.times(tmp_path / "m.onnx", 2), "--warmup", tmp_path / "sample.npz")
    assert "warning   a request in sample.npz is not used" in commands.run("build", *source, "-o", tmp_path / "out")
    output = commands.run("build", *source, "--strict", "-o", tmp_path / "out", status=1)
    assert "m (unchanged)" in output and "1 warning" in output


def test_strict_fails_on_a_warning_about_the_settings_and_inspect_lists_it(tmp_path):
    models.times(tmp_path / "m.onnx", 2)
    (tmp_path / "m.json").write_text(json.dumps({"name": "m", "model_path": "m.onnx", "token": ""}))
    assert "1 warning" in commands.run("build", tmp_path / "m.json", "--strict", "-o", tmp_path / "out", status=1)
    shown = subprocess.run(
        [*commands.COMMAND, "inspect", tmp_path / "m.json", "--json"], capture_output=True, check=True
    )
    (service,) = json.loads(shown.stdout)["services"]
    assert "token" in service["warnings"][0] and service["notes"] == service["warnings"]


def test_strict_lets_information_pass(tmp_path):
    models.times(tmp_path / "m.onnx", 2)
    (tmp_path / "m.json").write_text(json.dumps({"name": "m", "model_path": "m.onnx", "cloud": {"x": 1}}))
    assert "note: " in commands.run("build", tmp_path / "m.json", "--strict", "-o", tmp_path / "out")


@pytest.mark.parametrize(
    "text",
    [
        "I0000 00:00:17.1 7 a.cc:1] hello\nF0000 00:00:17.2 7 b.cc:2] the cause\n*** Check failure stack trace: ***\n"
        + "    @     0x7f1  absl::LogMessage::Flush()\n" * 200,
        "2024-01-01 10:00:00.5: F tensorflow/core/a.cc:2] the cause\nFatal Python error: Aborted\n\nThread 0x1:",
        "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  the cause\n\nmore",
        "earlier\nthe cause\n*** SIGABRT received ***\nPC: @ 0x7f (unknown)\n    @ 0x7f1 (unknown)",
    ],
    ids=["abseil", "older TensorFlow", "C++", "unknown"],
)
def test_an_abort_is_reported_by_the_line_that_says_why(text):
    with FrameworkProcess() as child:
        child.call(print, "F0000 00:00:16.0 7 a.cc:1] about another model", flush=True)
        with pytest.raises(UserError, match="killed by SIGABRT after printing 'the cause'"):
            child.call(exec, f"import os; print({text!r}, flush=True); os.abort()")
