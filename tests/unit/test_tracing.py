"""Where a request's time went: in the access log, and in spans that OpenTelemetry's own protocol classes read."""

import asyncio
import http.server
import json
import socket
import subprocess
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support import offline
from tests.support.cutover import PLAIN, ROW, failing_with
from tests.support.cutover import scenario as scenario
from tritongate_core import errors

TRACE, CALLER = "ab" * 16, "cd" * 8
PARENT = {b"traceparent": f"00-{TRACE}-{CALLER}-01".encode()}


@pytest.fixture(autouse=True)
def patient_close(monkeypatch):
    """No exporter's thread may outlive its test."""
    monkeypatch.setattr("gateway.server.tracing._FLUSH_SECONDS", 60)


@pytest.fixture
def spans(monkeypatch):
    """What a collector has received. A gateway sends its last spans when it closes."""
    received = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            received.extend(span for one in request.resource_spans for scope in one.scope_spans for span in scope.spans)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield received
        server.shutdown()


def run(folder, steps, **settings):
    async def main():
        async with offline.gateway(folder, **settings) as gateway, asyncio.timeout(60):
            await steps(gateway)

    asyncio.run(main())


def nanoseconds(span):
    return span.end_time_unix_nano - span.start_time_unix_nano


def tree(spans):
    """The one request's span, and its children in order."""
    (request,) = [span for span in spans if span.kind == span.SPAN_KIND_SERVER]
    children = sorted((one for one in spans if one is not request), key=lambda one: one.start_time_unix_nano)
    assert {(one.trace_id, one.parent_span_id) for one in children} == {(request.trace_id, request.span_id)}
    assert sum(map(nanoseconds, children)) == nanoseconds(request)
    return request, children


def test_a_trace_s_parts_add_up_to_the_request_and_agree_with_the_access_log(tmp_path, spans):
    async def steps(gateway):
        gateway.pool.before_answer = lambda _: asyncio.sleep(0.06)
        assert (await gateway.send(PLAIN, ROW, PARENT, query=b"secret=hunter2")).status == 200

    run(tmp_path, steps, access_log=str(tmp_path / "log"))
    request, children = tree(spans)
    line = json.loads((tmp_path / "log").read_text())
    assert (request.name, request.trace_id.hex(), request.parent_span_id.hex()) == ("eas plain", TRACE, CALLER)
    assert [one.name for one in children] == ["receive", "queue", "model", "reply"]
    logged = [line[key] * 1e6 for key in ("ms", "queue_ms", "model_ms")]
    assert [nanoseconds(one) for one in (request, *children[1:3])] == pytest.approx(logged, abs=1000)
    assert (line["trace"], line["merged"]) == (TRACE, 1) and line["model_ms"] > 50
    assert "hunter2" not in str(spans)


def test_a_fallback_s_trace_shows_our_attempt_and_then_the_old_side(scenario, spans):
    async def steps(gateway, _):
        gateway.pool.before_answer = failing_with(errors.InternalError("broken"))
        assert (await gateway.send(PLAIN, ROW)).headers[b"tritongate-side"] == b"old"

    scenario(steps, {"plain": (100, 0)})
    request, children = tree(spans)
    assert [one.name for one in children] == ["receive", "queue", "model", "old", "reply"]
    assert {one.key: one.value.string_value for one in request.attributes}["tritongate.side"] == "old"


def test_a_caller_s_decision_not_to_sample_is_kept(tmp_path, spans):
    run(tmp_path, lambda gateway: gateway.send(PLAIN, ROW, {b"traceparent": f"00-{TRACE}-{CALLER}-00".encode()}))
    assert spans == []


def test_the_access_log_shows_who_waited_and_who_was_merged(tmp_path):
    async def steps(gateway):
        gateway.pool.before_answer = lambda _: asyncio.sleep(0.02)
        await asyncio.gather(*(gateway.send(PLAIN, ROW) for _ in range(12)))
        await gateway.send("/api/predict/absent", ROW)

    run(tmp_path, steps, access_log=str(tmp_path / "log"))
    *answered, refused = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert max(line["merged"] for line in answered) > 1 and max(line["queue_ms"] for line in answered) > 15
    assert all(line["queue_ms"] + line["model_ms"] <= line["ms"] for line in answered)
    assert (refused["queue_ms"], refused["model_ms"], refused["merged"]) == (None, None, None)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc", "carrier pigeon"])
def test_a_collector_that_never_answers_or_a_wrong_setting_costs_no_request(tmp_path, monkeypatch, protocol):
    async def steps(gateway):
        assert {(await gateway.send(PLAIN, ROW)).status for _ in range(50)} == {200}

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        settings = {"EXPORTER_OTLP_PROTOCOL": protocol, "BSP_MAX_QUEUE_SIZE": "8", "BSP_MAX_EXPORT_BATCH_SIZE": "4"}
        for name, value in {**settings, "EXPORTER_OTLP_TIMEOUT": "0.2"}.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        run(tmp_path, steps)


def test_without_an_endpoint_the_sdk_is_not_even_imported():
    program = "import sys; from gateway.server.app import Tracer; Tracer.from_environment(); print(sorted(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", program], env={}, capture_output=True, text=True, check=True).stdout
    assert "gateway.server.tracing" in loaded and "opentelemetry.sdk" not in loaded
