"""Which version, and which member of a group, the settings give the calls that name none."""

import asyncio
import dataclasses
import json
from pathlib import Path

import pytest

from model_repository_tools.repository.fingerprint import version_settings
from model_repository_tools.sources.arguments import read_arguments
from model_repository_tools.sources.exports import Export, find_exports
from tests.support import offline
from tests.support.offline import spec
from tritongate import cli
from tritongate_core.errors import UserError
from tritongate_core.manifest import Manifest, Policy

CONFIG = 'model_config_list { config { name: "m" base_path: "m" %s } }'
PIN, LABEL = "model_version_policy { specific { versions: 42 } }", 'version_labels { key: "canary" value: 43 }'
TENSORS = [spec("x", "float32", [-1, 2])], [spec("y", "float32", [-1, 2])]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, text):
    Path(name).write_text(text)
    return read_arguments([name])


def called_models(monkeypatch, service, loaded, paths):
    """For each path, the Triton model that the gateway calls, or else the status."""
    manifests = []
    for version in loaded:
        settings = version_settings(service, Export(version, Path("m"), "onnx"))
        changes = {"version": version, "labels": tuple(settings.labels), "models": (f"m.{version}",)}
        manifests.append(dataclasses.replace(offline.manifest("m", *TENSORS, policy=settings.policy), **changes))
    monkeypatch.setattr(offline, "MANIFESTS", manifests)

    async def call(gateway, path):
        answer = await gateway.send(f"/v1/models/m{path}:predict", b'{"instances": [[1, 2]]}')
        return gateway.pool.calls[-1][0] if answer.status == 200 else answer.status

    async def main():
        async with offline.gateway(Path()) as gateway:
            return [await call(gateway, path) for path in paths]

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.config", CONFIG % f"{PIN} {LABEL}"),
        ("a.yaml", "services: [{source: m, versions: 42, labels: {canary: 43}}]"),
    ],
)
def test_a_pin_holds_although_a_label_names_a_later_version(monkeypatch, name, text):
    (service,), _ = read(name, text)
    paths = ["", "/labels/canary", "/versions/43"]
    assert called_models(monkeypatch, service, [42, 43], paths) == ["m.42", "m.43", "m.43"]
    assert called_models(monkeypatch, service, [43], paths) == [503, "m.43", "m.43"]


def test_an_earlier_version_that_only_a_label_names_does_not_stand_in_for_the_pin(monkeypatch):
    (service,), _ = read("a.yaml", "services: [{source: m, versions: [43, 44], labels: {a: 42, b: 43}}]")
    assert called_models(monkeypatch, service, [42], ["", "/labels/a"]) == [503, "m.42"]
    assert called_models(monkeypatch, service, [42, 43], [""]) == ["m.43"]


def test_without_a_pin_the_newest_version_answers_whatever_its_label(monkeypatch):
    (service,), _ = read("a.config", CONFIG % LABEL)
    assert called_models(monkeypatch, service, [42, 43], [""]) == ["m.43"]


@pytest.mark.parametrize("policy", [PIN, "model_version_policy { specific {} }"])
def test_a_label_does_not_stand_in_for_a_pinned_version_that_is_absent(tmp_path, policy):
    Path("m/43").mkdir(parents=True)
    Path("m/43/saved_model.pb").touch()
    (service,), _ = read("a.config", CONFIG % f"{policy} {LABEL}")
    with pytest.raises(UserError, match="no version"):
        find_exports(service, tmp_path / "m", tmp_path, 0)


@pytest.mark.parametrize(
    ("text", "field"),
    [
        (CONFIG % PIN.replace("specific", "specfic"), "specfic"),
        (CONFIG % PIN.replace("versions", "version"), "version"),
        (CONFIG % PIN.replace("model_", ""), "version_policy"),
        (CONFIG % "logging_config: { a { b: '}' } } specific { versions: 42 }", "specific"),
        (CONFIG % f"}} {PIN} config {{", "model_version_policy"),
        (CONFIG.replace("{ config", "{ confg") % "", "confg"),
    ],
)
def test_an_unknown_or_misplaced_field_is_refused_by_name(text, field):
    services, (error,) = read("a.config", text)
    assert (services, f"the field {field} is unknown" in str(error)) == ([], True)


def test_other_settings_that_may_have_been_a_pin_are_refused(capsys):
    assert "versions: it is empty" in str(read("a.yaml", "services: [{source: m, versions: }]")[1])
    assert "no effect inside logging_config" in str(read("a.config", CONFIG % f"logging_config {{ {PIN} }}")[1])
    keys = {"name": "m", "model_path": "m", "model_config": {"model_version": 42}}
    assert "model_config.model_version: unknown key" in str(read("a.json", json.dumps(keys))[1])
    with pytest.raises(SystemExit):
        cli.parse(["serve", "--model_base_path=/m", "--model_version_policy=42"])
    assert "--model_version_policy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("entries", "weights", "warnings"),
    [
        ("{source: a.json}", [None], 0),
        ("{source: a.json}, {source: b.json}", [0, 0], 2),
        ("{source: a.json}, {source: b.json, group_weight: 5}", [0, 5], 0),
    ],
)
def test_of_several_members_only_those_with_a_weight_in_the_yaml_take_a_groups_calls(entries, weights, warnings):
    for name in "ab":
        keys = {"name": name, "model_path": name, "metadata": {"group": "shop", "instance": 2}}
        Path(f"{name}.json").write_text(json.dumps(keys))
    services, _ = read("fleet.yaml", f"services: [{entries}]")
    assert [one.policy.group_weight for one in services] == weights
    assert sum("give a group_weight" in text for one in services for text in one.warnings) == warnings


@pytest.mark.parametrize("weight", [None, 0, 1, 3])
def test_a_weight_or_its_absence_survives_the_manifest(weight):
    manifest = offline.manifest("m", *TENSORS, policy=Policy(group="shop", group_weight=weight))
    assert Manifest.loads(manifest.dumps()).policy.group_weight == weight


def test_a_models_config_with_an_incomplete_entry_is_refused_whole(tmp_path):
    (path := tmp_path / "models.config").write_text(CONFIG % '} config { name: "other"')
    services, (error,) = read_arguments([str(path)])
    assert not services
    assert "config 2: it needs both name and base_path" in str(error)
