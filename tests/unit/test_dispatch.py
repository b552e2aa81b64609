"""Checks, shapes, admission, services, and the meaning of Triton's errors."""

import dataclasses

import grpc
import numpy as np
import pytest

from gateway.dispatch import inference
from gateway.dispatch.admission import RateLimiter, TokenChecker
from gateway.dispatch.checks import InputTolerance, check_inputs, check_outputs
from gateway.dispatch.services import group_into_services, signatures_of
from gateway.dispatch.shared_times import SharedTimes
from gateway.dispatch.triton_errors import translate_error
from tests.support.models import model, served, spec
from tritongate_core import errors
from tritongate_core.contract.parameters import STALE_STAMP_ERROR
from tritongate_core.manifest import Policy
from tritongate_core.tensor import DTYPES, from_array, to_array
from tritongate_core.wire.eas.tf_body import STAND_INS

X, Y = spec("x", "float32", [-1, 2]), spec("y", "float32", [-1])
FAILED = "Failed to process the request(s) for model instance 'm_0', message: "
BY_ENVOY = "upstream connect error or disconnect/reset before headers. reset reason: "
SHUTTING_DOWN = "GRPC server is shutting down and has stopped accepting new requests."
IN_NODE = "onnx runtime error 6: Non-zero status code returned while running Conv node. Name:'c' Status Message: "


def tensor(values, dtype="float32"):
    return from_array(np.array(values, dtype), DTYPES[dtype])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": tensor([1, 2])}, "input 'x': expected float32 [-1, 2], got float32 [2]"),
        ({"x": tensor([[1, 2]], "float64")}, "input 'x': expected float32 [-1, 2], got float64 [1, 2]"),
        ({"z": tensor([[1, 2]])}, "input 'x' is missing; unknown input 'z'"),
        ({"x": tensor([[1, 2]]), "z\n": tensor(1)}, r"unknown input 'z\n': expected 'x'"),
    ],
)
def test_a_mismatch_names_the_tensor_what_was_expected_and_what_came(inputs, message):
    with pytest.raises(errors.InvalidArgumentError) as caught:
        check_inputs(served([X], [Y]), inputs, InputTolerance(STAND_INS))
    assert str(caught.value) == message


@pytest.mark.parametrize(
    ("wanted", "sent", "exact", "inexact"),
    [
        ("float16", "float32", 0.5, 0.1),
        ("bfloat16", "float32", 0.5, 0.1),
        ("uint32", "int64", 2**32 - 1, 2**32),
        ("uint64", "int64", 7, -1),
    ],
)
def test_a_stand_in_type_is_accepted_only_if_no_value_changes(wanted, sent, exact, inexact):
    taker = served([spec("x", wanted, [1])], [Y])
    converted = check_inputs(taker, {"x": tensor([exact], sent)}, InputTolerance(STAND_INS))[0]["x"]
    assert (converted.dtype.name, to_array(converted).tolist()) == (wanted, [exact])
    with pytest.raises(errors.InvalidArgumentError, match="cannot hold"):
        check_inputs(taker, {"x": tensor([inexact], sent)}, InputTolerance(STAND_INS))


def test_an_output_filter_is_made_canonical_and_an_unknown_name_refused():
    three = served([X], [spec(name, "float32", [-1]) for name in "abc"])
    assert (check_outputs(three, ["c", "a", "c"]), check_outputs(three, ["b", "c", "a"])) == (("a", "c"), ())
    with pytest.raises(errors.InvalidArgumentError, match="unknown output 'd': expected 'a', 'b', 'c'"):
        check_outputs(three, ["d"])


@pytest.mark.parametrize(
    ("declared", "max_rows", "shape", "sent", "enveloped"),
    [
        ([], 0, (), (1,), False),
        ([-1], 0, (3,), (3,), False),
        ([-1], 8, (3,), (3, 1), False),
        ([-1, 2], 8, (0, 2), (1, 2), True),
        (None, 0, (4,), (4,), False),
        (None, 0, (2, 3), (6,), True),
        (None, 0, (), (1,), True),
    ],
)
def test_only_what_triton_cannot_express_travels_in_the_envelope(declared, max_rows, shape, sent, enveloped):
    taker = served([spec("x", "float32", declared)], [Y], max_batch_size=max_rows)
    tensors, envelope = inference.to_triton(taker, {"x": tensor(np.ones(shape))}, shape[0] if max_rows else 0)
    assert (to_array(tensors["x"]).shape, envelope) == (sent, {"x": shape} if enveloped else {})


def test_a_native_backend_is_never_sent_a_flattened_tensor():
    with pytest.raises(errors.InvalidArgumentError, match="native"):
        inference.to_triton(served([spec("x", "float32", None)], [Y], native=True), {"x": tensor([[1]])}, 0)


def test_a_native_backend_s_answer_for_padding_is_dropped():
    outputs = inference.from_triton(
        served([X], [Y], max_batch_size=8, native=True), {"y": tensor([[5]])}, (), {"x": (0, 2)}
    )
    assert to_array(outputs["y"]).shape == (0,)


@pytest.mark.parametrize(("counts", "rows"), [((2, 2), 2), ((0, 2), 0), ((2, 0), 0), ((1, 2), 0), ((2, 2, 1), 0)])
def test_inputs_share_a_row_count_only_if_all_agree(counts, rows):
    assert inference.shared_rows({str(index): tensor([1] * count) for index, count in enumerate(counts)}) == rows


def services(*models):
    return {name: versions[0] for name, versions in group_into_services({one.name: one for one in models}).items()}


def test_the_highest_version_whose_models_are_all_ready_takes_the_traffic():
    first = model([X], [Y], version=9)
    half = model([X], [Y], version=10, siblings=["s.10.other"])
    other = model([X], [Y], version=10, signature="other", siblings=[half.name])
    assert services(half, first)["s"].version == 9
    assert services(half, other, first)["s"].signatures == {
        "serving_default": signatures_of(half)[0],
        "other": signatures_of(other)[0],
    }


def test_a_foreign_model_does_not_take_the_name_of_a_built_service():
    built, foreign = model([X], [Y]), model([X], [Y], version=5, built_by_us=False)
    foreign = dataclasses.replace(foreign, name="s", manifest=dataclasses.replace(foreign.manifest, models=("s",)))
    assert services(built, foreign)["s"].signature("").model is built


def test_a_service_takes_its_own_tokens_and_the_common_ones():
    service, tokens = services(model([X], [Y]))["s"], TokenChecker(["common"], {"s": ["own"], "t": ["foreign"]})
    tokens.check(service.name, b"own".__eq__, service.policy, ())
    tokens.check(service.name, b"common".__eq__, service.policy, ())
    with pytest.raises(errors.UnauthenticatedError):
        tokens.check(service.name, b"foreign".__eq__, service.policy, ())


def test_a_gateway_that_lacks_a_required_token_refuses_everyone():
    service = services(model([X], [Y], policy=Policy(token_required=True)))["s"]
    with pytest.raises(errors.UnauthenticatedError, match="--token"):
        TokenChecker([], {}).check(service.name, lambda _: True, service.policy, ())


@pytest.mark.parametrize("limit", [1, 3, 10, 100])
def test_workers_share_one_rate_limit(tmp_path, monkeypatch, limit):
    service = services(model([X], [Y], policy=Policy(rate_limit=limit)))["s"]
    workers = [RateLimiter(SharedTimes(tmp_path)) for _ in range(2)]

    def admitted_at(now):
        monkeypatch.setattr("time.monotonic_ns", lambda: int(now * 1e9))
        for count in range(1000):
            try:
                workers[count % 2].take(service)
            except errors.RateLimitError:
                return count
        return None

    assert [admitted_at(now) for now in (5000, 5000, 5000.5, 9000)] == [limit, 0, limit // 2, limit]


@pytest.mark.parametrize(
    ("code", "details", "native", "error"),
    [
        ("INVALID_ARGUMENT", "bad image", False, errors.InvalidArgumentError),
        ("INTERNAL", "onnx runtime error 2", True, errors.InvalidArgumentError),
        ("INTERNAL", "out of memory", False, errors.InternalError),
        ("INTERNAL", "Stub process 'm_0' is not healthy.", False, errors.ProcessDiedError),
        ("UNAVAILABLE", "Exceeds maximum queue size", True, errors.QueueFullError),
        ("UNAVAILABLE", "Request timeout expired", True, errors.DeadlineExceededError),
        ("NOT_FOUND", "Request for unknown model: 'm' has no available versions", True, errors.NotSentError),
        ("UNAVAILABLE", "[request id: <id_unknown>] Exceeds maximum queue size", True, errors.QueueFullError),
        ("UNAVAILABLE", "in ensemble 'e', Request timeout expired", True, errors.DeadlineExceededError),
        ("UNAVAILABLE", "[request id: <id_unknown>] Server is stopping, scheduler", True, errors.NotSentError),
        ("UNAVAILABLE", "failed to connect to all addresses; last error: refused", True, errors.NotSentError),
        ("UNAVAILABLE", SHUTTING_DOWN, True, errors.NotSentError),
        ("UNAVAILABLE", "Socket closed", False, errors.NotReadyError),
        ("UNAVAILABLE", STALE_STAMP_ERROR, False, errors.StaleStampError),
        ("UNAVAILABLE", BY_ENVOY + "remote connection failure, transport failure", True, errors.NotSentError),
        ("UNAVAILABLE", BY_ENVOY + "connection termination", True, errors.NotReadyError),
        ("INTERNAL", IN_NODE + "Failed to allocate memory for requested buffer of size 9", True, errors.InternalError),
        ("INTERNAL", IN_NODE + "std::bad_alloc", True, errors.InternalError),
        ("INTERNAL", IN_NODE + "CUDA failure 700: an illegal memory access", True, errors.InternalError),
        ("INTERNAL", IN_NODE + "CUDNN failure 5000: CUDNN_STATUS_EXECUTION_FAILED", True, errors.InternalError),
        ("INTERNAL", "onnx runtime error 11: the engine could not be built", True, errors.InternalError),
        ("INTERNAL", IN_NODE + "indices element out of data bounds", True, errors.InvalidArgumentError),
        ("INTERNAL", FAILED + "Failed to increase the shared memory pool size", True, errors.InternalError),
        ("UNAVAILABLE", STALE_STAMP_ERROR + "?", False, errors.NotReadyError),
        ("INTERNAL", FAILED + "Stub process is not healthy.", False, errors.ProcessDiedError),
        ("INTERNAL", FAILED + "Stub process is not healthy. is no number", False, errors.InternalError),
        ("INTERNAL", "Exceeds maximum queue size", False, errors.InternalError),
        ("INTERNAL", STALE_STAMP_ERROR, False, errors.InternalError),
    ],
)
def test_triton_s_statuses_become_their_causes(code, details, native, error):
    assert type(translate_error(grpc.StatusCode[code], details, native=native)) is error


@pytest.mark.parametrize("code", ["INTERNAL", "INVALID_ARGUMENT", "UNAVAILABLE", "NOT_FOUND"])
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("message", ["could not parse: {}", FAILED + "KeyError: {}", "Request for unknown model: '{}'"])
def test_a_name_or_an_input_quoted_in_an_error_does_not_change_its_cause(code, native, message):
    def cause(quoted):
        return type(translate_error(grpc.StatusCode[code], message.format(quoted), native=native))

    texts = ["Exceeds maximum queue size", "Request timeout expired", "Stub process is not healthy."]
    texts += ["Server is stopping", "failed to connect", STALE_STAMP_ERROR]
    assert {cause(start + text) for text in texts for start in ("", "\n")} == {cause("harmless")}
