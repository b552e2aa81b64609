"""EAS service JSON, TensorFlow Serving's files and our YAML, as people save them."""

import dataclasses
import json

import pytest

from model_repository_tools.sources.arguments import SourceReader, read_arguments
from model_repository_tools.sources.fleet import open_fleet
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import Mode, Scheduling, ServiceConfig, Versions
from tritongate_core.manifest import Policy

EAS = """{
  "name": "ranker",
  "token": "c2VjcmV0==",
  "model_path": "modèle un/export",
  "processor": "tensorflow_gpu_2.4",
  "metadata": {
    "rpc": {"keepalive": 800, "batching": true, "max_batch_size": 32, "max_batch_timeout": 5},
    "rpc.max_queue_size": 10,
    "rpc.rate_limit": 100,
    "rpc.decompressor": "zstd"
  }
}
"""
# As format 1 is stored by users. Never edit this: every later release must read it.
YAML = """format: 1
services:
  - name: ranker
    source: modèle un/export
    token: 0123
    versions: [latest, 3]
    labels: {Stable: 3}
    signatures: [a/B, c]
    default_signature: c
    tags: serve,gpu
    device: gpu
    tensorrt: true
    mixed_precision: true
    op_libraries: [ops.so]
    packages: tensorflow-text
    entry: inner
    oss_endpoint: oss.example.com
    warmup: https://example.com/warm.bin
    deadline_ms: 800
    rate_limit: 100
    decompressor: zstd
    eas_body: onnx
    batching: off
    max_queue: 10
    per_signature:
      a/B: {batching: on, max_batch_size: 32, batch_delay_ms: 0.5, instances: 2}
"""
SAVINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16BE without a BOM": lambda text: text.encode("utf-16-be"),
    "numbers in quotes": lambda text: text.replace("800", '"800"').replace("32", '" 32"').encode(),
    "whole numbers with a point": lambda text: text.replace("800", "800.0").encode(),
    "other letter case": lambda text: (
        text.replace("name", "Name").replace("max_batch_size", "maxBatchSize").replace("zstd", "ZSTD").encode()
    ),
    "non-breaking spaces": lambda text: text.replace("  ", "\xa0 ").replace(": ", ":\xa0").encode(),
    "truth in quotes": lambda text: text.replace("true", '"True"').encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_arguments([str(tmp_path / name)])

    return read


def only(outcome):
    services, faults = outcome
    assert (len(services), faults) == (1, [])
    return services[0]


def test_an_eas_service_json_is_read(read, tmp_path):
    assert only(read("service.json", EAS)) == ServiceConfig(
        name="ranker",
        location=str(tmp_path / "modèle un/export"),
        device="gpu",
        scheduling=Scheduling(Mode.ASKED, 32, 5000),
        policy=Policy(token_required=True, deadline_ms=800, max_queue=10, rate_limit=100, decompressor="zstd"),
        tokens=("c2VjcmV0==",),
    )


def test_format_1_of_the_yaml_opens_whole(read, tmp_path):
    assert only(read("fleet.yaml", YAML)) == ServiceConfig(
        name="ranker",
        location=str(tmp_path / "modèle un/export"),
        entry="inner",
        oss_endpoint="oss.example.com",
        versions=Versions(1, (3,)),
        labels={"Stable": 3},
        signatures=("a/B", "c"),
        default_signature="c",
        tags=("serve", "gpu"),
        device="gpu",
        tensorrt=True,
        mixed_precision=True,
        op_libraries=(str(tmp_path / "ops.so"),),
        packages=("tensorflow-text",),
        warmup="https://example.com/warm.bin",
        scheduling=Scheduling(Mode.OFF, max_queue=10),
        signature_scheduling={"a/B": Scheduling(Mode.ON, 32, 500, 2)},
        policy=Policy(token_required=True, deadline_ms=800, rate_limit=100, decompressor="zstd", eas_body="onnx"),
        tokens=("0123",),
    )


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize(("name", "text"), [("service.JSON", EAS), ("fleet.yml", YAML)], ids=["json", "yaml"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name, text, save):
    assert only(read(name, save(text))) == only(read(name, text))


def test_json_may_have_comments_and_a_trailing_comma(read):
    assert only(read("a.json", EAS.replace('"zstd"', '"zstd", // fast\n'))) == only(read("a.json", EAS))


def test_eas_defaults_apply_and_unknown_keys_are_reported(read):
    settings = {
        "metadata": {"name": "a", "instance": 2},
        "storage": [{"oss": {"path": "oss://b/m/"}}],
        "cloud": {"x": 1},
    }
    service = only(read("a.json", json.dumps(settings)))
    assert (service.location, service.policy) == (
        "oss://b/m/",
        Policy(deadline_ms=5000, max_queue=64, token_presumed=True),
    )
    assert service.notes == ("a.json: passed over 'cloud.x', 'metadata.instance'",)


def test_a_yaml_entry_refines_the_service_json_that_it_names(read):
    base = only(read("service.json", EAS))
    refined = only(read("fleet.yaml", "services:\n- {source: service.json, device: cpu, instances: 3}"))
    assert refined == dataclasses.replace(base, device="cpu", scheduling=Scheduling(Mode.ASKED, 32, 5000, 3))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", EAS.replace('"ranker",', '"ranker"'), "a.json, line 3, column 3: not valid JSON"),
        ("a.json", EAS.encode("cp1252"), "a.json, line 4: its encoding is ambiguous; save the file as UTF-8"),
        ("a.json", EAS.replace("800", '"8,000"'), "a.json, at metadata.rpc.keepalive: expected a whole number"),
        ("a.json", EAS.replace("800", "NaN"), "at metadata.rpc.keepalive: expected a whole number"),
        ("a.json", EAS.replace("800", '"8.000"'), "is ambiguous"),
        ("a.json", EAS.replace("rpc.rate_limit", "rpc.keepalive"), "at metadata.rpc.keepalive: given twice"),
        ("a.json", EAS.replace('"token"', '"name"'), "'name' is given twice"),
        ("a.json", EAS.replace("zstd", "rar"), "expected one of gzip, zlib, zstd, lz4, snappy"),
        ("a.json", EAS.replace("model_path", "model"), "at model_path: missing"),
        ("a.json", EAS.replace("ranker", "../up"), "cannot be a service's name"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", " " * (5 << 20), "larger than the limit"),
        ("a.json", "", "a.json, line 1"),
        ("a.yaml", YAML.replace("    token", "\ttoken"), "a.yaml, line 5, column 1: not valid YAML"),
        (
            "a.yaml",
            YAML.replace("instances", "instance"),
            "per_signature.a/B.instance: unknown key; did you mean instances?",
        ),
        ("a.yaml", YAML.replace("device", "name"), "line 11, column 5: not valid YAML (name is given twice)"),
        ("a.yaml", YAML.replace("0123", ""), "at services[0].token: it is empty"),
        ("a.yaml", YAML.replace("format: 1", "format: 2"), "upgrade Tritongate"),
        ("a.yaml", "services: [{source: a.yaml}]", "cannot include another"),
        ("a.yaml", "services: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (
            "models.config",
            "model_config_list {\n config { name: 5 } }",
            "models.config, line 2: not valid protobuf text",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_is_given_with_its_file_place_and_cause(read, name, content, message):
    services, (fault,) = read(name, content)
    assert services == []
    assert message in str(fault)


def test_every_fault_in_a_fleet_is_listed(read):
    entries = "[{source: a, device: tpu}, {source: good}, {name: b}, {source: other/good}]"
    services, faults = read("fleet.yaml", f"services: {entries}")
    assert [service.name for service in services] == ["good"]
    for fault, text in zip(faults, ["services[0].device", "services[2].source", "already taken"], strict=True):
        assert text in str(fault)


def test_models_config_gives_versions_and_labels(read):
    config = """model_config_list: {
      config { name: "a" base_path: "/models/a" model_platform: "tensorflow" logging_config { x: 1 } }
      config { name: "b" base_path: "b" model_version_policy { all {} } version_labels { key: "canary" value: 2 } },
      config { name: "c" base_path: "s3://m/c" model_version_policy { specific { versions: 4 versions: 7 } } }
      config { name: "d" base_path: "d" model_version_policy { latest { num_versions: 2 } } } }"""
    services, faults = read("models.config", config.encode("utf-8-sig"))
    assert [(service.versions, service.labels) for service in services] + faults == [
        (Versions(1), {}),
        (Versions(None), {"canary": 2}),
        (Versions(0, (4, 7), optional=(4, 7)), {}),
        (Versions(2), {}),
    ]


def test_a_service_is_placed_on_gpus_and_given_a_share_of_their_memory(read, tmp_path):
    text = "services: [{source: m, gpus: [2, '0', 2], gpu_memory_mb: 3000, allowed_batch_sizes: [8, 2]}]"
    service = only(read("fleet.yaml", text))
    assert (service.device, service.gpus, service.gpu_memory_mb) == ("gpu", (0, 2), 3000)
    assert service.scheduling.allowed_batch_sizes == (2, 8)
    eas = {"name": "m", "model_path": "m", "processor": "tensorflow_gpu_2.4", "metadata": {"gpu_memory": 5}}
    assert only(read("service.json", json.dumps(eas))).gpu_memory_mb == 5120


def test_batching_parameters_ask_for_batching(read, tmp_path):
    parameters = "max_batch_size { value: 16 } batch_timeout_micros { value: 200 } max_enqueued_batches { value: 4 }"
    (tmp_path / "batching.txt").write_text(parameters + " num_batch_threads { value: 8 } allowed_batch_sizes: 16")
    service = only(read("fleet.yaml", "services: [{source: m, batching_parameters: batching.txt}]"))
    assert service.scheduling == Scheduling(Mode.ASKED, 16, 200, max_queue=64, allowed_batch_sizes=(16,))


@pytest.mark.parametrize(
    ("argument", "name", "location"),
    [
        ("a=/m/b=c", "a", "/m/b=c"),
        ("/m/iris.ONNX", "iris", "/m/iris.ONNX"),
        ("/m/iris/0003/", "iris", "/m/iris/0003"),
        ("https://example.com/iris.tar.gz?sig=1", "iris", "https://example.com/iris.tar.gz?sig=1"),
        ("file:///m/my%20iris", "my iris", "/m/my iris"),
        ("file://localhost/models/x", "x", "/models/x"),
    ],
)
def test_an_argument_gives_a_name_and_a_location(argument, name, location):
    assert only(read_arguments([argument])) == ServiceConfig(name, location)


@pytest.mark.parametrize("as_config", [False, True])
def test_a_fleet_file_that_is_already_open_is_not_read_again(tmp_path, as_config):
    path = tmp_path / "fleet.yaml"
    path.write_text("services: [{name: first, source: m}]")
    opened = {path: open_fleet(path)}
    path.write_text("services: [{name: second, source: m}]")
    arguments, config = ([], str(path)) if as_config else ([str(path)], None)
    services, errors = SourceReader(opened=opened).read_arguments(arguments, config)
    assert ([service.name for service in services], errors) == (["first"], [])


@pytest.mark.parametrize("text", ["5", "5%", "5 %", "5.0"])
def test_a_percentage_may_have_its_sign(tmp_path, text):
    assert Section({"new_percent": text}, tmp_path).number("new_percent", 0, 100, 0) == 5
