"""Options, and the checks made before the embedded Triton starts."""

import os
import subprocess
import sys

import pytest

from model_repository_tools.sources import fleet
from tritongate import cli
from tritongate.commands import console, options, services
from tritongate.supervisor.triton import installation
from tritongate_core.errors import UserError


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TRITONGATE_")]:
        monkeypatch.delenv(name)


def resolved(*argv):
    return options.resolve(options.ServeOptions, cli.parse([str(word) for word in argv]))


def test_a_flag_overrides_a_variable_which_overrides_the_yaml(tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("options: {host: 127.0.0.2, port: [1, 2], Workers: '2', all-versions: yes}")
    monkeypatch.setenv("TRITONGATE_PORT", "3, 4")
    monkeypatch.setenv("TRITONGATE_WORKERS", "5")
    monkeypatch.setenv("TRITONGATE_TOKEN", "a,b")
    for way in (["--config"], []):
        found = resolved("serve", "first", "--workers", 6, *way, tmp_path / "a.yaml")
        assert (found.host, found.port, found.workers) == ("127.0.0.2", (3, 4), 6)
        assert (found.all_versions, found.token, found.sources[0]) == (True, ("a,b",), "first")


def test_the_defaults_are_loopback_and_one_worker_also_in_kubernetes(monkeypatch):
    monkeypatch.setenv("TRITONGATE_PORT", "tcp://127.0.0.1:80")
    found = resolved("serve", "m")
    assert (found.host, found.port, found.workers, found.token) == ("127.0.0.1", (8080,), 1, ())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "80000"], "--port: expected a whole number from 0 to 65535"),
        (["--token", " "], "it is empty"),
        (["--triton", "http://host:8001"], "HOST:PORT"),
        (["--warmup", "absent.bin"], "there is no file"),
        (["--config", "absent.yaml"], "absent.yaml: No such file"),
        (["--tls-cert", __file__], "--tls-cert needs --tls-key"),
        (["--tls-client-ca", __file__], "--tls-client-ca needs --tls-cert"),
        (["--triton-ca", __file__], "--triton-ca needs --triton"),
        (["--token-file", "absent"], "--token-file: there is no such file in /"),
        (["--access-log", "absent/log"], "--access-log: there is no folder /.*absent"),
        (["--record-rate", "0"], "a share above 0"),
        (["--record", __file__], "something other than a recording"),
        (["--record", "."], "is a folder"),
        (["--record-rate", "5"], "a plain number from 0 to 1"),
        (["--record-rate", "nan"], "a plain number from 0 to 1"),
    ],
)
def test_a_wrong_option_is_explained(flags, message):
    with pytest.raises(UserError, match=message):
        resolved("serve", *flags)


def test_paths_become_absolute_from_where_they_are_written(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.yaml").write_text("options: {record: calls.jsonl, record_rate: 0.5, triton_log: '-'}")
    monkeypatch.chdir(tmp_path)
    found = resolved("serve", "--config", "sub/a.yaml", "--access-log", "access.log")
    assert (found.record, found.access_log) == (f"{tmp_path}/sub/calls.jsonl", f"{tmp_path}/access.log")
    assert (found.record_rate, found.triton_log) == (0.5, "-")


@pytest.mark.parametrize("way", [["--config"], []])
def test_the_yaml_is_parsed_once_for_both_options_and_services(way, tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("options: {device: gpu}\nservices: [{name: m, source: m.onnx}]")
    parsed, open_fleet = [], fleet.open_fleet
    monkeypatch.setattr(fleet, "open_fleet", lambda path: parsed.append(path) or open_fleet(path))
    monkeypatch.chdir(tmp_path)
    (service,) = services.read(resolved("serve", *way, "a.yaml")).services
    assert (service.name, service.device, parsed) == ("m", "gpu", [tmp_path / "a.yaml"])


@pytest.mark.parametrize(
    ("statement", "module"),
    [
        ("import tritongate.commands.serve", "psutil"),
        ("from tritongate import cli; cli.main(['serve', '-h'])", "numpy"),
    ],
)
def test_a_gateway_starts_without_psutil_and_help_without_numpy(statement, module):
    script = f"import sys; sys.modules[{module!r}] = None; {statement}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_the_token_variable_holds_one_token_a_line(monkeypatch):
    monkeypatch.setenv("TRITONGATE_TOKEN", "a,b\r\n\nm: c\n")
    assert resolved("serve").token == ("a,b", "m: c")


def test_an_empty_token_variable_does_not_leave_the_services_open(monkeypatch):
    monkeypatch.setenv("TRITONGATE_TOKEN", "")
    with pytest.raises(UserError, match="TRITONGATE_TOKEN: it is empty"):
        resolved("serve")


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("numpy.__version__", "2.3.0", r"empty outputs under NumPy 2.3.0; run: pip install 'numpy<2'"),
        ("platform.machine", lambda: "aarch64", "only on Linux x86-64, and this is Linux aarch64; .*--triton"),
        ("platform.libc_ver", lambda: ("glibc", "2.31"), "glibc 2.35 or newer.*has glibc 2.31"),
        ("platform.libc_ver", lambda: ("", ""), "another C library"),
        ("find_libpython.candidate_paths", list, "no shared library .*apt install libpython3"),
        ("importlib.util.find_spec", lambda _: None, r"\[triton\] extra"),
    ],
)
def test_a_machine_that_cannot_run_triton_gets_one_sentence_with_the_remedy(monkeypatch, target, value, message):
    monkeypatch.setattr(target, value)
    with pytest.raises(UserError, match=message) as caught:
        installation.find()
    assert "\n" not in str(caught.value)


def test_a_name_cannot_control_the_terminal(capsys):
    console.say("é\x1b[2J\r")
    assert capsys.readouterr().out == "é\\x1b[2J\\r\n"
