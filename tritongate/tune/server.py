"""Runs `tritongate serve` on the source with the settings of one trial, and measures it under load."""

import contextlib
import dataclasses
import math
import secrets
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil

from tritongate.supervisor.process import preflight
from tritongate.supervisor.process.children import Workspace
from tritongate.tune import report
from tritongate.tune.load import Load
from tritongate.tune.search import Run, Server, Settings
from tritongate.tune.source import Source
from tritongate.tune.workload import Workload
from tritongate_core.errors import UserError

_MIN_REQUESTS = 10
_AT_ONCE = 1e6  # A rate at which all of a few requests leave together.
_STOP_SECONDS = 30


class Servers:
    """Starts one server at a time, on loopback and behind a token of its own."""

    def __init__(
        self, source: Source, workload: Workload, workspace: Workspace, limit: float, say: Callable[[str], None]
    ) -> None:
        """A request is late after `limit` seconds. The servers share their builds, in the workspace."""
        self._source, self._workload, self._workspace = source, workload, workspace
        self._limit, self._say = limit, say
        self._memory_mb = 0.0
        """That of the last run."""

    @contextlib.contextmanager
    def start(self, settings: Settings) -> Iterator[Server | None]:
        self._say(f"Serving with {report.name_of(settings)}")
        token = secrets.token_hex(16)
        _, (port,) = preflight.check_ports("127.0.0.1", [0])
        with contextlib.ExitStack() as stack:
            try:
                process = stack.enter_context(self._serve(settings, port, token))
            except UserError as error:
                if not settings:
                    raise
                self._say(f"  skipped: {error}")
                yield None
                return
            load = stack.enter_context(contextlib.closing(Load(port, self._workload.messages(port, token))))
            load.run(_AT_ONCE, _MIN_REQUESTS, math.inf)  # The first requests, and the first merged ones, are slower.
            lone = statistics.median(load.run(_AT_ONCE, 1, math.inf).seconds[0] for _ in range(_MIN_REQUESTS))
            yield Server(lone, lambda rate, seconds: self._measure(process, load, rate, seconds))

    @contextlib.contextmanager
    def _serve(self, settings: Settings, port: int, token: str) -> Iterator[psutil.Process]:
        if "instances" in settings and 2 * self._memory_mb > psutil.virtual_memory().available / 2**20:
            raise UserError("more copies of the model may not fit in the memory")
        file, log, repository = (self._workspace.folder / name for name in ("tune.yaml", "serve.log", "repository"))
        file.write_text(self._source.as_yaml(settings, token))
        log.write_text("")
        arguments = ["serve", str(file), "--port", str(port), "--repository", str(repository)]
        command = [sys.executable, "-Pm", "tritongate", *arguments]
        with self._workspace.run("`tritongate serve`", command, {}, log, _STOP_SECONDS) as child:
            while "\nReady on " not in (printed := log.read_text(errors="replace")):
                if child.process.poll() is not None or "Waiting for a model" in printed:
                    raise UserError("\n  ".join(["`tritongate serve` has no model to serve:", *child.log_tail()[-8:]]))
                time.sleep(0.1)
            yield psutil.Process(child.process.pid)

    def _measure(self, process: psutil.Process, load: Load, rate: float, seconds: float) -> Run:
        used, started = _total(process, _cpu_seconds), time.perf_counter()
        outcome = load.run(rate, max(round(rate * seconds), _MIN_REQUESTS), self._limit)
        cores = (_total(process, _cpu_seconds) - used) / (time.perf_counter() - started)
        self._memory_mb = _total(process, lambda one: one.memory_full_info().pss) / 2**20  # Shared pages count once.
        self._workload.check(outcome.replies)
        p50, p99 = (np.percentile(outcome.seconds, (50, 99)) * 1000).tolist()
        run = Run(rate, len(outcome.seconds), outcome.held, outcome.failed, p50, p99, cores, self._memory_mb)
        verdict = (
            "held" if run.held else "too close" if run.p99_ms <= self._limit * 1000 and not run.failed else "missed"
        )
        self._say(f"  {verdict:<9}  {report.describe(dataclasses.asdict(run))}")
        return run


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _total(root: psutil.Process, measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += measure(process)
    return total
