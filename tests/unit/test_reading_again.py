"""What a running server learns when it reads its settings files again."""

import pytest

from tritongate import cli
from tritongate.commands import options, services

CONFIG = 'model_config_list { config { name: "a" base_path: "a" } config { name: "b" base_path: "b" } }'


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Writes files and reads them. Returns that reading, and a function that edits files and reads again."""
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).unlink() if text is None else (tmp_path / name).write_text(text)

    def start(line, files):
        write(files)
        given = options.resolve(options.ServeOptions, cli.parse(["serve", *line.split()]))
        readings = [services.read(given)]

        def edit(files):
            write(files)
            readings.append(services.read(given, readings[-1]))
            return readings[-1]

        return readings[0], edit

    return start


def test_every_settings_file_is_listed_also_while_one_is_broken(start):
    files = {
        "fleet": "services: [{source: c.json, batching_parameters: own}, {source: models.txt}]",
        "c.json": '{"name": "c", "model_path": "c"}',
        "models.txt": CONFIG,
        "own": "",
        "common": "max_batch_size { value: 8 }",
    }
    first, edit = start("--config fleet --batching-parameters common", files)
    assert {path.name for path in first.files} == files.keys()
    assert edit({}) == first
    assert edit({"common": "max_batch_size { value: 4 }"}).services[0].scheduling.max_batch_size == 4
    broken = edit({"fleet": "services: ["})
    assert (len(broken.errors), broken.files) == (1, first.files)
    mended = edit({"fleet": "services: [{source: c.json}]"})
    assert {path.name for path in mended.files} == {"fleet", "c.json", "common"}


@pytest.mark.parametrize("text", [None, "", CONFIG[:40], CONFIG.replace("} config", "} confg"), "model_config_lst {}"])
def test_a_broken_models_config_is_an_error_rather_than_fewer_services(start, text):
    _, edit = start("models.txt", {"models.txt": CONFIG})
    assert len(edit({"models.txt": text}).errors) == 1
    emptied = edit({"models.txt": "model_config_list {}"})
    assert (emptied.services, emptied.errors) == ((), ())


def test_the_yamls_token_changes_at_once_and_its_other_options_at_a_restart(start):
    first, edit = start("a.yaml", {"a.yaml": "options: {token: old, workers: 2}"})
    changed = edit({"a.yaml": "options: {token: new, workers: 3}"})
    assert (first.tokens, changed.tokens) == (("old",), ("new",))
    assert changed.warnings == ("options.workers has changed in the YAML, which takes effect at the next restart",)
    broken = edit({"a.yaml": "options: {token: ''}"})
    assert (len(broken.errors), broken.tokens) == (1, ("new",))


def test_a_flag_still_overrides_the_edited_yaml(start):
    _, edit = start("a.yaml --token flag", {"a.yaml": "options: {token: flag}"})
    assert edit({"a.yaml": "options: {token: new}"}).tokens == ("flag",)


@pytest.mark.parametrize("text", ["", "# None yet.\n", "model_config_list {}"])
def test_a_models_config_may_start_with_no_model(start, text):
    first, edit = start("--model_config_file=models.txt", {"models.txt": text})
    assert (first.services, first.errors) == ((), ())
    assert len(edit({"models.txt": CONFIG}).services) == 2
