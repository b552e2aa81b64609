import json

import pytest

from tests.released.stored import assert_keeps
from tests.support.models import spec
from tritongate_core.manifest import Manifest, ManifestError, Policy, SignatureSpec, model_name

# As the formats are stored in users' repositories. Never edit these: every later release must read them.
FORMAT_1 = """{"format":1,"service":"iris","version":3,"labels":["stable"],
"signatures":{"serving_default":"tensorflow/serving/predict"},"default_signature":"serving_default",
"models":["iris.3.serving_default"],
"inputs":[{"name":"x","dtype":"float32","shape":null},{"name":"t","dtype":"string","shape":[],"optional":true}],
"outputs":[{"name":"p","dtype":"float32","shape":[-1,2],"columns":["a","b"]}],"stateful":true,
"policy":{"token_required":true,"deadline_ms":5000,"max_queue":64,"rate_limit":7,"decompressor":"lz4","eas_body":"onnx"}}"""
FORMAT_2 = """{"format":2,"service":"s","version":1,"labels":[],
"signatures":{"b":"predict","a":"classify","count":"predict"},"default_signature":"b","models":["s.1"],
"inputs":[],"outputs":[],"stateful":true,"concurrency":1,
"policy":{"token_required":false,"deadline_ms":5,"max_queue":64,"rate_limit":0,"decompressor":null,"eas_body":"torch"},
"packed":[{"names":["b","a"],"inputs":[{"name":"x","dtype":"float32","shape":[-1,-1]}],
"outputs":[{"name":"y","dtype":"int64","shape":[-1]}],"max_batch_size":32,"max_queue":9,"stateful":false,
"padded_outputs":{"y":[]}},{"names":["count"],"inputs":[],"outputs":[{"name":"y","dtype":"int64","shape":[-1]}],
"max_batch_size":0,"max_queue":64,"stateful":true,"padded_outputs":null}]}"""


def test_format_1_opens_whole_and_is_written_back_the_same():
    manifest = Manifest.loads(FORMAT_1, max_batch_size=16)
    signature = SignatureSpec(
        names={"serving_default": "tensorflow/serving/predict"},
        inputs=(spec("x", "float32", None), spec("t", "string", [], optional=True)),
        outputs=(spec("p", "float32", [-1, 2], columns=("a", "b")),),
        max_batch_size=16,
        max_queue=64,
        stateful=True,
    )
    assert manifest == Manifest(
        service="iris",
        version=3,
        signatures=(signature,),
        default_signature="serving_default",
        models=("iris.3.serving_default",),
        labels=("stable",),
        policy=Policy(True, 5000, 64, 7, "lz4", "onnx"),
    )
    assert_keeps(json.loads(manifest.dumps()), json.loads(FORMAT_1))


def test_format_2_opens_whole_and_is_written_back_the_same():
    manifest = Manifest.loads(FORMAT_2, max_batch_size=32)
    x, y = (spec("x", "float32", [-1, -1]),), (spec("y", "int64", [-1]),)
    assert manifest.signatures == (
        SignatureSpec({"b": "predict", "a": "classify"}, x, y, 32, 9, padded_outputs={"y": ()}),
        SignatureSpec({"count": "predict"}, (), y, 0, 64, stateful=True),
    )
    assert (manifest.packed, manifest.stateful, manifest.concurrency) == (True, True, 1)
    assert_keeps(json.loads(manifest.dumps()), json.loads(FORMAT_2))


def test_an_unknown_key_is_passed_over():
    assert Manifest.loads(FORMAT_1.replace('"stateful"', '"new":1,"stateful"')) == Manifest.loads(FORMAT_1)


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (FORMAT_1.replace('"format":1', '"format":3'), "upgrade"),
        (FORMAT_1[:-9], "build the repository again"),
        (FORMAT_1.replace("lz4", "rar"), "build the repository again"),
        (FORMAT_1.replace("token_required", "token"), "build the repository again"),
        ("[]", "build the repository again"),
    ],
    ids=["newer", "cut", "bad value", "no word on tokens", "not an object"],
)
def test_a_manifest_that_cannot_be_read_says_what_to_do(text, remedy):
    with pytest.raises(ManifestError, match=remedy):
        Manifest.loads(text)


def test_model_names_are_predictable_safe_and_distinct():
    assert model_name("mnist", 2, "predict_images") == "mnist.2.predict_images"
    names = {model_name(service, 1, signature) for service in ("a.1", "a_1", "é") for signature in ("a/b", "a_b", "..")}
    assert len(names) == 9
    assert all(name.count(".") == 2 and name.isascii() and "/" not in name for name in names)
