"""A gateway in a cut-over, with a function in Triton's place and a small HTTP server as the old side."""

import asyncio
import contextlib
import dataclasses
import json

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.cutover.plan import CutoverPlan, OldServer, Split
from tests.support import eas, metrics, offline
from tritongate_core.manifest import Policy

ROW = eas.encode({"x": np.array([[1, 2]], np.float32)})
PLAIN, REST = "/api/predict/plain", "/v1/models/plain:predict"
INSTANCES = b'{"instances": [[1, 2]]}'


def http_reply(body=b"from old", status=200, headers=b""):
    return b"HTTP/1.1 %d X\r\n%bcontent-length: %d\r\nconnection: close\r\n\r\n%b" % (status, headers, len(body), body)


class Old:
    """Keeps each request's first line, headers and body. `reply` is bytes, or a function of those three."""

    def __init__(self):
        self.requests, self.reply, self.closed = [], http_reply(), 0
        self.before_reply = lambda _reader: asyncio.sleep(0)

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(one.split(": ", 1) for one in lines)
            request = line, headers, await reader.readexactly(int(headers.get("content-length", 0)))
            self.requests.append(request)
            await self.before_reply(reader)
            writer.write(self.reply(*request) if callable(self.reply) else self.reply)
            self.closed += 1


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    (signature,) = offline.MANIFESTS[0].signatures
    tensors = signature.inputs, signature.outputs
    more = [
        offline.manifest("counter", *tensors, stateful=True),
        offline.manifest("limited", *tensors, policy=Policy(rate_limit=1)),
        offline.manifest("presumed", *tensors, policy=Policy(token_presumed=True)),
    ]
    monkeypatch.setattr(offline, "MANIFESTS", [*offline.MANIFESTS, *more])

    def run(steps, services=None, url=None, everything_else=True, server=None, split=None, **settings):
        """`services` gives each listed one's new_percent and compare_percent. The old server is declared open unless
        `server` has other fields for it."""

        async def main():
            old = Old()
            async with await asyncio.start_server(old.serve, "127.0.0.1", 0) as old.listening:
                old.url = f"http://127.0.0.1:{old.listening.sockets[0].getsockname()[1]}"
                fields = {"is_open": True} if server is None else server
                named = OldServer(url or old.url, url or old.url, **fields)
                splits = {
                    name: dataclasses.replace(Split(named, *shares, 1e-4, 1e-5), **split or {})
                    for name, shares in (services or {}).items()
                }
                old.plan = CutoverPlan(named if everything_else else None, splits)
                async with offline.gateway(tmp_path, cutover=old.plan, **settings) as gateway, asyncio.timeout(30):
                    return await steps(gateway, old)

        return asyncio.run(main())

    return run


async def count(gateway, name, **labels):
    text = (await gateway.send("/metrics", method="GET")).body.decode()
    found = [one for family in text_string_to_metric_families(text) for one in family.samples]
    return metrics.total(found, f"tritongate_{name}", **labels)


async def compared(gateway, total):
    while await count(gateway, "compared_total") < total:
        await asyncio.sleep(0.01)
    results = {
        one: await count(gateway, "compared_total", result=one) for one in ("equal", "different", "inconclusive")
    }
    return {result: number for result, number in results.items() if number}


async def status(gateway):
    return json.loads((await gateway.send("/statusz", method="GET")).body)


async def wait_for_note(gateway, text):
    while not any(text in note for note in (await status(gateway))["cutover_notes"]):
        await asyncio.sleep(0.05)


def failing_with(error):
    async def fail(_model):
        raise error

    return fail


def side(answer):
    return answer.headers[b"tritongate-side"].decode()
