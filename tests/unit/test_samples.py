import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import corpus, eas
from tests.support.models import spec
from tritongate.commands.predict_inputs import read_requests
from tritongate_core.errors import UserError
from tritongate_core.manifest import Policy
from tritongate_core.request_files import TF_SERVING_FILE, read_samples, read_warmup, recording, tf_records, writing
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.generated.tf_serving_files_pb2 import PredictionLog
from tritongate_core.wire.mindspore.instance_values import to_value
from tritongate_core.wire.values import to_tensor

SPECS = [spec("x", "float32", [-1, 2]), spec("s", "string", [-1])]
ARRAYS = {"x": np.array([[0.1, 2], [3, np.inf]], np.float32), "s": np.array([b"a b", b"\xff\0"], object)}
BUNDLED = corpus.export("keras2_mlp_warmup") / "assets.extra" / TF_SERVING_FILE


def record(service, arrays=ARRAYS, signature="sig"):
    return recording.RecordedRequest(
        service, 1, signature, {name: to_tensor(name, array) for name, array in arrays.items()}
    )


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def assert_arrays(sample):
    for name, array in sample.arrays(SPECS).items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)


@pytest.mark.parametrize("name", ["a.bin", "a.JSON", "a.jsonl", "a.tfrecord", TF_SERVING_FILE])
def test_a_saved_request_reads_back_unchanged(tmp_path, name):
    path = tmp_path / name
    (sample,) = read_samples(write(path, writing.encode_file(path, [record("m")], "tensorflow")))
    assert sample.signature == "sig"
    assert_arrays(sample)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "request_",
    [
        {"x": [[0.1, 2], [3, np.inf]], "s": ["a b", {"b64": "/wA="}]},
        {"Inputs": {"x": [["0.1", "2"], ["3", "Infinity"]], "s": ["a b", {"b64": "_wA"}]}, "signatureName": None},
        {"instances": [{"x": [0.1, 2], "s": "a b"}, {"s": {"b64": "/wA="}, "x": [3, np.inf]}], "id": 7},
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_reads_alike_in_each_form(tmp_path, request_, encoding, name):
    (sample,) = read_samples(write(tmp_path / name, (json.dumps(request_) + "\r\n").encode(encoding)))
    assert_arrays(sample)


@pytest.mark.parametrize("content", [b'[{"x": 1}, {"inputs": {"x": 2}}]', b'{"x": 1}\n\n{"inputs": {"x": 2}}'])
def test_a_json_file_may_hold_several_requests(tmp_path, content):
    assert [sample.values for sample in read_samples(write(tmp_path / "a.json", content))] == [{"x": 1}, {"x": 2}]


def test_instances_keep_their_own_types_and_shapes(tmp_path):
    (sample,) = read_samples(write(tmp_path / "a.json", {"instances": [{"x": 1}, {"x": [1.5, 2], "s": "é"}]}))
    first, second = sample.instances()
    assert (first["x"].dtype, first["x"].shape, second["x"].dtype, second["s"]) == ("int32", (), "float32", "é")


def test_examples_in_json_are_packed_alone_or_as_a_list(tmp_path):
    query = {"context": {"q": "shoes"}, "examples": [{"f": 1}, {"f": 2.5}]}
    (examples,) = read_samples(write(tmp_path / "a.json", query))
    (lists,) = read_samples(write(tmp_path / "b.json", {"instances": [query]}))
    features = [tf_serving_pb2.Example.FromString(one).features.feature for one in examples.values[""]]
    assert [(one["f"].float_list.value, one["q"].bytes_list.value) for one in features] == [
        ([1], [b"shoes"]),
        ([2.5], [b"shoes"]),
    ]
    assert [len(tf_serving_pb2.ExampleList.FromString(one).examples) for one in lists.values[""]] == [2]


def test_tensorflows_own_warm_up_file_is_read():
    expected = corpus.cases("keras2_mlp_warmup")[:2]
    for sample, case in zip(read_samples(BUNDLED), expected, strict=True):
        assert sample.signature == "serving_default"
        corpus.assert_same(sample.values, case.inputs)


def test_each_task_of_a_multi_inference_log_is_a_request_whose_examples_hold_the_context():
    request = tf_serving_pb2.MultiInferenceRequest(
        tasks=[{"model_spec": {"signature_name": "classify"}}, {}],
        input={"example_list_with_context": {"context": b"c", "examples": [b"1", b"2"]}},
    )
    log = PredictionLog(multi_inference_log={"request": request.SerializeToString()})
    samples = tf_records.read_logs(tf_records.frame(log.SerializeToString()), 1 << 20)
    assert [(sample.signature, sample.values["inputs"].tolist()) for sample in samples] == [
        ("classify", [b"c1", b"c2"]),
        ("serving_default", [b"c1", b"c2"]),
    ]


@given(st.binary(max_size=300))
def test_the_checksum_is_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    assert tf_records.frame(data)[-4:] == masked.to_bytes(4, "little")


def test_a_compressed_eas_body_is_read(tmp_path):
    path = write(tmp_path / "body", gzip.compress(eas.encode(ARRAYS, outputs=["y"])))
    (sample,) = read_samples(path, Policy(decompressor="gzip"))
    assert sample.outputs == ("y",)
    assert_arrays(sample)


def test_a_recording_gives_each_service_its_own_requests(tmp_path):
    servable = recording.RecordedRequest("c", 1, "method", instances=[{"x": to_value("x", b"\xff")}])
    path = write(tmp_path / "traffic.log", b"".join(map(recording.encode, [record("a"), servable, record("a")])))
    assert [sample.service for sample in read_samples(path)] == ["a", "c", "a"]
    assert [sample.service for sample in read_samples(path, services=["a"])] == ["a", "a"]
    assert [(one.signature, one.instances()) for one in read_samples(path, services=["c"])] == [
        ("method", [{"x": b"\xff"}])
    ]
    with pytest.raises(UserError, match="no request to 'b', only to 'a', 'c'"):
        read_samples(path, services=["b"])
    assert len(read_samples(write(path, recording.encode(record("a"))), services=["renamed"])) == 1


def test_a_build_gets_different_requests_for_each_signature(tmp_path):
    numbers = [0] * 50 + list(range(50))
    records = [record("a", {"x": np.array([n])}, signature) for signature in ("one", "two") for n in numbers]
    samples = read_warmup(write(tmp_path / "a.jsonl", b"".join(map(recording.encode, records))), Policy(), (), "a")
    assert [(one.signature, one.values["x"][0]) for one in samples] == [
        (s, n) for s in ("one", "two") for n in range(32)
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'{"x": [1, ', "^line 1, column 11"),
        ("a.json", b"\n", "not valid JSON"),
        ("a.json", b'{"x": 1}\n{"x"\n', "^line 2, column 1"),
        ("a.json", b'{"(Extra data)": 1, "(Extra data)": 2}', "given twice"),
        ("a.json", b"1" * 5000, "too many digits"),
        ("a.json", b'{"instances": []}', "one or more"),
        ("a.json", b'{"instances": [1], "inputs": [1]}', "got both"),
        ("a.json", b'{"instances": [1], "signature": 3}', "signature_name"),
        ("a.json", b'{"signature_name": 3}', "signature_name"),
        ("a.json", b'{"examples": [{"f": 1}, {"f": "a"}]}', "'f'"),
        ("a.jsonl", b'{"x": 1}\n{"x"\n', "^line 2"),
        ("a.jsonl", b'{"format":2,"service":"a"}\n', "upgrade"),
        ("a.npz", b"PK", "damaged"),
        ("a.bin", b"", "no request"),
        ("a.bin", b"\xff\xd8\xff", "not a valid PredictRequest"),
        ("a.tfrecord", BUNDLED.read_bytes()[:-1], "damaged at byte"),
        ("a.tfrecord", BUNDLED.read_bytes().replace(b"features", b"creature"), "damaged at byte 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_samples(write(tmp_path / name, content))


def test_pickled_and_oversized_files_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", ARRAYS["s"])
    with pytest.raises(UserError, match="Python objects"):
        read_samples(tmp_path / "a.npy")
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(UserError, match="limit of 256 MB"):
        read_samples(tmp_path / "a.bin")


def test_the_arguments_of_predict_make_a_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", ARRAYS["x"][0])
    write(tmp_path / "a=b.jpg", b"a b")
    write(tmp_path / "raw.bin", b"\xff\0")
    (request,) = read_requests(["s=a=b.jpg", "x=x.npy", "s=@raw.bin", "x=[3, Infinity]"], "m", "tensorflow")
    assert_arrays(request)
    assert [instance["s"] for instance in request.instances()] == [b"a b", b"\xff\0"]
    inline, bare = read_requests(["a=b.jpg", '{"s": "a=b"}'], "m", "tensorflow")
    assert (inline.values, bare.values) == ({"s": "a=b"}, {"": b"a b"})
    with pytest.raises(UserError, match=r"^cat\.jpg: there is no such file"):
        read_requests(["s=cat.jpg"], "m", "tensorflow")


def test_comments_in_json_lines_are_skipped_and_a_bad_line_keeps_its_number(tmp_path):
    text = '# first\n{"x": "//a"} // second\n  /* third */\n// fourth\n/* fifth */ {"x": "#b",} /* too */\n'
    (path := tmp_path / "r.jsonl").write_text(text)
    assert [sample.values for sample in read_samples(path)] == [{"x": "//a"}, {"x": "#b"}]
    path.write_text(text + '{"x": }')
    with pytest.raises(UserError, match=r"^line 6, column 7: not valid JSON"):
        read_samples(path)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        lambda lines: "\n".join(json.dumps(line, sort_keys=True) for line in lines),
        lambda lines: "\n".join(["// a note", *map(json.dumps, lines)]),
        lambda lines: json.dumps(lines, indent=2),
    ],
    ids=["sorted keys", "a comment", "an array"],
)
def test_a_recording_that_a_tool_has_rewritten_is_still_a_recording(tmp_path, name, save):
    lines = [json.loads(recording.encode(record(service))) for service in "aba"]
    (expected,) = read_samples(write(tmp_path / "one.jsonl", recording.encode(record("a"))))
    samples = read_samples(write(tmp_path / name, save(lines).encode()), services=["a"])
    np.testing.assert_equal([vars(sample) for sample in samples], [vars(expected)] * 2)
