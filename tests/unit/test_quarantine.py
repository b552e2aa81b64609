"""Requests that crash a model: two workers, the real pool, and a class in the place of each connection to Triton."""

import asyncio
import contextlib

import numpy as np
import pytest

from gateway.dispatch.triton_pool import TritonPool
from gateway.server.app import App
from tests.support import eas, offline
from tests.support.settings import worker_settings
from tritongate_core.errors import NotSentError, ProcessDiedError

FATAL = np.float32(-666)


class Triton:
    """Its model's process dies of FATAL, and stays dead. Like the real one, it then fails calls as if they did it."""

    def __init__(self):
        self.in_flight, self.avoided, self.dead = 0, {}, False
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self._models = offline.FakePool()

    async def index(self):
        return (await self._models.index())[0][1]

    async def config(self, name):
        return await self._models.config(None, name)

    async def require_same_build(self, _model):
        pass

    async def require_live_processes(self, *_):
        if self.dead:
            raise NotSentError

    async def infer(self, model, request, timeout, trace):
        self.in_flight += 1
        await self.may_answer.wait()
        self.in_flight -= 1
        self.dead = self.dead or FATAL.tobytes() in request
        await asyncio.sleep(0.01)
        if self.dead:
            raise ProcessDiedError
        return await self._models.infer(model, request, timeout, trace, None)


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    async def main(steps):
        tritons = {f"unix:{number}": Triton() for number in range(4)}
        monkeypatch.setattr("gateway.dispatch.triton_pool.Replica", lambda address, *_: tritons[address])
        async with contextlib.AsyncExitStack() as stack:
            workers = []
            for _ in range(2):
                app = App(worker_settings(), TritonPool(list(tritons)), tmp_path)
                stack.push_async_callback(app.close)
                stack.callback(asyncio.create_task(app.run_background_tasks()).cancel)
                await app.wait_for_catalog()
                workers.append(offline.Gateway(app, None))
                await send(workers[-1], 0)  # Nothing is merged until a call has been measured.
            return await steps(workers, list(tritons.values()))

    return lambda steps: asyncio.run(asyncio.wait_for(main(steps), 60))


async def send(worker, value, rows=1):
    return (await worker.send("/api/predict/plain", eas.encode({"x": np.full((rows, 2), value, np.float32)}))).status


@pytest.mark.parametrize("rows", [1, 20_000], ids=["merged", "split"])
def test_only_the_fatal_request_is_refused_by_every_worker_after_two_deaths(scenario, rows):
    async def steps(workers, tritons):
        innocent = [send(workers[value % 2], value) for value in range(40)]
        statuses = await asyncio.gather(*innocent[:20], send(workers[0], FATAL, rows), *innocent[20:])
        again = [await send(worker, FATAL, rows) for worker in workers]
        return statuses, again, sum(triton.dead for triton in tritons)

    assert scenario(steps) == ([200] * 20 + [400] + [200] * 20, [400, 400], 2)


def test_a_request_that_only_finds_dead_processes_is_never_refused(scenario):
    async def steps(workers, tritons):
        for triton in tritons:
            triton.dead = True
        while_dead = [await send(worker, 1) for worker in workers]
        tritons[2].dead = False
        return while_dead, [await send(worker, 1) for worker in workers]

    assert scenario(steps) == ([503, 503], [200, 200])


def test_deaths_that_come_after_the_caller_has_given_up_count_too(scenario):
    async def steps(workers, tritons):
        for deaths, worker in enumerate(workers, 1):
            for triton in tritons:
                triton.may_answer.clear()
            caller = asyncio.create_task(send(worker, FATAL))
            while not any(triton.in_flight for triton in tritons):
                await asyncio.sleep(0.01)
            caller.cancel()
            await asyncio.wait([caller])
            for triton in tritons:
                triton.may_answer.set()
            while sum(triton.dead for triton in tritons) < deaths:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
        return await send(workers[0], FATAL), sum(triton.dead for triton in tritons)

    assert scenario(steps) == (400, 2)
