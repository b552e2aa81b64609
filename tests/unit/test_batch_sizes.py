"""The default batch size and the size of the warm-up, with a function in place of a graph."""

from types import SimpleNamespace

import numpy as np
import pytest

from model_repository_tools.formats.export import Signature
from model_repository_tools.planning.analysis import analyse_signature
from model_repository_tools.planning.warmup import choose_warmups
from model_repository_tools.sources.service import Mode, Scheduling
from tests.support.models import spec
from tritongate_core.contract import packed
from tritongate_core.request_files import Sample


def analyse(inputs, sample_rows=0, mode=Mode.ON, size=None):
    def run(given, _outputs):
        return {"y": np.zeros(len(next(iter(given.values()))), np.float32)}

    signature = Signature("s", "", tuple(inputs), (spec("y", "float32", [-1]),), SimpleNamespace(run=run), None)
    samples = (
        [Sample("", {one.name: np.zeros((sample_rows, *one.shape[1:]), np.float32) for one in inputs})]
        if sample_rows
        else []
    )
    return analyse_signature(signature, Scheduling(mode, size), samples)


@pytest.mark.parametrize(
    ("inputs", "size"),
    [
        ([spec(f"s{n}", "string", [-1]) for n in range(120)], 4096),
        ([spec(f"s{n}", "string", [-1]) for n in range(450)], 1024),
        ([spec(f"h{n}", "int64", [-1, -1]) for n in range(20)], 512),
        ([spec("image", "float32", [-1, 3, 224, 224])], 8),
    ],
    ids=["ranker", "very wide ranker", "sequences", "images"],
)
def test_the_default_size_holds_an_ordinary_request(inputs, size):
    assert analyse(inputs).batching.max_batch_size == size


@pytest.mark.parametrize(
    ("mode", "given", "size"), [(Mode.ON, None, 10_000), (Mode.ASKED, 16, 5000), (Mode.ON, 16, 16)]
)
def test_only_the_user_s_own_setting_makes_a_batch_smaller_than_the_sample(mode, given, size):
    assert analyse([spec("x", "float32", [-1])], 5000, mode, given).batching.max_batch_size == size


def packed_rows(analysis):
    calls = [packed.decode_call(one.inputs[packed.INPUT].tobytes()) for one in choose_warmups(analysis, packed=True)[0]]
    return [next(iter(call.inputs.values())).shape[0] for call in calls]


def test_a_wide_model_is_not_warmed_with_thousands_of_tensors():
    analysis = analyse([spec(f"f{n}", "float32", [-1]) for n in range(2000)])
    (warmup,), _ = choose_warmups(analysis, packed=False)
    assert (warmup.batch_sizes, packed_rows(analysis)) == ((1, 4), [1, 256])


def test_a_large_sample_is_not_repeated_into_a_huge_warm_up():
    run = SimpleNamespace(run=lambda given, _outputs: {"y": np.zeros(len(given["image"]), np.float32)})
    signature = Signature("s", "", (spec("image", "float32", [-1, -1, -1]),), (spec("y", "float32", [-1]),), run, None)
    sample = Sample("", {"image": np.zeros((1, 1024, 1024), np.float32)})
    assert packed_rows(analyse_signature(signature, Scheduling(Mode.ON), [sample])) == [1, 2]


def test_batching_that_is_forced_on_against_the_probe_is_a_warning():
    run = SimpleNamespace(run=lambda given, _outputs: {"y": given["x"] - given["x"].mean()})
    signature = Signature("s", "", (spec("x", "float32", [-1]),), (spec("y", "float32", [-1]),), run, None)
    (warning,) = analyse_signature(signature, Scheduling(Mode.ON), []).warnings
    assert "forced on, and changes the answers" in warning
