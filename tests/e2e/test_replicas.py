"""One gateway in front of two real Tritons, under steady load."""

import os
import signal

import psutil
import pytest

from tests.support import commands, models, traffic


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("replicas")
    for name, factor, repository in (("both", 2, "a"), ("both", 2, "b"), ("early", 3, "b")):
        commands.run("build", models.times(root / f"{name}.onnx", factor), "-o", root / repository)
    return root


def server_of(running):
    return next(child for child in psutil.Process(running.process.pid).children() if child.name() == "tritonserver")


def test_load_spreads_and_no_request_is_lost_to_a_replica_that_lacks_the_model_hangs_or_dies(folder):
    with (
        commands.triton(folder / "a", "--fixed") as first,
        commands.triton(folder / "b", "--fixed") as second,
        commands.serve("--triton", f"127.0.0.1:{first.port}", "--triton", f"127.0.0.1:{second.port}") as gateway,
        traffic.steady(gateway.port, "both") as both,
        traffic.steady(gateway.port, "early") as early,
    ):

        def wait_until_used(triton):
            before = commands.statistics(triton.port, "both.1.serving_default").inference_count
            commands.wait_for(
                lambda: commands.statistics(triton.port, "both.1.serving_default").inference_count > before
            )

        wait_until_used(second)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            wait_until_used(first)
            server = server_of(first)
            os.kill(server.pid, number)
            both.wait_for_factor(2)
            early.wait_for_factor(3)
            if number == signal.SIGSTOP:
                server.resume()
    assert (set(both.factors), set(early.factors), both.failures, early.failures) == ({2}, {3}, [], [])
