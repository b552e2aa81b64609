"""Fuzz targets for what is read from files, from Triton and by the client. The first byte picks a kind."""

import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
from google.protobuf.message import DecodeError

from model_repository_tools.sources import archives
from model_repository_tools.sources.arguments import read_arguments
from tests.support import offline
from tests.support.models import spec
from tests.support.settings import worker_settings
from tritongate.client.urls import parse_url
from tritongate.supervisor.gateway.tokens import TokenSources
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import CallError, UserError
from tritongate_core.manifest import Manifest, ManifestError, Policy
from tritongate_core.request_files import read_samples, recording, tf_records
from tritongate_core.request_files.writing import encode_file
from tritongate_core.tensor import DTYPES, STRING, from_array
from tritongate_core.wire.eas import EasRequest, onnx_body, tf_body, torch_body
from tritongate_core.wire.mindspore import grpc_codec as mindspore
from tritongate_core.wire.mindspore.instances import Value
from tritongate_core.wire.tf_serving import grpc_codec as tf_serving

NAMES = ["request-files", "settings-files", "archives", "messages"]

_TENSORS = {"x": from_array(np.ones((1, 2)), DTYPES["int32"]), "t": from_array(np.array([b"a"], object), STRING)}
_SPECS = [spec("x", "int32", [-1, 2]), spec("t", "string", [-1])]
_INSTANCE = {"v": Value("float32", (1,), bytes(4)), "s": Value("str", (), b"a")}
_RECORD = recording.RecordedRequest("s", 1, "serving_default", _TENSORS)
_YAML = b"""format: 1
services:
  - {name: a, source: m.onnx, token: [x, y], versions: [1, latest], labels: {stable: 1}, batch_delay_ms: "1.5"}
  - source: s3://b/k
    per_signature: {p: {batching: off, instances: 2}}
"""
_EAS_JSON = {"name": "a", "model_path": "oss://b/k", "metadata": {"rpc.batching": True, "rpc": {"keepalive": "5"}}}
_MODELS_CONFIG = b"""model_config_list { config { name: "a" base_path: "m" version_labels { key: "s" value: 1 }
    model_version_policy { specific { versions: 1 } } } }"""


def _target(kinds, refusals):
    """`kinds` pairs a function of bytes with its seed."""

    def run(data):
        try:
            kinds[data[0] % len(kinds) if data else 0][0](data[1:])
        except refusals:
            return False
        return True

    return run, [bytes([index]) + seed for index, (_, seed) in enumerate(kinds)]


def _read_request(path):
    for sample in read_samples(path):
        try:
            sample.arrays(_SPECS)
        except ValueError:
            sample.instances()


def _read_settings(path):
    for fault in read_arguments([str(path)])[1]:
        raise fault


def _archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(zipfile.ZipInfo("a/1/model.onnx"), b"model")
    else:
        with tarfile.open(fileobj=file, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("a/1/model.onnx"))
    return file.getvalue()[:1536]


def targets(folder):
    """By name: a function of bytes that returns whether they were accepted, and its seeds."""

    def through(name, read, wrap=bytes):
        def run(data):
            (folder / name).write_bytes(wrap(data))
            read(folder / name)

        return run

    def unpack(path):
        shutil.rmtree(folder / "unpacked", ignore_errors=True)
        if not archives.is_archive(path):
            raise UserError
        archives.unpack(path, folder / "unpacked", 1 << 20)

    def written(name):
        return encode_file(folder / name, [_RECORD], "tensorflow")

    rows = json.dumps({"instances": [{"v": {"b64": "AAA=", "type": "fp16"}, "s": ["a"], "n": [[1.5]]}]}).encode()
    ranked = json.dumps({"signature_name": "p", "context": {"a": 1}, "examples": [{"b": [1.5]}, {"c": "d"}]}).encode()
    requests = [(through(name, _read_request), written(name)) for name in ("r.json", "r.jsonl", "r.bin", "r.tfrecord")]
    requests += [(through("r.json", _read_request), rows), (through("r.jsonl", _read_request), rows + b"\n" + rows)]
    requests += [(through("r.json", read_samples), ranked)]
    torch = torch_body.encode_request(EasRequest("", {"#0": _TENSORS["x"], "y": _TENSORS["x"]}, ("#1",)))
    requests += [(through("r.bin", lambda path: read_samples(path, Policy(eas_body="torch"))), torch)]
    # With its checksums mended, so that the damage reaches what they frame.
    requests += [(through("r.tfrecord", _read_request, tf_records.frame), written("r.tfrecord")[12:-4])]
    settings = [
        (through("s.yaml", _read_settings), _YAML),
        (through("s.json", _read_settings), json.dumps(_EAS_JSON).encode()),
        (through("s.config", _read_settings), _MODELS_CONFIG),
        (
            through("tokens", lambda path: TokenSources([], [], [path]).apply(worker_settings())),
            b'# c\nall\na: "own"\n',
        ),
    ]
    messages = [
        (lambda data: Manifest.loads(data.decode("latin-1")), offline.MANIFESTS[-1].dumps().encode()),
        (tf_body.decode_response, tf_body.encode_response(_TENSORS)),
        (onnx_body.decode_response, onnx_body.encode_response({"x": _TENSORS["x"]})),
        (torch_body.decode_response, torch_body.encode_response(_TENSORS, EasRequest("", {}, (), named_reply=True))),
        (tf_serving.decode_response, tf_serving.encode_response(tf_serving.ModelSpec("s"), _TENSORS)),
        (
            mindspore.decode_reply,
            mindspore.encode_reply(mindspore.ServableSpec("s", "m"), [_INSTANCE, Failure(3, "no")]),
        ),
    ]
    urls = (b"http://a:1/api/predict/s", b"grpc://[::1]:1/s/versions/2", b"mindspore://a:1/s:m")
    messages += [(lambda data: _parse_url(data.decode("latin-1")), url) for url in urls]
    return {
        "request-files": _target(requests, (UserError, ValueError)),
        "settings-files": _target(settings, UserError),
        "archives": _target([(through("archive", unpack), _archive(kind)) for kind in ("zip", "tar")], UserError),
        "messages": _target(messages, (ManifestError, CallError, DecodeError)),
    }


def _parse_url(url):
    try:
        parse_url(url)
    except ValueError:
        raise CallError from None
