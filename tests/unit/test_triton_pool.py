"""The pool over several replicas, each a small gRPC server that only says who it is."""

import asyncio
import contextlib

import grpc
import pytest
import trustme
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gateway.dispatch.triton_pool import TritonPool
from tests.support.models import model
from tritongate_core.errors import NotReadyError, NotSentError

MODEL = model([], [])


class Replica(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self):
        self.has_model, self.metadata = True, {}

    async def start(self, stack, credentials=None):
        self.server = grpc.aio.server()
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(self, self.server)
        any_port = "127.0.0.1:0"
        port = (
            self.server.add_secure_port(any_port, credentials)
            if credentials
            else self.server.add_insecure_port(any_port)
        )
        self.address = f"127.0.0.1:{port}"
        await self.server.start()
        stack.push_async_callback(self.server.stop, 0)
        return self

    async def ServerLive(self, request, context):
        return service_pb2.ServerLiveResponse()

    async def RepositoryIndex(self, request, context):
        return service_pb2.RepositoryIndexResponse()

    async def ModelInfer(self, request, context):
        self.metadata = dict(context.invocation_metadata())
        if not self.has_model:
            await context.abort(grpc.StatusCode.NOT_FOUND, "Request for unknown model: 's' is not found")
        return service_pb2.ModelInferResponse(id=self.address)


async def connected(stack, names, credentials=None):
    pool = TritonPool(names, credentials)
    stack.push_async_callback(pool.close)
    await pool.index()
    return pool


async def answerers(pool, trace=()):
    replies = await asyncio.gather(*(pool.infer(MODEL, b"", 30, trace) for _ in range(40)))
    return {service_pb2.ModelInferResponse.FromString(reply).id for reply in replies}


async def until_refused(replica):
    """A call that meets a closing connection may have arrived, so the pool leaves its repeat to the dispatcher."""
    while True:
        with pytest.raises(NotReadyError) as caught:
            await replica.infer(MODEL, b"", 30, ())
        if isinstance(caught.value, NotSentError):
            return


def run(steps):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            await steps(stack)

    asyncio.run(main())


def test_calls_spread_and_go_round_a_replica_that_lacks_the_model_or_is_gone():
    async def steps(stack):
        first, second, third = [await Replica().start(stack) for _ in range(3)]
        pool = await connected(stack, [first.address, second.address, third.address])
        while len(await answerers(pool)) < 3:
            pass
        first.has_model = False
        await second.server.stop(0)
        await until_refused(pool._replicas[second.address])
        assert await answerers(pool, (("traceparent", "t"),)) == {third.address}
        assert (third.metadata["traceparent"], len(await pool.index()), pool.live_replicas) == ("t", 2, 2)
        third.has_model = False
        with pytest.raises(NotReadyError):
            await pool.infer(MODEL, b"", 30, ())

    run(steps)


def test_a_name_is_looked_up_again_and_keeps_its_addresses_if_that_fails(monkeypatch):
    found = []

    async def resolve(_name):
        if not found:
            raise OSError
        return list(found)

    monkeypatch.setattr("gateway.dispatch.triton_pool.resolve", resolve)
    monkeypatch.setattr("gateway.dispatch.triton_pool._RESOLVE_SECONDS", 0)

    async def steps(stack):
        with pytest.raises(NotReadyError, match="tritons:1 has no address"):
            await connected(stack, ["tritons:1"])
        old, new = [await Replica().start(stack) for _ in range(2)]
        found[:] = [old.address]
        pool = await connected(stack, ["tritons:1"])
        for addresses in ([new.address], []):
            found[:] = addresses
            await pool.index()
            assert await answerers(pool) == {new.address}

    run(steps)


def test_tls_holds_the_certificate_to_the_name_that_was_given():
    authority = trustme.CA()
    certificate = authority.issue_cert("localhost")
    pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
    trust = grpc.ssl_channel_credentials(authority.cert_pem.bytes())

    async def steps(stack):
        replica = await Replica().start(stack, grpc.ssl_server_credentials([pair]))
        named = replica.address.replace("127.0.0.1", "localhost")
        assert await answerers(await connected(stack, [named], trust)) == {replica.address}
        with pytest.raises(NotReadyError):
            await connected(stack, [replica.address], trust)

    run(steps)
