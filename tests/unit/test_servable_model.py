"""How the servable backend reads Triton's error for a call to a declared model."""

import importlib
import sys
from unittest import mock

import pytest

from model_repository_tools.backends.servable.binding import BoundGraph
from model_repository_tools.backends.servable.deadline import Deadline
from model_repository_tools.backends.servable.models import ModelError

NOT_LOADED = "Failed for execute the inference request. Model 'm' is not ready."


@pytest.fixture
def error_for(monkeypatch):
    triton = mock.Mock()
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", triton)
    module = importlib.import_module("model_repository_tools.backends.servable.servable_model")
    monkeypatch.setattr(module, "triton", triton)

    def fail_with(text):
        triton.InferenceRequest().exec().error().message.return_value = text
        with pytest.raises(ModelError) as raised:
            module.infer(Deadline(1), BoundGraph("m", (), (), 1, padded=False), [])
        return raised.value

    return fail_with


@pytest.mark.parametrize(
    "text",
    [
        NOT_LOADED,
        "Stub process 'm_0_0' is not healthy.",
        f"Model m - Error when running inference: {NOT_LOADED}",
        "Model m - Error when running inference: Request for unknown model: 'm' has no available versions",
        "Failed to process the request(s) for model 'm_0_0', message: Stub process 'm_0_0' is not healthy.",
        "Failed to process the request(s) for model instance 'm_0', message: Stub process is not healthy.",
    ],
)
def test_triton_s_own_text_marks_the_model_as_unavailable(error_for, text):
    assert error_for(text).unavailable


@pytest.mark.parametrize(
    "text",
    [
        "the order is not ready",
        "cannot convert 'unknown model' to a number",
        f"cannot convert this string to a number: {NOT_LOADED}",
        "Failed to process the request(s) for model 'm_0_0', message: ValueError: Stub process is not healthy.",
    ],
)
def test_a_model_s_own_text_does_not_mark_it_as_unavailable(error_for, text):
    error = error_for(text)
    assert not error.unavailable and error.failure.text == f"Model m failed: {text}"
