"""The search against a simulated server, and the load generator against a scripted one."""

import contextlib
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import yaml

from model_repository_tools.sources.arguments import read_arguments
from tests.support import eas, models
from tritongate.compare.requests import Request
from tritongate.tune import report
from tritongate.tune.load import Load
from tritongate.tune.search import Run, Search, Server
from tritongate.tune.source import read_source
from tritongate.tune.workload import Workload
from tritongate_core.compare.differences import Tolerance
from tritongate_core.errors import UserError
from tritongate_core.request_files import Sample
from tritongate_core.wire.generated import eas_pb2

MESSAGE = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n"


def simulate(capacity, *, seed=0, noise=0.0, short_bonus=1.0, seconds=180, start_seconds=5):
    """`capacity` gives a rate for some settings, or None if they do not start. Returns the result and its duration."""
    now, generator = [0.0], random.Random(seed)

    @contextlib.contextmanager
    def start(settings):
        now[0] += start_seconds

        def run(rate, length):
            now[0] += length
            held = rate <= capacity(settings) * generator.uniform(1 - noise, 1 + noise) * (
                short_bonus if length < 10 else 1
            )
            return Run(rate, round(rate * length), held, 0, 2.0, 5.0 if held else 500.0, 1.5, 300.0)

        yield None if capacity(settings) is None else Server(0.002, run)

    return Search(start, seconds, lambda: now[0]).run(cores=8, rows=10), now[0]


@pytest.mark.parametrize("capacity", [70, 300, 5000])
def test_the_rate_is_close_below_the_capacity_and_comes_in_time(capacity):
    result, seconds = simulate(lambda settings: capacity)
    assert capacity / 1.12 <= result.proof.requests_per_second <= capacity and seconds <= 180


@pytest.mark.parametrize("seed", range(20))
def test_the_defaults_win_where_a_gain_is_within_the_noise(seed):
    result, _ = simulate(lambda settings: 1030 if settings else 1000, seed=seed, noise=0.05)
    assert result.best.settings == {} and len(result.trials) > 4


def test_gains_add_up_and_a_setting_that_does_not_start_is_passed_over():
    def capacity(settings):
        return (
            None
            if "instances" in settings
            else 500 * min(settings.get("workers", 1), 4) * (1.5 if "threads" in settings else 1)
        )

    result, _ = simulate(capacity, seconds=600)
    assert result.best.settings == {"threads": 1, "workers": 4}
    assert 2600 <= result.proof.requests_per_second <= 3000


def test_a_model_that_is_slow_to_start_still_gets_its_capacity_measured():
    result, _ = simulate(lambda settings: 5000, start_seconds=100)
    assert result.proof.requests_per_second > 4400 and not result.is_complete


def test_the_rate_that_is_reported_held_in_a_long_run():
    result, _ = simulate(lambda settings: 1000, short_bonus=1.4)
    assert 750 <= result.proof.requests_per_second <= 1000


def test_a_p99_that_only_another_setting_meets_is_found():
    result, _ = simulate(lambda settings: 200 if "instances" in settings else 0)
    assert result.best.settings == {"instances": 2} and result.proof.held


def test_a_p99_that_cannot_be_met_is_said_so():
    found = report.as_json(simulate(lambda settings: 0)[0], "m", 1, 8, 100)
    assert (found["best"], found["hosts"]) == (None, None)
    assert "cannot be met" in report.as_text(found)


def test_the_report_has_the_hosts_the_yaml_and_a_plot_that_replaces_only_a_plot(tmp_path):
    result, _ = simulate(
        lambda one: 1000 * min(one.get("workers", 1), 2) * (1.5 if "threads" in one else 1), seconds=600
    )
    found = json.loads(json.dumps(report.as_json(result, "a: b", 20, 8, 10_000), allow_nan=False))
    each = 0.9 * found["best"]["requests_per_second"]
    assert (found["hosts"] - 1) * each < 10_000 <= found["hosts"] * each and found["format"] == 1
    pasted = yaml.safe_load(report.as_text(found).partition("YAML:")[2])
    assert pasted == {"options": {"workers": 2}, "services": [{"name": "a: b", "threads": 1}]}
    report.plot(found, path := tmp_path / "load.png")
    report.check_plot(path)
    path.write_bytes(b"a photo")
    with pytest.raises(UserError, match="not an earlier plot"):
        report.check_plot(path)


@contextlib.contextmanager
def scripted(answer):
    """`answer` takes a request's body, and gives the reply's status and body. Yields the port."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            status, body = answer(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def test_a_stall_holds_no_request_back_and_counts_against_each():
    everyone = threading.Barrier(40, action=lambda: time.sleep(0.2), timeout=60)
    with (
        scripted(lambda body: (200, b"%d" % everyone.wait() * 100_000)) as port,
        contextlib.closing(Load(port, [MESSAGE])) as load,
    ):
        outcome = load.run(400, 40, 0.1)
    assert len(outcome.seconds) == 40 and min(outcome.seconds) >= 0.2 and not outcome.held
    assert {reply.body for _, reply in outcome.replies} == {b"%d" % number * 100_000 for number in range(40)}


@pytest.mark.parametrize("status", [200, 450])
def test_a_quick_refusal_is_no_answer(status):
    with scripted(lambda body: (status, b"")) as port, contextlib.closing(Load(port, [MESSAGE])) as load:
        outcome = load.run(1000, 10, 1000)
    assert (outcome.held, outcome.failed > 0) == (status == 200, status != 200)


def test_answers_under_load_are_checked_against_the_exports(tmp_path):
    factor, warnings = [3], []

    def answer(body):
        x = eas.read_array(eas_pb2.PredictRequest.FromString(body).inputs["x"])
        arrays = eas_pb2.PredictRequest.FromString(eas.encode({"y": x * np.float32(factor[0])})).inputs
        return 200, eas_pb2.PredictResponse(outputs=arrays).SerializeToString()

    service = read_source(str(models.times(tmp_path / "m.onnx", 3)), None).service
    requests = [Request(name, Sample("", {name: np.float32([[1, 2]] * 3)})) for name in ("x", "unknown")]
    workload = Workload(service, requests, "eas", Tolerance(), warnings.append)
    assert workload.rows == 3 and "1 of the requests fail" in warnings[0]
    with scripted(answer) as port, contextlib.closing(Load(port, workload.messages(port, "t"))) as load:
        workload.check(load.run(1000, 3, 1000).replies)
        factor[0] = 4
        with pytest.raises(UserError, match=r"x got a wrong answer \(output 'y' differs"):
            workload.check(load.run(1000, 3, 1000).replies)


def test_a_trial_serves_the_yamls_own_service_without_productions_options(tmp_path):
    models.times(tmp_path / "fleet/models/b.onnx", 3)
    (path := tmp_path / "fleet/fleet.yaml").write_text(
        "options: {Workers: 3, device: cpu, cutover: cutover.yaml, port: 80}\n"
        "services:\n- {name: a, source: models/b.onnx}\n"
        "- {Source: models/b.onnx, maxBatchSize: 8, instances: 2, token: production}\n"
    )
    with pytest.raises(UserError, match="'a', 'b'; name one with --service"):
        read_source(str(path), None)
    text = read_source(str(path), "b").as_yaml({"max_batch_size": 40, "workers": 2}, "own")
    (trial := tmp_path / "trial.yaml").write_text(text)
    ((service,), faults) = read_arguments([str(trial)])
    assert (service.name, service.location, service.tokens, faults) == (
        "b",
        str(path.parent / "models/b.onnx"),
        ("own",),
        [],
    )
    assert (service.scheduling.max_batch_size, service.scheduling.instances) == (40, 2)
    assert yaml.safe_load(text)["options"] == {"workers": 2, "device": "cpu"}
