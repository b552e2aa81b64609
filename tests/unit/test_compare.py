"""What `compare` counts as a difference, which calls it makes, and its verdict. The sides here are plain functions."""

import contextlib
import itertools
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import commands, models, servables
from tests.support.comparing import compare
from tritongate.commands import console
from tritongate.compare import report
from tritongate.compare.findings import Findings
from tritongate.compare.requests import Request, read_requests
from tritongate.compare.schedule import call_both, make_schedule
from tritongate_core.compare.answers import Answer, CallFailure, FailureKind
from tritongate_core.compare.differences import Tolerance, find_difference
from tritongate_core.errors import UserError
from tritongate_core.request_files import Sample

TOLERANCE = Tolerance(rtol=1e-4, atol=1e-5)
NAN, INF = math.nan, math.inf
Y = {"y": np.ones(2)}


def difference(old, new, dtype=None):
    return find_difference(np.array(old, dtype), np.array(new, dtype), TOLERANCE)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("old", "new", "equal"),
    [
        (NAN, NAN, True),
        (INF, INF, True),
        (0.0, -0.0, True),
        (0, 9e-6, True),
        (0, 2e-5, False),
        (NAN, 0, False),
        (0, NAN, False),
        (INF, -INF, False),
        (INF, 60000, False),
        (60000, INF, False),
        (NAN, INF, False),
        (60000, -60000, False),
    ],
)
def test_special_floats_equal_only_themselves(old, new, equal, dtype):
    assert (difference(old, new, dtype).problem is None) is equal


def test_the_tolerance_grows_with_the_old_value_and_hides_no_small_one():
    within = difference([1000.0, 1], [1000.09, 1])
    assert (within.problem, round(within.size, 6), within.index) == (None, 0.09, (0,))
    beyond = difference([[1000.0, 1]], [[1000.09, 1.001]])
    assert (beyond.problem, beyond.index, beyond.old, beyond.new) == ("values", (0, 1), "1.0", "1.001")


@given(st.sampled_from(["int8", "uint8", "int32", "int64", "uint64"]), st.data())
def test_integers_differ_by_exactly_their_distance(dtype, data):
    old, new = (data.draw(st.integers(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))) for _ in range(2))
    found = difference([old], [new], dtype)
    assert (found.size, found.problem is None) == (abs(old - new), old == new)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (np.array([2**53]), np.array([2**53 + 1]), "values"),
        (np.array([True]), np.array([False]), "values"),
        (np.array([b"a"], object), np.array([b"a\0"], object), "values"),
        (np.array(b"a", object), np.array(b"a", object), None),
        (np.array("a", object), np.array(b"a", object), "dtype"),
        (np.ones(1, np.float32), np.ones(1), "dtype"),
        (np.ones(1), np.ones(()), "shape"),
        (np.ones((0, 2)), np.ones((0, 3)), "shape"),
        (np.ones((0, 2)), np.ones((0, 2)), None),
        (np.ones(1), None, "name"),
        (None, np.ones(1), "name"),
    ],
)
def test_everything_else_must_be_exactly_the_same(old, new, problem):
    assert find_difference(old, new, TOLERANCE).problem == problem


def requests_of(*values):
    return [Request(f"r{number}", Sample("", {"x": value})) for number, value in enumerate(values)]


def findings_of(*pairs, tolerance=TOLERANCE):
    findings = Findings(tolerance)
    requests = requests_of(*pairs)
    for request, pair in zip(requests, pairs, strict=True):
        findings.add(
            request, *(Answer([CallFailure(one, "why") if isinstance(one, FailureKind) else one], 1) for one in pair)
        )
    findings.settle()
    return report.as_json(findings, make_schedule(requests, 1, 1), {"old": "a", "new": "b"})


@pytest.mark.parametrize(
    ("pairs", "verdict"),
    [
        ([(Y, Y)], "equal"),
        ([(Y, Y), (FailureKind.REFUSED, FailureKind.NOT_FOUND), (FailureKind.FAILED, FailureKind.FAILED)], "equal"),
        ([(Y, FailureKind.REFUSED)], "different"),
        ([(FailureKind.FAILED, Y)], "different"),
        ([(Y, Y), (Y, FailureKind.NOT_FOUND)], "different"),
        ([(Y, Y), (FailureKind.REFUSED, FailureKind.FAILED)], "different"),
        ([(Y, Y | {"z": np.ones(1)})], "different"),
        ([(Y, {"y": np.zeros(2)}), (Y, FailureKind.NO_ANSWER)], "different"),
        ([(FailureKind.REFUSED, FailureKind.REFUSED)], "inconclusive"),
        ([(FailureKind.FAILED, FailureKind.FAILED)], "inconclusive"),
        ([(FailureKind.REFUSED, FailureKind.FAILED)], "inconclusive"),
        ([(Y, FailureKind.NOT_FOUND)], "inconclusive"),
        ([(Y, Y), (FailureKind.NO_ANSWER, FailureKind.NO_ANSWER)], "inconclusive"),
        ([(Y, Y), (FailureKind.UNSENT, FailureKind.UNSENT)], "inconclusive"),
        ([(Y, Y), (Y, FailureKind.UNSENT)], "inconclusive"),
        ([({}, {})], "inconclusive"),
        ([({"y": np.ones(0)}, {"y": np.ones(0)})], "inconclusive"),
    ],
)
def test_only_compared_values_pass(pairs, verdict):
    found = findings_of(*pairs)
    assert found["verdict"] == verdict
    assert found["reason"] in report.as_text(found)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("calls", "verdict"),
    [
        ([([9e-6, 1e-6], [1e-6, 9e-6])], "different"),
        ([([0, 0], [1e-6, 9e-6])], "different"),
        ([([3e-12], [0])], "different"),
        ([([123456], [123465])], "different"),
        ([([8_000_000, NAN], [8_000_001, NAN])], "different"),
        ([([-1e9, 0.25], [-1e9, 0.26])], "different"),
        ([([1e-7, 1e-6], [1e-7, 1e-6]), ([1e-7, 1e-6], [5, 1e-6]), ([1e-7], [2e-7])], "different"),
        ([([NAN, NAN], [NAN, NAN])], "inconclusive"),
        ([([NAN], [NAN]), ([0.5], [0.5])], "equal"),
        ([([9e-6, 1e-6], [9.00001e-6, 1e-6])], "equal"),
        ([([0.7, 1e-8], [0.7, -3e-8])], "equal"),
        ([([0], [1e-9])], "equal"),
        ([([1, 0], [0.99999994, 2e-8])], "equal"),
        ([([3e7], [3e7 + 2])], "equal"),
        ([([1e-8], [-3e-8]), ([0.7], [0.7])], "equal"),
        ([([5e6], [5e6 + 1]), ([1234.5], [1234.5])], "equal"),
    ],
)
def test_the_default_tolerance_tells_small_scores_and_ids_apart_and_forgives_rounding(calls, verdict, dtype):
    pairs = [tuple({"y": np.array(one, dtype)} for one in call) for call in calls]
    for ordered in (pairs, pairs[::-1]):
        assert findings_of(*ordered, tolerance=Tolerance())["verdict"] == verdict


@pytest.mark.parametrize("tolerance", [Tolerance(atol=1e-5), Tolerance(rtol=1e-3)])
def test_a_tolerance_that_the_user_chose_holds_for_whole_numbers_too(tolerance):
    assert (
        findings_of(({"y": np.float32([123456])}, {"y": np.float32([123465])}), tolerance=tolerance)["verdict"]
        == "equal"
    )


def test_classes_that_were_picked_from_nan_are_no_evidence():
    outputs = {"scores": np.float32([[NAN, NAN]]), "class": np.int64([0])}
    assert "only NaN" in findings_of((outputs, outputs))["reason"]


def test_the_report_has_each_outputs_worst_request_and_is_strict_json():
    found = findings_of(
        ({"y": np.array([1.0]), "z": np.array([1.0])}, {"y": np.array([1.5]), "z": np.array([NAN])}),
        ({"y": np.array([1.0]), "z": np.array([1.0])}, {"y": np.array([3.0]), "z": np.array([9.0])}),
        ({"y": np.array([1e9]), "z": np.array([1.0])}, {"y": np.array([1e9 + 50]), "z": np.array([1.0])}),
    )
    y, z = json.loads(json.dumps(found, allow_nan=False))["outputs"]
    assert (y["largest_difference"], y["differing_requests"], y["requests"]) == (2, 2, 3)
    assert y["worst"] == {"request": "r1", "index": [0], "old": "1.0", "new": "3.0"}
    assert (z["largest_difference"], z["worst"]["request"], z["worst"]["new"]) == (None, "r0", "nan")
    assert found["reason"] == "2 of 3 requests, in output 'y', output 'z'"


def test_few_requests_are_repeated_and_mixed_and_many_are_sent_once():
    few = requests_of([[1.0]], [[2.0]], [[3.0], [4.0]])
    calls = list(make_schedule(few, None, 16))
    assert [calls.count(request) for request in few] == [86] * 3 and len(calls) == 258
    assert len({tuple(calls[start : start + 3]) for start in range(0, 258, 3)}) == 6
    many = requests_of(*([[number]] for number in range(300)))
    assert list(make_schedule(many, None, 16)) == many
    assert list(make_schedule(few, None, 1)) == list(make_schedule(few, 1, 16)) == few


@pytest.mark.parametrize(
    ("values", "fillers"),
    [
        ([{"x": [[1.0, 3]], "n": [4]}], [{"x": [[0.5, 1.5]], "n": [4]}]),
        ([{"x": [[5]]}, {"x": [[5]]}], [{"x": [[2]]}]),
        ([{"x": [[4]]}, {"x": [[4, 4]]}], [{"x": [[2]]}, {"x": [[2, 2]]}]),
        ([{"x": [["text"]]}], []),
        ([{"x": [[0.0]]}], []),
    ],
)
def test_a_request_that_could_share_a_batch_with_no_other_gets_a_filler(values, fillers):
    schedule = make_schedule([Request("r", Sample("", one)) for one in values], None, 4)
    assert [filler.sample.values for filler in schedule.fillers] == fillers
    assert bool(schedule.unbatchable) is not bool(fillers)


class Side:
    in_cutover = False

    def __init__(self, part=lambda sample: Y, remote=True):
        self.remote, self.seen, self._part = remote, [], part

    def answer(self, sample):
        self.seen.append(sample.values["x"])
        return Answer([self._part(sample)], 1)


def run(old, new, requests, repeat=None, concurrency=16):
    schedule, findings = make_schedule(requests, repeat, concurrency), Findings(Tolerance())
    for call in call_both(old, new, schedule, lambda: None):
        findings.add(*call)
    findings.settle()
    findings.check_for_randomness(old, keeps_order=concurrency == 1)
    return report.as_json(findings, schedule, {"old": "", "new": ""})


@pytest.mark.parametrize("count", [1, 3, 300])
@pytest.mark.parametrize("answer", [Y, {"y": np.zeros(2)}], ids=["equal", "different"])
def test_old_gets_each_request_at_most_twice_and_nothing_invented(count, answer):
    old, new, values = Side(), Side(lambda sample: answer), [[[2.0 + number]] for number in range(count)]
    found = run(old, new, requests_of(*values))
    assert found["verdict"] == ("equal" if answer is Y else "different")
    assert {old.seen.count(value) for value in values} <= {1, 2} and all(value in values for value in old.seen)
    assert len(old.seen) == found["old"]["calls"] == count + min(count, 16)
    assert found["calls"] >= 256 and ([[1.0]] in new.seen) is (count == 1)


def counter():
    numbers = itertools.count(1)
    return Side(lambda sample: {"y": np.full(2, float(next(numbers)))})


@pytest.mark.parametrize("new", [Side, counter])
def test_a_model_whose_two_answers_differ_is_called_random(new):
    found = run(counter(), new(), requests_of([[2.0]]))
    assert found["verdict"] == "inconclusive"
    assert found["reason"].startswith("the model is random: OLD gave two different answers to r0, in output 'y'")


def test_a_stateful_model_is_equal_if_the_requests_keep_their_order():
    assert run(counter(), counter(), requests_of(*range(5)), concurrency=1)["verdict"] == "equal"


def test_calls_to_a_server_really_overlap():
    together = threading.Barrier(4, timeout=60)
    server = Side(lambda sample: Y if sample.values["x"] == 0 or together.wait() >= 0 else None)
    assert len(list(call_both(Side(), server, make_schedule(requests_of(*range(9)), 1, 4), lambda: None))) == 9


def test_a_call_that_got_no_answer_is_sent_again_alone_and_then_ends_the_run():
    def run(part):
        server = Side(part)
        schedule = make_schedule(requests_of(*range(100)), 1, 4)
        return server, [new.no_answer for _, _, new in call_both(Side(), server, schedule, lambda: None)]

    silence = CallFailure(FailureKind.NO_ANSWER, "busy")
    _, silences = run(
        lambda sample: Y if threading.current_thread() is threading.main_thread() or not sample.values["x"] else silence
    )
    assert silences == [None] * 100
    server, silences = run(lambda sample: silence if sample.values["x"] >= 5 else Y)
    assert silences == [None] * 5 + [silence] and len(server.seen) < 16


@pytest.mark.parametrize(("frail", "verdict"), [("old", "equal"), ("new", "inconclusive")])
def test_a_side_that_answers_only_one_call_at_a_time_is_named_and_cannot_pass_as_the_new_one(frail, verdict):
    def part(sample):
        alone = threading.current_thread() is threading.main_thread() or not sample.values["x"]
        return Y if alone else CallFailure(FailureKind.NO_ANSWER, "its process died")

    sides = {"old": Side(), "new": Side()} | {frail: Side(part)}
    found = run(*sides.values(), requests_of(*range(100)), 1, 4)
    assert (found["verdict"], found[frail]["calls_alone"]) == (verdict, 99)
    assert (
        f"{frail.upper()} failed under load, so 99 of {found[frail]['calls']} calls went alone: its process died"
        in found["reason"]
    )


def test_a_pass_does_not_count_errors_as_answers():
    found = findings_of((Y, Y), *[(FailureKind.REFUSED, FailureKind.REFUSED)] * 9)
    assert found["reason"] == "both sides gave the same answers to 1 request, and only errors to 9 more"


def test_a_folder_gives_its_request_files_in_order_and_says_what_it_left(tmp_path, capsys):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    (tmp_path / "deep" / "b.JSONL").write_bytes(b'\xef\xbb\xbf{"x": 1}\r\n\r\n{"x": 2, "signature_name": "s"}\r\n')
    (tmp_path / "a.json").write_text('{"inputs": {"x": 0}}')
    (tmp_path / "._a.json").write_bytes(b"\0")
    (tmp_path / "README.md").write_text("notes")
    requests = read_requests([str(tmp_path), str(tmp_path / "a.json")], [""], "tensorflow", "", console.warn)
    assert [(one.name.removeprefix(f"{tmp_path}/"), one.sample.signature) for one in requests] == [
        ("a.json", ""),
        ("deep/b.JSONL#1", ""),
        ("deep/b.JSONL#2", "s"),
    ]
    assert "README.md" in capsys.readouterr().err


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models.times(tmp_path / "m.onnx", 3)
    servables.write_servable(tmp_path / "servable", "")
    (tmp_path / "nothing").mkdir()
    for name, text in {
        "r.json": '{"x": [[1, 2]]}',
        "empty.jsonl": "\n",
        "cut.json": '{"x": [',
        "cut.onnx": "?",
    }.items():
        (tmp_path / name).write_text(text)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("m.onnx m.onnx nothing", "nothing: it holds no .bin"),
        ("m.onnx m.onnx r.json empty.jsonl", "empty.jsonl: it holds no request"),
        ("m.onnx m.onnx absent.bin", "absent.bin: No such file"),
        ("m.onnx m.onnx cut.json", "cut.json: line 1"),
        ("absent m.onnx r.json", "no such file or folder"),
        ("cut.onnx m.onnx r.json", "cut.onnx: "),
        ("servable m.onnx r.json", "give its URL"),
        ("m.onnx 127.0.0.1:1/api/predict/m r.json", "NEW: .* is not a service's URL"),
        ("http://127.0.0.1:1/m?key=hunter2 m.onnx r.json", "OLD: 'http://127.0.0.1:1/m' is not"),
        (f"http://127.0.0.1:1/m?key={'hunter2' * 40} m.onnx r.json", "OLD: 'http://127.0.0.1:1/m' is not"),
        ("https://127.0.0.1:1/api/predict/m m.onnx r.json --old-ca r.json", "OLD: .*r.json"),
        ("grpc://127.0.0.1:1/m m.onnx r.json --old-token a --old-token-file b", "either --old-token or"),
    ],
)
def test_what_cannot_be_compared_is_named(arguments, cause):
    with pytest.raises(UserError, match=cause):
        compare(*arguments.split())


@pytest.mark.usefixtures("here")
def test_two_exports_are_compared_with_the_tolerances_given(tmp_path):
    models.times(tmp_path / "near.onnx", 3.01)
    found = compare("m.onnx", "near.onnx", "r.json")
    assert (found["verdict"], found["calls"], found["outputs"][0]["worst"]["index"]) == ("different", 1, [0, 1])
    assert compare("m.onnx", "near.onnx", "r.json", "--rtol", 0.01)["verdict"] == "equal"


@pytest.mark.usefixtures("here")
def test_a_side_that_is_compared_with_itself_gets_a_warning(capsys):
    assert compare("m.onnx", "m.onnx", "r.json")["verdict"] == "equal"
    assert "OLD and NEW are the same" in capsys.readouterr().err


@pytest.mark.usefixtures("here")
def test_a_run_that_cannot_start_exits_with_2_and_still_gives_json():
    printed = commands.run("compare", "m.onnx", "m.onnx", "nothing", "--json", status=2)
    assert json.JSONDecoder().raw_decode(printed)[0]["verdict"] == "inconclusive"
    assert "from 0 to 1" in commands.run("compare", "m.onnx", "m.onnx", "r.json", "--rtol=nan", status=2)


@contextlib.contextmanager
def answering(side=None, status=200):
    """A server of TensorFlow Serving's REST API. Yields its URL, and the bodies that it got."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status)
            if side:
                self.send_header("Tritongate-Side", side)
            self.end_headers()
            self.wfile.write(
                b'{"instances": [{"y": 0.5}]}' if self.path.startswith("/model/") else b'{"outputs": [0.5]}'
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/models/m", bodies
        finally:
            server.shutdown()


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("sides", "status", "cause"),
    [
        ((None, "old"), 200, "NEW .* the old server answered"),
        ((None, "old"), 503, "NEW .* the old server answered"),
        (("new", "new"), 200, "OLD .* Tritongate answered"),
    ],
)
def test_a_side_for_which_the_other_one_answered_is_not_judged(sides, status, cause):
    with (
        answering(sides[0]) as (old, _),
        answering(sides[1], status) as (new, sent),
        pytest.raises(UserError, match=cause),
    ):
        compare(old, new, "r.json")
    assert len(sent) <= 1


@pytest.mark.usefixtures("here")
def test_a_gateway_in_a_cut_over_is_judged_on_its_own_answers_and_gets_each_request_once(tmp_path):
    (tmp_path / "r.jsonl").write_text('{"x": [[1.0]]}\n{"x": [[2.0, 3.0]]}')
    with answering("old") as (old, direct), answering("new") as (new, sent):
        assert compare(old, new, "r.jsonl")["verdict"] == "equal"
    assert sent == direct and len(sent) == 2


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(("options", "calls"), [((), (1, 1)), (("--repeat", 3, "--concurrency", 1), (1, 3))])
def test_a_servable_runs_each_request_once_on_each_side_unless_repeats_are_asked_for(options, calls):
    with answering() as (old, to_old), answering() as (new, to_new):
        urls = [url.replace("/v1/models/m", "/model/s:m") for url in (old, new)]
        assert compare(*urls, "r.json", *options)["verdict"] == "equal"
    assert (len(to_old), len(to_new)) == calls
