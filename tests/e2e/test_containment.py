"""A request that crashes its model, a slow service, a replaced file and a full disk each harm nothing else."""

import json
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support import commands, eas, models, traffic

# On x86, dividing the lowest integer by -1 ends the process. So this one doubles, unless it is given that.
DIVIDE = """(float[n, 2] x) => (float[n, 2] y)
    <float two = {2}, float limit = {-1e18}, int64 one = {1}, int64 minus = {-1}> {
    fatal = Less(x, limit)
    divisor = Where(fatal, minus, one)
    whole = Cast<to = 7>(x)
    quotient = Div(whole, divisor)
    back = Cast<to = 1>(quotient)
    y = Mul(back, two)
}"""
USER_AND_ITEMS = "(float[n, 2] user, float[n, 2] items) => (float[n, 2] y) { y = Mul(user, items) }"


def fatal(rows=1):
    return eas.encode({"x": np.full((rows, 2), -(2.0**63), np.float32)})


def write_fleet(folder, *services):
    (folder / "fleet.yaml").write_text(json.dumps({"services": services}))
    return folder / "fleet.yaml"


def require_every_row_count(server):
    for rows in (1, 8, 9, 300, 5000):
        inputs = {"user": np.array([[2, 3]], np.float32), "items": np.arange(rows * 2, dtype="f").reshape(rows, 2)}
        assert np.array_equal(server.client().predict("pairs", inputs)["y"], inputs["user"] * inputs["items"])


def send_until_refused(server, body):
    """As the Java and Go SDKs do: again at once, on another connection. While the model is away, all get a 503."""
    refusals = []

    def refused_often():
        response = server.client().post("divide", body)
        if response.status != 503:
            assert (response.status, "crashed service 'divide' twice" in response.text) == (400, True), response
            refusals.append(response)
        return len(refusals) == 10  # Enough to reach both workers.

    commands.wait_for(refused_often)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("containment")
    models.write_onnx(root / "divide.onnx", DIVIDE)
    models.write_onnx(root / "pairs.onnx", USER_AND_ITEMS)
    models.slow(root / "slow.onnx")
    models.times(root / "double.onnx", 2)
    models.times(root / "scale.onnx", 2)
    return root


@pytest.fixture(scope="module")
def server(folder):
    fleet = write_fleet(
        folder,
        {"source": "divide.onnx", "batching": "on"},
        {"source": "pairs.onnx", "batching": "on", "max_batch_size": 8},
        {"source": "slow.onnx"},
        {"source": "scale.onnx", "max_batch_size": 2},
    )
    with commands.serve(fleet, "--workers", 2, "--max-flight-mb", 16) as running:
        yield running


def test_a_request_kills_its_model_twice_at_most_and_those_beside_it_are_not_refused(server):
    with traffic.steady(server.port, "divide") as load:
        send_until_refused(server, fatal())
        load.wait_for_factor(2)
    assert server.output.count("divide.1 died or hung") <= 2
    assert set(load.factors) == {2}
    assert set(load.failures) <= traffic.UNAVAILABLE


def test_a_call_on_a_thread_of_a_killed_process_is_not_left_waiting_or_held_against_its_caller(server):
    def call():
        return server.client().post("slow", eas.encode({"x": np.ones(1, np.float32), "steps": np.array(3000)})).status

    process = server.model_process("slow")
    idle = process.cpu_times().user
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(call)
        commands.wait_for(lambda: process.cpu_times().user > idle + 0.1)
        process.kill()
        assert status.result() in (200, 503)
    commands.wait_for(lambda: status.result() == 200 or call() == 200)


def test_a_packed_model_takes_inputs_with_different_row_counts_at_any_size(server):
    require_every_row_count(server)


def test_a_split_request_gets_one_set_of_weights_while_the_file_is_replaced(server, folder):
    def factors():
        return np.unique(server.client().predict("scale", {"x": np.ones((400, 2), np.float32)})["y"]).tolist()

    assert factors() == [2]
    models.times(folder / "staged.onnx", 3).replace(folder / "scale.onnx")
    seen = []
    commands.wait_for(lambda: seen.append(factors()) or seen[-1] != [2])
    assert seen[-1] == [3]


def test_a_slow_service_s_backlog_leaves_memory_for_the_others(server):
    def call():
        body = json.dumps({"inputs": {"x": [1] * 10_000, "steps": 1}})
        return server.client().request("POST", "/v1/models/slow:predict", body.ljust(1 << 17))

    def probe():
        body = json.dumps({"instances": [[1, 2]]}).ljust(1 << 17)
        return server.client().request("POST", "/v1/models/scale:predict", body).status

    process = server.model_process("slow")
    with ThreadPoolExecutor(48) as pool:
        process.suspend()
        try:
            calls = [pool.submit(call) for _ in range(48)]  # Each counts as 1 MB, and each worker's share is 12 MB.
            commands.wait_for(lambda: sum(one.done() for one in calls) >= 24)
            statuses = {probe() for _ in range(8)}
        finally:
            process.resume()
    assert statuses == {200}
    assert any("holds its share of --max-flight-mb" in one.result().text for one in calls)


@pytest.fixture(scope="module")
def replicas(folder):
    """Plain repositories. With --fixed, a model's death takes its whole Triton along, as on a native backend."""
    fleet = write_fleet(
        shutil.copytree(folder, folder / "plain", ignore=shutil.ignore_patterns("plain")),
        {"source": "divide.onnx", "batching": "on", "max_batch_size": 4},
        {"source": "pairs.onnx", "batching": "on", "max_batch_size": 8},
        {"source": "double.onnx", "rate_limit": 1},
    )
    commands.run("build", fleet, "-o", folder / "repository")
    with (
        commands.triton(folder / "repository", "--fixed") as first,
        commands.triton(folder / "repository", "--fixed") as second,
        commands.triton(folder / "repository", "--fixed") as third,
    ):
        yield first, second, third


def addresses(tritons):
    return [word for triton in tritons for word in ("--triton", f"127.0.0.1:{triton.port}")]


def test_a_full_disk_and_a_mistyped_token_break_nothing_and_open_nothing(replicas, tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode:
        pytest.skip("a small TMPDIR needs user namespaces")
    (tmp_path / "tokens").write_text("Divide: s3\ns3cret: pairs\n")
    mount = 'mount -t tmpfs -o size=64m tmpfs "$TMPDIR" && exec "$@"'
    options = ["--workers", 2, "--token-file", tmp_path / "tokens", "--access-log", "/dev/full"]
    row = eas.encode({"x": np.ones((1, 2), np.float32)})
    with (
        tempfile.TemporaryDirectory() as small,
        commands.serve(
            *addresses(replicas[:1]),
            *options,
            command=("unshare", "-Urm", "sh", "-c", mount, "sh", *commands.COMMAND),
            env={"TMPDIR": small},
        ) as gateway,
    ):
        assert gateway.client().post("double", row).status == 401  # The mistyped line may have been meant for it.
        gateway.wait_for_output("is no service of Triton's")
        (tmp_path / "tokens").write_text("Divide: s3\n")
        commands.wait_for(lambda: all(gateway.client().get("/v1/models/pairs").status == 200 for _ in range(24)))

        with pytest.raises(OSError, match="No space"):
            Path(f"/proc/{gateway.process.pid}/root{small}/filler").write_bytes(bytes(64 << 20))
        statuses = []
        commands.wait_for(lambda: statuses.append(gateway.client().post("double", row).status) or 429 in statuses)
        assert set(statuses) == {200, 429}
        counted = f'service="double",status="200",version="1"}} {statuses.count(200)}.0'
        commands.wait_for(lambda: all(counted in gateway.client().get("/metrics").text for _ in range(8)))
        assert {gateway.client().get("/readyz").status for _ in range(8)} == {200}
        gateway.wait_for_output("lines are lost")

        assert gateway.client().post("divide", row).status == 401
        assert gateway.client("s3").post("divide", row).status != 401
        assert "s3" not in gateway.output
        require_every_row_count(gateway)


def test_a_request_ends_two_replicas_at_most_and_no_other_call_is_lost(replicas):
    with commands.serve(*addresses(replicas), "--workers", 2) as gateway:
        require_every_row_count(gateway)
        before = {triton.model_process("divide") for triton in replicas}
        with traffic.steady(gateway.port, "divide") as load:
            send_until_refused(gateway, fatal(rows=40))
            load.wait_for_factor(2)
    assert any(process.is_running() and process.status() != "zombie" for process in before)
    assert (set(load.factors), load.failures) == ({2}, [])
