"""A `tensorflow_model_server` command line, and its models.config."""

import pytest

from model_repository_tools.repository.fingerprint import version_settings
from model_repository_tools.sources.exports import Export, find_exports
from model_repository_tools.sources.service import Mode, Scheduling
from tritongate import cli
from tritongate.commands import options, services
from tritongate_core.errors import UserError

CONFIG = '# Our models.\nmodel_config_list { config { name: "team/ranker" base_path: "ranker" %s } }'


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolved(line):
    return options.resolve(options.ServeOptions, cli.parse(["serve", *line.split()]))


def service(line):
    reading = services.read(resolved(line))
    assert (len(reading.services), reading.errors) == (1, ())
    return reading.services[0]


@pytest.mark.parametrize("separator", ["=", " "])
def test_the_flags_have_their_effect(tmp_path, separator):
    (tmp_path / "batching").write_text("max_batch_size { value: 16 } num_batch_threads { value: 4 }")
    (tmp_path / "monitoring").write_text('prometheus_config { enable: true, path: "/m/prometheus" }')
    line = """--port=9000 --rest_api_port=9001 --model_name=team/a --model_base_path=/models/day=1
        --enable_batching=true
        --batching_parameters_file=batching --monitoring_config_file=monitoring --rest_api_enable_cors_support=true
        --tensorflow_intra_op_parallelism=3 --tensorflow_inter_op_parallelism=2 --saved_model_tags=serve,gpu
        --rest_api_timeout_in_ms=90000 --file_system_poll_wait_seconds=30 --use_alts_credentials=false"""
    line = line.replace("=", separator).replace("day 1", "day=1")
    found, one = resolved(line), service(line)
    assert (found.port, found.cors, found.metrics_path) == ((9000, 9001), True, "/m/prometheus")
    assert (one.name, one.location, one.scheduling) == ("team/a", "/models/day=1", Scheduling(Mode.ASKED, 16))
    assert (one.threads, one.concurrency, one.tags, one.policy.deadline_ms) == (3, 2, ("serve", "gpu"), 90_000)
    assert found.tf_serving.ignored == ()


def test_the_defaults_are_tensorflow_servings_except_for_the_host():
    found, one = resolved("--model_base_path=/m --model_config_file="), service("--model_base_path=/m")
    assert (found.host, found.port, found.cors, one.name) == ("127.0.0.1", (8500,), False, "default")
    assert resolved("--model_base_path=/m --rest_api_port=8501").port == (8500, 8501)
    assert resolved("--model_base_path=/m --rest_api_port=0 --port=1").port == (1,)


@pytest.mark.parametrize(
    ("flag", "mode"),
    [
        ("", None),
        ("--enable_batching", Mode.ASKED),
        ("--enable_batching=1", Mode.ASKED),
        ("--enable_batching=False", Mode.OFF),
    ],
)
def test_batching_is_asked_for_turned_off_or_left_to_the_build(flag, mode):
    assert service(f"{flag} --model_base_path=/m").scheduling.batching is mode


@pytest.mark.parametrize(
    ("text", "path"), [("enable: true", "/monitoring/prometheus/metrics"), ('enable: false path: "/m"', None)]
)
def test_metrics_get_another_path_only_if_enabled(tmp_path, text, path):
    (tmp_path / "monitoring").write_text(f"prometheus_config {{ {text} }}")
    assert resolved("--monitoring_config_file=monitoring").metrics_path == path


def test_flags_without_effect_are_named_in_one_line(capsys, monkeypatch):
    monkeypatch.setattr("tritongate.commands.serve.run", lambda _: 0)
    flags = "--num_load_threads=4 --enable_model_warmup=false --file_system_poll_wait_seconds=0 --new_thing --v=1"
    assert cli.main(["serve", "--model_base_path=/m", "--enable_grpc_healthcheck_service", *flags.split()]) == 0
    assert capsys.readouterr().err == (
        "warning: these flags of TensorFlow Serving are ignored: "
        "--num_load_threads, --new_thing, --v, --enable_model_warmup\n"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl_config_file=ssl.cfg", "would serve without TLS.*--tls-cert"),
        ("--use_alts_credentials", "would let anyone call"),
        ("--grpc_socket_path=socket --port=0", "only way in"),
        ("--rest_api_port=http", "--rest_api_port: expected a whole number"),
        ("--enable_batching=maybe", "--enable_batching: expected true or false"),
        ("--model_config_file=absent", "--model_config_file: there is no file"),
        ("--model_name", "needs a value"),
        ("--triton=127.0.0.1:1", "remove --model_base_path"),
    ],
)
def test_a_guard_or_a_wrong_value_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        resolved(f"--model_base_path=/m {flags}")


@pytest.mark.parametrize("flag", ["--token_file=t", "--max_body_mb=1", "--ssl_config=x", "--enable_auth"])
def test_an_unknown_flag_that_may_guard_is_not_ignored(capsys, flag):
    with pytest.raises(SystemExit):
        resolved(f"--model_base_path=/m {flag}")
    assert "error: " in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model_config.txt", "models.pbtxt", "models"])
def test_a_models_config_of_any_name_is_a_source(tmp_path, name):
    (tmp_path / name).write_text(CONFIG % "", "utf-16")
    assert (service(name).name, service(name).location) == ("team/ranker", f"{tmp_path}/ranker")


def test_the_config_file_overrides_the_single_model_whatever_its_suffix(tmp_path):
    (tmp_path / "models.yaml").write_text(CONFIG % "")
    line = "--model_name=model --model_base_path=/models/model --model_config_file=models.yaml"
    assert service(line).name == "team/ranker"
    assert resolved(line).tf_serving.ignored == ("--model_name", "--model_base_path")


@pytest.mark.parametrize("name", ["/a", "a/", "a//b", "a/../b", "a:b"])
def test_a_name_with_an_empty_or_unsafe_part_is_refused(name):
    (error,) = services.read(resolved(f"--model_name={name} --model_base_path=/m")).errors
    assert "cannot be a service's name" in str(error)


def test_an_absent_version_is_a_warning_unless_a_label_needs_it_or_none_is_left(tmp_path):
    (tmp_path / "ranker/1").mkdir(parents=True)
    (tmp_path / "ranker/1/saved_model.pb").touch()

    def find(versions, labels="", flag=""):
        (tmp_path / "c").write_text(CONFIG % f"model_version_policy {{ specific {{ {versions} }} }} {labels}")
        exports, notes = find_exports(service(f"--model_config_file=c {flag}"), tmp_path / "ranker", tmp_path, 0)
        return [export.version for export in exports], [note.partition(",")[0] for note in notes]

    both, label = "versions: 1 versions: 9", 'version_labels { key: "canary" value: 9 }'
    assert find(both) == ([1], ["it has no version 9"])
    assert find(both, label, "--allow_version_labels_for_unavailable_models") == find(both)
    for arguments in [(both, label), ("versions: 9",)]:
        with pytest.raises(UserError, match="it has no version 9; choose among 1"):
            find(*arguments)


def test_with_per_model_batching_parameters_only_a_model_s_own_ask_for_batching(tmp_path):
    (tmp_path / "common").write_text("max_batch_size { value: 64 } batch_timeout_micros { value: 9 }")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/batching_params.pbtxt").write_text("max_batch_size { value: 8 }")
    line = "--model_base_path=/m --enable_batching --batching_parameters_file=common"
    one = service(f"{line} --enable_per_model_batching_parameters")
    own, other = (version_settings(one, Export(1, tmp_path / name, "savedmodel")) for name in ("own", "other"))
    assert (own.scheduling, other.scheduling) == (Scheduling(Mode.ASKED, 8), Scheduling())
