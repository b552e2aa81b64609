"""Who may call a service during a cut-over, and when its move may finish."""

import asyncio
import concurrent.futures
import dataclasses
import os

import grpc
import pytest
import yaml

from gateway.cutover.plan import CutoverPlan
from gateway.dispatch.admission import TokenDoubts
from gateway.server.settings import WorkerSettings
from tests.support import offline
from tests.support.cutover import INSTANCES, PLAIN, REST, ROW, count, failing_with, http_reply, side, wait_for_note
from tests.support.cutover import scenario as scenario
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.finishing import PlanInForce
from tritongate_core.errors import InternalError, UserError
from tritongate_core.wire.generated import tf_serving_pb2
from tritongate_core.wire.tf_serving.grpc_codec import ModelSpec

UNDECLARED = {}
KEY = {b"authorization": b"theirs"}
ROUTES = [
    ("POST", PLAIN, ROW),
    ("POST", PLAIN, b""),
    ("GET", PLAIN, b""),
    ("POST", REST, INSTANCES),
    ("GET", "/v1/models/plain", b""),
    ("GET", "/v1/models/plain/metadata", b""),
    ("POST", PLAIN + REST, INSTANCES),
    ("POST", "/model/servable:same", b'{"instances": {"value": 1}}'),
    ("POST", "/api/predict/counter", ROW),
]
ALL_OURS = dict.fromkeys(("plain", "servable", "counter"), (100, 0))


def wanting(is_let_in, refusal=http_reply(b"no", 401)):  # noqa: B008
    return lambda line, headers, _body: http_reply() if is_let_in(line, headers) else refusal


@pytest.mark.parametrize(
    ("headers", "query"),
    [(KEY, b""), ({b"authorization": b"EAS c2ln"}, b""), ({b"x-api-key": b"k"}, b""), ({}, b"key=k")],
)
def test_calls_stay_with_an_old_server_that_wants_a_credential_of_any_kind(scenario, headers, query):
    async def steps(gateway, old):
        old.reply = wanting(lambda line, given: "key=k" in line or {"authorization", "x-api-key"} & given.keys())
        for method, path, body in ROUTES * 2:
            known = await gateway.send(path, body, headers, method, query)
            stranger = await gateway.send(path, body, {}, method)
            assert (known.status, side(known), stranger.status, side(stranger)) == (200, "old", 401, "old")
        assert gateway.pool.calls == []
        await wait_for_note(gateway, "'plain' stays with the old side, because its old server wants a token")

    scenario(steps, ALL_OURS, server=UNDECLARED)


@pytest.mark.parametrize(
    "refusal",
    [
        http_reply(b"", 302, b"location: /login\r\n"),
        http_reply(b"", 404),
        http_reply(b"no key", 400),
        http_reply(b'{"code": 401}'),
        http_reply(b"<html>Log in</html>"),
    ],
)
def test_only_an_answer_shows_that_the_old_server_is_open(scenario, refusal):
    async def steps(gateway, old):
        old.reply = wanting(lambda _, given: "authorization" in given, refusal)
        for headers in (KEY, {}) * 3:
            assert side(await gateway.send(REST, INSTANCES, headers)) == "old"
        assert len(old.requests) < 10

    scenario(steps, ALL_OURS, server=UNDECLARED)


@pytest.mark.parametrize("headers", [{}, KEY])
def test_an_open_old_server_is_asked_once_for_each_route_and_runs_no_stateful_call(scenario, headers):
    async def steps(gateway, old):
        for method, path, body in ROUTES * 2:
            assert side(await gateway.send(path, body, headers, method)) == "new"
        assert len(old.requests) == len(ROUTES) and old.requests[-1][2] == b""
        assert not any("authorization" in given for _, given, _ in old.requests)

    scenario(steps, ALL_OURS, server=UNDECLARED)


def test_a_route_that_is_open_does_not_open_the_others(scenario):
    async def steps(gateway, old):
        old.reply = wanting(lambda line, _: line.startswith("GET") or "/ping" in line)
        assert side(await gateway.send("/v1/models/plain", method="GET")) == "new"
        await gateway.send(f"{PLAIN}/ping", ROW)
        assert [(await gateway.send(*call)).status for call in ((REST, INSTANCES), (PLAIN, ROW))] == [401, 401]

    scenario(steps, ALL_OURS, server=UNDECLARED)


def test_a_later_refusal_closes_the_route_again(scenario):
    async def steps(gateway, old):
        while side(await gateway.send(PLAIN, ROW)) == "old":
            pass
        old.reply = http_reply(status=403)
        while side(await gateway.send(PLAIN, ROW)) == "new":
            pass
        assert {(await gateway.send(PLAIN, ROW)).status for _ in range(20)} == {403}

    scenario(steps, {"plain": (50, 0)}, server=UNDECLARED)


@pytest.mark.parametrize("wants_token", [True, False])
def test_a_grpc_server_is_asked_too(scenario, wants_token):
    def answer(_request, context):
        if wants_token and "authorization" not in dict(context.invocation_metadata()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")
        return b""

    handlers = {"GetModelStatus": grpc.unary_unary_rpc_method_handler(answer)}
    service = "tensorflow.serving.ModelService"
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(service, handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    message = tf_serving_pb2.StatusRequest(model_spec=ModelSpec("plain").as_message()).SerializeToString()

    async def steps(gateway, _old):
        answers = [
            await gateway.grpc(f"/{service}/GetModelStatus", message, {b"te": b"trailers", **one}) for one in (KEY, {})
        ]
        return [(side(answer), answer.headers[b"grpc-status"]) for answer in answers]

    try:
        found = scenario(steps, ALL_OURS, f"http://127.0.0.1:{port}", server=UNDECLARED)
    finally:
        server.stop(0)
    assert found == ([("old", b"0"), ("old", b"16")] if wants_token else [("new", b"0")] * 2)


def test_our_own_token_needs_no_word_from_the_old_server(scenario):
    async def steps(gateway, old):
        assert side(await gateway.send("/api/predict/guarded", ROW, {b"authorization": b"secret"})) == "new"
        assert old.requests == []

    scenario(steps, {"guarded": (100, 0)}, server=UNDECLARED)


@pytest.mark.parametrize("path", ["/api/predict/{}", "/v1/models/{}:predict", "/model/{}:run", "/v2/{}/infer"])
@pytest.mark.parametrize("name", ["guarded", "only_theirs"])
def test_a_service_with_its_own_token_is_guarded_without_being_listed(scenario, path, name):
    async def steps(gateway, old):
        assert ((await gateway.send(path.format(name), ROW)).status, old.requests) == (401, [])
        assert (await gateway.send(path.format(name), ROW, {b"authorization": b"secret"})).body == b"from old"

    scenario(steps, service_tokens={name: ["secret"]})


@pytest.mark.parametrize(("reply", "expected"), [(200, (200, "new")), (401, (401, "old"))])
def test_the_old_server_decides_for_an_eas_json_without_a_token(scenario, reply, expected):
    async def steps(gateway, old):
        old.reply = http_reply(status=reply)
        answer = await gateway.send("/api/predict/presumed", ROW)
        assert (answer.status, side(answer)) == expected

    scenario(steps, {"presumed": (100, 0)}, server=UNDECLARED, token_doubts=TokenDoubts(on_loopback=False))


class Move:
    """The supervisor's part, in front of the scenario's gateway."""

    def __init__(self, folder, gateway, old):
        self.folder, self.gateway, self.old = folder, gateway, old
        (folder / "etc").mkdir()
        self.file = folder / "etc" / "cutover.yaml"

    async def start(self, services, **top):
        self.file.write_text(yaml.safe_dump({"old": self.old.url, **top, "services": services}))
        self.in_force = PlanInForce(CutoverFile(self.file), self.folder)
        dataclasses.replace(WorkerSettings.load(self.folder), cutover=self.in_force.plan).save(self.folder)
        while await count(self.gateway, "cutover_new_percent") != sum(one["new_percent"] for one in services.values()):
            await asyncio.sleep(0.02)

    async def finish(self, text="services: {}"):
        """The plan, or why it is refused, once the worker has had time to report."""
        self.file.write_text(text)
        await asyncio.sleep(0.1)
        try:
            return self.in_force.update()
        except UserError as error:
            return str(error)


@pytest.fixture
def move(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("gateway.server.app._REVIEW_SECONDS", 0.01)
    monkeypatch.setattr("gateway.server.app._SETTINGS_POLL_SECONDS", 0.01)

    def run(steps, names=("plain",), **settings):
        monkeypatch.setattr(offline, "MANIFESTS", [one for one in offline.MANIFESTS if one.service in names])
        scenario(lambda gateway, old: steps(Move(tmp_path, gateway, old)), **settings)

    return run


FULL = {"new_percent": 100}


@pytest.mark.parametrize(
    ("services", "cause"),
    [
        ({"plain": FULL}, "'guarded' cannot finish, because it is not listed"),
        ({"plain": FULL, "guarded": {"new_percent": 99}}, "'guarded' cannot finish, because it is at 99%"),
    ],
)
def test_finishing_is_refused_and_counted_while_a_service_is_unlisted_or_below_100(move, services, cause):
    async def steps(move):
        await move.start(services, open=True)
        assert cause in await move.finish() and cause in await move.finish()
        assert await count(move.gateway, "failed_updates_total") == 1
        await wait_for_note(move.gateway, cause)

    move(steps, ("plain", "guarded"))


def test_taking_one_service_s_old_server_away_is_finishing_too(move):
    async def steps(move):
        await move.start({"plain": {"new_percent": 5}, "guarded": FULL})
        entry = f"{{old: '{move.old.url}', new_percent: 5}}"
        assert "'plain' cannot finish" in await move.finish(f"services: {{guarded: {entry}}}")
        assert list((await move.finish(f"services: {{plain: {entry}}}")).services) == ["plain"]

    move(steps, ("plain", "guarded"))


def test_finishing_waits_until_the_old_server_is_known_to_be_open_and_we_answer(move):
    async def steps(move):
        await move.start({"plain": FULL})
        assert "has not yet answered a call that had no token" in await move.finish()
        move.gateway.pool.before_answer = failing_with(InternalError("broken"))
        await move.gateway.send(PLAIN, ROW)
        assert "latest call was answered by the old server" in await move.finish()
        move.gateway.pool.before_answer = lambda _: asyncio.sleep(0)
        await move.gateway.send(PLAIN, ROW)
        assert await move.finish() == CutoverPlan(None, {})
        assert os.listdir(move.file.parent) == ["cutover.yaml"]

    move(steps)


def test_finishing_cannot_open_what_the_old_server_guards(move):
    async def steps(move):
        await move.start({"plain": FULL})
        move.old.reply = http_reply(status=401)
        await move.gateway.send(PLAIN, ROW)
        assert "its old server wants a token" in await move.finish()

    move(steps)


def test_finishing_names_the_key_that_an_eas_json_without_a_token_needs(move):
    async def steps(move):
        await move.start({"presumed": FULL})
        await move.gateway.send("/api/predict/presumed", ROW)
        assert "`token_required: false`" in await move.finish()

    move(steps, ("presumed",), token_doubts=TokenDoubts(on_loopback=False))


def test_a_group_that_is_called_must_be_listed_before_finishing(move):
    async def steps(move):
        await move.start({"member": FULL}, open=True)
        await move.gateway.send("/api/predict/group", ROW)
        assert "such as its group's" in await move.finish()

    move(steps, ("member",))


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_restart_goes_on_from_the_file_that_was_in_force(move, is_writable):
    async def steps(move):
        if not is_writable:
            move.file.with_name(".cutover.yaml.in-force").mkdir()
        await move.start({"plain": {"new_percent": 5}})
        await move.finish()
        restarted = PlanInForce(CutoverFile(move.file), move.folder)
        assert restarted.is_behind and restarted.plan.services["plain"].new_percent == 5
        with pytest.raises(UserError, match="it is at 5%"):
            restarted.update()

    move(steps)
