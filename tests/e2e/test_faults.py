"""Processes die and hang under steady load."""

import json
import signal

import pytest

from tests.support import commands, models, traffic
from tests.support.leftovers import Footprint
from tests.support.servables import write_servable
from tritongate.supervisor.process import envoy

RECOVERY_SECONDS = 30
# One call into C that keeps the interpreter's lock, so that no Python handler or thread can run.
SPINNER = """
    def stage(n):
        return sum(range(int(n) if n < 100 else 10**15))

    @register.register_method(output_names=["total"])
    def add_up(n):
        return register.add_stage(stage, n, outputs_count=1)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    models.times(folder / "victim.onnx", 2)
    models.times(folder / "bystander/1/model.onnx", 3)
    models.times(folder / "bystander/2/model.onnx", 4)
    write_servable(folder / "spinner", SPINNER)
    services = [
        {"source": "victim.onnx"},
        {"source": "bystander", "versions": "all"},
        {"source": "spinner", "deadline_ms": 2000, "instances": 1},
    ]
    (folder / "fleet.yaml").write_text(json.dumps({"services": services}))
    with commands.serve(folder / "fleet.yaml", "--workers", 2, "--triton-log", folder / "triton.log") as running:
        running.triton_log = folder / "triton.log"
        yield running
        footprint = Footprint.of(running)
    assert (footprint.live_processes(), footprint.files_left()) == ([], [])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_model_process_is_replaced_and_other_services_do_not_notice(server, number):
    with traffic.steady(server.port, "victim") as victim, traffic.steady(server.port, "bystander") as bystander:
        process = server.model_process("victim")
        process.send_signal(number)
        commands.wait_for(lambda: set(server.processes("/victim.")) - {process}, RECOVERY_SECONDS)
        victim.wait_for_factor(2, RECOVERY_SECONDS)
    assert set(victim.factors) == {2}
    assert set(victim.failures) <= traffic.UNAVAILABLE
    assert (set(bystander.factors), bystander.failures) == ({4}, [])


def test_no_older_version_answers_for_a_dead_one(server):
    with traffic.steady(server.port, "bystander") as load:
        server.model_process("bystander.2").kill()
        server.wait_for_output("bystander.2 is ready again")
        load.wait_for_factor(4, RECOVERY_SECONDS)
    assert set(load.factors) == {4}
    assert set(load.failures) <= traffic.UNAVAILABLE


def test_an_endless_loop_in_c_is_ended_and_the_log_says_where_it_was(server):
    def add_up(n):
        return server.client().request("POST", "/model/spinner:add_up", json.dumps({"instances": [{"n": n}]}))

    assert json.loads(add_up(4).body) == {"instances": [{"total": 6}]}
    with traffic.steady(server.port, "bystander") as bystander:
        assert "deadline" in add_up(100).text
        server.wait_for_output("spinner.1.servable is ready again")
        commands.wait_for(lambda: json.loads(add_up(5).body) == {"instances": [{"total": 10}]})
    assert (set(bystander.factors), bystander.failures) == ({4}, [])
    assert "line 4 in stage" in server.triton_log.read_text()


def test_a_killed_triton_is_started_again_and_readyz_says_so_meanwhile(server):
    with traffic.steady(server.port, "bystander") as load:
        before = Footprint.of(server)
        (triton,) = server.processes("bin/tritonserver")
        stubs = triton.children()
        triton.kill()
        commands.wait_for(lambda: server.client().get("/readyz").status == 503)
        load.wait_for_factor(4, RECOVERY_SECONDS)
    assert set(load.factors) == {4}
    assert set(load.failures) <= traffic.UNAVAILABLE
    commands.wait_for(lambda: server.client().get("/readyz").status == 200)
    assert not set(stubs) & set(before.live_processes())
    assert not any(path.exists() for path in before.shared_memory)


def test_a_killed_worker_is_replaced(server):
    first, second = server.processes("_bin/envoy")
    for worker in (first, second):
        worker.kill()
        commands.wait_for(lambda: len(set(server.processes("_bin/envoy")) - {worker}) == 2)  # noqa: B023
    (folder,) = Footprint.of(server).folders
    commands.wait_for(lambda: all(map(envoy.is_listening, (folder / "admin0", folder / "admin1"))))
    with traffic.steady(server.port, "victim") as load:
        load.wait_for_factor(2)
    assert server.client().get("/readyz").status == 200


def test_a_fixed_triton_is_started_again_when_a_model_process_dies(tmp_path):
    repository = tmp_path / "today's models (new); $HOME"  # Triton hands a model's path to a shell.
    commands.run("build", models.times(tmp_path / "m.onnx", 2), "-o", repository)
    with commands.triton(repository, "--fixed") as triton:
        assert not triton.processes("_bin/envoy")
        with (
            commands.serve("--triton", f"127.0.0.1:{triton.port}") as gateway,
            traffic.steady(gateway.port, "m") as load,
        ):
            triton.model_process("m").kill()
            triton.wait_for_output("Triton is ready again")
            load.wait_for_factor(2, RECOVERY_SECONDS)
    assert set(load.factors) == {2}
