"""A service's next versions under steady load, with every answer checked: held, released, rolled back."""

import json
import shutil

from tests.support import commands, models, traffic

NAN_AT_MINUS_ONE = """(float[n, 2] x) => (float[n, 2] y) <float one = {1}, float tiny = {0.000001}>
    { above = Add(x, one) distance = Abs(above) rest = Sub(distance, tiny) y = Sqrt(rest) }"""


def test_bad_versions_are_held_and_a_good_one_is_released_and_rolled_back_with_no_request_lost(tmp_path):
    source, port = tmp_path / "m", commands.free_port()
    source.mkdir()

    def upload(version, write, model):
        write(tmp_path / "staged/model.onnx", model)
        (tmp_path / "staged").rename(source / str(version))

    def held():
        return [one["version"] for one in json.loads(server.client().get("/statusz").body)["services"][0]["held"]]

    arguments = ("serve", source, "--repository", tmp_path / "builds", "--port", port)
    with commands.start(*arguments, port=port) as server:
        server.wait_for_output("Waiting for a model")
        upload(1, models.times, 2)
        server.wait_for_output("Ready on")
        with traffic.steady(port, "m") as before:
            upload(2, models.write_onnx, NAN_AT_MINUS_ONE)  # Only the real requests, which all have a -1, show that.
            server.wait_for_output("version 2 is held: it gives NaN in 'y', where version 1 does not")
            commands.wait_for(held)
            before.wait_for_factor(2)
        assert "Version 2 of m is held: it gives NaN" in commands.run("status", f"http://127.0.0.1:{port}")
        assert 'tritongate_held_version{service="m",version="2"} 1' in server.client().get("/metrics").text

    with commands.start(*arguments, port=port) as server:
        server.wait_for_output("Ready on")
        assert held() == [2]
        with traffic.steady(port, "m") as after:
            upload(3, models.times, 3)
            after.wait_for_factor(3)
            assert held() == []
            shutil.rmtree(source / "3")
            after.wait_for_factor(2)
    assert (set(before.factors), before.failures) == ({2}, [])
    assert (set(after.factors), after.failures) == ({2, 3}, [])
