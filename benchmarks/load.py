"""One timed run against one server: wrk for HTTP/1.1, h2load for gRPC."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.servers import cpu_seconds
from benchmarks.targets import LoadTarget, Request
from tritongate_core.tensor import Arrays

_CHECK_SECONDS = 0.25
_WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("body", "rb"):read("*a")
wrong = 0
function setup(thread) only = thread end
function done(summary, latency)
  local e = summary.errors
  e.status = e.status + only:get("wrong")
  io.write(string.format("RESULT [%d, %d, %d, %d, %d]\\n", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
"""
_WRK_COMPARISON = """
local right = io.open("reply", "rb"):read("*a")
function response(_, _, body) if body ~= right then wrong = wrong + 1 end end
"""


@dataclass(frozen=True)
class Figures:
    requests: float
    per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: float
    """Per request, over every server process involved."""
    memory_mb: float


def measure(target: LoadTarget, cases: Sequence[tuple[Arrays, Arrays]], clients: int, seconds: int) -> Figures:
    """Load the server with the first case; no request may fail. Meanwhile, check its answers to the other cases."""
    (request, expected), *checks = [(target.encode(inputs), outputs["y"]) for inputs, outputs in cases]
    reply = target.send(request)
    np.testing.assert_allclose(target.decode(reply), expected, rtol=1e-4, atol=1e-5)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "reply").write_bytes(reply)
        command = _command(target, request, clients, seconds, Path(folder))
        cpu = _cpu_seconds(target)
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as generator:
            turn = 0
            time.sleep(_CHECK_SECONDS)
            while generator.poll() is None:
                check, expected = checks[(turn := turn + 1) % len(checks)]
                np.testing.assert_allclose(target.decode(target.send(check)), expected, rtol=1e-4, atol=1e-5)
                time.sleep(_CHECK_SECONDS)
            output = generator.communicate()[0]
        cpu = _cpu_seconds(target) - cpu
        if target.grpc:
            log = Path(folder, "log")
            requests, duration, p50, p99, failures = _read_h2load(output, log, seconds, len(reply) + 5, clients)
        else:
            requests, duration, p50, p99, failures = json.loads(output.partition("RESULT")[2])
    if failures or not requests:
        raise RuntimeError(f"{target.name}: {failures} of {requests} requests failed\n{output}")
    return Figures(requests, requests / duration * 1e6, p50 / 1e3, p99 / 1e3, cpu / requests * 1e6, memory_mb(target))


def memory_mb(target: LoadTarget) -> float:
    return sum(process.memory_info().rss for process in target.processes) / 2**20


def _cpu_seconds(target: LoadTarget) -> float:
    return cpu_seconds((*target.processes, *target.upstream_processes))


def _command(target: LoadTarget, request: Request, clients: int, seconds: int, folder: Path) -> list[str]:
    headers, body = request
    (folder / "body").write_bytes(body)
    (folder / "script.lua").write_text(_WRK_SCRIPT + _WRK_COMPARISON * target.errors_have_status_200)
    common = ["-t1", f"-c{clients}", *(f"-H{name}: {value}" for name, value in headers.items())]
    url = f"http://127.0.0.1:{target.port}{target.path}"
    if target.grpc:
        return ["h2load", *common, f"-D{seconds}", "-dbody", "--log-file=log", url]
    return ["wrk", *common, f"-d{seconds}s", "--timeout=60s", "-sscript.lua", url]


def _read_h2load(output: str, log: Path, seconds: int, reply_size: int, clients: int) -> tuple[float, ...]:
    _, statuses, durations = np.loadtxt(log, ndmin=2).T
    # A gRPC error also has HTTP status 200, but not the expected message, so check the byte count too.
    (received,) = re.findall(r"\((\d+)\) data", output)
    replies = int(received) // reply_size
    failures = max((statuses != 200).sum(), len(statuses) - replies, replies - len(statuses) - clients)
    return len(statuses), seconds * 1e6, *np.percentile(durations, (50, 99)), failures
