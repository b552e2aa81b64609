"""The gateway during a cut-over, with a function in Triton's place and a small HTTP server as the old side."""

import asyncio
import json

import numpy as np
import pytest

from gateway.cutover import traffic
from tests.support import commands, eas, offline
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
    wait_for_note,
)
from tests.support.cutover import scenario as scenario
from tritongate_core import errors
from tritongate_core.request_files import recording


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "//api/predict/unlisted/a%2Fb"),
        ("POST", "/api/predict/member"),
        ("PUT", PLAIN),
        ("GET", f"{PLAIN}/health"),
        ("POST", "/v1/models/plain:explain"),
        ("DELETE", "/anything/else"),
    ],
)
def test_what_is_not_listed_or_not_known_goes_to_old_and_comes_back_unchanged(scenario, method, path, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{commands.free_port()}")
    sent = {
        "authorization": "EAS c2ln",
        "date": "Tue, 01 Jan 2030 00:00:00 GMT",
        "accept": "a/b",
        "content-length": "4",
    }

    async def steps(gateway, old):
        old.reply = http_reply(b"\x1f\x8b?", 302, b"location: /elsewhere\r\ncontent-encoding: gzip\r\n")
        headers = {name.encode(): value.encode() for name, value in {**sent, "host": "gateway"}.items()}
        answer = await gateway.send(path, [b"bo", b"dy"], headers, method, b"q=a%20b")
        ((line, received, body),) = old.requests
        assert (line, body) == (f"{method} {path}?q=a%20b HTTP/1.1", b"body")
        assert received == {**sent, "host": old.url[7:], "tritongate-via": received["tritongate-via"]}
        assert (answer.status, answer.body, gateway.pool.calls) == (302, b"\x1f\x8b?", [])
        assert answer.headers.pop(b"tritongate-side") == b"old"
        assert answer.headers == {b"location": b"/elsewhere", b"content-encoding": b"gzip", b"content-length": b"3"}

    scenario(steps, {"plain": (100, 100)})


def test_a_body_that_only_passes_through_has_no_size_limit(scenario):
    async def steps(gateway, old):
        chunks, length = [bytes([n]) * offline.LIMIT for n in range(40)], b"%d" % (40 * offline.LIMIT)
        old.reply = http_reply(b"".join(chunks))
        answer = await gateway.send("/api/predict/video", chunks, {b"content-length": length})
        assert answer.body == old.requests[0][2] == b"".join(chunks)

    scenario(steps)


def test_status_routes_and_discovery_stay_ours_even_for_a_service_that_we_lack(scenario):
    async def steps(gateway, old):
        for path in ("/healthz", "/readyz", "/metrics", "/statusz"):
            assert (await gateway.send(path, method="GET")).status == 200
        assert (await gateway.grpc("/grpc.health.v1.Health/Check", b"")).headers[b"grpc-status"] == b"0"
        found = await gateway.send("/api/v1/servicediscovery/upstreams/other", b"", {b"host": b"10.1.1.1:81"}, "GET")
        assert json.loads(found.body)["endpoints"]["items"] == [{"ip": "10.1.1.1", "port": 81, "weight": 100}]
        assert old.requests == []

    scenario(steps)


def test_with_no_old_server_at_the_top_we_answer_what_is_not_listed(scenario):
    async def steps(gateway, _old):
        assert eas.decode((await gateway.send("/api/predict/member", ROW)).body)["y"].tolist() == [[0, 0]]
        assert (await gateway.send("/api/predict/stranger", ROW)).status == 404
        assert (await gateway.send(PLAIN, ROW)).body == b"from old"

    scenario(steps, {"plain": (0, 0)}, everything_else=False)


def test_an_empty_plan_ends_the_cut_over(scenario):
    async def steps(gateway, _old):
        assert (await gateway.send(PLAIN, ROW)).status == 200
        assert (await gateway.send("/api/v1/servicediscovery/upstreams/other", method="GET")).status == 404

    scenario(steps, everything_else=False)


def test_calls_are_shared_as_the_dial_says(scenario):
    async def steps(gateway, old):
        for _ in range(400):
            assert (await gateway.send(PLAIN, ROW)).status == 200
        assert 50 < len(gateway.pool.calls) == 400 - len(old.requests) < 150
        assert await count(gateway, "cutover_requests_total", side="old") == len(old.requests)
        assert await count(gateway, "requests_total") == len(gateway.pool.calls)

    scenario(steps, {"plain": (25, 0)})


@pytest.mark.parametrize(
    ("name", "error", "body", "status"),
    [
        ("plain", errors.NotReadyError(), ROW, 503),
        ("plain", errors.InternalError("broken"), ROW, 500),
        ("plain", None, b"a body of another kind", 400),
        ("absent", None, ROW, 404),
    ],
)
def test_old_answers_when_our_side_fails(scenario, tmp_path, name, error, body, status):
    async def steps(gateway, old):
        gateway.pool.before_answer = failing_with(error)
        answer = await gateway.send(f"/api/predict/{name}", body)
        assert (answer.status, answer.body, old.requests[0][2]) == (200, b"from old", body)
        assert await count(gateway, "fallbacks_total", service=name, status=str(status)) == 1

    scenario(steps, {name: (100, 0)}, access_log=str(tmp_path / "log"))
    entry = json.loads((tmp_path / "log").read_text())
    assert (entry["service"], entry["side"], entry["status"], entry["bytes_out"]) == (name, "old", 200, 8)
    assert entry["error"].startswith(f"our side failed with {status}: ")


@pytest.mark.parametrize("limit", [{"max_flight_requests": 8}, {"max_flight_bytes": 14 * len(ROW)}], ids=str)
def test_old_answers_when_our_side_is_overloaded(scenario, limit):
    async def steps(gateway, _old):
        gate = asyncio.Event()
        gateway.pool.before_answer = lambda _: gate.wait()
        held = [asyncio.create_task(gateway.send(PLAIN, ROW)) for _ in range(4)]
        await asyncio.sleep(0.05)
        assert (await gateway.send(PLAIN, ROW)).body == b"from old"
        gate.set()
        assert {answer.status for answer in await asyncio.gather(*held)} == {200}
        assert await count(gateway, "fallbacks_total", status="450") >= 1

    scenario(steps, {"plain": (100, 0)}, **limit)


@pytest.mark.parametrize("new_percent", [0, 100])
def test_a_stateful_graph_is_never_called_twice(scenario, new_percent):
    async def steps(gateway, old):
        assert (await gateway.send("/api/predict/counter", ROW)).status == 200
        gateway.pool.before_answer = failing_with(errors.ProcessDiedError())
        assert (await gateway.send("/api/predict/counter", ROW)).status == (500 if new_percent else 200)
        assert await compared(gateway, 2) == {"inconclusive": 2}
        assert (len(gateway.pool.calls), len(old.requests)) == ((2, 0) if new_percent else (0, 2))

    scenario(steps, {"counter": (new_percent, 100)})


@pytest.mark.parametrize("new_percent", [0, 100])
@pytest.mark.parametrize("path", ["/api/predict/guarded", "/v1/models/guarded:predict", "/model/guarded:run"])
def test_a_listed_service_s_token_is_checked_before_either_side_is_called(scenario, new_percent, path):
    async def steps(gateway, old):
        assert (await gateway.send(path, ROW, {b"authorization": b"wrong"})).status == 401
        assert (old.requests, gateway.pool.calls) == ([], [])
        assert (await gateway.send(path, ROW, {b"authorization": b"secret"})).status == 200

    scenario(steps, {"guarded": (new_percent, 100)})


@pytest.mark.parametrize("new_percent", [0, 100])
def test_answers_are_compared_by_value_and_those_that_differ_are_recorded(scenario, tmp_path, new_percent):
    async def steps(gateway, old):
        for number, reply in enumerate([b'{"predictions": [[0.000001, 0]]}', b'{"predictions": [[0, 0.5]]}', b"?"], 1):
            old.reply = http_reply(reply)
            answer = await gateway.send(REST, b'{"instances": [[%d, 2]]}' % number)
            assert (answer.body == reply) == (new_percent == 0)
            results = await compared(gateway, number)
        assert results == {"equal": 1, "different": 1, "inconclusive": 1}
        assert await count(gateway, "largest_difference", output="predictions") == 0.5

    scenario(steps, {"plain": (new_percent, 100)}, record=str(tmp_path / "kept"), record_rate=1e-12)
    (kept,) = recording.decode((tmp_path / "kept").read_bytes().splitlines(keepends=True))
    assert (kept.service, np.frombuffer(kept.inputs["x"].data, np.float32).tolist()) == ("plain", [2, 2])


def test_requests_are_recorded_before_any_traffic_moves_and_leave_room_for_differences(scenario, tmp_path):
    async def steps(gateway, old):
        for _ in range(30):
            await gateway.send(PLAIN, ROW)
        await asyncio.sleep(0.5)
        assert gateway.pool.calls == []
        old.reply = http_reply(b'{"predictions": [[1, 1]]}')
        await gateway.send("/v1/models/member:predict", INSTANCES)
        await compared(gateway, 1)

    services = {"plain": (0, 0), "member": (0, 100)}
    scenario(steps, services, record=str(tmp_path / "kept"), record_rate=1, record_max_bytes=2000)
    *samples, difference = recording.decode((tmp_path / "kept").read_bytes().splitlines(keepends=True))
    assert ({one.service for one in samples}, difference.service) == ({"plain"}, "member")


@pytest.mark.parametrize("new_percent", [0, 100])
def test_no_caller_waits_for_a_comparison_and_too_many_are_dropped(scenario, new_percent):
    async def steps(gateway, old):
        gate = asyncio.Event()
        old.reply = http_reply(b'{"predictions": [[0, 0]]}')
        setattr(*((old, "before_reply") if new_percent else (gateway.pool, "before_answer")), lambda _: gate.wait())
        for _ in range(20):
            assert (await gateway.send(REST, INSTANCES)).status == 200
        assert await count(gateway, "comparisons_dropped_total") == 4
        gate.set()
        assert await compared(gateway, 16) == {"equal": 16}

    scenario(steps, {"plain": (new_percent, 100)})


def test_a_copy_counts_against_no_rate_limit_and_as_no_request(scenario):
    async def steps(gateway, old):
        old.reply = http_reply(b'{"predictions": [[0, 0]]}')
        for _ in range(3):
            await gateway.send("/v1/models/limited:predict", INSTANCES)
        assert (await compared(gateway, 3), await count(gateway, "requests_total")) == ({"equal": 3}, 0)

    scenario(steps, {"limited": (0, 100)})


def test_a_member_is_found_under_its_group_and_a_whole_group_is_not_compared(scenario):
    async def steps(gateway, old):
        assert (await gateway.send("/api/predict/group.member", ROW)).body != b"from old"
        assert (await gateway.send("/api/predict/group", ROW)).body == b"from old"
        assert (await compared(gateway, 1), len(gateway.pool.calls)) == ({"inconclusive": 1}, 1)

    scenario(steps, {"member": (100, 0), "group": (0, 100)})


def test_an_old_server_that_is_away_is_an_error_that_shows_no_address_or_query(scenario, caplog):
    url = f"http://127.0.0.1:{commands.free_port()}"

    async def steps(gateway, _old):
        answer = await gateway.send(PLAIN, ROW, query=b"token=hunter2")
        assert answer.status == 503 and b"127.0.0.1" not in answer.body
        assert (await gateway.grpc("/some.Service/Call", b"")).headers[b"grpc-status"] == b"14"
        assert await count(gateway, "cutover_requests_total", result="error") == 2

    scenario(steps, {"plain": (0, 0)}, url)
    assert caplog.text.count(f"The old server {url} does not answer") == 1 and "hunter2" not in caplog.text


def test_a_request_that_comes_back_to_the_gateway_is_refused(scenario, caplog):
    async def steps(gateway, old):
        await gateway.send("/anything")
        again = await gateway.send("/anything", b"", {b"tritongate-via": old.requests[0][1]["tritongate-via"].encode()})
        assert (again.status, len(old.requests)) == (503, 1)

    scenario(steps)
    assert "leads back to this gateway" in caplog.text


def test_a_path_cannot_change_the_host_that_is_called(scenario):
    async def steps(gateway, old):
        assert (await gateway.send(f"@{old.url[7:]}/")).status == 400
        assert old.requests == []

    scenario(steps, url=f"http://127.0.0.1:{commands.free_port()}")


def test_a_call_to_an_old_server_that_hangs_ends_when_its_caller_leaves(scenario):
    async def steps(gateway, old):
        old.before_reply = lambda reader: reader.read()
        messages = [{"type": "http.request", "body": ROW}]
        scope = {"path": PLAIN, "raw_path": PLAIN.encode(), "query_string": b"", "method": "POST", "headers": []}

        async def receive():
            return messages.pop() if messages else {"type": "http.disconnect"}

        await gateway.app(scope, receive, lambda _: asyncio.sleep(0))
        while not old.closed:
            await asyncio.sleep(0.01)

    scenario(steps, {"plain": (0, 0)})


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/V1/Models/guarded:predict", 401),
        ("/v1/models/guarded:explain", 401),
        ("//v1/%6Dodels/guarded/versions/1:predict", 401),
        ("/api/predict/other/model/guarded:run", 401),
        ("/api/predict/other/../guarded", 400),
        ("/api/predict/other/%2e%2E/guarded", 400),
        ("/api/predict/other/a\\b", 400),
    ],
)
def test_another_spelling_of_a_path_is_no_way_round_a_token(scenario, path, status):
    async def steps(gateway, old):
        assert ((await gateway.send(path, ROW)).status, old.requests) == (status, [])

    scenario(steps, {"guarded": (0, 0)})


def test_a_grpc_body_that_hides_its_service_needs_every_listed_token(scenario):
    async def steps(gateway, _old):
        answer = await gateway.grpc("/tensorflow.serving.PredictionService/Predict", b"\xff")
        assert answer.headers[b"grpc-status"] == b"16"

    scenario(steps, {"plain": (0, 0), "guarded": (0, 0)})


def test_a_member_s_token_opens_its_group_while_it_starts_and_a_hosted_model_s_opens_its_service(scenario):
    async def steps(gateway, _old):
        calls = [("later", b"own"), ("later", b"wrong"), ("box/v1/models/m:predict", b"box"), ("box", b"box")]
        answers = [await gateway.send(f"/api/predict/{path}", ROW, {b"authorization": token}) for path, token in calls]
        assert [answer.status for answer in answers] == [200, 401, 200, 401]

    own = {"starter": ["own"], "box/m": ["box"]}
    scenario(steps, {"later": (0, 0), "box": (0, 0)}, tokens=["common"], service_tokens=own, starting=["starter"])


def test_a_rate_limit_is_not_lifted_by_the_old_side(scenario):
    async def steps(gateway, old):
        assert [(await gateway.send("/api/predict/limited", ROW)).status for _ in range(2)] == [200, 429]
        assert old.requests == []

    scenario(steps, {"limited": (100, 0)})


def test_old_answers_while_our_side_hangs_and_a_slow_model_is_then_waited_for(scenario, monkeypatch):
    monkeypatch.setattr(traffic, "_MIN_PATIENCE_SECONDS", 0.01)

    async def steps(gateway, _old):
        gate = asyncio.Event()
        gateway.pool.before_answer = lambda _: gate.wait()
        assert [(await gateway.send(PLAIN, ROW)).body for _ in range(3)] == [b"from old"] * 3
        assert (len(gateway.pool.calls), await count(gateway, "fallbacks_total", status="408")) == (1, 3)
        stateful = asyncio.create_task(gateway.send("/api/predict/counter", ROW))
        await asyncio.sleep(0.5)
        gate.set()
        assert (await stateful).body != b"from old"
        gateway.pool.before_answer = lambda _: asyncio.sleep(0.05)
        await asyncio.sleep(0.05)
        assert (await gateway.send(PLAIN, ROW)).body != b"from old"

    scenario(steps, {"plain": (100, 0), "counter": (100, 0)})


@pytest.mark.parametrize(("name", "status", "sent"), [("plain", 200, 2), ("counter", 503, 1), ("absent", 503, 1)])
def test_only_a_call_that_is_known_to_be_stateless_is_repeated_when_old_drops_it(scenario, name, status, sent):
    async def steps(gateway, old):
        async def drop_the_first(_reader):
            old.reply = http_reply() if old.closed else b""

        old.before_reply = drop_the_first
        assert ((await gateway.send(f"/api/predict/{name}", ROW)).status, len(old.requests)) == (status, sent)

    scenario(steps, {name: (0, 0)})


@pytest.mark.parametrize("limit", [{"max_flight_requests": 8}, {"max_flight_bytes": 16 * len(ROW)}], ids=str)
def test_a_service_that_hangs_on_the_old_side_leaves_room_for_the_others(scenario, limit):
    async def steps(gateway, old):
        gate, length = asyncio.Event(), {b"content-length": b"%d" % len(ROW)}
        old.before_reply = lambda _: gate.wait()
        held = [asyncio.create_task(gateway.send("/api/predict/hung", ROW, length)) for _ in range(20)]
        await asyncio.sleep(0.05)
        assert eas.decode((await gateway.send(PLAIN, ROW)).body)["y"].shape == (1, 2)
        gate.set()
        assert {answer.status for answer in await asyncio.gather(*held)} == {200, 450}

    scenario(steps, {"plain": (100, 0)}, **limit)


def test_two_sides_that_both_fail_prove_nothing(scenario):
    async def steps(gateway, old):
        old.reply = http_reply(status=404)
        await gateway.send("/api/predict/absent", ROW)
        assert await compared(gateway, 1) == {"inconclusive": 1}

    scenario(steps, {"absent": (0, 100)})


def test_every_reply_names_the_side_that_gave_it(scenario):
    async def steps(gateway, old):
        old.reply = http_reply(headers=b"tritongate-side: new\r\n")
        answers = [await gateway.send(f"/api/predict/{name}", ROW) for name in ("plain", "member", "other", "guarded")]
        gateway.pool.before_answer = failing_with(errors.InternalError("broken"))
        answers.append(await gateway.send(PLAIN, ROW))
        assert [side(answer) for answer in answers] == ["new", "old", "old", "new", "old"]

    scenario(steps, {"plain": (100, 0), "member": (0, 0)})


def test_a_stateful_graph_stays_with_the_old_side_until_it_moves_whole(scenario):
    async def steps(gateway, _old):
        assert {side(await gateway.send("/api/predict/counter", ROW)) for _ in range(20)} == {"old"}
        await wait_for_note(gateway, "'counter' stays with the old side, because its graph is stateful")

    scenario(steps, {"counter": (99, 0)})


def test_a_stateful_graph_that_has_moved_is_never_answered_from_the_old_side_s_stale_state(scenario):
    async def steps(gateway, old):
        statuses = []
        for error in (errors.NotSentError(), errors.QueueFullError("full")):
            gateway.pool.before_answer = failing_with(error)
            statuses.append((await gateway.send("/api/predict/counter", ROW)).status)
        gateway.pool.index = lambda: failing_with(errors.NotReadyError())(None)
        await gateway.app.wait_for_catalog()
        statuses.append((await gateway.send("/api/predict/counter", ROW)).status)
        assert (statuses, old.requests) == ([503, 450, 503], [])

    scenario(steps, {"counter": (100, 0)})


def test_a_listed_name_that_is_no_service_of_ours_is_pointed_out_once(scenario, caplog):
    async def steps(gateway, _old):
        await wait_for_note(gateway, "zzz")
        await asyncio.sleep(0.6)

    scenario(steps, dict.fromkeys(("plian", "group.member", "group", "team", "zzz"), (0, 0)))
    assert sorted(message.rpartition("; ")[2] for message in caplog.messages) == [
        "check the name, or add the service",
        "did you mean 'plain'?",
    ]
