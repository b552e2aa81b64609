"""One service's backlog, a mistake in the tokens, or a full disk stays its own."""

import asyncio
import contextlib
import dataclasses
import errno
import json
import logging
import queue
import resource
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from gateway.dispatch.budget import Budget, Claim
from gateway.dispatch.context import LARGE_BYTES
from gateway.dispatch.services import group_into_services
from gateway.dispatch.shared_times import SharedTimes, make_key
from gateway.server import logs
from gateway.server.recent import RecentRequests
from gateway.server.settings import WorkerSettings
from tests.support import eas, offline
from tests.support.cutover import PLAIN, ROW
from tests.support.models import model
from tritongate_core.errors import QueueFullError

MB = LARGE_BYTES
(RANKER,) = group_into_services({"ranker.1.serving_default": model([], [], service="ranker")})["ranker"]


def fill(budget, service, size):
    """How many requests of that size are admitted."""
    count = 0
    with contextlib.suppress(QueueFullError):
        while True:
            Claim(budget, service).reserve(size)
            count += 1
    return count


def budget_for(services):
    budget = Budget(512 * MB, 8192)
    budget.share_among(services)
    return budget


def test_each_slow_service_leaves_room_for_another_and_an_only_service_may_use_it_all():
    budget = budget_for(3)
    assert [fill(budget, name, 8 * MB) for name in "abc"] == [48, 12, 5]
    assert fill(budget_for(1), "a", 8 * MB) == 64


def test_a_request_larger_than_the_whole_budget_does_not_shut_out_other_services():
    budget = budget_for(2)
    assert [fill(budget, "a", 800 * MB), fill(budget, "a", 1), fill(budget, "b", 8 * MB)] == [1, 0, 12]


def test_a_starting_service_is_not_ready_until_the_supervisor_opens_it(tmp_path):
    async def steps():
        async with offline.gateway(tmp_path, starting=["plain", "unbuilt"], metrics_path="/scrape") as gateway:

            async def statuses():
                paths = ("/v1/models/plain", "/v1/models/unbuilt", "/v1/models/any", "/readyz", "/scrape")
                return [(await gateway.send(path, method="GET")).status for path in paths]

            assert await statuses() == [503, 503, 200, 503, 200]
            dataclasses.replace(WorkerSettings.load(tmp_path), starting=[]).save(tmp_path)
            async with asyncio.timeout(60):
                while await statuses() != [200, 404, 200, 200, 200]:
                    await asyncio.sleep(0.05)

    asyncio.run(steps())


@contextlib.contextmanager
def files_limited_to(size):
    """Python ignores SIGXFSZ, so a write past this size is cut short or fails, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_full_disk_leaves_no_half_line_in_a_log(tmp_path):
    log = logs.LogFile(str(tmp_path / "log"))
    for number in (100, 200):
        log.add(b"%d\n" % number)
    with asyncio.Runner() as runner:
        with files_limited_to(6), contextlib.suppress(OSError):
            runner.run(log.flush())
        log.add(b"300\n")
        runner.run(log.flush())
    assert list(map(json.loads, (tmp_path / "log").read_text().splitlines())) == [100, 300]


def test_a_worker_that_cannot_write_the_shared_table_keeps_its_own(tmp_path, monkeypatch):
    table, (early, late) = SharedTimes(tmp_path), (make_key(b"early"), make_key(b"late"))
    table.put(early, 1)
    monkeypatch.setattr("os.pwrite", no_space)
    table.put(late, 2)
    assert (table.get(early), table.get(late)) == (1, 2)


def test_a_full_bucket_of_the_shared_table_drops_what_expires_first(tmp_path):
    table, keys = SharedTimes(tmp_path), [b"\7" + make_key(b"%d" % number)[1:] for number in range(40)]
    for time_ns, key in enumerate(keys, 1):
        table.put(key, time_ns)
    assert list(map(table.get, keys)) == [0] * 8 + list(range(9, 41))


def test_a_warning_never_waits_for_a_reader_and_outlives_a_closed_pipe(monkeypatch):
    may_write, written = threading.Event(), queue.SimpleQueue()

    def write(_file, line):
        may_write.wait()
        written.put(line)
        raise BrokenPipeError

    monkeypatch.setattr(logs, "os", SimpleNamespace(write=write))
    monkeypatch.setattr(logs, "_MAX_QUEUED_WARNINGS", 2)
    handler = logs.BackgroundStderr()
    for number in range(10):
        handler.emit(logging.makeLogRecord({"msg": number}))
    may_write.set()
    assert [written.get(timeout=60) for _ in range(2)] == [b"0\n", b"1\n"]
    with contextlib.suppress(queue.Empty):
        written.get(timeout=0.1)  # The thread may have made room for a third.


@pytest.mark.parametrize(("text", "is_raised"), [("called on an `Err` value: SendError", False), ("another", True)])
def test_a_reply_after_the_listener_has_shut_down_is_dropped_quietly(tmp_path, text, is_raised):
    class PanicException(BaseException):
        """As pyvoy's is named."""

    async def receive():
        return {"type": "http.request", "body": ROW}

    async def send(_message):
        raise PanicException(text)

    async def steps():
        async with offline.gateway(tmp_path) as gateway:
            scope = {"path": PLAIN, "raw_path": PLAIN.encode(), "query_string": b"", "method": "POST", "headers": []}
            with pytest.raises(PanicException) if is_raised else contextlib.nullcontext():
                await gateway.app(scope, receive, send)
            assert (gateway.app.budget.bytes.used, gateway.app.budget.slots.used) == (0, 0)

    asyncio.run(steps())


@pytest.mark.parametrize(("rows", "kept"), [(1, 32), (50_000, 5), (300_000, 0)])
def test_fewer_recent_requests_are_kept_the_larger_they_are(tmp_path, monkeypatch, rows, kept):
    written = []
    monkeypatch.setattr(RecentRequests, "_write", lambda _self, _requests, slot: written.append(slot))

    async def steps():
        async with offline.gateway(tmp_path, release_checked=["plain"], max_body_bytes=8 * MB) as gateway:
            body = eas.encode({"x": np.ones((rows, 2), np.float32)})
            for _ in range(kept + 4):
                assert (await gateway.send(PLAIN, body)).status == 200

    asyncio.run(steps())
    assert set(written) == set(range(kept))
    assert len(written) <= kept + 1
