"""A real Prometheus scrapes a gateway through a cut-over that goes wrong in several ways. Then everything is queried.

The old side is `tritongate triton` behind a gateway of its own. Its `ranker` has another weight than the new side's.
"""

import contextlib
import json
import re
import time
from types import SimpleNamespace
from urllib.parse import urlencode

import numpy as np
import psutil
import pytest
import yaml

from tests.support import commands, deploy, eas, models
from tests.support.metrics import metric

ROW = eas.encode({"x": np.array([[1, 2]], np.float32)})
DASHBOARD = json.loads((deploy.MONITORING / "dashboard.json").read_text())
PANEL_QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}


def publish(folder, plan):
    """As the kubelet refreshes a ConfigMap: the file is a link through `..data`, which is swapped."""
    version = folder / f"..{time.monotonic_ns()}"
    version.mkdir(parents=True)
    (version / "cutover.yaml").write_text(yaml.safe_dump(plan))
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").replace(folder / "..data")
    if not (file := folder / "cutover.yaml").is_symlink():
        file.symlink_to("..data/cutover.yaml")
    return file


@contextlib.contextmanager
def prometheus(folder, target):
    port = commands.free_port()
    job = {"job_name": "shop", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
    (folder / "prometheus.yaml").write_text(
        yaml.safe_dump(
            {
                "global": {"scrape_interval": "250ms", "evaluation_interval": "2s"},
                "rule_files": [str(deploy.MONITORING / "alerts.yaml")],
                "scrape_configs": [job],
            }
        )
    )
    arguments = ("--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{port}")
    with commands.start(*arguments, command=[deploy.tool("prometheus")], cwd=folder, port=port) as running:
        running.wait_for_output("Server is ready")
        yield running.client()


def query(server, expression):
    """The labels of each series that had a number at any time in the last minutes."""
    now = time.time()
    parameters = urlencode({"query": expression, "start": now - 300, "end": now, "step": 0.1})
    answer = server.get(f"/api/v1/query_range?{parameters}")
    assert answer.status == 200, answer.text
    found = json.loads(answer.text)["data"]["result"]
    return [one["metric"] for one in found if any(value != "NaN" for _, value in one["values"])]


def answers(client):
    with contextlib.suppress(OSError):
        return client.get("/metrics").status == 200


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    sources = [models.times(folder / "ranker.onnx", 2), models.times(folder / "same.onnx", 5)]
    commands.run("build", *sources, "-o", folder / "repository")
    ours, tritons = commands.free_port(), commands.free_port()
    with (
        commands.triton(folder / "repository", "--metrics-port", ours, "--triton-metrics-port", tritons) as triton,
        commands.serve("--triton", f"127.0.0.1:{triton.port}") as gateway,
    ):
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{gateway.port}",
            triton=triton,
            repository=folder / "repository",
            metrics=eas.Client(ours),
            triton_metrics=eas.Client(tritons),
        )


@pytest.fixture(scope="module")
def move(old, tmp_path_factory):
    """Plays the whole story, and keeps what was seen on the way."""
    folder, seen = tmp_path_factory.mktemp("new"), SimpleNamespace()
    status, triton_metrics = eas.Client(commands.free_port()), eas.Client(commands.free_port())
    (folder / "broken.onnx").write_text("no model")
    sources = [models.times(folder / "ranker.onnx", 3), models.times(folder / "same.onnx", 5), folder / "broken.onnx"]
    services = [{"source": str(source), "deadline_ms": 500} for source in sources]
    (folder / "services.yaml").write_text(yaml.safe_dump({"services": services}))

    def plan(percent):
        splits = {name: {"new_percent": percent, "compare_percent": 100} for name in ("ranker", "same", "rankr")}
        return publish(folder / "settings", {"format": 1, "old": old.url, "services": splits})

    options = ("--cutover", plan(0), "--status-port", status.port, "--triton-metrics-port", triton_metrics.port)
    with prometheus(folder, status.port) as seen.prometheus:
        with commands.serve(folder / "services.yaml", *options) as gateway:

            def call_until(expression):
                def call():
                    assert [gateway.client().post(name, ROW).status for name in ("ranker", "same")] == [200, 200]
                    assert gateway.client().post("same", eas.encode({"wrong": np.zeros(1, np.float32)})).status == 400
                    return query(seen.prometheus, expression)

                commands.wait_for(call)

            def probes():
                paths = ("/readyz", "/readyz?service=ranker", "/readyz?service=broken")
                return [[client.get(path).status for path in paths] for client in (gateway.client(), status)]

            seen.probes = probes()
            call_until("tritongate_ready == 1")
            plan(50)
            call_until('tritongate_cutover_requests_total{side="new"} > 5')
            seen.inferences = metric(triton_metrics, "nv_inference_request_success_total")
            (folder / "same.onnx").write_text("no model")
            (hung := gateway.model_process("ranker")).suspend()
            call_until('tritongate_requests_total{status="408"}')
            with contextlib.suppress(psutil.NoSuchProcess):  # The supervisor ends a hung process too.
                hung.kill()
            call_until("tritongate_model_restarts_total > 0")
            call_until('tritongate_failed_updates_total{service="same"} > 0')
            commands.wait_for(lambda: probes() == seen.probes)

            (first := gateway.processes("--model-repository")[0]).kill()
            second, *_ = commands.wait_for(lambda: set(gateway.processes("--model-repository")) - {first})
            second.suspend()  # Or it could be back before the gateway has missed it.
            commands.wait_for(lambda: probes() == [[200, 503, 503]] * 2)
            call_until("tritongate_triton_restarts_total > 0 and tritongate_ready == 0")
            second.resume()
            gateway.wait_for_output("Triton is ready again")
            commands.wait_for(lambda: probes() == seen.probes and answers(triton_metrics))

            commands.wait_for(lambda: 'memory_bytes{service="ranker"}' in status.get("/metrics").text)
            url = f"http://127.0.0.1:{gateway.port}"
            seen.tables, seen.output = commands.run("status", url), gateway.output
            seen.status = json.loads(commands.run("status", f"http://127.0.0.1:{status.port}", "--json"))
        commands.wait_for(lambda: query(seen.prometheus, deploy.alert_rules()["TritongateDown"]["expr"]))
        yield seen


def test_serve_says_where_unlisted_calls_go_and_warns_of_a_misspelt_name(move):
    assert move.output.count("Calls that the cut-over file does not list go to http://127.0.0.1") == 1
    assert move.output.count("lists 'rankr', which is no service of ours; did you mean 'ranker'?") == 1


def test_both_ports_answer_for_one_service_and_the_embedded_triton_can_be_scraped(move):
    assert move.probes == [[200, 200, 503]] * 2
    assert move.inferences > 0


def test_status_shows_each_service_its_incidents_and_the_output_that_differs(move):
    services = {one["name"]: one for one in move.status["services"]}
    assert {name: (one["state"], one["model_restarts"], one["failed_updates"]) for name, one in services.items()} == {
        "broken": ("not ready", 0, 1),
        "ranker": ("ready", 1, 0),
        "rankr": ("not served", None, None),
        "same": ("ready", 0, 1),
    }
    assert move.status["triton_restarts"] == 1
    assert 5 < services["ranker"]["memory_mb"] < 500 and services["broken"]["memory_mb"] is None
    assert services["same"]["cutover"]["compared"]["different"] == 0
    assert re.search(r"^ranker +100% +0 +[1-9].* 2 in y$", move.tables, re.MULTILINE), move.tables


@pytest.mark.parametrize("panel", PANEL_QUERIES)
def test_a_panel_has_data(move, panel):
    expression = PANEL_QUERIES[panel].replace("$__rate_interval", "1m").replace("$job", "shop")
    assert query(move.prometheus, expression.replace("$service", "ranker|same"))


def test_the_dashboard_s_variables_have_values(move):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found[variable["name"]] = {one[label] for one in query(move.prometheus, selector.replace("$job", "shop"))}
    assert found["job"] == {"shop"} and found["service"] >= {"ranker", "same", "broken"}


@pytest.mark.parametrize(
    ("alert", "services"),
    [
        ("Down", {None}),
        ("NotReady", {None}),
        ("ServiceNotReady", {"broken", "ranker", "same"}),
        ("ModelRestarted", {"ranker"}),
        ("TritonRestarted", {None}),
        ("UpdateFailed", {"broken", "same"}),
        ("AnswersDiffer", {"ranker"}),
        ("CutoverErrors", {"same"}),
        ("FallingBack", {"ranker", "same"}),
    ],
)
def test_an_alert_s_condition_held_for_the_services_that_it_concerns(move, alert, services):
    found = query(move.prometheus, deploy.alert_rules()[f"Tritongate{alert}"]["expr"])
    assert {one.get("service") for one in found} - {"rankr"} == services


def test_the_gateway_itself_saw_the_model_die(move):
    found = query(move.prometheus, deploy.alert_rules()["TritongateModelDied"]["expr"])
    assert "ranker" in {one["service"] for one in found}


@pytest.mark.parametrize("alert", ["Errors", "Queueing"])
def test_an_alert_on_load_has_a_figure_to_hold_against_its_threshold(move, alert):
    figure, _, _ = deploy.alert_rules()[f"Tritongate{alert}"]["expr"].rpartition(" > ")
    assert query(move.prometheus, figure)


def test_the_figure_that_the_chart_scales_on_follows_the_gateway_s_load(move):
    assert query(move.prometheus, "tritongate:requests_in_flight:avg1m > 0")


def test_triton_alone_serves_its_own_metrics_and_counts_its_incidents(old, move):
    assert metric(old.triton_metrics, "nv_inference_request_success_total") > 0
    old.triton.model_process("same").kill()
    (old.repository / "ranker.2").mkdir()
    commands.wait_for(lambda: metric(old.metrics, "tritongate_model_restarts_total", service="same") == 1)
    commands.wait_for(lambda: metric(old.metrics, "tritongate_failed_updates_total", service="ranker") == 1)
