"""The Dockerfiles, the Compose file and the chart, as their own tools read them."""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement

from model_repository_tools.formats.releases import find_release
from model_repository_tools.sources.arguments import read_arguments
from model_repository_tools.sources.service import Mode
from tests.support import commands, corpus, deploy
from tritongate import __version__

LEAST = {"services": [{"name": "ranker", "source": "s3://models/ranker/"}]}
MOST = {
    "services": [
        {"name": "no", "source": "/mnt/a: b", "versions": [1700000000], "batching": "on", "token_required": True},
        {"name": "small", "source": "oss://models/small/", "Device": "cpu", "deadline_ms": 1000000, "TF32": "Yes"},
    ],
    "tokenSecret": "tokens",
    "imagePullSecrets": [{"name": "registry"}],
    "build": {
        "args": ["--max-source-mb", 100],
        "envSecret": "oss",
        "env": [{"name": "ZONE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "volumes": [{"name": "exports", "persistentVolumeClaim": {"claimName": "exports"}}],
        "volumeMounts": [{"name": "exports", "mountPath": "/mnt"}],
    },
    "triton": {
        "gpus": 2,
        "replicas": 3,
        "args": ["--log-verbose", 1, "--pinned-memory-pool-byte-size", 268435456],
        "env": [{"name": "LIMIT", "value": 1000000}, {"name": "ZONE", "value": "a"}],
        "runtimeClassName": "nvidia",
        "serviceAccountName": "bucket-reader",
        "autoscaling": {
            "enabled": True,
            "metrics": [
                {
                    "type": "Pods",
                    "pods": {"metric": {"name": "queue"}, "target": {"type": "AverageValue", "averageValue": "4"}},
                }
            ],
        },
        "maxDisrupted": "25%",
        "podAnnotations": {"team": "search", "prometheus.io/scrape": True, "prometheus.io/port": 8002},
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    },
    "gateway": {
        "args": ["--workers", 2],
        "env": [{"name": "TRITONGATE_CORS", "value": True}],
        "rollingUpdate": {"maxSurge": "0", "maxUnavailable": "25%"},
        "tls": {"secret": "tls", "verifyClients": True},
        "autoscaling": {"enabled": True},
        "service": {"type": "LoadBalancer", "port": 443},
    },
    "networkPolicy": {"metricsFrom": [{"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}]},
}
VARIABLES = {"SOURCES": "/srv/models", "SOURCE": "service.json", "TRITONGATE_TOKEN": "secret"}
GATEWAY, TRITON = (deploy.Image.named(f"tritongate-{part}:{__version__}") for part in ("gateway", "triton"))


@pytest.fixture(scope="module")
def least():
    return deploy.render(LEAST)


@pytest.fixture(scope="module")
def most():
    return deploy.render(MOST)


def test_the_dockerfiles_pass_hadolint():
    files = sorted(deploy.DEPLOY.glob("*.Dockerfile"))
    assert len(files) == 2
    assert commands.run("--failure-threshold=style", *files, command=[Path(sys.executable).with_name("hadolint")]) == ""


@pytest.mark.parametrize(("image", "extras"), [(GATEWAY, {"gateway"}), (TRITON, {"build", "vision"})])
def test_an_image_copies_the_whole_package_installs_its_extras_and_is_not_root(image, extras):
    project = tomllib.loads((corpus.ROOT / "pyproject.toml").read_text())
    copied = {name for line in image.all("COPY") if "--from" not in line for name in line.split()[:-1]}
    assert [name for name in copied if not (corpus.ROOT / name).exists()] == []
    assert copied >= {*project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], project["project"]["readme"]}
    (installed,) = re.findall(r"'\.\[(.*?)\]'", " ".join(image.all("RUN")))
    assert set(installed.split(",")) == extras <= project["project"]["optional-dependencies"].keys()
    assert int(image.all("USER")[-1].partition(":")[0]) > 0  # Kubernetes can check runAsNonRoot only on a number.


def test_the_triton_image_builds_for_its_own_release_and_imports_only_its_own_packages():
    (base,) = TRITON.all("FROM")
    assert "${TRITON_RELEASE}-py3" in base and "TRITON_RELEASE" in TRITON.all("ARG")  # FROM forgets an earlier ARG.
    assert {"TRITON_RELEASE=25.07", "ONNXRUNTIME_VERSION=1.22.0"} <= set(TRITON.all("ARG"))
    assert TRITON.environment.items() >= {"TRITONGATE_TRITON_RELEASE": "25.07", "PYTHONPATH": ""}.items()
    assert TRITON.environment["LD_LIBRARY_PATH"].endswith("site-packages/nvidia/cusolver/lib")


def test_each_image_that_the_guide_builds_has_its_release_s_onnx_runtime():
    guide = (corpus.ROOT / "docs/guides/deployment.md").read_text()
    for text in (guide, " ".join(TRITON.all("ARG"))):
        release, version = (
            re.search(f"{name}=([\\d.]+)", text)[1] for name in ("TRITON_RELEASE", "ONNXRUNTIME_VERSION")
        )
        assert version.startswith(f"{find_release(release).onnxruntime.version}.")


def test_the_triton_image_pins_every_cuda_wheel_to_a_version_that_tensorflow_accepts():
    lines = (deploy.DEPLOY / "triton-requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    needed = [one for one in map(Requirement, metadata.requires("tensorflow")) if "and-cuda" in str(one.marker)]
    assert needed and [one.name for one in needed if pins.get(one.name, "0") not in one.specifier] == []
    assert pins["tensorflow-text"].split(".")[:2] == metadata.version("tensorflow").split(".")[:2]


def test_every_file_names_this_release():
    chart = yaml.safe_load((deploy.CHART / "Chart.yaml").read_text())
    files = [*deploy.DEPLOY.glob("*.*"), corpus.ROOT / "docs" / "guides" / "deployment.md"]
    tags = {tag for file in files for tag in re.findall(r"tritongate-\w+:([\d.]+)", file.read_text())}
    assert {chart["version"], chart["appVersion"], *tags} == {__version__}


def test_compose_exposes_only_the_gateway_and_only_on_loopback():
    config = deploy.compose("compose.yaml", **VARIABLES)
    services = config["services"]
    assert [(name, port["host_ip"]) for name, one in services.items() for port in one.get("ports", ())] == [
        ("gateway", "127.0.0.1")
    ]
    assert all(config["networks"][name]["internal"] for name in services["triton"]["networks"])
    assert int(services["triton"]["shm_size"]) >= 1 << 30
    assert "deploy" not in services["triton"]


def test_compose_gives_a_buckets_credentials_to_the_build_alone():
    credentials = dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "OSS_ACCESS_KEY_SECRET"), "made-up")
    services = deploy.compose("compose.yaml", **VARIABLES, **credentials)["services"]
    assert credentials.items() <= services.pop("build")["environment"].items()
    assert "made-up" not in str(services)


def test_compose_with_gpus_builds_for_them_and_reserves_them():
    services = deploy.compose("compose.yaml", "compose.gpu.yaml", **VARIABLES)["services"]
    assert services["build"]["environment"]["TRITONGATE_DEVICE"] == "gpu"
    assert services["triton"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.parametrize("name", VARIABLES)
def test_compose_names_a_variable_that_is_empty(name):
    assert name in deploy.compose("compose.yaml", status=1, **{**VARIABLES, name: ""})


def test_the_chart_passes_helms_lint():
    assert "0 chart(s) failed" in deploy.helm("lint", "--strict", values=MOST)


@pytest.mark.parametrize("kubernetes", ["1.27", "1.37"])
def test_every_object_fits_the_schemas_of_kubernetes(least, most, kubernetes):
    assert (len(least), len(most)) == (8, 10)
    for one in (*least.values(), *most.values()):
        assert kubernetes_validate.validate(one, kubernetes, strict=True) == kubernetes


def test_the_schemas_catch_a_misspelt_key(least):
    wrong = yaml.safe_load(yaml.safe_dump(least["Deployment", "triton"]).replace("livenessProbe", "livenesProbe"))
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(wrong, "1.37", strict=True)


def test_the_objects_find_each_other(most):
    def chosen(selector):
        pods = {part: most["Deployment", part]["spec"]["template"]["metadata"] for part in ("gateway", "triton")}
        return [part for part, pod in pods.items() if selector.items() <= pod["labels"].items()]

    for part in ("gateway", "triton"):
        pod = deploy.pod(most, part)
        assert chosen(most["Service", part]["spec"]["selector"]) == [part]
        assert chosen(most["Deployment", part]["spec"]["selector"]["matchLabels"]) == [part]
        assert chosen(most["PodDisruptionBudget", part]["spec"]["selector"]["matchLabels"]) == [part]
        assert most["HorizontalPodAutoscaler", part]["spec"]["scaleTargetRef"]["name"] == f"shop-{part}"
        assert "replicas" not in most["Deployment", part]["spec"]  # Each upgrade would undo the autoscaler's work.
        ports = {port["name"] for port in pod["containers"][0]["ports"]}
        assert {port["targetPort"] for port in most["Service", part]["spec"]["ports"]} <= ports
        containers = [*pod["containers"], *pod.get("initContainers", ())]
        mounted = {mount["name"] for one in containers for mount in one["volumeMounts"]}
        assert mounted == {volume["name"] for volume in pod["volumes"]}
    policy = most["NetworkPolicy", "triton"]["spec"]
    assert chosen(policy["podSelector"]["matchLabels"]) == ["triton"]
    calls, scrapes = policy["ingress"]
    assert [chosen(peer["podSelector"]["matchLabels"]) for peer in calls["from"]] == [["gateway"]]
    assert (calls["ports"], scrapes["ports"]) == ([{"port": 8001}], [{"port": 8002}])
    assert most["Service", "triton"]["spec"]["clusterIP"] == "None"


@pytest.mark.parametrize("part", ["gateway", "triton"])
def test_a_pod_has_time_to_pause_and_then_drain(least, part):
    pod = deploy.pod(least, part)
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + 30


def test_gpus_are_asked_for_only_when_wanted(least, most):
    for objects, gpus in ((least, None), (most, 2)):
        pod = deploy.pod(objects, "triton")
        for container in (*pod["initContainers"], *pod["containers"]):
            assert container["resources"]["limits"].get("nvidia.com/gpu") == gpus
        assert ("--device=cpu" in pod["initContainers"][0]["args"]) is (gpus is None)


def test_the_runtime_class_the_account_and_the_variables_reach_their_pods(least, most):
    pod, gateway = deploy.pod(most, "triton"), deploy.pod(most, "gateway")
    assert (pod["runtimeClassName"], pod["serviceAccountName"]) == ("nvidia", "bucket-reader")
    assert not {"runtimeClassName", "serviceAccountName"} & {*gateway, *deploy.pod(least, "triton")}
    limit = {"name": "LIMIT", "value": "1000000"}
    assert pod["containers"][0]["env"] == [limit, {"name": "ZONE", "value": "a"}]
    assert pod["initContainers"][0]["env"] == [limit, *MOST["build"]["env"]]
    assert gateway["containers"][0]["env"] == [{"name": "TRITONGATE_CORS", "value": "true"}]
    assert deploy.pod(least, "triton")["containers"][0]["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]


def test_tf32_is_off_in_the_whole_pod_unless_a_service_asks_for_it(most):
    plain = deploy.render({**LEAST, "triton": {"gpus": 1}})
    off = {"name": "NVIDIA_TF32_OVERRIDE", "value": "0"}
    assert [off in deploy.pod(one, "triton")["containers"][0]["env"] for one in (plain, most)] == [True, False]


def test_numbers_and_text_become_what_kubernetes_expects(most):
    assert deploy.pod(most, "triton")["containers"][0]["args"][-1] == "268435456"
    assert most["Deployment", "triton"]["spec"]["template"]["metadata"]["annotations"]["prometheus.io/port"] == "8002"
    update = most["Deployment", "gateway"]["spec"]["strategy"]["rollingUpdate"]
    assert update == {"maxSurge": 0, "maxUnavailable": "25%"}


@pytest.mark.parametrize("name", ["1st", "shop.eu"])
def test_the_chart_refuses_a_release_whose_name_cannot_begin_a_services(name):
    assert "start it with a letter" in deploy.helm("template", name, values=LEAST, status=1)


@pytest.mark.parametrize(("least", "limit"), [("8Gi", "8192Mi"), ("8G", "8Gi"), (8_000_000_000, "8G"), ("9Gi", None)])
def test_a_limit_is_compared_with_its_request_in_any_unit(least, limit):
    resources = {"requests": {"memory": least, "cpu": "500m"}, "limits": {"memory": limit, "cpu": 0.5}}
    rendered = deploy.pod(deploy.render({**LEAST, "triton": {"resources": resources}}), "triton")
    assert rendered["containers"][0]["resources"]["limits"].get("memory") == limit


def test_the_build_reads_the_services_as_they_were_written(most, tmp_path):
    (tmp_path / "services.yaml").write_text(most["ConfigMap", "triton"]["data"]["services.yaml"])
    (first, second), faults = read_arguments([], str(tmp_path / "services.yaml"))
    assert (first.name, first.location, first.versions.named, faults) == ("no", "/mnt/a: b", (1700000000,), [])
    assert (first.scheduling.batching, first.policy.token_required, first.device) == (Mode.ON, True, "gpu")
    assert (second.device, second.policy.deadline_ms) == ("cpu", 1000000)


@pytest.mark.parametrize("change", [{"build": {"revision": 2}}, {"services": [{"source": "s3://models/other"}]}])
def test_a_changed_service_or_revision_replaces_tritons_pods_alone(least, change):
    changed = deploy.render({**LEAST, **change})
    assert changed["Deployment", "triton"] != least["Deployment", "triton"]
    assert changed["Deployment", "gateway"] == least["Deployment", "gateway"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"services": []}, "services is empty"),
        ({"services": [{"source": "s3://m", "token": "hunter2"}]}, "would end up in a ConfigMap"),
        ({"services": [{"source": "s3://m", " Token": ["hunter2"]}]}, "would end up in a ConfigMap"),
        ({"services": [{"source": "s3://m", "tokenRequired": "Yes"}]}, "set tokenSecret"),
        ({"gateway": {"args": ["--token=hunter2"]}}, "use tokenSecret"),
        ({"gateway": {"tls": {"verifyClients": True}}}, "needs gateway.tls.secret"),
        ({"triton": {"replicas": 9, "autoscaling": {"enabled": True}}}, "triton.autoscaling.maxReplicas"),
        ({"gateway": {"env": [{"name": "TRITONGATE_TOKEN", "value": "hunter2"}]}}, "use tokenSecret"),
        ({"triton": {"resources": {"requests": {"memory": "16Gi"}}}}, "limits.memory is 8Gi, below the request"),
        ({"triton": {"resources": {"limits": {"memory": "8G"}}}}, "limits.memory is 8G, below the request"),
        ({"gateway": {"resources": {"limits": {"cpu": "500m"}}}}, "gateway.resources.limits.cpu"),
        ({"triton": {"resources": {"requests": {"nvidia.com/gpu": 1}}}}, "set triton.gpus"),
        ({"triton": {"sharedMemory": "2GB"}}, "sharedMemory"),
        ({"triton": {"rollingUpdate": {"maxSurge": 0}}}, "both 0"),
        ({"gateway": {"rollingUpdate": {"maxSurge": "0%", "maxUnavailable": "0"}}}, "both 0"),
        ({"gateway": {"rollingUpdate": {"maxUnavailable": "150%"}}}, "maxUnavailable"),
        ({"triton": {"runtimeClassName": "NVIDIA"}}, "runtimeClassName"),
        ({"build": {"volumes": [{"name": "models", "emptyDir": {}}]}}, "already has a volume of that name"),
        ({"build": {"volumeMounts": [{"name": "exports", "mountPath": "/mnt"}]}}, "add it to build.volumes"),
        ({"build": {**MOST["build"], "volumeMounts": [{"name": "exports", "mountPath": "/models/"}]}}, "another path"),
        ({"triton": {"gpu": 1}}, "gpu"),
        ({"tokensecret": "tokens"}, "tokensecret"),
    ],
)
def test_the_chart_refuses_values_that_would_leak_or_not_work(values, cause):
    message = deploy.helm("template", "shop", values={**LEAST, **values}, status=1)
    assert cause in message and "hunter2" not in message
