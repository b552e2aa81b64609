"""The servable backend's worker, with a function in place of Triton."""

import contextlib
import dataclasses
import math
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

from model_repository_tools.backends.servable import deadline
from model_repository_tools.backends.servable.binding import Binding, BoundGraph, Port
from model_repository_tools.backends.servable.deadline import Deadline
from model_repository_tools.backends.servable.models import ModelError
from model_repository_tools.backends.servable.pipeline import StagePipeline
from tests.support.servables import Failed, loaded, result, row, write_servable

# The worker takes SIGALRM for itself.
pytestmark = pytest.mark.timeout(120, method="thread")


def one_stage(body, options="outputs_count=1", parameter="x"):
    return (
        f"def stage({parameter}):\n    {body}\n"
        f"@register.register_method('y')\ndef m(x):\n    return register.add_stage(stage, x, {options})\n"
    )


def failed(text, stage=1):
    return Failed(
        3, f"Call Function 's.stage' Failed, method: 'm', stage index(begin with 1): {stage}, error msg: {text}"
    )


def graph(batch_size, shape=(2,), *, padded=True, kind="float32"):
    return (BoundGraph("inner", (Port("x", kind, shape, True),), (Port("y", kind, shape, True),), batch_size, padded),)


@pytest.fixture
def start(tmp_path):
    def started(source, models=None, infer=None, seconds=60):
        write_servable(tmp_path / "s", source)
        registry = stack.enter_context(loaded(tmp_path, "s"))
        binding = Binding.loads(Binding("s", models or {}).dumps())
        worker = StagePipeline(registry, binding, infer or (lambda _, arrays: arrays), Deadline(seconds), 3)
        return lambda *rows: [result(columns) for columns in worker.answer(rows)]

    with contextlib.ExitStack() as stack:
        yield started


@pytest.mark.parametrize(
    ("expression", "dtype", "value"),
    [
        ("True", "bool", True),
        ("-2**63", "int64", -(2**63)),
        ("0.1", "float64", 0.1),
        ("np.float16(2)", "float16", 2),
        ("bytearray(b'ab')", "uint8", [97, 98]),
        ("[5]", "int64", 5),
        ("([[1.5], [2]],)", "float64", [[1.5], [2]]),
        ("np.arange(4, dtype='i1').reshape(2, 2).T", "int8", [[0, 2], [1, 3]]),
        ("np.array([1, 2], '>u2')", "uint16", [1, 2]),
        ("np.array([1], np.longlong)", "int64", [1]),
        ("np.zeros((2, 0), 'f')", "float32", [[], []]),
        ("type('T', (), {'asnumpy': lambda self: np.int16([7])})()", "int16", [7]),
    ],
)
def test_a_returned_value_has_the_original_server_s_type_and_shape(start, expression, dtype, value):
    ((array,),) = start(one_stage(f"return {expression}"))(row("m", 0))
    assert (array.dtype.name, array.tolist()) == (dtype, value)


def test_a_stage_gets_text_as_str_and_all_else_as_writable_arrays(start):
    call = start(one_stage("return x if isinstance(x, str) else f'{x.dtype} {x.shape} {x.flags.writeable}'"))
    results = call(row("m", "é\0"), row("m", b"ab"), row("m", b""), row("m", np.float16(1)))
    assert results == [["é\0"], ["uint8 (2,) True"], ["uint8 (0,) True"], ["float16 () True"]]


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("{}['absent']", "'absent'"),
        ("__import__('sys').exit(4)", "it called sys.exit(4)"),
        ("exec('raise KeyboardInterrupt(1)')", "1"),
        ("exec('raise ValueError(chr(0xD800))')", "\\ud800"),
        ("exec('assert False')", "AssertionError"),
        ("None", "it returned None, and its outputs_count is 1"),
        ("(1, 2)", "it returned 2 values, and its outputs_count is 1"),
        ("(None,)", "None cannot be sent"),
        ("2**63", "an integer beyond int64 cannot be sent"),
        ("{1: 2}", "a dict of NumPy type object cannot be sent"),
        ("np.array(['a'])", "a ndarray of NumPy type <U1 cannot be sent"),
        ("1j", "a complex of NumPy type complex128 cannot be sent"),
        ("chr(0xD800)", "'utf-8' codec can't encode"),
    ],
)
@pytest.mark.parametrize(
    "body",
    [
        "return {} if x == 1 else x",
        "return [{} if n == 1 else n for (n,) in x]",
        "for (n,) in x: yield {} if n == 1 else n",
        "yield from [{} if n == 1 else n for (n,) in x]",
    ],
)
def test_a_stage_s_fault_fails_only_its_instance(start, body, fault, text):
    call = start(one_stage(body.format(fault), "outputs_count=1" + ", batch_size=3" * ("in x" in body)))
    first, bad, *rest = call(*(row("m", n) for n in (0, 1, 2, 3, 4)))
    assert [first, *rest] == [[0], [2], [3], [4]]
    assert bad.code == 3 and bad.text.startswith(failed(text).text)


@pytest.mark.parametrize("brackets", ["[]", "()"])
def test_a_result_that_is_left_out_shifts_no_answer_to_another_instance(start, brackets):
    body = f"return {brackets[0]}np.multiply(n, 10, out=n) for (n,) in x if n != 2{brackets[1]}"
    call = start(one_stage(body, "outputs_count=1, batch_size=4"))
    assert call(*(row("m", n) for n in (1, 2, 3, 4))) == [
        [10],
        failed("it gave no result for this instance"),
        [30],
        [40],
    ]


def test_a_buffer_that_a_stage_fills_again_does_not_leak_between_instances(start):
    call = start("buffer = np.zeros(1, int)\n" + one_stage("buffer[0] = x; return buffer"))
    assert call(row("m", 1), row("m", 2)) == [[1], [2]]


def test_an_argument_that_is_passed_on_stays_shared(start):
    call = start("""
        def view(a): return a[1:]
        def write(a):
            a[0] = 9
            return 0
        @register.register_method("a")
        def m(a):
            register.add_stage(write, register.add_stage(view, a, outputs_count=1), outputs_count=1)
            return a
    """)
    assert call(row("m", [1, 2]))[0][0].tolist() == [1, 9]


@pytest.mark.parametrize(
    "body",
    [
        "while x == 1: pass",
        "x == 1 and __import__('time').sleep(3600)",
        "if x == 1:\n        try:\n            while True: pass\n"
        "        except BaseException:\n            while True: pass",
    ],
)
def test_a_stage_that_never_returns_is_interrupted_and_the_worker_goes_on(start, body):
    call = start(one_stage(f"{body}\n    return x"), seconds=0.5)
    assert call(row("m", 1)) == [failed("it did not return within the deadline of 500 ms")]
    assert call(row("m", 2)) == [[2]]


@pytest.fixture
def clock(monkeypatch):
    """A stage's `time.sleep` moves the deadline's clock and rings its alarm, and takes no real time."""
    now, alarm = 1.0, math.inf

    def set_timer(_, seconds):
        nonlocal alarm
        alarm = now + (seconds or math.inf)

    def sleep(seconds):
        nonlocal now
        end = now + seconds
        while alarm <= end:
            now = alarm
            signal.raise_signal(signal.SIGALRM)
        now = end

    monkeypatch.setattr(signal, "setitimer", set_timer)
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(time, "sleep", sleep)


STALLED = failed(
    "it did not return within 45000 ms, and was interrupted so that other instances can meet the deadline of 60000 ms"
)
OVERDUE = failed("it did not return within the deadline of 60000 ms")
LATE = Failed(1, "The instance was not done within the deadline of 60000 ms")
EACH = ("return time.sleep(x) or x", "outputs_count=1")
YIELDS = ("for (n,) in x: yield time.sleep(n) or n", "outputs_count=1, batch_size=3")
LISTS = ("return [time.sleep(n) or n for (n,) in x]", "outputs_count=1, batch_size=2")


@pytest.mark.parametrize(
    ("stage", "seconds", "expected"),
    [
        (EACH, [1, 999, 2], [[1], STALLED, [2]]),
        (YIELDS, [1, 999, 2, 3], [[1], STALLED, [2], [3]]),
        (LISTS, [1, 999, 2], [STALLED, STALLED, [2]]),
        (EACH, [59], [[59]]),
        (LISTS, [29, 30], [[29], [30]]),
        (EACH, [20, 20, 19], [[20], [20], [19]]),
        (EACH, [999, 999, 1], [STALLED, OVERDUE, LATE]),
    ],
)
def test_a_call_is_cut_short_only_where_that_spares_other_instances(clock, start, stage, seconds, expected):
    assert start("import time\n" + one_stage(*stage))(*(row("m", n) for n in seconds)) == expected


@pytest.mark.parametrize(
    "columns",
    [
        [b""],
        [b"[]"],
        [b'{"method": "m", "inputs": []}'],
        [b'{"method": "other", "inputs": [["int8", []]]}', b"a"],
        [b'{"method": "m", "inputs": [["int8", []]]}'],
        [b'{"method": "m", "inputs": [["int8", [-1]]]}', b"a"],
        [b'{"method": "m", "inputs": [["int8", [2]]]}', b"a"],
        [b'{"method": "m", "inputs": [["object", []]]}', b"12345678"],
        [b'{"method": "m", "inputs": [["str", []]]}', b"\xff"],
    ],
)
def test_a_malformed_row_fails_alone(start, columns):
    bad, good = start(one_stage("return x"))(columns, row("m", 1))
    assert bad.code == 2 and good == [1]


def test_the_built_in_argmax_gives_the_first_flat_maximum(start):
    call = start(one_stage("pass").replace("(stage,", "('argmax_cpp',"))
    asked = ([[1, 9], [9, 2]], [1, np.nan, 3], [True], np.float16([1]), "a")
    refused = [Failed(1, f"Argmax not support data type kMSI_{name}") for name in ("Bool", "Float16", "String")]
    assert call(*(row("m", value) for value in asked)) == [[1], [2], *refused]


MODEL = """
    model = register.declare_model("a.mindir", "MindIR")
    @register.register_method("y")
    def m(x):
        return register.add_stage(model, x, outputs_count=1)
"""


def test_short_batches_are_padded_with_their_first_instance(start):
    runs = []
    call = start(MODEL, {"a.mindir": graph(3, ())}, lambda _, arrays: runs.append(arrays[0].tolist()) or arrays)
    assert call(*(row("m", np.float32([n])) for n in range(5))) == [[0], [1], [2], [3], [4]]
    assert runs == [[0, 1, 2], [3, 4, 3]]


def test_a_model_s_input_is_checked_by_size_and_then_type_but_not_shape(start):
    call = start(MODEL, {"a.mindir": graph(2, (2, 2))})
    (flat,), *refused = call(*(row("m", x) for x in (np.ones(4, "f"), np.ones(3, "i"), np.ones(4, "i"), "text")))
    assert flat.shape == (2, 2)
    assert refused == [
        Failed(2, "Given model input 0 size 12 not match the size 16 defined in model"),
        Failed(2, "Given model input 0 data type kMSI_Int32 not match the data type kMSI_Float32 defined in model"),
        Failed(2, "Given model input 0 data type kMSI_String not match the data type kMSI_Float32 defined in model"),
    ]


def test_only_instances_of_one_shape_share_a_run_of_a_dynamic_model(start):
    runs = []
    call = start(MODEL, {"a.mindir": graph(8, (-1,), padded=False)}, lambda _, xs: runs.append(xs[0].shape) or xs)
    *good, bad = call(*(row("m", np.ones(shape, "f")) for shape in (2, 3, 2, (1, 2))))
    assert [y.shape for (y,) in good] == [(2,), (3,), (2,)] and runs == [(2, 2), (1, 3)]
    assert bad == Failed(2, "Given model input 0 shape [1, 2] not match the shape [-1] defined in model")


def test_an_output_with_other_rows_than_the_batch_is_never_handed_out(start):
    call = start(MODEL, {"a.mindir": graph(8, padded=False)}, lambda _, arrays: [np.tile(arrays[0], (2, 1))])
    assert all("with_batch_dim=False" in one.text for one in call(*[row("m", np.ones(2, "f"))] * 2))


@pytest.mark.parametrize("stateful", [False, True])
def test_a_failed_run_is_not_repeated_on_a_model_that_is_away_or_changes_its_state(start, stateful):
    runs = []

    def infer(_, arrays):
        runs.append(arrays)
        raise ModelError("no", unavailable=not stateful)

    call = start(MODEL, {"a.mindir": (dataclasses.replace(graph(4)[0], stateful=stateful),)}, infer)
    assert call(*[row("m", np.ones(2, "f"))] * 4) == [Failed(1, "no")] * 4
    assert len(runs) == 1


def test_batch_size_0_follows_the_method_s_models(start):
    source = """
        small, large = (register.declare_model(name, "MindIR") for name in "ab")
        def size(instances): return [len(instances)] * len(instances)
        @register.register_method(["before", "after"])
        def m(x):
            before = register.add_stage(size, x, outputs_count=1, batch_size=0)
            y = register.add_stage(large, register.add_stage(small, x, outputs_count=1), outputs_count=1)
            return before, register.add_stage(size, y, outputs_count=1, batch_size=0)
    """
    assert start(source, {"a": graph(2), "b": graph(4)})(*[row("m", np.ones(2, "f"))] * 8) == [[2, 4]] * 8


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("model.call(x, subgraph=1).size", [3]),
        ("len(model.call([[x], (x,)], subgraph=1))", [2]),
        ("model.call(x)", "Model(a;b).call() failed: Given model input 0 size 12 not match the size 8"),
        ("model.call(x, x)", "Model(a;b).call() failed: Given model inputs count 2"),
        ("model.call()", "Model(a;b).call() failed: write call(x1, x2)"),
        ("model.call([x])", "Model(a;b).call() failed: write call(x1, x2)"),
        ("model.call(x, subgraph=2)", "Model(a;b ,subgraph=2).call() failed: its last subgraph is 1"),
    ],
)
def test_a_stage_can_call_any_subgraph(start, expression, expected):
    source = "model = register.declare_model(['a', 'b'], 'MindIR')\n" + one_stage(f"return {expression}")
    call = start(source, {"a;b": graph(2) + graph(2, (3,))})
    answer, (direct,) = call(row("m", np.ones(3, "f")), row("@call_a;b_1", np.ones(3, "f")))
    assert answer == expected if isinstance(expected, list) else answer.text.startswith(failed(expected).text)
    assert direct.tolist() == [1, 1, 1]
