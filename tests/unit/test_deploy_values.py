"""From an EAS service JSON to the chart's values."""

import dataclasses
import json
import math
import re
import runpy
import stat

import pytest
import yaml

from model_repository_tools.sources.arguments import read_arguments
from tests.support import deploy

SERVICE = {
    "name": "Shop_Ranker",
    "token": "hunter2",
    "model_path": "oss://models/ranker/",
    "oss_endpoint": "oss-cn-beijing.aliyuncs.com",
    "warm_up_data_path": "oss://models/warm.bin",
    "processor": "tensorflow_gpu_2.4",
    "model_config": {"signature_name": "score"},
    "dockerAuth": "swordfish",
    "metadata": {
        "instance": 3,
        "cpu": 8,
        "memory": 16000,
        "gpu": 2,
        "group": "shop",
        "rpc": {
            "keepalive": 900,
            "max_queue_size": 0,
            "rate_limit": 50,
            "decompressor": "zlib",
            "compressor": "snappy",
            "worker_threads": 6,
            "batching": False,
        },
    },
}


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    def run(service, *arguments, status=0, encoding="utf-8"):
        (tmp_path / "service.json").write_text(json.dumps(service), encoding)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", ["eas_values.py", "service.json", *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(deploy.DEPLOY / "helm" / "eas_values.py"), run_name="__main__")
        printed, remarks = capsys.readouterr()
        assert stop.value.code == status, remarks
        assert "hunter2" not in printed + remarks and "swordfish" not in printed + remarks
        return yaml.safe_load(printed), remarks

    return run


def test_instances_cores_memory_and_gpus_become_tritons_pods(convert):
    objects = deploy.render(convert(SERVICE)[0])
    assert objects["Deployment", "triton"]["spec"]["replicas"] == 3
    assert deploy.pod(objects, "triton")["containers"][0]["resources"] == {
        "requests": {"cpu": 8, "memory": "16000Mi"},
        "limits": {"memory": "16000Mi", "nvidia.com/gpu": 2},
    }
    assert {"name": "tokens", "secret": {"secretName": "shop-ranker-tokens"}} in deploy.pod(objects, "gateway")[
        "volumes"
    ]


def test_the_values_describe_the_same_service_without_its_token(convert, tmp_path):
    (tmp_path / "services.yaml").write_text(yaml.safe_dump({"services": convert(SERVICE)[0]["services"]}))
    ((before,), _), ((after,), _) = (
        read_arguments([str(tmp_path / name)]) for name in ("service.json", "services.yaml")
    )
    # The YAML's one key for the queue is the scheduling's, which goes over the policy's.
    assert after.scheduling.max_queue == before.policy.max_queue
    assert after == dataclasses.replace(
        before,
        tokens=(),
        notes=(),
        policy=dataclasses.replace(before.policy, max_queue=after.policy.max_queue),
        scheduling=dataclasses.replace(before.scheduling, max_queue=0),
    )


def test_a_file_as_people_save_it_gives_the_same_values(convert):
    sizes = {"Metadata.Instance": "3", "metadata.CPU": 8.0, "metadata.memory": " 16000", "metadata.gpu": "2"}
    saved = {**SERVICE, "metadata": {"rpc": SERVICE["metadata"]["rpc"], "group": "shop"}, **sizes}
    assert convert(saved, encoding="utf-16")[0] == convert(SERVICE)[0]


def test_the_token_goes_only_to_a_new_private_file(convert, tmp_path):
    assert "The token is left out" in convert(SERVICE)[1]
    assert "shop-ranker-tokens --from-file=tokens=tokens.txt" in convert(SERVICE, "--token-file", "tokens.txt")[1]
    assert stat.S_IMODE((tmp_path / "tokens.txt").stat().st_mode) == 0o600
    assert "File exists" in convert({**SERVICE, "token": "other"}, "--token-file", "tokens.txt", status=1)[1]
    assert (tmp_path / "tokens.txt").read_text() == "Shop_Ranker: hunter2\n"


@pytest.mark.parametrize(
    ("change", "remark", "gpus"),
    [
        ({"metadata": {"gpu": 0, "gpu_memory": 4}}, "each pod gets one", 1),
        ({"processor": "tensorflow_cpu_2.4"}, "GPUs that the processor does not use", 2),
        ({"metadata": {"instance": 1, "gpu": 1}}, "defaults stand in for metadata.cpu, metadata.memory;", 1),
        ({"metadata": {"rpc.batching": True}}, "add `batching: on`", 1),
        ({"autoscaler": {"min": 1}}, "autoscaler is not carried over", 2),
        ({"token": None}, "the token in service.json is empty", 2),
        ({"token": None, "generate_token": True}, "was made by EAS", 2),
        ({"model_path": "model"}, "on this machine", 2),
        ({"processor_path": "oss://code/own.tar.gz"}, "its clients cannot be served", 2),
        ({"processor": "pytorch_gpu_1.6"}, "must hold an ONNX export", 2),
    ],
)
def test_what_does_not_carry_over_is_said(convert, change, remark, gpus):
    values, remarks = convert({**SERVICE, **change})
    assert remark in remarks and values["triton"]["gpus"] == gpus


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_path": "https://example.com/m.zip?Signature=hunter2"}, "may be a secret"),
        ({"warm_up_data_path": "https://me:hunter2@example.com/w.bin"}, "may be a secret"),
        ({"name": "shop?"}, "cannot be a service's name"),
        ({"metadata": {"memory": "16G"}}, "at metadata.memory: expected a whole number"),
    ],
)
def test_a_fault_prints_no_values(convert, change, cause):
    values, remarks = convert({**SERVICE, **change}, status=1)
    assert values is None and cause in remarks


def _write_fleet(folder, **services):
    folder.mkdir()
    for name, service in services.items():
        (folder / f"{name}.json").write_text(json.dumps({"name": name, **service}))


def test_a_fleet_becomes_one_release_with_room_for_every_service(convert, tmp_path):
    canary = {"group": "shop", "instance": 1, "cpu": 3, "memory": 4000}
    _write_fleet(
        tmp_path / "fleet",
        canary={"model_path": "oss://models/canary/", "token": "swordfish", "metadata": canary},
        made={"model_path": "oss://models/made.onnx", "processor": "onnx", "generate_token": True},
        public={"model_path": "oss://models/public/"},
    )
    values, remarks = convert(SERVICE, "--token-file", "tokens.txt", "fleet", "service.json")
    assert [(one["name"], one["device"], one.get("group_weight")) for one in values["services"]] == [
        ("Shop_Ranker", "gpu", None),
        ("canary", "cpu", None),
        ("made", "cpu", None),
        ("public", "cpu", None),
    ]
    assert (tmp_path / "tokens.txt").read_text() == "Shop_Ranker: hunter2\ncanary: swordfish\n"
    assert "`made: TOKEN` in tokens.txt" in remarks and "public: the file has no token" in remarks

    objects = deploy.render(values)
    assert [part for kind, part in objects if kind == "Service"] == ["gateway", "triton"]
    assert (values["tokenSecret"], objects["Deployment", "triton"]["spec"]["replicas"]) == ("tritongate-tokens", 3)
    requests = deploy.pod(objects, "triton")["containers"][0]["resources"]["requests"]
    assert requests == {"cpu": math.ceil((3 * 8 + 3 + 1 + 1) / 3), "memory": f"{16000 + 4000 + 2 * 2048}Mi"}


def test_each_service_of_a_fleet_that_will_not_work_is_left_out_with_its_reason(convert, tmp_path):
    cases = {
        "custom": ({"model_path": "oss://m/a/", "processor_path": "oss://code/own.tar.gz"}, "a custom processor"),
        "boxed": ({"containers": [{"image": "own:1", "script": "run --key swordfish"}]}, "its own container"),
        "easyrec": ({"model_path": "oss://m/b/", "processor": "easyrec-2.4"}, "EasyRec's own body"),
        "script": ({"model_path": "oss://m/c.pt", "processor": "pytorch_cpu_1.6"}, "export it to ONNX"),
        "signed": ({"model_path": "https://example.com/m.zip?Signature=swordfish"}, "may be a secret"),
    }
    _write_fleet(tmp_path / "fleet", **{name: service for name, (service, _) in cases.items()})
    values, remarks = convert(SERVICE, "fleet", "--token-secret=shop")
    assert ([one["name"] for one in values["services"]], values["tokenSecret"]) == (["Shop_Ranker"], "shop")
    for name, (_, reason) in cases.items():
        assert re.search(rf"{name}.json is left out, because .*{reason}", remarks)


def test_every_unreadable_or_repeated_file_of_a_fleet_is_named_and_no_values_are_printed(convert, tmp_path):
    _write_fleet(tmp_path / "fleet", copy=SERVICE, bare={})
    (tmp_path / "fleet" / "cut.json").write_text('{"name": ')
    values, remarks = convert(SERVICE, "fleet", "--token-file", "tokens.txt", status=1)
    assert values is None and not (tmp_path / "tokens.txt").exists()
    assert "copy.json both name the service" in remarks and "bare.json" in remarks and "cut.json" in remarks
