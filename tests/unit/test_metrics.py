"""Metrics, readiness by service, and /statusz."""

import asyncio
import dataclasses
import json
import math
import socket
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.cutover.plan import CutoverPlan, OldServer, Split
from gateway.metrics import declared, prometheus, statusz
from gateway.metrics.counts import Counts
from gateway.server.probes import Probes, ReadinessReport
from gateway.server.settings import WorkerSettings
from gateway.server.status import GRPC_HEALTH_PATH
from tests.support import eas, offline
from tritongate_core.errors import NotReadyError
from tritongate_core.wire.generated.health_pb2 import HealthRequest, HealthResponse

OLD = OldServer("http://old.invalid", "http://old.invalid")  # Never called.
SPLIT = Split(OLD, 5, 10, 1e-4, 1e-5)


def series(text, name):
    """By the labels' values, in the order of the labels' names."""
    samples = [one for family in text_string_to_metric_families(text.decode()) for one in family.samples]
    wanted = [one for one in samples if one.name == f"tritongate_{name}"]
    return {tuple(one.labels[key] for key in sorted(one.labels)): one.value for one in wanted}


def scrape(worker, name):
    return series(prometheus.render(worker.totals()), name)


@pytest.fixture
def workers(tmp_path):
    return Counts(tmp_path), Counts(tmp_path)


def test_counts_add_up_over_the_workers(workers):
    first, second = workers
    for worker, result in ((first, "error"), (second, "ok")):
        worker.set(declared.NEW_PERCENT, {("ranker",): 5})
        worker.increase(declared.COMPARED, ("ranker", "", "different"))
        worker.observe(declared.CUTOVER, ("ranker", "old", result), 0.25)
    second.save()
    assert scrape(first, "compared_total") == {("", "different", "ranker"): 2}
    assert scrape(first, "cutover_requests_total") == {("error", "ranker", "old"): 1, ("ok", "ranker", "old"): 1}
    assert scrape(first, "cutover_seconds_sum") == {("ranker", "old"): 0.5}
    assert scrape(first, "cutover_new_percent") == {("ranker",): 5}


def test_a_new_worker_continues_a_dead_one_s_counts_without_more_space(workers, tmp_path):
    sizes = {path: path.stat().st_size for path in tmp_path.iterdir()}
    for worker in workers:
        worker.observe(declared.REQUESTS, ("ranker", 1, "eas", 200), 0.1)
        worker.close()
    third = Counts(tmp_path)
    third.observe(declared.REQUESTS, ("ranker", 1, "eas", 200), 0.1)
    assert scrape(third, "requests_total") == {("eas", "ranker", "200", "1"): 3}
    assert {path: path.stat().st_size for path in tmp_path.iterdir()} == sizes


@pytest.mark.parametrize(
    ("differences", "kept"),
    [
        ([("a", 9.0, False), ("b", 0.5, True), ("c", 0.25, True)], ("b", 0.5)),
        ([("a", 1e-7, False), ("b", 1e-6, False)], ("b", 1e-6)),
        ([("a", math.inf, True), ("b", 1e30, True)], ("a", math.inf)),
        ([("a", 1.0, True), ('"\n\ud800', math.inf, True)], ('"\n?', math.inf)),
    ],
)
def test_only_the_most_severe_difference_of_any_worker_is_kept(workers, differences, kept):
    for number, (output, size, beyond_tolerance) in enumerate(differences):
        workers[number % 2].merge(declared.DIFFERENCE, ("ranker", ""), [beyond_tolerance, size, output])
    workers[1].close()
    assert scrape(workers[0], "largest_difference") == {("", kept[0], "ranker"): kept[1]}


def test_a_service_is_ready_only_if_it_is_on_every_live_worker(workers, tmp_path):
    workers[0].set(declared.SERVICE_READY, {("a",): 1, ("b",): 1})
    workers[1].set(declared.SERVICE_READY, {("a",): 1, ("b",): 0})
    assert [Probes(tmp_path, 2).is_service_ready(name) for name in "abc"] == [True, False, False]
    workers[1].close()
    assert scrape(workers[0], "service_ready") == {("a",): 1, ("b",): 1}


def test_readiness_waits_for_every_worker_but_survives_the_death_of_one(tmp_path):
    def start_worker(ready):
        counts = Counts(tmp_path)
        ReadinessReport(SimpleNamespace(services={}, starting=(), ready=ready), counts).refresh()
        return counts

    start_worker(ready=True)
    assert not Probes(tmp_path, 2).is_ready()
    second = start_worker(ready=True)
    assert Probes(tmp_path, 2).is_ready()
    second.close()
    assert Probes(tmp_path, 2).is_ready()
    start_worker(ready=False)
    assert not Probes(tmp_path, 2).is_ready()


def test_statusz_sums_up_each_service_in_strict_json(workers):
    worker, _ = workers
    worker.set(declared.NEW_PERCENT, {("ranker",): 5})
    worker.set(declared.READY, {(): 1})
    worker.set(declared.SERVICE_READY, {("ranker",): 1, ("broken",): 0})
    worker.sample(declared.QUEUED, lambda: {("ranker", 3): 0})
    for status, seconds in [(200, 0.002)] * 98 + [(400, 0.02), (503, 60)]:
        worker.observe(declared.REQUESTS, ("ranker", 3, "eas", status), seconds)
    worker.observe(declared.REQUESTS, ("", "", "eas", 404), 0.001)
    worker.observe(declared.CUTOVER, ("ranker", "new", "error"), 0.004)
    worker.observe(declared.CUTOVER, ("", "old", "ok"), 0.004)
    worker.merge(declared.DIFFERENCE, ("ranker", ""), [True, math.inf, "scores"])
    document = json.loads(statusz.render(worker.totals()), parse_constant=pytest.fail)
    broken, ranker = document["services"]
    assert (document["format"], document["ready"], document["unlisted"]["old"]["requests"]) == (1, True, 1)
    assert (broken["state"], broken["latency"], broken["cutover"]) == ("not ready", None, None)
    assert (ranker["state"], ranker["versions"], ranker["requests"], ranker["errors"]) == ("ready", [3], 100, 2)
    assert ranker["latency"] == {"mean_ms": 602.16, "p50_ms": 1.765, "p99_ms": 25}
    assert (ranker["cutover"]["new"]["errors"], ranker["cutover"]["old"]["requests"]) == (1, 0)
    assert ranker["cutover"]["largest_difference"] == {"output": "scores", "size": None, "beyond_tolerance": True}


@pytest.fixture
def scenario(tmp_path):
    def run(steps, **settings):
        async def main():
            async with offline.gateway(tmp_path, **settings) as gateway, asyncio.timeout(60):
                await steps(gateway)

        asyncio.run(main())

    return run


async def gauge(gateway, name):
    return series((await gateway.send("/metrics", method="GET")).body, name)


async def until_gauge(gateway, name, labels, value):
    while (await gauge(gateway, name)).get(labels) != value:
        await asyncio.sleep(0.05)


async def probe(gateway, service=None):
    """What HTTP says, once gRPC has agreed."""
    query = b"" if service is None else b"service=" + service.replace("/", "%2F").encode()
    ready = (await gateway.send("/readyz", method="GET", query=query)).status == 200
    answer = await gateway.grpc(GRPC_HEALTH_PATH, HealthRequest(service=service).SerializeToString())
    assert (HealthResponse.FromString(answer.body[5:]).status == HealthResponse.SERVING) == ready
    return ready


async def away():
    raise NotReadyError("Triton is away")


def test_one_service_s_readiness_does_not_depend_on_another_s(scenario):
    async def steps(gateway):
        names = (None, "plain", "team/member", "guarded", "unbuilt", "absent")
        assert [await probe(gateway, name) for name in names] == [False, True, True, False, False, False]
        assert (await gateway.send("/readyz", method="GET", query=b"service=")).status == 503
        found = await gauge(gateway, "service_ready")
        assert [found.get((name,)) for name in names[1:]] == [1, 1, 0, 0, None]

    scenario(steps, starting=["guarded", "unbuilt"])


def test_a_service_whose_model_or_triton_is_away_reads_zero_and_a_removed_one_goes(scenario):
    async def steps(gateway):
        ((_, index),) = listing = await gateway.pool.index()
        gateway.pool.index = lambda: asyncio.sleep(0, listing)
        index[0].state = "UNAVAILABLE"
        del index[1]
        await until_gauge(gateway, "service_ready", ("plain",), 0)
        assert ("guarded",) not in await gauge(gateway, "service_ready")
        assert [await probe(gateway, name) for name in (None, "plain", "onnx")] == [True, False, True]
        gateway.pool.index = away
        await until_gauge(gateway, "service_ready", ("onnx",), 0)
        assert [await probe(gateway, name) for name in (None, "onnx")] == [False, False]

    scenario(steps)


def test_a_gateway_stays_ready_without_triton_only_while_an_old_server_takes_every_call(scenario, tmp_path):
    async def steps(gateway):
        gateway.pool.index = away
        await until_gauge(gateway, "ready", (), 0)
        assert [await probe(gateway), await probe(gateway, "plain")] == [True, False]
        plan = CutoverPlan(None, {"plain": dataclasses.replace(split, new_percent=50)})
        dataclasses.replace(WorkerSettings.load(tmp_path), cutover=plan).save(tmp_path)
        await until_gauge(gateway, "cutover_new_percent", ("plain",), 50)
        assert not await probe(gateway)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        split = dataclasses.replace(SPLIT, old=OldServer(url, url))
        scenario(steps, cutover=CutoverPlan(split.old, {"plain": split}))


def test_a_listed_service_s_counters_start_at_zero(scenario):
    async def steps(gateway):
        assert await gauge(gateway, "compared_total") == {("1", one, "plain"): 0 for one in declared.COMPARISON_RESULTS}
        assert (await gauge(gateway, "fallbacks_total"))["plain", "503"] == 0
        assert await gauge(gateway, "comparisons_dropped_total") == {("1", "plain"): 0}
        assert await gauge(gateway, "cutover_seconds_sum") == {("plain", "old"): 0, ("plain", "new"): 0}
        assert await gauge(gateway, "cutover_compare_percent") == {("plain",): 10}

    scenario(steps, cutover=CutoverPlan(OLD, {"plain": SPLIT}))


def test_a_call_s_time_is_counted_in_the_queue_and_in_triton(scenario):
    async def steps(gateway):
        gateway.pool.before_answer = lambda _: asyncio.sleep(0.06)
        await gateway.send("/api/predict/plain", eas.encode({"x": np.ones((1, 2), np.float32)}))
        assert await gauge(gateway, "queue_seconds_count") == {("plain", "1"): 1}
        assert (await gauge(gateway, "triton_seconds_sum"))["plain", "1"] > 0.05

    scenario(steps)
