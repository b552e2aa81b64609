"""A cut-over between two of our own versions."""

import asyncio
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from gateway.cutover.plan import CutoverPlan, Split
from gateway.dispatch.admission import TokenDoubts
from gateway.server.settings import WorkerSettings
from tests.support import offline
from tests.support.cutover import INSTANCES, PLAIN, REST, ROW, compared, count, side, status, wait_for_note
from tritongate.commands.status import format_status
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.finishing import PlanInForce
from tritongate_core.errors import InternalError, UserError
from tritongate_core.manifest import Policy


@pytest.fixture
def canary(tmp_path, monkeypatch):
    def run(steps, new_percent, compare_percent=0, old_version=7, settings=None, **changes):
        (signature,) = offline.MANIFESTS[0].signatures
        versions = [
            offline.manifest("plain", signature.inputs, signature.outputs, version=version, labels=labels, **changes)
            for version, labels in ((8, ("next",)), (7, ()), (6, ()))
        ]
        monkeypatch.setattr(offline, "MANIFESTS", versions)
        plan = CutoverPlan(
            None, {"plain": Split(None, new_percent, compare_percent, 1e-4, None, old_version=old_version)}
        )

        async def main():
            async with offline.gateway(tmp_path, cutover=plan, **settings or {}) as gateway, asyncio.timeout(30):
                assert WorkerSettings.load(tmp_path).cutover == plan
                return await steps(gateway)

        return asyncio.run(main())

    return run


def versions_run(gateway):
    return [int(name.split(".")[1]) for name, _ in gateway.pool.calls]


def test_the_dial_shares_the_calls_between_the_old_version_and_the_newest(canary):
    async def steps(gateway):
        sides = [side(await gateway.send(PLAIN, ROW)) for _ in range(200)]
        assert versions_run(gateway) == [{"old": 7, "new": 8}[one] for one in sides]
        assert 15 < sides.count("new") == await count(gateway, "requests_total", version="8") < 75

    canary(steps, 20)


def test_a_call_that_names_a_version_gets_it_and_status_lists_them_all(canary):
    async def steps(gateway):
        for part in ("versions/8", "labels/next", "versions/6"):
            await gateway.send(f"/v1/models/plain/{part}:predict", INSTANCES)
        assert versions_run(gateway) == [8, 8, 6]
        assert (await gateway.send("/v1/models/plain", method="GET")).body.count(b"AVAILABLE") == 3

    canary(steps, 0, 100)


def test_the_old_version_answers_when_the_newest_fails_and_the_call_counts_once_against_the_rate(canary):
    async def steps(gateway):
        async def fail_on_8(model):
            if model.manifest.version == 8:
                raise InternalError("broken")

        gateway.pool.before_answer = fail_on_8
        first, second = [await gateway.send(PLAIN, ROW) for _ in range(2)]
        assert (first.status, side(first), second.status, await count(gateway, "fallbacks_total")) == (
            200,
            "old",
            429,
            1,
        )

    canary(steps, 100, policy=Policy(rate_limit=1))


def test_status_shows_by_how_much_the_versions_differ(canary, monkeypatch):
    async def steps(gateway):
        values = iter([0, 0.25, 0, 0.75])
        monkeypatch.setattr(offline, "np", SimpleNamespace(zeros=lambda shape: np.full(shape, next(values))))
        for number in (1, 2):
            await gateway.send(REST, INSTANCES)
            results = await compared(gateway, number)
        assert (results, versions_run(gateway)) == ({"different": 2}, [7, 8, 7, 8])
        return await status(gateway)

    found = canary(steps, 0, 100)
    move = found["services"][0]["cutover"]
    assert (move["old_version"], move["mean_difference"], move["largest_difference"]["size"]) == (7, 0.5, 0.75)
    assert "plain: the old side is version 7, from which an answer differs by 0.5 on average" in format_status(found)


@pytest.mark.parametrize("old_version", [5, 8])
def test_the_newest_answers_alone_while_there_are_not_two_versions(canary, old_version):
    async def steps(gateway):
        assert ((await gateway.send(PLAIN, ROW)).status, versions_run(gateway)) == (200, [8])
        if old_version == 5:
            await wait_for_note(gateway, "has no canary while its old_version, 5, is not served")

    canary(steps, 0, 100, old_version)


def test_a_canary_holds_for_calls_to_the_service_s_group(canary):
    async def steps(gateway):
        assert (side(await gateway.send("/api/predict/team", ROW)), versions_run(gateway)) == ("old", [7])

    canary(steps, 0, policy=Policy(group="team"))


def test_a_stateful_graph_moves_whole_and_is_not_compared(canary):
    async def steps(gateway):
        for _ in range(10):
            await gateway.send(PLAIN, ROW)
        assert (versions_run(gateway), await compared(gateway, 10)) == ([7] * 10, {"inconclusive": 10})

    canary(steps, 99, 100, stateful=True)


def test_a_canary_opens_nothing(canary):
    async def steps(gateway):
        assert ((await gateway.send(PLAIN, ROW)).status, gateway.pool.calls) == (401, [])

    canary(steps, 0, settings={"token_doubts": TokenDoubts(on_loopback=False)}, policy=Policy(token_presumed=True))


def test_a_canary_needs_no_old_server_and_may_end_at_any_time(tmp_path):
    (file := tmp_path / "cutover.yaml").write_text("services: {ranker: {old_version: 7, new_percent: 20}}")
    in_force = PlanInForce(CutoverFile(file), tmp_path)
    assert dataclasses.astuple(in_force.plan.services["ranker"]) == (None, 20, 0, 1e-4, None, None, True, 7)
    file.write_text("services: {ranker: {old_version: 7, old: 'http://a'}}")
    with pytest.raises(UserError, match="old_version takes the place of an old server"):
        in_force.update()
    file.write_text("services: {}")
    assert in_force.update().is_empty
