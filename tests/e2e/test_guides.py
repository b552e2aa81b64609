"""The README and the guides, followed from the pages themselves. A second gateway stands in for the old server."""

import contextlib
import json
import re
import shutil
import signal

import numpy as np
import pytest
import yaml

from tests.support import commands, corpus, deploy, eas, guides, models, servables
from tests.support.commands import wait_for
from tritongate import Client

GUIDES = corpus.ROOT / "docs" / "guides"
UNITS = deploy.DEPLOY / "systemd"
X = {"x": np.array([[1, 2]], np.float32)}


def write_models(folder):
    models.times(folder / "models/ranker/7/model.onnx", 3)
    models.times(folder / "models/recall/1/model.onnx", 5)
    shutil.copytree(servables.SAMPLES, folder / "servables")
    (folder / "requests").mkdir()


def write_service_jsons(folder, models_at):
    (folder / "services").mkdir()
    for name, access in {"ranker": {"generate_token": True}, "recall": {"token": "recall-token"}}.items():
        service = {"name": name, "model_path": f"{models_at}/{name}/", "processor": "tensorflow_gpu_2.4", **access}
        (folder / "services" / f"{name}.json").write_text(json.dumps(service))


def y_of(port, service="ranker", token=""):
    return eas.Client(port, token).predict(service, X)["y"].tolist()


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """It also has `legacy`, which no guide moves."""
    write_models(folder := tmp_path_factory.mktemp("old"))
    with commands.serve("models/ranker", "legacy=models/recall", "servables/mlp", cwd=folder) as server:
        yield server


@pytest.fixture(scope="module")
def at_the_end():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def reader(tmp_path, old, at_the_end):
    """A server takes some seconds to stop, so it does that beside the next test."""
    write_models(tmp_path)
    yield (reader := at_the_end.enter_context(guides.Reader(tmp_path, old.port)))
    for server in reader.servers.values():
        server.process.terminate()


@pytest.fixture(scope="module")
def after_readme(tmp_path_factory):
    """A reader whose server from the README still runs, and what the README's commands printed."""
    write_models(folder := tmp_path_factory.mktemp("readme"))
    (folder / "request.json").write_text('{"x": [[1, 2]]}')
    with guides.Reader(folder) as reader:
        yield reader, reader.follow("README.md")


def test_every_guide_with_something_to_run_is_followed_here():
    runnable = {page.name for page in GUIDES.glob("*.md") if guides.has_steps(page.read_text())}
    with open(__file__) as this:
        assert runnable == set(re.findall(r'GUIDES / "(\S+\.md)"', this.read()))


def test_the_readmes_commands_print_what_it_shows(after_readme):
    _, printed = after_readme
    _, shown = guides.blocks((corpus.ROOT / "README.md").read_text())[-1]
    assert "[[3., 6.]]" in printed and shown in printed


def test_the_sizing_guide_measures_a_capacity(reader):
    """Briefly, and with a p99 that any machine meets. test_tune.py has the search."""
    (reader.folder / "request.json").write_text('{"x": [[1, 2]]}')
    ((_, script),) = guides.blocks((GUIDES / "sizing.md").read_text())
    printed = reader.shell(f"{script.strip()} --p99-ms 100000 --minutes 0.01")
    assert re.search(r"Capacity +[\d.]+ requests a second", printed) and re.search(r"Hosts +\d+ for 5000", printed)


def test_troubleshooting_starts_with_each_services_state(after_readme):
    reader, _ = after_readme
    assert re.search(r"ranker .*ready", reader.follow(GUIDES / "troubleshooting.md"))


def test_a_version_is_released_and_taken_back_and_sighup_stops_the_server(after_readme):
    reader, _ = after_readme
    models.times(reader.folder / "staging/8/model.onnx", 4)
    (reader.folder / "rejected").mkdir()
    for _, expected in zip(reader.steps(GUIDES / "operations.md"), ([[4, 8]], [[3, 6]]), strict=True):
        wait_for(lambda expected=expected: y_of(reader.port(8080)) == expected)
    server = reader.servers["serve"].process
    server.send_signal(signal.SIGHUP)
    assert server.wait(60) == 0


def test_every_client_gets_the_answer(reader):
    _, *gateway_calls, _, triton_call = reader.steps(GUIDES / "calling.md")
    answers = [re.findall(r"\[3\.0?,? ?6\.0?\]", printed) for printed in (*gateway_calls, triton_call)]
    assert list(map(len, answers)) == [2, 1, 1, 1]


def assert_finds_the_old_server_equal(printed, old):
    """As `compare`'s OLD side, which is the one that gets TRITONGATE_OLD_TOKEN."""
    assert re.search(rf"^old .*:{old.port}/", printed, re.MULTILINE) and "Equal: " in printed


def assert_migrates(reader, port, service, call):
    """The guide's gateway passes `legacy` on, finds the service's answers equal, and takes it over at 100."""
    gateway = eas.Client(reader.port(port))
    assert y_of(gateway.port, "legacy") == [[5, 10]]

    def counted_after_a_call(metric, label):
        call()
        lines = gateway.get("/metrics").text.splitlines()
        return any(
            line.startswith(metric) and label in line and f'service="{service}"' in line
            for line in lines
            if not line.endswith(" 0.0")
        )

    wait_for(lambda: counted_after_a_call("tritongate_compared_total", 'result="equal"'))
    file = reader.folder / "cutover.yaml"
    file.write_text(re.sub(r"new_percent: \d+", "new_percent: 100", file.read_text()))
    wait_for(lambda: counted_after_a_call("tritongate_cutover_requests_total", 'side="new"'))


def test_the_eas_guide_moves_a_fleet(reader, old):
    write_service_jsons(reader.folder, "../models")
    (reader.folder / "requests/warm_up.bin").write_bytes(eas.encode(X))
    assert_finds_the_old_server_equal(reader.follow(GUIDES / "migrate-eas.md"), old)
    assert_migrates(reader, 8080, "ranker", lambda: y_of(reader.port(8080), token="ranker-token"))


def test_the_tf_serving_guide_moves_a_fleet(reader, old):
    entries = "".join(f'config {{ name: "{name}" base_path: "models/{name}" }}' for name in ("ranker", "recall"))
    (reader.folder / "models.config").write_text(f"model_config_list {{ {entries} }}")
    (reader.folder / "requests/body.json").write_text('{"instances": [[1.0, 2.0]]}')
    assert_finds_the_old_server_equal(reader.follow(GUIDES / "migrate-tf-serving.md"), old)
    with Client(f"grpc://127.0.0.1:{reader.port(8500)}/ranker") as client:
        assert_migrates(reader, 8501, "ranker", lambda: client.predict(X))


def test_the_mindspore_guide_moves_a_fleet(reader, old):
    instance = {"x": list(range(784))}
    (reader.folder / "requests/body.json").write_text(json.dumps({"instances": [instance]}))
    assert_finds_the_old_server_equal(reader.follow(GUIDES / "migrate-mindspore.md"), old)
    with Client(f"mindspore://127.0.0.1:{reader.port(5500)}/mlp/classify") as client:
        assert_migrates(reader, 1500, "mlp", lambda: client.predict(instance))


def test_the_cutover_guide_shares_a_services_calls_and_explains_a_difference(reader):
    models.times(reader.folder / "models/ranker/7/model.onnx", 4)
    steps = reader.steps(GUIDES / "cutover.md")
    _, _, status = next(steps), next(steps), next(steps)
    assert re.search(r"ranker +new +5%", status)
    assert y_of(reader.port(8080), "legacy") == [[5, 10]]
    recording = reader.folder / "requests.jsonl"
    wait_for(lambda: y_of(reader.port(8080)) and recording.exists() and recording.read_text().endswith("\n"))
    with pytest.raises(AssertionError, match=r"y +DIFFERS .*: old 6\.0, new 8\.0"):  # `compare` exits with 1.
        next(steps)


def test_the_ranking_guide_scores_a_list_alike_in_both_forms(reader):
    shutil.copytree(
        corpus.ROOT / "examples/ranking", reader.folder / "examples/ranking", ignore=shutil.ignore_patterns("model")
    )
    _, example, raw, raw_and_packed, from_shell = reader.steps(GUIDES / "ranking.md")
    assert "red running shoes" in example
    assert raw_and_packed == raw * 2
    first_score = float(re.search(r"-?\d+\.\d+", raw)[0])
    assert float(re.search(r"-?\d+\.\d+", from_shell)[0]) == pytest.approx(first_score, abs=1e-4)


def test_the_chart_takes_the_deployment_guides_values(reader):
    write_service_jsons(reader.folder, "s3://models")
    (reader.folder / "deploy").symlink_to(deploy.DEPLOY)
    services = []
    for _ in reader.steps(GUIDES / "deployment.md"):
        if (file := reader.folder / "values.yaml").exists():
            values = yaml.safe_load(file.read_text())
            assert ("Service", "gateway") in deploy.render(values)
            services.append([service["name"] for service in values["services"]])
    assert services == [["ranker"], ["ranker", "recall"]]
    assert (reader.folder / "tokens.txt").read_text() == "recall: recall-token\n"


def unit_command(reader, unit, key):
    text = reader.localize((UNITS / f"{unit}.service").read_text()).replace("\\\n", "")
    return re.search(rf"^{key}=-?(.+)", text, re.MULTILINE)[1]


def set_up_one_machine(reader):
    """Does the guide up to the point where systemd would start the units, and returns its other steps."""
    shutil.copytree(reader.folder / "models", reader.folder / "srv/models")
    (reader.folder / "var/lib/tritongate").mkdir(parents=True)  # As StateDirectory does.
    steps = reader.steps(GUIDES / "one-machine.md")
    next(steps), next(steps)
    return steps


def test_the_systemd_unit_serves_the_guides_fleet_behind_its_token(reader):
    rest = set_up_one_machine(reader)
    reader.shell(unit_command(reader, "tritongate", "ExecStart"))
    list(rest)
    assert y_of(reader.port(8080), token="my-token") == [[3, 6]]
    assert eas.Client(reader.port(8080)).get("/api/predict/ranker").status == 401


def test_the_two_systemd_units_serve_it_too_and_reload_a_new_version(reader):
    rest = set_up_one_machine(reader)
    reader.shell(unit_command(reader, "tritongate-triton", "ExecStartPre"))
    reader.shell(unit_command(reader, "tritongate-triton", "ExecStart"))
    reader.shell(unit_command(reader, "tritongate-gateway", "ExecStart"))
    list(rest)
    assert eas.Client(reader.port(8080)).get("/api/predict/ranker").status == 401
    models.times(reader.folder / "srv/models/ranker/8/model.onnx", 4)
    reader.shell(unit_command(reader, "tritongate-triton", "ExecReload"))
    wait_for(lambda: y_of(reader.port(8080), token="my-token") == [[4, 8]])


def test_systemd_finds_no_mistake_in_the_units(tmp_path):
    guides.require("systemd-analyze")
    for unit in UNITS.glob("*.service"):
        (tmp_path / unit.name).write_text(guides.Reader(tmp_path).localize(unit.read_text()))
    printed = commands.run("verify", *tmp_path.glob("*.service"), command=["systemd-analyze"])
    assert "tritongate" not in printed  # An unknown key is only a warning, and other units may have their own.
