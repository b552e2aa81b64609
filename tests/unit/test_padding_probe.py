"""The probe for `pad_variable_length`, with functions in place of graphs."""

from types import SimpleNamespace

import numpy as np

from model_repository_tools.backends.runner import InputRejectedError
from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.analysis import analyse_signature
from model_repository_tools.sources.service import Mode, Scheduling
from tests.support.models import spec
from tritongate_core.request_files import Sample


def analyse(function, dtype, samples=()):
    runner = SimpleNamespace(run=lambda given, _outputs: {"y": function(given["x"])})
    signature = Signature("s", "", (spec("x", dtype, [-1, -1]),), (spec("y", dtype, [-1]),), runner, None)
    scheduling = Scheduling(Mode.ON, pad_variable_length=True)
    return analyse_signature(signature, scheduling, [Sample("", {"x": x}) for x in samples])


def test_a_maximum_of_integers_is_not_padded_since_a_zero_would_beat_negative_ones():
    assert analyse(lambda x: x.sum(1), "int64").batching.padded_outputs == {"y": ()}
    assert analyse(lambda x: x.max(1), "int64").batching.padded_outputs is None


def test_a_sample_as_long_as_the_model_allows_does_not_prevent_padding():
    def total(x):
        if x.shape[1] > 128:
            raise InputRejectedError("too long")
        return x.sum(1)

    assert analyse(total, "int64", [np.arange(256).reshape(2, 128)]).batching.padded_outputs == {"y": ()}
