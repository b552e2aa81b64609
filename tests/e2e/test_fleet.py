"""A fleet under `serve`: edits of its settings, broken versions, and builds that are kept."""

import contextlib
import json
import os
import shutil

import numpy as np
import onnx

from tests.support import commands, eas, models, traffic
from tests.support.servables import write_servable

X = eas.encode({"x": np.ones((1, 2), np.float32)})


def factor(server, service, token=""):
    """What the service multiplies by, or the status with which it refuses."""
    reply = server.client(token).post(service, X)
    return float(eas.decode(reply.body)["y"][0, 0]) if reply.status == 200 else reply.status


def wait_for_factor(server, service, expected, token=""):
    with contextlib.suppress(AssertionError):
        commands.wait_for(lambda: factor(server, service, token) == expected, 120)
    assert factor(server, service, token) == expected, server.output


def with_data_file(path, data_file, value):
    model = onnx.load(models.times(path, 0))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(value), "k"))
    onnx.save(model, path, save_as_external_data=True, location=data_file, size_threshold=0)
    return path


def test_edits_add_change_and_remove_services_and_lose_no_request(tmp_path):
    def write_yaml(*entries):
        (tmp_path / "fleet.yaml").write_text(json.dumps({"services": [{"source": "steady.onnx"}, *entries]}))

    def write_config(*names):
        entries = " ".join(f'config {{ name: "{name}" base_path: "three.onnx" }}' for name in names)
        (tmp_path / "models.config").write_text(f"model_config_list {{ {entries} }}")

    def write_json(token):
        keys = {"name": "eas", "model_path": "three.onnx", "processor": "tensorflow_cpu_2.4", "token": token}
        (tmp_path / "eas.json").write_text(json.dumps(keys))

    models.times(tmp_path / "steady.onnx", 2)
    models.times(tmp_path / "three.onnx", 3)
    write_yaml()
    write_config("old")
    with (
        commands.serve(tmp_path / "fleet.yaml", tmp_path / "models.config") as server,
        traffic.steady(server.port, "steady", [traffic.over_eas]) as load,
    ):
        write_json("s3cret-1")
        write_yaml({"source": "eas.json"})
        write_config()
        commands.wait_for(lambda: factor(server, "eas") != 404, 120)
        assert factor(server, "eas") in (401, 503)
        wait_for_factor(server, "eas", 3, "s3cret-1")
        wait_for_factor(server, "old", 404)

        write_json("s3cret-2")
        wait_for_factor(server, "eas", 401, "s3cret-1")
        assert factor(server, "eas", "s3cret-2") == 3

        (tmp_path / "fleet.yaml").write_text("services: [")
        server.wait_for_output("error: the edit is not applied, and every service stays as it was\n")
        write_yaml({"name": "renamed", "source": "late.onnx"})
        server.wait_for_output("every service stays as it was, until renamed builds")
        assert factor(server, "eas", "s3cret-2") == 3

        with_data_file(tmp_path / "late.onnx", "odd name.bin", 4)
        wait_for_factor(server, "renamed", 4)
        wait_for_factor(server, "eas", 404, "s3cret-2")
        (tmp_path / "odd name.bin").write_bytes(np.float32(5).tobytes())
        wait_for_factor(server, "renamed", 5)
        assert "s3cret" not in server.output
    assert (set(load.factors), load.failures) == ({2}, [])


def test_a_group_loses_no_call_while_its_members_are_replaced_even_by_one_that_cannot_load(tmp_path):
    def write_yaml(*entries):
        services = [{"source": "two.onnx", "group": "g", "group_weight": 1} | entry for entry in entries]
        (tmp_path / "fleet.yaml").write_text(json.dumps({"services": services}))

    models.times(tmp_path / "two.onnx", 2)
    guarded = {"name": "guarded", "group": "other", "token_required": True}
    write_yaml({"name": "a"}, {"name": "b"}, guarded)
    with (
        commands.serve(tmp_path / "fleet.yaml", env={"CUDA_VISIBLE_DEVICES": ""}) as server,
        traffic.steady(server.port, "g", [traffic.over_eas] * 3) as load,
    ):
        assert factor(server, "guarded") == 404
        write_yaml({"name": "a"}, guarded | {"token": "s3cret"})
        wait_for_factor(server, "guarded", 2, "s3cret")
        wait_for_factor(server, "b", 404)

        write_yaml({"name": "c", "device": "gpu"})
        server.wait_for_output("Serving a, guarded until Triton has loaded c")
        server.wait_for_output("error: c")
        assert [factor(server, name) for name in ("a", "guarded")] == [2, 401]
        write_yaml({"name": "c"})
        wait_for_factor(server, "a", 404)
        load.wait_for_factor(2)
    assert (set(load.factors), load.failures) == ({2}, [])


def test_a_restart_and_a_rollback_take_their_builds_from_the_repository(tmp_path):
    source, flags = tmp_path / "m", ("--repository", tmp_path / "builds")
    with_data_file(source / "1/model.onnx", "weights", 2)
    (source / "3").mkdir()
    (source / "3/model.onnx").write_text("a copy that stalled")
    with commands.serve(source, *flags) as server:
        assert f"cannot serve version 3 ({source}/3/model.onnx); falling back to version 1" in server.output
        assert factor(server, "m") == 2
        shutil.rmtree(source / "3")
        models.times(source / "2/model.onnx", 3)
        wait_for_factor(server, "m", 3)

    # From here on, whatever tries to open an export fails.
    (tmp_path / "guard").mkdir()
    (tmp_path / "guard/onnx.py").write_text("raise ImportError('an export was opened')")
    paths = os.pathsep.join(filter(None, [str(tmp_path / "guard"), os.environ.get("PYTHONPATH")]))
    with commands.serve(source, *flags, env={"PYTHONPATH": paths}) as server:
        assert "m (unchanged)" in server.output
        assert factor(server, "m") == 3
        shutil.rmtree(source / "2")
        wait_for_factor(server, "m", 2)
        assert "error" not in server.output


def test_a_service_answers_while_another_still_loads_and_a_killed_load_is_repeated_but_a_failed_one_passed_over(
    tmp_path,
):
    source = f"""
    import os, sys, time
    if "triton_python_backend_utils" in sys.modules:
        if not os.path.exists({str(tmp_path / "killed")!r}):
            open({str(tmp_path / "killed")!r}, "w").close()
            os.kill(os.getpid(), 9)
        while not os.path.exists({str(tmp_path / "go")!r}):
            time.sleep(0.05)
        if "/slow.2." in __file__:
            raise RuntimeError("only Triton notices this")

    @register.register_method(output_names=["y"])
    def predict(x):
        return register.add_stage(lambda x: x, x, outputs_count=1)
    """
    slow = write_servable(tmp_path / "slow", source)
    for version in "12":
        (slow / version).mkdir(exist_ok=True)
        (slow / version / "notes").write_text(version)
    port = commands.free_port()
    with commands.start("serve", slow, models.times(tmp_path / "quick.onnx", 2), "--port", port, port=port) as server:
        server.wait_for_output("-> quick.1")
        wait_for_factor(server, "quick", 2)
        assert [server.client().get(path).status for path in ("/readyz", "/api/predict/slow")] == [503, 503]
        (tmp_path / "go").touch()
        server.wait_for_output("Ready on")
        assert "is not healthy; trying again in 1 s" in server.output
        assert "only Triton notices this" in server.output
        assert "slow (version 1, no token)" in server.output
        assert server.client().get("/readyz").status == 200
