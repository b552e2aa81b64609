"""Starting and stopping."""

import shutil
import socket

import pytest

from tests.support import commands, corpus, eas, servables
from tests.support.leftovers import Footprint

MLP = "onnx_mlp_dynamic"
CASE = corpus.cases(MLP)[0]


def test_ctrl_c_leaves_no_process_and_no_file():
    with commands.serve(corpus.source(MLP), "--workers", 2) as server:
        corpus.assert_same(server.client().predict(MLP, CASE.inputs), CASE.outputs)
        footprint = Footprint.of(server)
        assert (len(footprint.processes), bool(footprint.shared_memory), len(footprint.folders)) == (5, True, 1)
        assert server.interrupt() == 0
    assert (footprint.live_processes(), footprint.files_left()) == ([], [])


def test_a_stop_does_not_wait_for_a_model_that_is_slow_to_exit(tmp_path):
    source = """
    import atexit, time
    atexit.register(time.sleep, 600)

    @register.register_method(output_names=["y"])
    def same(x):
        return register.add_stage(lambda x: x, x, outputs_count=1)
    """
    folder = servables.write_servable(tmp_path / "slow", source)
    with commands.serve(folder, "--triton-log", tmp_path / "log") as server:
        footprint = Footprint.of(server)
        assert server.interrupt() == 0
    commands.wait_for(lambda: not footprint.live_processes())
    assert "Timeout 0" not in (tmp_path / "log").read_text()  # Triton's countdown while it waits for its models.


@pytest.mark.parametrize("stage", ["child.serve", "triton_python_backend_stub"], ids=["building", "loading"])
def test_ctrl_c_during_start_up_leaves_nothing_either(stage):
    port = commands.free_port()
    with commands.start("serve", corpus.source("keras3_mlp"), "--port", port, port=port) as server:
        commands.wait_for(lambda: stage in Footprint.of(server).command_lines)
        client = server.client()
        assert [client.get(path).status for path in ("/healthz", "/readyz", "/api/predict/keras3_mlp")] == [
            200,
            503,
            503,
        ]
        footprint = Footprint.of(server)
        assert server.interrupt() == 0
    commands.wait_for(lambda: not footprint.live_processes(), 5)
    assert footprint.files_left() == []


def test_killing_serve_leaves_no_orphan_and_no_file():
    with commands.serve(corpus.source(MLP)) as server:
        footprint = Footprint.of(server)
        server.model_process(MLP).suspend()  # It then cannot notice by itself that Triton has gone.
        server.process.kill()
        server.process.wait()
        commands.wait_for(lambda: not footprint.live_processes())
    assert (bool(footprint.folders), footprint.files_left()) == (True, [])


def test_every_port_answers_and_one_broken_source_does_not_stop_the_others(tmp_path):
    second = commands.free_port()
    with commands.serve(f"gone={tmp_path}/gone", corpus.source(MLP), "--port", second) as server:
        assert "error: gone" in server.output
        for port in (server.port, second):
            corpus.assert_same(eas.Client(port).predict(MLP, CASE.inputs), CASE.outputs)


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        output = commands.run("serve", corpus.source(MLP), "--port", port, "--workers", 2, status=1)
    assert f"cannot listen on 127.0.0.1:{port}" in output


def test_a_path_without_bash_is_named(tmp_path):
    output = commands.run("serve", corpus.source(MLP), "--port", 0, env={"PATH": str(tmp_path)}, status=1)
    assert "bash, which is not on PATH" in output


def test_serve_exits_with_the_causes_if_nothing_can_be_served(tmp_path):
    (tmp_path / "bad.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    output = commands.run("serve", tmp_path / "bad.onnx", f"gone={tmp_path}/gone", "--port", 0, status=1)
    assert "not an ONNX model" in output
    assert "no such file or folder" in output


def test_a_gpu_model_fails_rather_than_run_on_a_machine_without_one():
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a GPU")
    output = commands.run("serve", corpus.source(MLP), "--device", "gpu", "--port", 0, status=1)
    assert "GPU" in output
    assert "--device cpu" in output


def test_a_gateway_waits_for_its_triton_and_notices_it_leave(tmp_path):
    commands.run("build", corpus.source(MLP), "-o", tmp_path / "repository")
    port, triton_port = commands.free_port(), commands.free_port()
    with commands.start("serve", "--triton", f"localhost:{triton_port}", "--port", port, port=port) as gateway:
        gateway.wait_for_output("Serving the models")
        client = gateway.client()
        assert client.get("/readyz").status == client.get(f"/api/predict/{MLP}").status == 503
        with commands.triton(tmp_path / "repository", port=triton_port):
            commands.wait_for(lambda: client.get("/readyz").status == 200)
            corpus.assert_same(client.predict(MLP, CASE.inputs), CASE.outputs)
        assert client.post(MLP, eas.encode(CASE.inputs)).status == 503
        commands.wait_for(lambda: client.get("/readyz").status == 503)


@pytest.mark.parametrize("flags", [[], ["--fixed"]], ids=["following", "fixed"])
def test_a_models_folder_whose_name_a_shell_would_split_is_refused(flags, tmp_path):
    (tmp_path / "my model/1").mkdir(parents=True)
    printed = commands.run("triton", tmp_path, "--grpc-port", commands.free_port(), *flags, status=1)
    assert "cannot run a folder named 'my model'; rename it" in printed
