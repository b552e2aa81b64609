"""The alert rules as promtool reads them, the PodMonitors, and the cut-over file in the chart and in Compose."""

import base64

import pytest
import trustme
import yaml

from tests.support import commands, deploy
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.finishing import PlanInForce

ALERTS = deploy.MONITORING / "alerts.yaml"
LEAST = {"services": [{"name": "ranker", "source": "s3://models/ranker/"}]}
OLD = "https://old.invalid"
CA = trustme.CA().cert_pem.bytes().decode()
MOVING = {
    **LEAST,
    "cutover": {
        "old": OLD,
        "old_ca": "old.pem",
        "old_address": "192.0.2.1",
        "services": {"no": {"new_percent": 0.5, "atol": 1e-7}, "team/b": {"old": "http://[::1]:81"}, "c": {}},
    },
    "cutoverCAs": {"old.pem": CA},
}

# Each series has a value a minute, for an hour. `at` is when the alert fires, and `quiet` when it must not.
_REQUESTS = 'tritongate_requests_total{{service="{}",status="{}"}}'.format
_QUEUE = 'tritongate_queue_seconds_bucket{{service="{}",le="{}"}}'.format
_CUTOVER = 'tritongate_cutover_requests_total{{service="a",side="{}",result="{}"}}'.format
CASES = {
    "TritongateDown": (
        {'up{instance="a"}': "1x9 0x50", 'tritongate_ready{instance="a"}': "1x9", 'up{instance="other"}': "0x60"},
        {"at": 13, "quiet": [11], "labels": {"instance": "a"}, "summary": "The gateway at a cannot be scraped"},
    ),
    "TritongateNotReady": (
        {'tritongate_ready{instance="a"}': "1x60", 'tritongate_ready{instance="b"}': "0x2 1x6 0x10 1x40"},
        {"at": 16, "quiet": [2, 13, 22], "summary": "Triton is away, still loading, or has no service"},
    ),
    "TritongateServiceNotReady": (
        {'tritongate_service_ready{service="a"}': "1x9 0x10 1x40", 'tritongate_service_ready{service="b"}': "1x60"},
        {"at": 16, "quiet": [13, 22], "summary": "a cannot answer; the log of its build or of Triton has the cause"},
    ),
    "TritongateErrors": (
        {
            _REQUESTS("a", 200): "0+90x60",
            _REQUESTS("a", 450): "0x9 10+10x20 210x30",
            _REQUESTS("b", 200): "0+1000x60",
            _REQUESTS("b", 400): "0+1000x60",
            _REQUESTS("b", 500): "0+1x60",
        },
        {"at": 20, "quiet": [12, 45], "summary": "10% of the requests to a fail"},
    ),
    "TritongateQueueing": (
        {
            _QUEUE("a", 0.1): "0+50x60",
            _QUEUE("a", 1.0): "0+100x60",
            _QUEUE("a", "+Inf"): "0+100x60",
            _QUEUE("b", 0.1): "0+95x60",
            _QUEUE("b", 1.0): "0+100x60",
            _QUEUE("b", "+Inf"): "0+100x60",
        },
        {"at": 15, "quiet": [8], "summary": "Requests wait over 100 ms for a; add instances or replicas"},
    ),
    "TritongateModelRestarted": (
        {'tritongate_model_restarts_total{service="a"}': "0x9 1x50"},
        {"at": 11, "quiet": [9, 30], "summary": "A process of a died or hung"},
    ),
    "TritongateTritonRestarted": (
        {'tritongate_triton_restarts_total{instance="a"}': "0x9 1x50"},
        {"at": 11, "quiet": [9, 30], "summary": "Triton failed, and was started again"},
    ),
    "TritongateTritonRestarted under the chart": (
        {
            'kube_pod_container_status_restarts_total{container="triton",namespace="ours"}': "0x9 1x50",
            'kube_pod_container_status_restarts_total{container="triton",namespace="other"}': "0+1x60",
            'tritongate_ready{namespace="ours"}': "1x60",
        },
        {"at": 11, "quiet": [9, 30], "summary": "Triton failed, and was started again"},
    ),
    "TritongateModelDied": (
        {'tritongate_crashed_calls_total{service="a"}': "_x10 3x50"},
        {
            "at": 11,
            "quiet": [9, 30],
            "summary": "A call to a lost its model's process; Triton's log has the cause",
        },
    ),
    "TritongateUpdateFailed": (
        {'tritongate_failed_updates_total{service="a"}': "0x19 1x40"},
        {"at": 21, "quiet": [5, 40], "summary": "An update of a failed; the log has the cause"},
    ),
    "TritongateUpdateFailed before the first scrape": (
        {'tritongate_failed_updates_total{instance="a"}': "_x10 1x50"},
        {
            "at": 11,
            "quiet": [5, 30],
            "summary": "An update of the settings or the repository failed; the log has the cause",
        },
    ),
    "TritongateVersionHeld": (
        {'tritongate_held_version{service="a",version="2"}': "_x10 1x10"},
        {
            "at": 11,
            "quiet": [9, 30],
            "labels": {"version": "2"},
            "summary": "Version 2 of a is held; `tritongate status` or the build's output says why",
        },
    ),
    "TritongateAnswersDiffer": (
        {
            'tritongate_compared_total{service="a",result="different"}': "0x9 1x50",
            'tritongate_compared_total{service="b",result="different"}': "0x60",
            'tritongate_compared_total{service="b",result="inconclusive"}': "0+5x60",
            'tritongate_compared_total{service="canary",result="different"}': "0+5x10 50x50",
            'tritongate_cutover_old_version{service="canary"}': "7x10",
        },
        {
            "at": 11,
            "quiet": [9, 30],
            "summary": "a answers differently from the old server; `tritongate status` names the output",
        },
    ),
    "TritongateCutoverErrors": (
        {
            _CUTOVER("old", "ok"): "0+80x60",
            _CUTOVER("old", "error"): "0x9 20+20x20 420x30",
            _CUTOVER("new", "ok"): "0+99x60",
            _CUTOVER("new", "error"): "0+1x60",
        },
        {
            "at": 20,
            "quiet": [12, 45],
            "labels": {"side": "old"},
            "summary": "20% of the old side's replies for a are errors",
        },
    ),
    "TritongateFallingBack": (
        {
            'tritongate_fallbacks_total{service="a"}': "0x9 1+1x10 11x40",
            'tritongate_fallbacks_total{service="b"}': "0x9 50x50",
        },
        {"at": 16, "quiet": [12, 30], "summary": "a keeps failing here, and the old server answers in its place"},
    ),
}


def promtool(*arguments):
    return commands.run(*arguments, command=[deploy.tool("promtool")])


def test_the_rules_pass_promtool_and_each_has_a_case():
    assert "SUCCESS" in promtool("check", "rules", ALERTS)
    assert deploy.alert_rules().keys() == {name.split()[0] for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_an_alert_fires_when_it_should_and_only_then(name, tmp_path):
    (series, case), alert = CASES[name], name.split()[0]
    service = {"service": "a"} if any('service="a"' in one for one in series) else {}
    labels = {**deploy.alert_rules()[alert]["labels"], **service, **case.get("labels", {})}
    firing = {"exp_labels": labels, "exp_annotations": {"summary": case["summary"]}}
    expected = {case["at"]: [firing], **{minute: [] for minute in case["quiet"]}}
    test = {
        "interval": "1m",
        "input_series": [{"series": one, "values": values} for one, values in series.items()],
        "alert_rule_test": [
            {"eval_time": f"{minute}m", "alertname": alert, "exp_alerts": alerts} for minute, alerts in expected.items()
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yaml")


def test_gpu_pods_scale_on_the_requests_that_the_release_s_gateways_hold(tmp_path):
    def scaled_on(**triton):
        objects = deploy.render({**LEAST, "triton": {"autoscaling": {"enabled": True}, **triton}})
        return objects["HorizontalPodAutoscaler", "triton"]["spec"]["metrics"]

    assert [one["type"] for one in scaled_on(gpus=0)] == ["Resource"]
    metric = scaled_on(gpus=1)[1]["external"]["metric"]
    ((label, release),) = metric["selector"]["matchLabels"].items()
    seconds = 'tritongate_request_seconds_sum{{{}="{}",instance="{}",service="a"}}'.format
    held = {seconds(label, release, 1): 2, seconds(label, release, 2): 3, seconds(label, "another", 3): 50}
    expression = f'{metric["name"]}{{{label}="{release}"}}'
    test = {
        "interval": "15s",
        "input_series": [{"series": one, "values": f"0+{15 * requests}x20"} for one, requests in held.items()],
        "promql_expr_test": [
            {"expr": expression, "eval_time": "4m", "exp_samples": [{"labels": expression, "value": 5}]}
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yaml")


def scraped(monitor, objects):
    """The parts and the ports of a release that a PodMonitor selects."""
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    pods = {part: objects["Deployment", part]["spec"]["template"] for part in ("gateway", "triton")}
    return [
        (part, port["containerPort"])
        for part, pod in pods.items()
        for port in pod["spec"]["containers"][0]["ports"]
        if monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        and port["name"] == endpoint["port"]
    ]


@pytest.mark.parametrize(
    ("policy", "ports"),
    [
        ({}, [("gateway", 8081)]),
        ({"metricsFrom": [{"podSelector": {}}]}, [("gateway", 8081), ("triton", 8002)]),
        ({"enabled": False}, [("gateway", 8081), ("triton", 8002)]),
    ],
)
def test_the_chart_s_pod_monitors_scrape_the_ports_that_prometheus_may_reach(policy, ports):
    values = {**LEAST, "networkPolicy": policy, "podMonitor": {"enabled": True, "labels": {"release": 1}}}
    objects = deploy.render(values)
    monitors = [one for (kind, _), one in objects.items() if kind == "PodMonitor"]
    assert [found for monitor in monitors for found in scraped(monitor, objects)] == ports
    assert {monitor["metadata"]["labels"]["release"] for monitor in monitors} == {"1"}


def test_the_plain_pod_monitor_scrapes_the_gateway_s_status_port():
    monitor = yaml.safe_load((deploy.MONITORING / "podmonitor.yaml").read_text())
    assert scraped(monitor, deploy.render(LEAST)) == [("gateway", 8081)]


def test_the_gateway_reads_the_chart_s_cut_over_file_as_it_was_written(tmp_path):
    objects = deploy.render(MOVING)
    for name, text in objects["ConfigMap", "gateway"]["data"].items():
        (tmp_path / name).write_text(text)
    plan = CutoverFile(tmp_path / "cutover.yaml").read()
    assert (plan.old.url, plan.old.ca.strip(), plan.services["team/b"].old.url) == (OLD, CA.strip(), "http://[::1]:81")
    assert (plan.services["no"].new_percent, plan.services["no"].atol, plan.services["c"].new_percent) == (0.5, 1e-7, 0)
    assert plan.services["no"].old.address == "192.0.2.1"
    pod = deploy.pod(objects, "gateway")
    assert "--cutover=/settings/cutover.yaml" in pod["containers"][0]["args"]
    assert {"name": "settings", "mountPath": "/settings", "readOnly": True} in pod["containers"][0]["volumeMounts"]
    assert {"name": "settings", "configMap": {"name": "shop-gateway"}} in pod["volumes"]


def test_the_chart_mounts_a_client_certificate_for_the_old_server():
    files = {"old_cert": "/secrets/old/tls.crt", "old_key": "/secrets/old/tls.key"}
    pod = deploy.pod(deploy.render({**LEAST, "cutover": {"old": OLD, **files}, "cutoverSecret": "own"}), "gateway")
    assert {"name": "old", "secret": {"secretName": "own"}} in pod["volumes"]
    assert {"name": "old", "mountPath": "/secrets/old", "readOnly": True} in pod["containers"][0]["volumeMounts"]


def test_a_move_can_be_finished_on_the_running_pods():
    before, after = deploy.render(MOVING), deploy.render({**MOVING, "cutover": {"services": {}}})
    assert [key for key in before if before[key] != after[key]] == [("ConfigMap", "gateway")]


def test_a_new_pod_starts_with_every_old_server_that_an_edit_took_away(tmp_path):
    def upgrade(before, **cutover):
        return deploy.render({**LEAST, "cutover": cutover}, [before])["ConfigMap", "gateway"]

    def new_pod(settings):
        for name, text in settings["data"].items():
            (tmp_path / name).write_text(text)
        in_force = PlanInForce(CutoverFile(tmp_path / "cutover.yaml"), tmp_path)
        return in_force.is_behind, {name: split.new_percent for name, split in in_force.plan.services.items()}

    first = deploy.render(MOVING)["ConfigMap", "gateway"]
    assert new_pod(first) == (False, {"no": 0.5, "team/b": 0, "c": 0})
    partly = upgrade(first, services={"c": {"old": OLD, "new_percent": 50}, "d": {"old_version": 1}})
    assert new_pod(partly) == new_pod(upgrade(partly, services={})) == (True, {"no": 0.5, "team/b": 0, "c": 50})
    assert new_pod(upgrade(partly, old=OLD, services={"c": {"new_percent": 5}})) == (False, {"c": 5})


def test_a_service_with_a_line_in_the_secret_is_built_to_require_a_token():
    lines = base64.b64encode("\ufeffRanker: hunter2\r\n# recall: t\nrecall2: t".encode()).decode()
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tokens"}, "data": {"tokens": lines}}
    services = [{"name": name, "source": "s3://models/m"} for name in ("ranker", "recall")]
    objects = deploy.render({"services": services, "tokenSecret": "tokens"}, [secret])
    built = yaml.safe_load(objects["ConfigMap", "triton"]["data"]["services.yaml"])["services"]
    assert [one.get("token_required") for one in built] == [True, None]
    assert "hunter2" not in str(objects)


def test_turning_the_dial_replaces_no_pod():
    before = deploy.render(MOVING)
    after = deploy.render({**MOVING, "cutover": {"old": OLD, "services": {"ranker": {"new_percent": 50}}}})
    assert [key for key in before if before[key] != after[key]] == [("ConfigMap", "gateway")]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"cutover": {"format": 1}}, "cutover.old is missing"),
        ({"cutover": {"services": {"a": {"new_percent": 5}}}}, "cutover.services.a.old is missing"),
        ({"cutover": {"old": "old-host"}}, "old"),
        ({"cutover": {"old": OLD, "old_address": "192.0.2.1:443"}}, "old_address"),
        ({"cutover": {"old": OLD, "services": {"a": {"new_percent": 101}}}}, "new_percent"),
        ({"cutover": {"old": OLD, "services": {"a": {"percent": 5}}}}, "percent"),
        ({"cutover": {"old": OLD, "services": {"a": {"old_ca": "a.pem"}}}}, "add that file to cutoverCAs"),
        ({"cutover": {"old": OLD, "old_cert": "/secrets/old/tls.crt"}}, "give all three"),
        ({"cutoverCAs": {"cutover.yaml": CA}}, "cutover.yaml"),
        ({"cutoverCAs": {"old.pem": f"{CA}-----BEGIN PRIVATE KEY-----\nhunter2"}}, "with no key"),
        ({"cutoverCAs": {"old.pem": "./ca.pem"}}, "--set-file"),
    ],
)
def test_the_chart_refuses_a_cut_over_that_a_new_pod_could_not_start_with(values, cause):
    message = deploy.helm("template", "shop", values={**LEAST, **values}, status=1)
    assert cause in message and "hunter2" not in message


def test_compose_mounts_the_folder_of_the_cut_over_file():
    variables = {"SOURCES": "/srv/models", "SOURCE": "m.onnx", "TRITONGATE_TOKEN": "secret", "CUTOVER": "/srv/move"}
    gateway = deploy.compose("compose.yaml", "compose.cutover.yaml", **variables)["services"]["gateway"]
    mount, state = gateway["volumes"]
    assert state["target"] == gateway["environment"]["XDG_STATE_HOME"]
    assert (mount["source"], mount["read_only"]) == ("/srv/move", True)
    assert gateway["environment"]["TRITONGATE_CUTOVER"] == f"{mount['target']}/cutover.yaml"
