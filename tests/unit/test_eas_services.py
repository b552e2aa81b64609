"""What an EAS service JSON says about its group, its device and its clients."""

import json

import pytest

from model_repository_tools.sources.arguments import read_arguments
from model_repository_tools.sources.exports import TORCH_EXPORT
from model_repository_tools.sources.service import Mode, Scheduling
from tritongate import cli

STORAGE = [{"mount_path": "/data", "oss": {"path": "oss://b/d/"}}, {"mount_path": "/m", "oss": {"path": "oss://b/m/"}}]


@pytest.fixture
def write(tmp_path):
    def write(**keys):
        (tmp_path / "a.json").write_text(json.dumps({"name": "a", "model_path": "a"} | keys))
        return str(tmp_path / "a.json")

    return write


def only(source):
    (service,), errors = read_arguments([source])
    assert errors == []
    return service


def test_a_group_and_a_compressor_come_from_the_json_or_the_yaml(write, tmp_path):
    policy = only(write(metadata={"group": "rank", "instance": "3", "rpc.compressor": "gzip"})).policy
    assert (policy.group, policy.group_weight, policy.compressor) == ("rank", None, "gzip")
    (tmp_path / "a.yaml").write_text("services: [{source: a.json, group: b, group_weight: 0, compressor: lz4}]")
    policy = only(str(tmp_path / "a.yaml")).policy
    assert (policy.group, policy.group_weight, policy.compressor) == ("b", 0, "lz4")
    assert "a group's name may hold only" in str(read_arguments([write(metadata={"group": "a.b"})])[1][0])


@pytest.mark.parametrize(
    ("metadata", "device"),
    [
        ({}, "gpu"),
        ({"gpu": 1}, "gpu"),
        ({"gpu": 0}, "cpu"),
        ({"gpu": "0"}, "cpu"),
        ({"gpu": 0, "gpu_memory": 8}, "gpu"),
    ],
)
def test_no_gpu_in_the_metadata_overrides_the_processors_name(write, metadata, device):
    assert only(write(processor="onnx_cu100", metadata=metadata)).device == device


@pytest.mark.parametrize(
    ("keys", "body"),
    [
        ({"processor": "pytorch_cpu_1.10"}, "torch"),
        ({"processor": "tensorflow_cpu_1.15"}, "tensorflow"),
        ({"processor": "easyrec-2.4", "model_config": {"fg_mode": "bypass"}}, "tensorflow"),
        ({"processor": "easyrec-torch-1.0", "model_config": '{"fg_mode": "bypass"}'}, "torch"),
    ],
)
def test_clients_that_send_tensors_are_served(write, keys, body):
    service = only(write(**keys))
    assert (service.policy.eas_body, service.unserved) == (body, None)


def test_tensorflow_serving_in_a_container_is_served_from_its_mount(write):
    container = {"image": "eas/serving:2", "script": "tensorflow_model_server --model_base_path=/m/mnist --port=1"}
    service = only(write(model_path=None, containers=[container], storage=STORAGE))
    assert (service.location, service.unserved) == ("oss://b/m/mnist", None)


@pytest.mark.parametrize("command", [["inspect"], ["build", "-o", "repository"]])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"processor_path": "oss://b/p.tgz", "processor_type": "python"}, "it has a custom processor"),
        ({"processor_entry": "app.py", "model_path": None}, "it has a custom processor"),
        ({"containers": [{"image": "ours:1"}], "model_path": None}, "it runs its own container"),
        ({"processor": "easyrec-2.4", "model_config": {"fg_mode": "tf"}}, "they send EasyRec's own body"),
        ({"processor": "pmml"}, "they send the body of processor 'pmml'"),
    ],
)
def test_a_service_whose_clients_cannot_be_served_is_told_so(
    write, capsys, monkeypatch, tmp_path, command, keys, cause
):
    monkeypatch.chdir(tmp_path)
    cli.main([*command, write(**keys)])
    assert f"its clients cannot be served: {cause}" in capsys.readouterr().err


def test_naming_the_body_in_the_yaml_overrides_the_processor(write, tmp_path):
    write(processor_path="oss://b/p.tgz")
    (tmp_path / "a.yaml").write_text("services: [{source: a.json, eas_body: tensorflow}]")
    assert only(str(tmp_path / "a.yaml")).unserved is None


@pytest.mark.parametrize("file", ["model.pt", "unpacked/constants.pkl"])
def test_a_torchscript_file_gets_the_line_that_exports_it(write, capsys, tmp_path, file):
    (tmp_path / "a/unpacked").mkdir(parents=True)
    (tmp_path / "a" / file).touch()
    assert cli.main(["inspect", write(processor="pytorch_cpu_1.10")]) == 1
    assert TORCH_EXPORT in capsys.readouterr().err


def test_the_empty_keys_that_the_console_writes_mean_nothing(write):
    empty = dict.fromkeys(["processor_path", "processor_entry", "processor_type", "model_version", "cuda"], "")
    zeros = {"rpc.keepalive": 0, "group": ""}
    assert only(write(**empty, containers=[{}], metadata=zeros, labels=[])) == only(write())


@pytest.fixture
def hosted(write, tmp_path):
    (tmp_path / "mount").mkdir()

    def hosted(flags, **files):
        for name, text in files.items():
            (tmp_path / "mount" / name).write_text(text)
        container = {"image": "tensorflow-serving:2.14.1", "script": f"tensorflow_model_server --port=9000 {flags}"}
        storage = [{"mount_path": "/models", "oss": {"path": "mount"}}]
        return write(name="s", model_path="", token="t", containers=[container], storage=storage)

    return hosted


def test_a_hosted_model_keeps_its_own_name_and_flags(hosted, tmp_path):
    flags = "--model_name=a \\\n --model_base_path='/models/a' --enable_batching --batching_parameters_file=/models/b"
    service = only(hosted(flags, b="max_batch_size { value: 8 }"))
    assert (service.name, service.policy.model_name, service.location) == ("s", "a", f"{tmp_path}/mount/a")
    assert (service.scheduling, service.tokens) == (Scheduling(Mode.ASKED, 8), ("t",))


def test_each_model_of_a_hosted_models_config_is_a_service_with_the_token_and_its_pin(hosted, tmp_path):
    config = """model_config_list { config { name: "a" base_path: "/models/a" }
        config { name: "b" base_path: "/models/b" model_version_policy { specific { versions: 4 } } } }"""
    services, _ = read_arguments([hosted("--model_config_file=/models/list", list=config)])
    assert [(one.name, one.policy.model_name, one.location, one.pinned, one.tokens) for one in services] == [
        ("s/a", "a", f"{tmp_path}/mount/a", None, ("t",)),
        ("s/b", "b", f"{tmp_path}/mount/b", 4, ("t",)),
    ]


@pytest.mark.parametrize(("second", "names"), [("b", [None, None]), ("a", ["m", None])])
def test_a_model_name_that_two_services_share_is_kept_only_if_they_serve_one_model(tmp_path, second, names):
    entries = f"{{source: a, model_name: m}}, {{name: b, source: {second}, model_name: m}}"
    (tmp_path / "a.yaml").write_text(f"services: [{entries}]")
    services, _ = read_arguments([str(tmp_path / "a.yaml")])
    assert [one.policy.model_name for one in services] == names


def test_a_hosted_flag_that_may_have_been_a_pin_is_refused(hosted):
    _, (error,) = read_arguments([hosted("--model_base_path=/models/a --model_version_policy=4")])
    assert "the unknown flag --model_version_policy" in str(error)
