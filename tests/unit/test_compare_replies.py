"""Raw replies of each protocol, read and judged as the gateway's cut-over does."""

import base64
import gzip
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorflow_serving.apis import classification_pb2, inference_pb2, regression_pb2

from tritongate_core.compare.answers import Answer, CallFailure, FailureKind
from tritongate_core.compare.differences import Tolerance
from tritongate_core.compare.replies import (
    RawReply,
    read_eas,
    read_mindspore_grpc,
    read_mindspore_rest,
    read_tf_serving_grpc,
    read_tf_serving_rest,
)
from tritongate_core.compare.verdict import Judgement, Verdict, judge, judge_parts
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import CAUSE_HEADER
from tritongate_core.manifest import Policy
from tritongate_core.wire import compression
from tritongate_core.wire.eas import EasRequest
from tritongate_core.wire.eas.bodies import BODIES
from tritongate_core.wire.generated import eas_pb2, tf_serving_pb2
from tritongate_core.wire.mindspore import grpc_codec as mindspore_grpc
from tritongate_core.wire.mindspore import rest_codec as mindspore_rest
from tritongate_core.wire.tf_serving import grpc_codec, rest_codec
from tritongate_core.wire.values import to_tensor

LIMIT = 1 << 20
EXACT = Tolerance(0, 0)
EQUAL = Judgement(Verdict.EQUAL)
OUTPUTS = {"y": np.float32([[0.1, np.nan], [np.inf, -3e38]]), "id": np.int64([2**53 + 1, -1])}
GOLDEN = json.loads((Path(__file__).parents[1] / "data/mindspore_golden/cases.json").read_text())


def tensors(arrays):
    return {name: to_tensor(name, array) for name, array in arrays.items()}


def http(body, status=200, **headers):
    body = body.encode() if isinstance(body, str) else body
    return RawReply(status, {name.replace("_", "-"): value for name, value in headers.items()}, body)


def grpc(message, flag=0, **headers):
    return http(bytes([flag]) + len(message).to_bytes(4) + message, **{"grpc_status": "0", **headers})


def rest(body, call="predict"):
    return read_tf_serving_rest(http(body), call, LIMIT)


def agree(old, new):
    """Also if both are the same error, which `judge` does not count as evidence."""
    return {part.verdict for part in judge_parts(old, new, EXACT, {})} == {Verdict.EQUAL}


def kind(answer):
    (part,) = answer.parts
    return part.kind


@pytest.mark.parametrize(
    ("old", "new", "verdict", "reason"),
    [
        ({"y": np.float32([1])}, {"y": np.float32([[1]])}, "DIFFERENT", "output 'y' differs in its shape"),
        (OUTPUTS, CallFailure(FailureKind.NOT_FOUND, "secret"), "DIFFERENT", "old: answered, new: not found"),
        (CallFailure(FailureKind.NO_ANSWER, "secret"), OUTPUTS, "INCONCLUSIVE", "old: no answer, new: answered"),
        ({"y": np.float32([np.nan])}, {"y": np.float32([np.nan])}, "INCONCLUSIVE", "both sides gave only NaN"),
    ],
)
def test_a_live_verdict_has_a_reason_without_the_users_data(old, new, verdict, reason):
    found = judge(Answer([old]), Answer([new]), Tolerance())
    assert (found.verdict, found.reason) == (Verdict[verdict], reason)


def test_a_live_verdict_forgives_rounding_by_what_the_output_has_held():
    history, noise = {}, [Answer([{"y": np.float32([one])}]) for one in (1e-8, -3e-8)]
    assert judge(*noise, Tolerance(), history).verdict is Verdict.DIFFERENT
    judge(*[Answer([{"y": np.float32([0.7])}])] * 2, Tolerance(), history)
    assert judge(*noise, Tolerance(), history).verdict is Verdict.EQUAL


def test_the_most_severe_output_is_named_even_within_the_tolerance():
    old = Answer([{"a": np.float32([1e6 + 0.5]), "b": np.float32([1])}])
    near = judge(old, Answer([{"a": np.float32([1e6 + 8.5]), "b": np.float32([1])}]), Tolerance())
    assert (near.verdict, near.output, near.difference.size, near.difference.problem) == (Verdict.EQUAL, "a", 8, None)
    far = judge(old, Answer([{"a": np.float32([1e6 + 8.5]), "b": np.float32([2])}]), Tolerance())
    assert (far.verdict, far.output, far.difference.size) == (Verdict.DIFFERENT, "b", 1)


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("y y", "y", "DIFFERENT"),
        ("y", "FAILED", "DIFFERENT"),
        ("y", "UNSPECIFIED", "DIFFERENT"),
        ("REFUSED REFUSED", "NOT_FOUND", "INCONCLUSIVE"),
        ("y FAILED", "y UNSPECIFIED", "EQUAL"),
        ("y y", "y NO_ANSWER", "INCONCLUSIVE"),
        ("y y", "FAILED NO_ANSWER", "DIFFERENT"),
    ],
)
def test_errors_and_missing_instances(old, new, verdict):
    def answer(words):
        return Answer([{"y": np.ones(1)} if one == "y" else CallFailure(FailureKind[one], "") for one in words.split()])

    assert judge(answer(old), answer(new), EXACT).verdict is Verdict[verdict]


@pytest.mark.parametrize("codec", ["gzip", "zlib", "zstd", "lz4", "snappy"])
@pytest.mark.parametrize("body_name", list(BODIES))
def test_an_eas_reply_may_be_plain_or_compressed_with_or_without_a_header(body_name, codec):
    plain = BODIES[body_name].encode_response(tensors(OUTPUTS), EasRequest("", {}, (), named_reply=True))
    packed, headers = compression.compress(codec, plain)
    announced = {name.decode(): value.decode() for name, value in headers}
    for reply in (http(plain), http(packed), RawReply(200, announced, packed)):
        answer = read_eas(reply, Policy(eas_body=body_name, compressor=codec), LIMIT)
        assert judge(Answer([OUTPUTS]), answer, EXACT) == EQUAL


@pytest.mark.parametrize("body_name", ["onnx", "torch"])
def test_outputs_by_position_are_compared_with_named_ones_in_order(body_name):
    def answer(arrays, *, named=False):
        body = BODIES[body_name].encode_response(tensors(arrays), EasRequest("", {}, (), named_reply=named))
        return read_eas(http(body), Policy(eas_body=body_name), LIMIT)

    ours = answer(OUTPUTS, named=True)
    assert judge(answer({"#0": OUTPUTS["y"], "#1": OUTPUTS["id"]}), ours, EXACT) == EQUAL
    assert judge(answer({"#0": OUTPUTS["y"], "#1": OUTPUTS["id"] + 1}), ours, EXACT)[:2] == (Verdict.DIFFERENT, "id")


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ((400, 405, 413), FailureKind.REFUSED),
        ((404,), FailureKind.NOT_FOUND),
        ((500, 501), FailureKind.FAILED),
        ((401, 403, 408, 429, 450, 499, 502, 503, 504), FailureKind.NO_ANSWER),
    ],
)
def test_http_statuses_and_stated_causes(statuses, expected):
    for status in statuses:
        assert read_eas(http("why\n", status), Policy(), LIMIT).parts == [CallFailure(expected, "why")]
        reply = http('{"error": "why"}', status)
        assert read_tf_serving_rest(reply, "predict", LIMIT).parts == [CallFailure(expected, "why")]
        stated = RawReply(200, {"grpc-status": "8", "grpc-message": "5%25", CAUSE_HEADER: str(status)}, b"")
        assert read_tf_serving_grpc(stated, "Predict", LIMIT).parts == [CallFailure(expected, "5%")]


@pytest.mark.parametrize(
    ("codes", "expected"),
    [((3, 8, 9), "REFUSED"), ((5,), "NOT_FOUND"), ((2, 12, 13), "FAILED"), ((1, 4, 7, 14, 16, 99), "NO_ANSWER")],
)
def test_grpc_statuses(codes, expected):
    kinds = {kind(read_tf_serving_grpc(http(b"", grpc_status=str(code)), "Predict", LIMIT)) for code in codes}
    assert kinds == {FailureKind[expected]}


def test_a_grpc_reply_may_be_compressed_and_of_another_version():
    old, new = (grpc_codec.encode_response(grpc_codec.ModelSpec("m", "s", one), tensors(OUTPUTS)) for one in (1, 2))
    replies = [
        grpc(new, grpc_encoding="gzip"),
        grpc(gzip.compress(new), 1, grpc_encoding="gzip"),
        grpc(zlib.compress(new), 1, grpc_encoding="deflate"),
    ]
    before = read_tf_serving_grpc(grpc(old), "Predict", LIMIT)
    assert [judge(before, read_tf_serving_grpc(one, "Predict", LIMIT), EXACT) for one in replies] == [EQUAL] * 3


def test_classify_and_regress_read_alike_from_the_official_messages_and_from_json():
    classes = {"classifications": [{"classes": [{"label": "a", "score": 0.1}, {"score": 1}]}]}
    values = {"regressions": [{"value": 0.1}, {}]}
    classified = grpc(classification_pb2.ClassificationResponse(result=classes).SerializeToString())
    regressed = grpc(regression_pb2.RegressionResponse(result=values).SerializeToString())
    printed = rest('{"results": [[["a", 0.1], ["", 1]]]}', "classify")
    assert judge(read_tf_serving_grpc(classified, "Classify", LIMIT), printed, EXACT) == EQUAL
    assert judge(rest('{"results": [[["b", 0.1], ["", 1]]]}', "classify"), printed, EXACT).output == "classes"
    printed = rest('{"results": [0.1, 0.0]}', "regress")
    assert judge(read_tf_serving_grpc(regressed, "Regress", LIMIT), printed, EXACT) == EQUAL
    tasks = [{"classification_result": classes}, {"model_spec": {"signature_name": "r"}, "regression_result": values}]
    several = grpc(inference_pb2.MultiInferenceResponse(results=tasks).SerializeToString())
    first, second = read_tf_serving_grpc(several, "MultiInference", LIMIT).parts
    assert first["serving_default/classes"].tolist() == [[b"a", b""]]
    assert second["r/outputs"].tolist() == [np.float32(0.1), 0]


@pytest.mark.parametrize(
    ("old", "new", "equal"),
    [
        ("[1, 2]", "[1.0, 2.0]", True),
        ("[1, 2]", "[1.0, 2.5]", False),
        ("0.100000009", "0.10000001", True),
        ("[3.40282347e+38, 1.17549435e-38]", "[3.4028235e38, 1.1754944e-38]", True),
        ("[0.1000000001234]", "[0.1000000001235]", False),
        ("[1e300, 1e-300]", "[2e300, 1e-300]", False),
        ("[NaN, Infinity, -Infinity]", "[NaN, Infinity, -Infinity]", True),
        ("[NaN]", "[Infinity]", False),
        ("[9007199254740993]", "[9007199254740993]", True),
        ("[9007199254740993]", "[9007199254740992]", False),
        ("[9007199254740993]", "[9007199254740992.0]", False),
        ("[18446744073709551615]", "[18446744073709551614]", False),
        ('[{"b64": "YQ=="}]', '["a"]', True),
        ('["1"]', "[1]", False),
        ("[true]", "[1]", False),
        ("[[], []]", "[[], []]", True),
        ("[]", "[[]]", False),
        ("[1]", "[[1]]", False),
    ],
)
def test_json_differs_only_in_its_values(old, new, equal):
    one, other = (rest(f'{{"outputs": {value}}}') for value in (old, new))
    expected = (Verdict.EQUAL, "") if equal else (Verdict.DIFFERENT, "outputs")
    assert judge(one, other, EXACT)[:2] == judge(other, one, EXACT)[:2] == expected


def test_ids_in_json_get_no_tolerance_even_beside_nan():
    old, new = (rest(f'{{"predictions": [{{"id": {2**60 + one}, "y": NaN}}]}}') for one in (0, 1))
    found = judge(old, new, Tolerance())
    assert (found.verdict, found.output, found.difference.size) == (Verdict.DIFFERENT, "id", 1)


@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_a_float_is_the_same_as_tensorflow_serving_prints_it_and_as_we_do(value):
    short = f"{value:.6g}"
    with np.errstate(over="ignore"):
        printed = short if np.float32(short) == np.float32(value) else f"{value:.9g}"
    printed += "" if set(printed) & set(".e") else ".0"
    ours = rest_codec.encode_outputs(tensors({"y": np.float32([value])}), by_row=True)
    assert judge(rest(f'{{"predictions": [{printed}]}}'), rest(ours), EXACT) == EQUAL


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize(
    "outputs",
    [
        OUTPUTS,
        {"y": np.float16([0.1])},
        {"y": np.uint64([2**64 - 1]), "z": np.int8([-1]), "flag": np.array([True])},
        {"text": np.array([b"\xff", "é".encode()], object), "image_bytes": np.array([b"\0", b""], object)},
        {"y": np.zeros((0, 3), np.int32), "z": np.empty((0,), object)},
        {"y": np.zeros((2, 0, 3), np.float32)},
    ],
)
def test_json_equals_the_typed_answer_that_it_was_printed_from(outputs, by_row):
    printed = rest(rest_codec.encode_outputs(tensors(outputs), by_row=by_row))
    assert judge(Answer([outputs]), printed, EXACT) == judge(printed, Answer([outputs]), EXACT) == EQUAL


@pytest.mark.parametrize(
    ("typed", "printed", "problem"),
    [
        (np.int8([44]), "[300]", "dtype"),
        (np.int64([10**6]), "[1000000.5]", "dtype"),
        (np.float32([1]), "[2]", "values"),
    ],
)
def test_json_is_not_bent_to_fit_a_type(typed, printed, problem):
    found = judge(Answer([{"y": typed}]), rest(f'{{"outputs": {printed}}}'), Tolerance())
    assert (found.output, found.difference.problem) == ("y", problem)


def recorded(case):
    reply = case["reply"]
    if case["transport"] == "rest":
        return read_mindspore_rest(http(reply["body"]), LIMIT)
    return read_mindspore_grpc(grpc(base64.b64decode(reply["base64"])), LIMIT)


ANSWERED = {case["id"]: case for case in GOLDEN if case["reply"]["status"] in (200, "OK")}


def test_each_recorded_reply_of_mindspore_serving_is_read():
    assert len(ANSWERED) > 190
    assert [name for name, case in ANSWERED.items() if not agree(recorded(case), recorded(case))] == []


def test_each_recorded_grpc_reply_equals_our_rest_reply_of_the_same_values():
    for name, case in ANSWERED.items():
        if case["transport"] == "grpc":
            answers = mindspore_grpc.decode_reply(base64.b64decode(case["reply"]["base64"]))
            ours = mindspore_rest.encode_reply([answers] if isinstance(answers, Failure) else answers)
            assert agree(recorded(case), read_mindspore_rest(http(ours), LIMIT)), name


@pytest.mark.parametrize(
    ("name", "value"),
    [("non-finite", np.float32([np.nan, np.inf, -np.inf])), ("0x2", np.zeros((0, 2))), ("2x0", np.zeros((2, 0), int))],
)
def test_what_mindspore_serving_cannot_print_is_no_difference(name, value):
    printed = recorded(ANSWERED[f"rest-out-array-{name}"])
    assert judge(printed, Answer([{"value": value}]), EXACT) == EQUAL
    assert judge(printed, Answer([{"value": np.ones(3, np.float32)}]), EXACT).verdict is Verdict.DIFFERENT


def test_mindspores_errors_are_per_instance_and_its_text_is_not_bytes():
    kinds = [getattr(part, "kind", None) for part in recorded(ANSWERED["grpc-one-fails"]).parts]
    assert kinds == [None, FailureKind.REFUSED, None]
    assert judge(recorded(ANSWERED["grpc-one-fails"]), recorded(ANSWERED["rest-one-fails"]), EXACT) == EQUAL
    assert kind(recorded(ANSWERED["rest-unknown-method"])) is FailureKind.NOT_FOUND
    for text, headers in (
        ("Serving Error: enqueued requests count exceeds the limit 10000", {}),
        ("later", {CAUSE_HEADER: "429"}),
    ):
        reply = RawReply(200, headers, json.dumps({"error_msg": text}).encode())
        assert kind(read_mindspore_rest(reply, LIMIT)) is FailureKind.NO_ANSWER
    bodies = (f'{{"instances": [{{"y": {value}}}]}}' for value in ('"a"', '{"b64": "YQ=="}'))
    assert judge(*(read_mindspore_rest(http(body), LIMIT) for body in bodies), EXACT).difference.problem == "dtype"


READERS = [
    *(lambda reply, limit, name=name: read_eas(reply, Policy(eas_body=name), limit) for name in BODIES),
    *(
        lambda reply, limit, call=call: read_tf_serving_rest(reply, call, limit)
        for call in ("predict", "classify", "regress")
    ),
    lambda reply, limit: read_tf_serving_grpc(reply, "Predict", limit),
    lambda reply, limit: read_tf_serving_grpc(reply, "MultiInference", limit),
    read_mindspore_grpc,
    read_mindspore_rest,
]


@pytest.mark.parametrize(
    "reply",
    [
        http(""),
        http("<html>"),
        http("[" * 100_000),
        http('{"predictions": [[1], [1, 2]], "results": [[["a", 1]], []], "instances": []}'),
        http("x", content_encoding="br"),
        http("", 502),
        grpc(b""),
        grpc(b"\x0a\x7f"),
        grpc(b"x", 1),
        http(b"\0\0\0\0\x09\x0a", grpc_status="0"),
    ],
    ids=range(10),
)
def test_an_unreadable_reply_is_no_answer(reply):
    assert {kind(read(reply, LIMIT)) for read in READERS} == {FailureKind.NO_ANSWER}


def test_a_reply_past_the_limit_is_no_answer_however_small_it_is_packed():
    array = {"dtype": 1, "array_shape": {"dim": [5000]}, "float_val": [0] * 5000}
    plain = eas_pb2.PredictResponse(outputs={"y": array}).SerializeToString()
    filled = tf_serving_pb2.PredictResponse(outputs={"y": {"dtype": 1, "tensor_shape": {"dim": [{"size": 5000}]}}})
    for read in (
        lambda limit: read_eas(http(plain), Policy(), limit),
        lambda limit: read_eas(http(gzip.compress(plain), content_encoding="gzip"), Policy(), limit),
        lambda limit: read_eas(http(gzip.compress(plain)), Policy(compressor="gzip"), limit),
        lambda limit: read_tf_serving_grpc(grpc(filled.SerializeToString()), "Predict", limit),
    ):
        assert read(1000).no_answer and read(LIMIT).parts[0]["y"].shape == (5000,)
