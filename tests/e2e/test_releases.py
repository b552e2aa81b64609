"""A service's next versions under steady load, with every answer checked: held, dialled up, and rolled back."""

import json
import shutil

from tests.support import commands, models, traffic

NAN_AT_MINUS_ONE = """(float[n, 2] x) => (float[n, 2] y) <float one = {1}, float tiny = {0.000001}>
    { above = Add(x, one) distance = Abs(above) rest = Sub(distance, tiny) y = Sqrt(rest) }"""


def test_a_bad_version_is_held_and_a_good_one_is_dialled_up_and_rolled_back_with_no_request_lost(tmp_path):
    source, port = tmp_path / "m", commands.free_port()
    source.mkdir()

    def upload(version, write, model):
        write(tmp_path / "staged/model.onnx", model)
        (tmp_path / "staged").rename(source / str(version))

    def status():
        return json.loads(server.client().get("/statusz").body)["services"][0]

    def dial(percent):
        canary = {} if percent is None else {"m": {"old_version": 1, "new_percent": percent, "compare_percent": 10}}
        (tmp_path / "cutover.yaml").write_text(json.dumps({"services": canary}))

    def wait_for_both(load, percent):
        commands.wait_for(lambda: (status()["cutover"] or {}).get("new_percent") == percent)
        start = len(load.factors)
        commands.wait_for(lambda: set(load.factors[start:]) >= {2, 3})

    dial(None)
    arguments = ("serve", source, "--repository", tmp_path / "builds", "--cutover", tmp_path / "cutover.yaml")
    with commands.start(*arguments, "--port", port, port=port) as server:
        server.wait_for_output("Waiting for a model")
        upload(1, models.times, 2)
        server.wait_for_output("Ready on")
        with traffic.steady(port, "m") as before:
            upload(2, models.write_onnx, NAN_AT_MINUS_ONE)  # Only the real requests, which all have a -1, show that.
            server.wait_for_output("version 2 is held: it gives NaN in 'y', where version 1 does not")
            commands.wait_for(lambda: status()["held"])
            assert "Version 2 of m is held: it gives NaN" in commands.run("status", f"http://127.0.0.1:{port}")
            assert 'tritongate_held_version{service="m",version="2"} 1' in server.client().get("/metrics").text
            dial(5)
            upload(3, models.times, 3)
            wait_for_both(before, 5)
            dial(50)
            wait_for_both(before, 50)

    with commands.start(*arguments, "--port", port, port=port) as server:
        server.wait_for_output("Ready on")
        with traffic.steady(port, "m") as after:
            wait_for_both(after, 50)
            dial(100)
            after.wait_for_factor(3)
            dial(None)
            server.wait_for_output("Unloaded m.1")
            assert status()["held"] == []
            shutil.rmtree(source / "3")  # The restart has lost the requests that showed version 2's fault.
            after.wait_for_factor(2)
            assert [one["version"] for one in status()["held"]] == [2]
    for load in (before, after):
        assert (set(load.factors), load.failures) == ({2, 3}, [])
