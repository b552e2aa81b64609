"""A cut-over whose old server is away, slow or huge, and what the old fleet sees of the gateway."""

import asyncio
import concurrent.futures
import dataclasses
import json
import ssl
from collections import Counter

import grpc
import pytest
import trustme

from gateway.cutover import traffic
from gateway.dispatch.budget import Claim
from tests.support import commands, offline
from tests.support.cutover import (
    INSTANCES,
    PLAIN,
    REST,
    ROW,
    compared,
    count,
    failing_with,
    http_reply,
    side,
    status,
    wait_for_note,
)
from tests.support.cutover import scenario as scenario
from tritongate_core import errors
from tritongate_core.contract.rows import Failure
from tritongate_core.manifest import Policy

ZEROS, ONES = (http_reply(b'{"predictions": [[%d, %d]]}' % (n, n)) for n in (0, 1))
METHOD, INSTANCE = "/model/servable:same", b'{"instances": {"value": 1}}'


def change_service(gateway, name, **changes):
    """Replace the fake Triton's model, and wait until the gateway has seen that."""
    (old,) = (key for key, one in gateway.pool.manifests.items() if one.service == name)
    manifest = dataclasses.replace(gateway.pool.manifests.pop(old), **changes)
    manifest = dataclasses.replace(manifest, models=(f"{name}.{manifest.version}.m",))
    gateway.pool.manifests[manifest.models[0]] = manifest
    return gateway.app.wait_for_catalog()


async def move_of(gateway, name):
    return next(one["cutover"] for one in (await status(gateway))["services"] if one["name"] == name)


async def call_without_reading(gateway, path, gate, receive=None):
    messages, pieces = [{"type": "http.request", "body": ROW}], []
    scope = {"path": path, "raw_path": path.encode(), "query_string": b"", "method": "POST"}

    async def stay():
        return messages.pop() if messages else await receive() if receive else {"type": "http.request"}

    async def send(message):
        if message.get("body"):
            await gate.wait()
            pieces.append(len(message["body"]))

    await gateway.app(scope | {"headers": [(b"content-length", b"%d" % len(ROW))]}, stay, send)
    return sum(pieces)


def test_old_replies_that_nobody_reads_stay_within_the_budget_and_arrive_whole(scenario):
    size, limit = 6 << 20, 16 << 20

    async def steps(gateway, old):
        old.reply = lambda _line, _headers, body: http_reply(bytes(size) if body == ROW else b"short")
        gate, held = asyncio.Event(), gateway.app.budget.bytes
        callers = [asyncio.create_task(call_without_reading(gateway, PLAIN, gate)) for _ in range(12)]
        while len(old.requests) < 12 or held.used < limit // 4:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.1)
        assert held.used < limit and (await gateway.send(PLAIN, b"other")).body == b"short"
        gate.set()
        assert (await asyncio.gather(*callers), held.used) == ([size] * 12, 0)

    scenario(steps, {"plain": (0, 0)}, max_flight_bytes=limit)


@pytest.mark.parametrize("new_percent", [0, 100])
def test_a_huge_old_reply_to_a_compared_call_is_not_kept(scenario, monkeypatch, new_percent):
    async def steps(gateway, old):
        old.reply, held, peaks = http_reply(bytes(24 << 20)), gateway.app.budget.bytes, []
        for name in ("reserve", "resize"):
            change = getattr(Claim, name)
            monkeypatch.setattr(Claim, name, lambda *given, change=change: (change(*given), peaks.append(held.used)))
        assert (len((await gateway.send(PLAIN, ROW)).body) == 24 << 20) == (new_percent == 0)
        assert await compared(gateway, 1) == {"inconclusive": 1}
        assert "no room to keep it" in (await move_of(gateway, "plain"))["reasons"][0]["reason"]
        assert 1 << 20 < max(peaks) <= 8 << 20 and held.used == 0

    scenario(steps, {"plain": (new_percent, 100)}, max_flight_bytes=8 << 20)


def test_many_calls_that_hang_in_the_old_server_end_when_their_callers_leave(scenario):
    async def steps(gateway, old):
        old.before_reply, one_at_a_time, gate = lambda reader: reader.read(), asyncio.Lock(), asyncio.Event()
        gate.set()

        async def left():
            async with one_at_a_time:
                await asyncio.sleep(0)
            return {"type": "http.disconnect"}

        await asyncio.gather(*(call_without_reading(gateway, PLAIN, gate, left) for _ in range(90)))
        assert (gateway.app.budget.slots.used, await count(gateway, "cutover_requests_total", result="error")) == (
            0,
            90,
        )

    scenario(steps, {"plain": (0, 0)})


def test_a_slow_reader_does_not_lengthen_the_wait_before_a_fallback(scenario, monkeypatch):
    monkeypatch.setattr(traffic, "_MIN_PATIENCE_SECONDS", 0.01)

    async def steps(gateway, old):
        old.reply, gate = http_reply(bytes(2 << 20)), asyncio.Event()
        gateway.pool.before_answer = failing_with(errors.InternalError("broken"))
        asyncio.get_running_loop().call_later(1, gate.set)
        await call_without_reading(gateway, PLAIN, gate)
        gateway.pool.before_answer = lambda _: asyncio.sleep(1.5)
        assert side(await gateway.send(PLAIN, ROW)) == "old"

    scenario(steps, {"plain": (100, 0)})


def test_the_wait_before_a_fallback_can_be_set(scenario, tmp_path):
    async def steps(gateway, _old):
        gateway.pool.before_answer = lambda _: asyncio.Event().wait()
        assert side(await gateway.send(PLAIN, ROW)) == "old"

    scenario(steps, {"plain": (100, 0)}, split={"fallback_after_ms": 7}, access_log=str(tmp_path / "log"))
    assert json.loads((tmp_path / "log").read_text())["error"].endswith("no answer within 7 ms")


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_servable_s_call_that_has_started_is_repeated_only_if_it_is_idempotent(scenario, idempotent):
    async def steps(gateway, _old):
        await change_service(gateway, "servable", policy=Policy(idempotent=idempotent))
        sides = []
        for fault in (
            failing_with(errors.NotSentError()),
            failing_with(errors.ProcessDiedError()),
            lambda _: asyncio.sleep(0.3),
        ):
            gateway.pool.before_answer = fault
            sides.append(side(await gateway.send(METHOD, INSTANCE)))
        return sides

    sides = scenario(steps, {"servable": (100, 0)}, split={"fallback_after_ms": 50})
    assert sides == (["old"] * 3 if idempotent else ["old", "new", "new"])


def test_an_instance_s_error_is_final(scenario, monkeypatch):
    async def steps(gateway, old):
        await change_service(gateway, "servable", policy=Policy(idempotent=True))
        monkeypatch.setattr("gateway.dispatch.dispatcher.instances.unpack", lambda *_: [Failure(2, "bad instance")])
        answer = await gateway.send(METHOD, INSTANCE)
        assert (side(answer), b"bad instance" in answer.body, old.requests) == ("new", True, [])

    scenario(steps, {"servable": (100, 0)})


def test_compare_percent_runs_a_servable_on_both_sides(scenario):
    async def steps(gateway, old):
        old.reply = http_reply(b'{"instances": [{"same": 1}]}')
        await gateway.send(METHOD, INSTANCE)
        assert (await compared(gateway, 1), len(gateway.pool.calls), len(old.requests)) == ({"equal": 1}, 1, 1)

    scenario(steps, {"servable": (100, 100)})


@pytest.mark.parametrize(("path", "body"), [("/v1/models/counter/versions/1:predict", INSTANCES), (METHOD, INSTANCE)])
def test_a_call_that_must_not_run_twice_is_not_sent_again_when_old_drops_it(scenario, path, body):
    async def steps(gateway, old):
        (signature,) = offline.MANIFESTS[0].signatures
        gateway.pool.manifests["counter.2.m"] = offline.manifest(
            "counter", signature.inputs, signature.outputs, version=2
        )
        await gateway.app.wait_for_catalog()
        old.reply = b""
        await gateway.send(path, body)
        assert len(old.requests) == 1

    scenario(steps, {"counter": (0, 0), "servable": (0, 0)})


@pytest.mark.parametrize(
    ("new_percent", "replies", "split", "taken"),
    [
        (1e-9, [ZEROS], {}, True),
        (0, [ZEROS], {}, False),
        (1e-9, [], {}, False),
        (1e-9, [ZEROS, ONES], {}, False),
        (1e-9, [ZEROS], {"take_over": False}, False),
    ],
)
def test_we_take_an_unreachable_old_server_s_share_only_of_a_service_that_has_agreed(
    scenario, new_percent, replies, split, taken
):
    async def steps(gateway, old):
        for number, old.reply in enumerate(replies, 1):
            await gateway.send(REST, INSTANCES)
            await compared(gateway, number)
        old.listening.close()
        answers = [await gateway.send(REST, INSTANCES) for _ in range(3)]
        assert {(answer.status, side(answer)) for answer in answers} == {(200, "new") if taken else (503, "old")}
        assert await count(gateway, "takeovers_total") == (await move_of(gateway, "plain"))["takeovers"] == 3 * taken

    scenario(steps, {"plain": (new_percent, 100)}, split=split)


def test_taking_over_opens_nothing_that_the_old_server_guarded(scenario):
    async def steps(gateway, old):
        old.reply = ZEROS
        await gateway.send(REST, INSTANCES, {b"authorization": b"theirs"})
        await compared(gateway, 1)
        old.listening.close()
        assert (await gateway.send(REST, INSTANCES)).status == 503

    scenario(steps, {"plain": (1e-9, 100)}, server={})


def test_if_the_old_server_is_unreachable_a_bad_request_keeps_its_400_and_a_late_answer_is_awaited(scenario):
    async def steps(gateway, _old):
        assert (await gateway.send(REST, b"{}")).status == 400
        gateway.pool.before_answer = lambda _: asyncio.sleep(0.1)
        assert (await gateway.send(REST, INSTANCES)).status == 200

    scenario(steps, {"plain": (100, 0)}, f"http://127.0.0.1:{commands.free_port()}", split={"fallback_after_ms": 1})


@pytest.mark.parametrize("change", [{"version": 2}, {"build": "another"}])
def test_comparisons_belong_to_the_build_that_earned_them(scenario, change):
    async def steps(gateway, old):
        for number, old.reply in enumerate([ZEROS, ONES], 1):
            await gateway.send(REST, INSTANCES)
            await compared(gateway, number)
        await change_service(gateway, "plain", **change)
        move = await move_of(gateway, "plain")
        assert (set(move["compared"].values()), move["largest_difference"], move["reasons"]) == ({0}, None, [])
        await gateway.send(REST, INSTANCES)
        assert await compared(gateway, 1) == {"different": 1}

    scenario(steps, {"plain": (0, 100)})


def test_status_and_the_log_give_the_reason_for_a_result(scenario, caplog):
    async def steps(gateway, old):
        old.reply = ZEROS
        for number in (1, 2):
            await gateway.send("/v1/models/plain/versions/7:predict", INSTANCES)
            await compared(gateway, number)
        return (await move_of(gateway, "plain"))["reasons"]

    (found,) = scenario(steps, {"plain": (0, 100)})
    assert (found["result"], found["count"]) == ("different", 2)
    assert "has no version 7; it serves 1" in found["reason"] and caplog.text.count(found["reason"]) == 1


def test_old_replicas_behind_a_balancer_of_connections_share_the_grpc_calls(scenario):
    peers = Counter()
    handlers = {"Call": grpc.unary_unary_rpc_method_handler(lambda _, context: peers.update([context.peer()]) or b"")}
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("a.B", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()

    async def steps(gateway, _old):
        for number in range(36):
            gateway.client = "127.0.0.1", 1000 + number % 12
            await gateway.grpc("/a.B/Call", b"", {b"te": b"trailers"})

    try:
        scenario(steps, url=f"http://127.0.0.1:{port}")
    finally:
        server.stop(0)
    assert list(peers.values()) == [3] * 12


def test_status_makes_plain_what_becomes_of_direct_connections(scenario):
    async def steps(gateway, _old):
        await gateway.send("/api/v1/servicediscovery/upstreams/plain", method="GET")
        await wait_for_note(gateway, "allows 1,000 calls a second")

    scenario(steps)


@pytest.mark.parametrize(
    ("server", "settings", "statuses"),
    [
        ({}, {}, [401, 401, 200]),
        ({"is_open": True}, {}, [200, 200, 200]),
        ({}, {"tokens": ["secret"]}, [200, 200, 200]),
        ({}, {"tokens": ["other"]}, [401, 401, 200]),
        ({}, {"clients_verified": True}, [200, 200, 200]),
    ],
)
def test_our_client_certificate_is_shown_only_for_callers_whom_we_have_checked(scenario, server, settings, statuses):
    authority = trustme.CA()
    ours, context = authority.issue_cert("gateway"), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode, port = ssl.CERT_REQUIRED, commands.free_port()
    pems = authority.cert_pem, ours.cert_chain_pems[0], ours.private_key_pem
    identity = {name: pem.bytes().decode() for name, pem in zip(("ca", "certificate", "key"), pems, strict=True)}

    async def steps(gateway, old):
        async with await asyncio.start_server(old.serve, "127.0.0.1", port, ssl=context):
            paths = (PLAIN, "/other/guarded", "/api/predict/guarded")
            return [(await gateway.send(path, ROW, {b"authorization": b"secret"})).status for path in paths]

    assert (
        scenario(steps, {"plain": (0, 0)}, f"https://127.0.0.1:{port}", server=identity | server, **settings)
        == statuses
    )
