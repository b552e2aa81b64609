"""Whole gateways in front of several replicas, each a small gRPC server that answers as Triton does."""

import asyncio
import contextlib
import dataclasses
import random
from collections import Counter
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.dispatch.triton_pool import TritonPool
from gateway.server.app import App
from tests.support import eas, offline
from tests.support.models import spec
from tests.support.settings import worker_settings
from tritongate_core.manifest import Policy

X, Y = [spec("x", "float32", [-1, 2])], [spec("y", "float32", [-1, 2])]
(SERVABLE,) = [one for one in offline.MANIFESTS if one.methods]


def version(number, **more):
    return offline.manifest("m", X, Y, version=number, **more)


class Triton(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self, *manifests):
        self.models, self.calls = offline.FakePool(), Counter()
        self.models.manifests = {one.models[0]: one for one in manifests}
        self.on_disk = list(self.models.manifests)
        self.max_rows, self.failure, self.padding = 4096, None, b""

    async def start(self, stack):
        self.server = grpc.aio.server()
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        await self.server.start()
        stack.push_async_callback(self.server.stop, 0)

    async def ServerLive(self, request, context):
        return service_pb2.ServerLiveResponse()

    async def RepositoryIndex(self, request, context):
        loaded = {"version": "1", "state": "READY"}
        entries = [{"name": name, **(loaded if name in self.models.manifests else {})} for name in self.on_disk]
        return service_pb2.RepositoryIndexResponse(models=entries)

    async def ModelStatistics(self, request, context):
        names = [request.name] if request.name else self.models.manifests
        stats = [{"name": name, "version": "1", "inference_count": self.calls[name]} for name in names]
        return service_pb2.ModelStatisticsResponse(model_stats=stats)

    async def ModelConfig(self, request, context):
        config = await self.models.config(None, request.name)
        config.max_batch_size = self.max_rows
        return service_pb2.ModelConfigResponse(config=config)

    async def ModelInfer(self, request, context):
        name = request.model_name
        if name not in self.models.manifests:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"Request for unknown model: '{name}' is not found")
        if request.inputs[0].shape[0] > self.max_rows:
            text = f"[request id: <id_unknown>] inference request batch-size must be <= {self.max_rows} for '{name}'"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, text)
        self.calls[name] += 1
        if self.failure:
            await context.abort(grpc.StatusCode.UNAVAILABLE, self.failure)
        model = SimpleNamespace(name=name, manifest=self.models.manifests[name], max_batch_size=self.max_rows)
        reply = await self.models.infer(model, request.SerializeToString(), 0, (), None)
        return service_pb2.ModelInferResponse.FromString(reply + self.padding)


@pytest.fixture
def scenario(tmp_path):
    """The steps are given a function that starts a gateway worker in front of some replicas."""

    async def main(steps):
        async with contextlib.AsyncExitStack() as stack:

            async def start(*tritons):
                for triton in tritons:
                    if not hasattr(triton, "address"):
                        await triton.start(stack)
                pool = TritonPool([triton.address for triton in tritons], None, 1 << 20)
                app = App(worker_settings(), pool, tmp_path)
                stack.push_async_callback(pool.close)
                stack.push_async_callback(app.close)
                stack.callback(asyncio.create_task(app.run_background_tasks()).cancel)
                worker = offline.Gateway(app, pool)
                while len(pool._ready) < len(tritons):
                    await app.wait_for_catalog()
                await app.wait_for_catalog()
                return worker

            return await steps(start)

    return lambda steps: asyncio.run(asyncio.wait_for(main(steps), 120))


async def send(worker, times=1, rows=1):
    """The statuses."""
    body = eas.encode({"x": np.ones((rows, 2), np.float32)})
    return {(await worker.send("/api/predict/m", body)).status for _ in range(times)}


def test_every_gateway_sends_a_stateful_graphs_calls_to_the_replica_that_has_its_state(scenario):
    async def steps(start):
        tritons = [Triton(version(1, stateful=True)) for _ in range(3)]
        assert await send(await start(*tritons), 2) | await send(await start(*reversed(tritons)), 2) == {200}
        assert sorted(triton.calls.total() for triton in tritons) == [0, 0, 4]
        tritons.sort(key=lambda triton: triton.address)
        tritons[0].calls.clear()
        await send(await start(tritons[2]))
        scaled_up = await start(*tritons)
        assert await send(scaled_up, 3) == {200}
        assert [triton.calls.total() for triton in tritons] == [0, 0, 4]
        await tritons[2].server.stop(0)
        await scaled_up.app.wait_for_catalog()
        while await send(scaled_up) != {200}:
            pass
        assert [triton.calls.total() for triton in tritons] == [1, 0, 4]

    scenario(steps)


@pytest.mark.parametrize("held", [[[1], [1], [2]], [[1], [2], [2]], [[1, 2], [1, 2], [2, 3]]], ids=str)
def test_a_rolling_update_keeps_the_load_spread_and_each_replica_on_its_newest(scenario, held, monkeypatch):
    async def steps(start):
        tritons = [Triton(*map(version, numbers)) for numbers in held]
        assert await send(await start(*tritons), 90) == {200}
        assert all(20 <= triton.calls.total() <= 42 for triton in tritons)
        assert all(triton.calls[f"m.{numbers[-1]}.m"] for triton, numbers in zip(tritons, held, strict=True))

    monkeypatch.setattr("gateway.dispatch.catalog.random", random.Random(0))
    scenario(steps)


def test_a_loaded_version_serves_on_after_a_build_has_replaced_its_folder(scenario):
    async def steps(start):
        earlier = await start(triton := Triton(version(1)))
        triton.on_disk = ["m.2.m"]
        await earlier.app.wait_for_catalog()
        assert await send(earlier) | await send(await start(triton)) == {200}

    scenario(steps)


def test_no_request_is_refused_because_the_batch_size_has_just_been_lowered(scenario):
    async def steps(start):
        worker = await start(triton := Triton(version(1, packed=False)))
        triton.max_rows = 8
        assert await asyncio.gather(*(send(worker, rows=20) for _ in range(5))) == [{200}] * 5

    scenario(steps)


def test_a_reply_past_the_limit_is_refused_by_the_transport(scenario):
    async def steps(start):
        worker = await start(triton := Triton(version(1)))
        triton.padding = service_pb2.ModelInferResponse(id="x" * (17 << 20)).SerializeToString()
        assert await send(worker) == {413}

    scenario(steps)


@pytest.mark.parametrize(
    ("failure", "idempotent", "calls"),
    [
        ("Socket closed", False, 1),
        ("Socket closed", True, 2),
        ("GRPC server is shutting down and has stopped accepting new requests.", False, 6),
    ],
)
def test_a_servables_call_that_may_have_started_is_repeated_only_if_idempotent(scenario, failure, idempotent, calls):
    async def steps(start):
        tritons = [Triton(dataclasses.replace(SERVABLE, policy=Policy(idempotent=idempotent))) for _ in range(2)]
        worker = await start(*tritons)
        for triton in tritons:
            triton.failure = failure
        answer = await worker.send("/model/servable:same", b'{"instances": [{"value": 1}]}')
        started = sum(triton.calls.total() for triton in tritons)
        assert (started >= calls if idempotent else started == calls, b"idempotent" in answer.body) == (
            True,
            calls == 1,
        )

    scenario(steps)
