"""Today's chart takes every released value, and puts it where the release did."""

import copy

import pytest
import yaml

from tests.released import stored
from tests.support import deploy

VALUES = yaml.safe_load((stored.DATA / "helm_values.yaml").read_text())


@pytest.fixture(scope="module")
def objects():
    return deploy.render(VALUES)


@pytest.mark.parametrize("part", ["gateway", "triton"])
def test_the_values_of_both_deployments_have_their_effect(objects, part):
    values, deployment, pod = VALUES[part], objects["Deployment", part]["spec"], deploy.pod(objects, part)
    container, image = pod["containers"][0], values["image"]
    assert container["image"] == f"{image['repository']}:{image['tag']}"
    assert container["imagePullPolicy"] == image["pullPolicy"]
    assert set(container["args"]) >= set(values["args"])
    stored.assert_keeps(container["resources"], values["resources"])
    stored.assert_keeps(pod, {key: values[key] for key in ("nodeSelector", "tolerations", "affinity")})
    assert pod["imagePullSecrets"] == VALUES["imagePullSecrets"]
    stored.assert_keeps(deployment["template"]["metadata"]["annotations"], values["podAnnotations"])
    assert deployment["strategy"]["rollingUpdate"] == values["rollingUpdate"]
    assert objects["PodDisruptionBudget", part]["spec"]["maxUnavailable"] == values["maxDisrupted"]

    scaling = values["autoscaling"]
    by_cpu = [{"resource": {"name": "cpu", "target": {"averageUtilization": scaling["cpuPercent"]}}}]
    stored.assert_keeps(
        objects["HorizontalPodAutoscaler", part]["spec"],
        {
            "minReplicas": values["replicas"],
            "maxReplicas": scaling["maxReplicas"],
            "metrics": scaling["metrics"] or by_cpu,
        },
    )


def test_the_values_of_the_build_have_their_effect(objects):
    values, pod = VALUES["build"], deploy.pod(objects, "triton")
    build = pod["initContainers"][0]
    services = yaml.safe_load(objects["ConfigMap", "triton"]["data"]["services.yaml"])["services"]
    stored.assert_keeps(services, VALUES["services"])
    assert set(build["args"]) >= set(values["args"])
    assert {"secretRef": {"name": values["envSecret"]}} in build["envFrom"]
    assert values["volumes"][0] in pod["volumes"] and values["volumeMounts"][0] in build["volumeMounts"]

    revised = copy.deepcopy(VALUES)
    revised["build"]["revision"] = "third"
    assert deploy.render(revised)["Deployment", "triton"] != objects["Deployment", "triton"]


def test_tritons_own_values_have_their_effect(objects):
    values, pod = VALUES["triton"], deploy.pod(objects, "triton")
    container = pod["containers"][0]
    assert container["resources"]["limits"][values["gpuResource"]] == values["gpus"]
    probe = container["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == values["startupSeconds"]
    assert {"medium": "Memory", "sizeLimit": values["sharedMemory"]} in [one.get("emptyDir") for one in pod["volumes"]]
    rules = objects["NetworkPolicy", "triton"]["spec"]["ingress"]
    assert {"from": VALUES["networkPolicy"]["metricsFrom"], "ports": [{"port": 8002}]} in rules


def test_the_gateways_own_values_have_their_effect(objects):
    values, pod, service = VALUES["gateway"], deploy.pod(objects, "gateway"), objects["Service", "gateway"]
    stored.assert_keeps(service["metadata"]["annotations"], values["service"]["annotations"])
    assert service["spec"]["type"] == values["service"]["type"]
    assert values["service"]["port"] in [one["port"] for one in service["spec"]["ports"]]
    secrets = {one["secret"]["secretName"] for one in pod["volumes"] if "secret" in one}
    assert secrets >= {VALUES["tokenSecret"], values["tls"]["secret"]}
    flags = {argument.partition("=")[0] for argument in pod["containers"][0]["args"]}
    assert flags >= {"--token-file", "--tls-cert", "--tls-key", "--tls-client-ca"}
