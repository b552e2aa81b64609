"""Moves servables from a real MindSpore Serving. `make old-server` runs this; its name keeps it out of `make test`."""

import contextlib
import itertools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml

from tests.support import commands, guides, mindspore_server, servables
from tests.support.commands import wait_for
from tritongate import Client

IMAGES = np.random.default_rng(0).integers(256, size=(32, 784)).astype(np.float32)
_LEDGER = """
    def write(number):
        if number < 0:
            raise ValueError("negative")
        with open({path!r}, "a") as file:
            file.write(f"{{number}}\\n")
        return number

    @register.register_method(output_names=["entered"])
    def enter(number):
        entered = register.add_stage(write, number, outputs_count=1)
        return entered
"""


@pytest.fixture
def folder(tmp_path):
    """`ledger` has a side effect, which shows a call that ran on both sides."""
    for name in ("mlp", "add"):
        shutil.copytree(servables.SAMPLES / name, tmp_path / "servables" / name)
    servables.write_servable(tmp_path / "servables/ledger", _LEDGER.format(path=str(tmp_path / "ledger.txt")))
    return tmp_path


@contextlib.contextmanager
def steady_load(port, folder):
    """Yields a dictionary, which gets the client's results at the end."""
    session = onnxruntime.InferenceSession(folder / "servables/mlp/1/mlp.onnx")
    (scores,) = session.run(None, {session.get_inputs()[0].name: IMAGES / np.float32(255)})
    np.savez(folder / "samples.npz", images=IMAGES, labels=scores.argmax(1))
    script = Path(__file__).with_name("steady_client.py")
    command, results = [mindspore_server.python(), "-I", script, str(port), folder / "samples.npz"], {}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout.readline()
        try:
            yield results
        finally:
            results |= json.loads(client.communicate("", 120)[0].splitlines()[-1])


def progress(gateway):
    """Each service's part in the cut-over, as `status` has it."""
    return {one["name"]: one["cutover"] for one in json.loads(gateway.client().get("/statusz").text)["services"]}


def wait_for_calls(gateway, side, count):
    """Until that side has answered `count` more calls to each service."""
    before = progress(gateway)
    for name, cutover in before.items():
        wait_for(
            lambda name=name, start=cutover[side]["requests"]: (
                progress(gateway)[name][side]["requests"] >= start + count
            )
        )


def test_servables_move_under_load_with_no_wrong_answer_and_no_call_run_twice(folder):
    file = folder / "cutover.yaml"

    def save(text):
        (folder / "draft").write_text(text)
        (folder / "draft").replace(file)

    def dial(percent, compared):
        services = {"mlp": {"new_percent": percent, "compare_percent": compared}, "ledger": {"new_percent": percent}}
        save(
            yaml.safe_dump(
                {"old": f"http://127.0.0.1:{rest}", "old_grpc": f"http://127.0.0.1:{grpc}", "services": services}
            )
        )

    with contextlib.ExitStack() as stack:
        old, grpc, rest = stack.enter_context(mindspore_server.serve(folder / "servables", "mlp", "ledger"))
        dial(0, 50)
        sources = folder / "servables/mlp", folder / "servables/ledger"
        gateway = stack.enter_context(commands.serve(*sources, "--cutover", file))
        with steady_load(gateway.port, folder) as results:
            wait_for(lambda: progress(gateway)["mlp"]["compared"]["equal"] >= 50)
            assert [one["new"]["requests"] for one in progress(gateway).values()] == [0, 0]
            for percent in (5, 50, 0, 100):  # With a step back.
                dial(percent, 10)
                wait_for(lambda percent=percent: progress(gateway)["ledger"]["new_percent"] == percent)
                wait_for_calls(gateway, "new" if percent else "old", 20)
            wait_for_calls(gateway, "new", 100)
            settled = progress(gateway)
            wait_for_calls(gateway, "new", 200)
            moved = progress(gateway)
            assert moved["ledger"]["old"]["requests"] == settled["ledger"]["old"]["requests"]
            assert moved["mlp"]["compared"]["different"] == 0
            save("services: {}")
            wait_for(lambda: not any(progress(gateway).values()))
            old.interrupt()
            entered = (folder / "ledger.txt").stat().st_size
            wait_for(lambda: (folder / "ledger.txt").stat().st_size > entered + 1000)
    assert results["wrong"] == []
    assert sorted(map(int, (folder / "ledger.txt").read_text().split())) == list(range(1, results["entries"] + 1))


@pytest.mark.parametrize("over", ["grpc", "rest"])
def test_a_gateway_that_starts_at_100_learns_that_the_old_server_is_open_and_leaves_it_well(folder, over):
    with mindspore_server.serve(folder / "servables", "ledger") as (_, grpc, rest):
        servers = {"old": f"http://127.0.0.1:{rest}", "old_grpc": f"http://127.0.0.1:{grpc}"}
        (folder / "cutover.yaml").write_text(yaml.safe_dump({**servers, "services": {"ledger": {"new_percent": 100}}}))
        url = {"grpc": "mindspore://127.0.0.1:{}/ledger/enter", "rest": "http://127.0.0.1:{}/model/ledger:enter"}[over]
        numbers = itertools.count()
        with (
            commands.serve(folder / "servables/ledger", "--cutover", folder / "cutover.yaml") as gateway,
            # With a token, a caller's own calls cannot show that the old server is open. Only the gateway's probe can.
            Client(url.format(gateway.port), token="unchecked") as client,
        ):

            def is_answered_by_us():
                assert client.predict({"number": np.array(number := next(numbers))})["entered"] == number
                return progress(gateway)["ledger"]["new"]["requests"]

            wait_for(is_answered_by_us, 20)
        with Client(url.format(grpc if over == "grpc" else rest), timeout=20) as client:
            assert client.predict({"number": np.array(last := next(numbers))})["entered"] == last
    assert (folder / "ledger.txt").read_text().split() == list(map(str, range(last + 1)))


def test_the_migration_guide_works_as_written(folder):
    (folder / "requests").mkdir()
    (folder / "requests/body.json").write_text(json.dumps({"instances": [{"x": one.tolist()} for one in IMAGES[:3]]}))
    with (
        mindspore_server.serve(folder / "servables", "mlp", "add") as (_, grpc, rest),
        guides.Reader(folder, grpc, rest) as reader,
    ):
        assert "Equal: " in reader.follow("docs/guides/migrate-mindspore.md")
        urls = f"http://127.0.0.1:{rest}/model/mlp:predict", f"mindspore://127.0.0.1:{reader.port(5500)}/mlp/predict"
        assert "the old server answered" in commands.run("compare", *urls, folder / "requests", status=2)
        body = '{"instances": [{"x1": [[1.0, 2.0], [3.0, 4.0]], "x2": [[1.0, 1.0], [1.0, 1.0]]}]}'
        printed = commands.run("predict", f"http://127.0.0.1:{reader.port(1500)}/model/add:legacy", body, "--json")
        assert json.loads(printed) == {"instances": [{"y": [[0, -1], [-2, -3]]}]}  # Version 2 subtracts.
