"""The gateway's app with no listener, and a function in Triton's place: for checks of the app's own logic."""

import asyncio
import contextlib
import json
from dataclasses import dataclass
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
from tritonclient.grpc import model_config_pb2, service_pb2

from gateway.server.app import App
from tests.support.models import spec
from tests.support.settings import worker_settings
from tritongate_core.contract import packed
from tritongate_core.contract import parameters as keys
from tritongate_core.manifest import DECOMPRESSORS, Manifest, Method, Policy, SignatureSpec
from tritongate_core.strings import pack_strings, unpack_strings
from tritongate_core.tensor import DTYPES, from_array

LIMIT = 1 << 16


def manifest(service, inputs, outputs, *, version=1, stateful=False, policy=None, packed=True, **more):
    """Like `serve`, it packs every model but a servable, unless told otherwise."""
    policy, default = policy or Policy(), None if "methods" in more else "serving_default"
    names, rows = {default: ""} if default else {}, 4096 if inputs[0].shape else 0
    signature = SignatureSpec(names, tuple(inputs), tuple(outputs), rows, policy.max_queue, stateful=stateful)
    models, packed = (f"{service}.{version}.m",), packed and bool(default)
    return Manifest(service, version, (signature,), default, models, policy=policy, packed=packed, **more)


_X, _Y = [spec("x", "float32", [-1, 2])], [spec("y", "float32", [-1, 2])]
MANIFESTS = [
    manifest("plain", _X, _Y, labels=("stable",)),
    manifest("guarded", _X, _Y),
    manifest("onnx", _X, _Y, policy=Policy(eas_body="onnx")),
    manifest("torch", _X, _Y, policy=Policy(eas_body="torch", compressor="lz4")),
    *(manifest(name, _X, _Y, policy=Policy(group="group")) for name in ("member", "team/member")),
    manifest("any", [spec(name, name, None, optional=True) for name in DTYPES], _Y, packed=False),
    manifest("head", [spec("inputs", "string", [-1])], [spec("scores", "float32", [-1, 2])]),
    manifest("value", [spec("inputs", "string", [-1])], [spec("outputs", "float32", [-1])], packed=False),
    *(manifest(codec, _X, _Y, policy=Policy(decompressor=codec)) for codec in DECOMPRESSORS),
    manifest(
        "servable",
        [spec("instances", "string", [-1, -1])],
        [spec("results", "string", [-1, 2])],
        methods={"same": Method(("value",), ("same",))},
    ),
]


class FakePool:
    """A servable echoes its input. Any other model answers with zeros."""

    live_replicas = 1
    max_reply_bytes = 1 << 30

    def __init__(self):
        self.manifests = {one.models[0]: one for one in MANIFESTS}
        self.calls = []
        self.before_answer = lambda _model: asyncio.sleep(0)

    async def index(self):
        return [(None, [SimpleNamespace(name=n, version="1", state="READY", reason="") for n in self.manifests])]

    async def config(self, _replica, name):
        found = self.manifests[name]
        config = model_config_pb2.ModelConfig(name=name, backend="tensorflow", runtime="model.py")
        config.parameters[keys.MANIFEST].string_value = found.dumps()
        if found.signatures[0].inputs[0].shape:
            config.max_batch_size = 4096
            config.dynamic_batching.SetInParent()
        return config

    async def infer(self, model, body, _seconds, trace, _pin):
        self.calls.append((model.name, trace))
        await self.before_answer(model)
        request = service_pb2.ModelInferRequest.FromString(body)
        (output,) = model.manifest.signatures[0].outputs
        if model.manifest.packed:
            call = packed.decode_call(request.raw_input_contents[0])
            zeros = from_array(np.zeros((call.rows or 1, *output.shape[1:])), output.dtype)
            data = b"".join(packed.encode_reply(packed.PackedReply({output.name: zeros}, 1e-4, 2, 1000)))
            return service_pb2.ModelInferResponse(raw_output_contents=[data]).SerializeToString()
        shape = (request.inputs[0].shape[0] if model.max_batch_size else 1, *output.shape[1:])
        if model.manifest.methods:
            items = unpack_strings(request.raw_input_contents[0])
            items[::2] = [json.dumps({"outputs": json.loads(head)["inputs"]}).encode() for head in items[::2]]
            data = pack_strings(items)
        else:
            data = np.zeros(shape, np.float32).tobytes()
        if b'"b64"' in request.parameters["tritongate_shapes"].string_param.encode():
            data = np.array([len(shape), *shape], "<i8").tobytes() + data
        described = {"name": output.name, "datatype": output.dtype.triton, "shape": shape}
        return service_pb2.ModelInferResponse(outputs=[described], raw_output_contents=[data]).SerializeToString()


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes


class Gateway:
    def __init__(self, app, pool):
        self.app, self.pool, self.client = app, pool, ("127.0.0.1", 2)

    async def send(self, path, body=b"", headers=None, method="POST", query=b""):
        """`body` may be a list of chunks. Trailers come back among the headers."""
        chunks = list(body) if isinstance(body, list) else [body]
        raw = path if isinstance(path, bytes) else path.encode()
        scope = {"path": unquote(raw), "raw_path": raw, "query_string": query, "method": method}
        scope |= {"headers": list((headers or {}).items()), "server": ("127.0.0.1", 1), "client": self.client}
        answer = Answer(0, {}, b"")

        async def receive():
            return {"type": "http.request", "body": chunks.pop(0) if chunks else b"", "more_body": bool(chunks)}

        async def send(message):
            answer.status = message.get("status", answer.status)
            answer.headers |= dict(message.get("headers", ()))
            answer.body += message.get("body", b"")

        await self.app(scope, receive, send)
        return answer

    async def grpc(self, path, message, headers=None):
        framed = len(message).to_bytes(5) + message
        return await self.send(path, framed, {b"content-type": b"application/grpc", **(headers or {})})


@contextlib.asynccontextmanager
async def gateway(folder, **changes):
    settings = worker_settings(**{"max_body_bytes": LIMIT, "service_tokens": {"guarded": ["secret"]}, **changes})
    settings.save(folder)
    pool = FakePool()
    pool.max_reply_bytes = settings.max_body_bytes
    app = App(settings, pool, folder)
    background = asyncio.create_task(app.run_background_tasks())
    await app.wait_for_catalog()
    try:
        yield Gateway(app, pool)
    finally:
        background.cancel()
        await app.close()
