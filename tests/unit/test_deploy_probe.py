"""The Triton container's probe after a CUDA error. Only a GPU can have one, so a stand-in plays Triton's part."""

import http.server
import json
import os
import runpy
import threading

import pytest

from tests.support import deploy

_LASTING = "onnx runtime error 1: CUDA failure 700: an illegal memory access was encountered ; GPU=0"
_SAMPLE = {"inputs": {"x": {"data_type": "TYPE_FP32", "dims": [1], "input_data_file": "x"}}}
_CONFIG = {"name": "m.1", "max_batch_size": 8, "instance_group": [{"kind": "KIND_GPU"}], "model_warmup": [_SAMPLE]}


@pytest.fixture
def probe(tmp_path):
    """Returns the problem that the probe finds, and how many calls it made to the model."""
    (tmp_path / "m.1" / "warmup").mkdir(parents=True)
    (tmp_path / "m.1" / "warmup" / "x").write_bytes(bytes(4))
    find_problem = runpy.run_path(str(deploy.DEPLOY / "triton_health.py"))["find_problem"]
    find_problem.__globals__["_REPLAY_SECONDS"] = 60

    def run(error, failures=1, **config):
        statistics = {"model_stats": [{"name": "m.1", "inference_stats": {"fail": {"count": failures}}}]}
        pages = {"/v2/health/ready": {}, "/v2/models/stats": statistics, "/v2/models/m.1/config": _CONFIG | config}
        calls = []

        class Triton(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.answer(200, pages[self.path])

            def do_POST(self):
                calls.append(self.rfile.read(int(self.headers["Content-Length"])))
                if error != "no answer":
                    self.answer(500 if error else 200, {"error": error})

            def answer(self, status, body):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        with http.server.HTTPServer(("127.0.0.1", 0), Triton) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            try:
                return find_problem(server.server_port, os.getpid(), tmp_path), len(calls)
            finally:
                server.shutdown()

    return run


def test_a_native_model_that_now_fails_its_warm_up_with_a_cuda_error_fails_the_probe(probe):
    problem, _ = probe(_LASTING)
    assert "m.1 now fails its own warm-up" in problem and "illegal memory access" in problem


@pytest.mark.parametrize("error", [None, "CUDA failure 2: out of memory", "Exceeds maximum queue size", "no answer"])
def test_bad_requests_and_overload_do_not_fail_the_probe(probe, error):
    assert probe(error) == (None, 1)


@pytest.mark.parametrize(
    "model",
    [{"failures": 0}, {"runtime": "model.py"}, {"instance_group": [{"kind": "KIND_CPU"}]}, {"model_warmup": []}],
)
def test_the_probe_calls_only_a_native_model_on_a_gpu_that_has_failed(probe, model):
    assert probe(_LASTING, **model) == (None, 0)
