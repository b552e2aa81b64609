"""Versions come and go, and the server stops, under steady load."""

import http.client
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from tests.support import commands, eas, models, traffic
from tests.support.servables import write_servable

SERVABLE = """
    model = register.declare_model(model_file="m.onnx", model_format="ONNX")

    @register.register_method(output_names=["y"])
    def predict(x):
        x = register.add_stage(np.float32, x, outputs_count=1)
        return register.add_stage(model, x, outputs_count=1)
""".replace("np.float32", "lambda x: x.astype(np.float32)")


CENTRED = """(float[n, 2] x) => (float[n, 2] y) <int64[1] axes = {0}, float k = {3}>
    { mean = ReduceMean(x, axes) y = Mul(mean, k) }"""


def test_serve_follows_its_sources_and_loses_no_request(tmp_path):
    source, staged = tmp_path / "m", tmp_path / "staged"
    models.times(source / "1/model.onnx", 2)
    models.times(write_servable(staged, SERVABLE) / "1/m.onnx", 2)
    whole = models.times(tmp_path / "whole.onnx", 3).read_bytes()
    with (
        commands.serve(source, staged, "--workers", 2) as server,
        traffic.steady(server.port, "m") as load,
        traffic.steady(server.port, "staged", [traffic.over_mindspore] * 2) as stages,
    ):
        for path in ("api/predict/m", "v1/models/m:predict", "model/staged:predict"):
            assert f"http://127.0.0.1:{server.port}/{path}\n" in server.output

        (source / "2").mkdir()
        (source / "2/model.onnx").write_bytes(whole[: len(whole) // 2])  # A copy that stalls.
        models.times(staged / "2/m.onnx", 3)
        server.wait_for_output("error: m (")
        load.wait_for_factor(2)
        (source / "2/model.onnx").write_bytes(whole)
        for name in ("m.1\n", "staged.1"):
            server.wait_for_output(f"Unloaded {name}")
        load.wait_for_factor(3)
        stages.wait_for_factor(3)

        shutil.rmtree(source / "2")
        shutil.rmtree(staged / "2")
        load.wait_for_factor(2)
        stages.wait_for_factor(2)

        models.times(source / "1/model.onnx", 5)
        load.wait_for_factor(5)
        models.write_onnx(source / "1/model.onnx", CENTRED)  # Right only for a request that is not merged.
        load.wait_for_factor(3)
        commands.wait_for(lambda: len(server.processes("/m.")) == 1)
    assert (set(load.factors), load.failures) == ({2, 3, 5}, [])
    assert (set(stages.factors), stages.failures) == ({2, 3}, [])


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """A Triton and a gateway of their own, and a source with three versions."""
    folder = tmp_path_factory.mktemp("apart")
    for version in (1, 2, 3):
        models.times(folder / f"m/{version}/model.onnx", version * 10)
    commands.run("build", folder / "m/1", "-o", folder / "repository")
    http_port = commands.free_port()
    with (
        commands.triton(folder / "repository", "--http-port", http_port) as triton,
        commands.serve("--triton", f"127.0.0.1:{triton.port}") as gateway,
    ):
        yield folder, triton, eas.Client(http_port), gateway


def test_triton_follows_a_rebuilt_repository_and_loses_no_request(apart):
    folder, triton, _, gateway = apart
    with traffic.steady(gateway.port, "m") as load:
        for version, earlier in ((2, 1), (1, 2)):
            commands.run("build", folder / f"m/{version}", "-o", folder / "repository")
            triton.wait_for_output(f"Unloaded m.{earlier}.serving_default")
            load.wait_for_factor(version * 10)
    assert (set(load.factors), load.failures) == ({10, 20}, [])


def test_a_version_that_does_not_load_leaves_the_old_one_serving_even_after_a_restart(apart):
    folder, triton, _, gateway = apart
    commands.run("build", folder / "m/3", "-o", folder / "spoilt")
    # It opens, but fails its warm-up.
    models.write_onnx(
        folder / "spoilt/m.3.serving_default/1/model.onnx",
        "(float[n, 2] x) => (float[n, 2] y) <int64[2] size = {7, 2}> { y = Reshape(x, size) }",
    )
    with traffic.steady(gateway.port, "m") as load:
        (folder / "repository/m.1.serving_default/config.pbtxt").write_text("no config")
        triton.wait_for_output("m.1.serving_default did not load")
        (folder / "repository").rename(folder / "earlier")
        (folder / "spoilt").rename(folder / "repository")
        triton.wait_for_output("m.3.serving_default did not load, so its service stays as it was: the warm-up sample")
        load.wait_for_factor(10)
        assert load.failures == []
        triton.processes("bin/tritonserver")[0].kill()
        triton.wait_for_output("Triton is ready again")
        load.wait_for_factor(10)
    assert set(load.factors) == {10}


def test_nobody_can_load_a_model_or_change_a_setting_through_the_ports(apart):
    _, triton, web, _ = apart
    name = "m.1.serving_default"
    with commands.triton_stub(triton.port) as stub:
        for call, request in (
            (stub.RepositoryModelLoad, service_pb2.RepositoryModelLoadRequest(model_name=name)),
            (stub.RepositoryModelUnload, service_pb2.RepositoryModelUnloadRequest(model_name=name)),
            (stub.TraceSetting, service_pb2.TraceSettingRequest()),
            (stub.SystemSharedMemoryRegister, service_pb2.SystemSharedMemoryRegisterRequest()),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                call(request)
            assert caught.value.code() is grpc.StatusCode.PERMISSION_DENIED
        assert stub.ModelReady(service_pb2.ModelReadyRequest(name=name)).ready
    for path in (f"repository/models/{name}/unload", f"models/{name}/trace/setting", "logging"):
        assert web.request("POST", f"/v2/{path}", b"{}").status == 403
    body = b'{"inputs": [{"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [1, 2]}]}'
    assert b"[10.0,20.0]" in web.request("POST", f"/v2/models/{name}/infer", body).body


def test_after_sigterm_every_accepted_request_is_answered(tmp_path):
    """Each caller has its connection before the signal, and calls until it is turned away."""
    answers, callers = [], 6
    started = threading.Barrier(callers + 1, timeout=60)

    def call_until_refused(number):
        over_grpc = number % 2
        call = traffic.over_grpc if over_grpc else traffic.over_eas
        link = commands.open_channel(server.port) if over_grpc else http.client.HTTPConnection("127.0.0.1", server.port)
        for turn in range(10_000):
            x = np.array([number, turn], np.float32)
            try:
                y = call(link, "slow", {"x": x, "steps": np.array(200 if turn else 1)})
            except (traffic.RefusedError, OSError) as error:
                link.close()
                return turn, error
            answers.append(np.array_equal(x, y))
            if not turn:
                started.wait()
        return None

    log = tmp_path / "access.log"
    with commands.serve(models.slow(tmp_path / "slow.onnx"), "--workers", 2, "--access-log", log) as server:
        with ThreadPoolExecutor(callers) as pool:
            ends = pool.map(call_until_refused, range(callers))
            started.wait()
            commands.wait_for(lambda: len(answers) > callers)
            server.process.terminate()
            ends = list(ends)
        assert server.process.wait(60) == 0
    assert all(answers)
    for number, (turns, error) in enumerate(ends):
        assert turns >= 2
        assert error.args == (grpc.StatusCode.UNAVAILABLE,) if number % 2 else isinstance(error, ConnectionRefusedError)
    assert len(log.read_text().splitlines()) == len(answers)
