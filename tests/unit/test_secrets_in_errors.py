"""After a typing mistake the command fails, names the cause, and does not repeat the secret."""

import shlex

import pytest

from tritongate import cli
from tritongate.commands import options, services

SIGNED = "127.0.0.1:1/m.tar.gz?Expires=1&Signature=s3cret"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def failure(capsys, *argv):
    try:
        status = cli.main(argv)
    except SystemExit as stop:
        status = stop.code
    output = "".join(capsys.readouterr())
    assert status, output
    assert "cret" not in output.replace("a secret", "")
    return output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("build m -o r --token s3cret", "unrecognized arguments: --token"),
        ("build -o r --token=s3cret m", "unrecognized arguments: --token"),
        ("--token s3cret serve", "invalid choice"),
        ("serve m --tokn s3cret", "did you mean --token?"),
        ("serve m -token s3cret", "did you mean --token?"),
        ("serve m -ts3cret", "unrecognized arguments: -t"),
        ("serve m --tokensecret", "runs into its value"),
        ("serve m --token:s3cret", "runs into its value"),
        ("serve m --tensorrt=s3cret", "ignored explicit argument"),
        ("serve m '--token s3cret'", "neither a flag nor a source"),
        ("serve m \u2013token s3cret", "neither a flag nor a source"),
        ("serve m token=s3cret", "neither a flag nor a source"),
        ("serve m --token my s3cret", "neither a flag nor a source"),
        ("serve m --token ranker: s3cret/x", "put NAME: TOKEN in quotes"),
        ("serve m '--port=80 --token=s3cret'", "--port: expected a whole number"),
        ("serve m '--host=::1 --token s3cret'", "--host: expected a host"),
        ("serve m --token-file s3cret", "there is no such file in"),
        ("serve m --tls-key 'BEGIN KEY s3cret/s3cret'", "there is no such file in"),
        ("serve --triton http://me:s3cret@127.0.0.1:1", "HOST:PORT"),
        ("predict http://127.0.0.1:1/api/predict/m --tokn s3cret", "did you mean --token?"),
        (f"inspect 'm= ftp://{SIGNED}'", "ftp:// is not supported"),
        (f"inspect m= 'ftp://{SIGNED}'", "no space after the ="),
        (f"inspect 'm ftp://{SIGNED}'", "no such file"),
        (f"inspect 'https:/{SIGNED}'", "no such file"),
        (f"inspect 'https//{SIGNED}'", "no such file"),
        (f"inspect '{SIGNED}'", "no such file"),
        (f"inspect 'ftp://{SIGNED.replace('?', '&')}'", "not supported"),
        ("inspect m.tgz '?Expires=1&Signature=s3cret'", "no such file"),
        ("inspect 'm.tgz?' Signature=s3cret", "neither a flag nor a source"),
        ("inspect 'ftp://me:s3/cret@127.0.0.1:1/m.tgz'", "not supported"),
        ("inspect 'me:s3cret@127.0.0.1:1/m.tgz'", "no such file"),
        ("inspect 's3://me:s3cret/s3cret@bucket/m'", "no credentials or query"),
        (f"inspect m --warmup 'https:/{SIGNED}'", "there is no file"),
        (f"inspect m --batching-parameters 'https://{SIGNED}'", "cannot be a URL"),
        (f"inspect --config 'https://{SIGNED}'", "cannot be a URL"),
        (f"inspect --config 'https:/{SIGNED}'", "no such file"),
    ],
)
def test_on_the_command_line(capsys, line, cause):
    assert cause in failure(capsys, *shlex.split(line))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "a.yaml",
            "services:\n- source: m\n  token: *s3cret",
            "line 3, column 10: not valid YAML (found undefined alias)",
        ),
        ("a.yaml", "options:\n  token: !s3cret", "put a value in quotes"),
        ("a.yaml", "options:\n  token: !s3cret!x", "undefined tag handle"),
        ("a.yaml", "options:\n  token: !it's3cret", "line 2"),
        ("a.yaml", "options:\n  token: !!int s3cret", "does not fit its tag"),
        ("a.yaml", "options:\n  token: !!bool s3cret", "does not fit its tag"),
        ("a.yaml", "options:\n  token: 's3cret", "line 2"),
        ("a.yaml", "services: [{source: m, token:s3cret}]", "unknown key"),
        ("a.yaml", "services: [{source: m, token s3cret}]", "unknown key"),
        ("a.yaml", "services: [{source: m, token: my,s3cret}]", "has a comma in quotes"),
        ("a.yaml", "services: [{source: m, token_required: s3cret}]", "expected true or false"),
        ("a.yaml", "services:\n- source: m\n  device: cpu\n    token s3cret", "expected one of cpu, gpu"),
        ("a.yaml", "services:\n- source: m\n    token s3cret", "no such file"),
        ("a.yaml", f"services:\n- source: m\n  warmup: https:/{SIGNED}", "there is no file"),
        ("a.json", '{"name": "m", "token": s3cret}', "not valid JSON"),
        ("a.json", '{"name": "m", "model_path": "m", "generate_token": "s3cret"}', "expected true or false"),
        ("a.json", '{"name": "m", "model_path": "m", "token": {"s3cret": 1}}', "at token: expected text"),
        ("a.config", f'model_config_list {{ config {{ base_path: "https://{SIGNED} }} }}', "line 1: not valid"),
        ("a.config", f"model_config_list {{ config {{ base_path: https://{SIGNED} }} }}", "line 1: not valid"),
    ],
)
def test_in_a_settings_file(capsys, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    assert cause in failure(capsys, "inspect", name)


def reading(*argv):
    return services.read(options.resolve(options.ServeOptions, cli.parse(["serve", *argv])))


def test_a_url_after_a_space_is_still_a_url():
    (service,) = reading(f"m= https://{SIGNED}").services
    assert (service.name, service.location) == ("m", f"https://{SIGNED}")


def test_an_ignored_key_is_named_without_the_token_that_slipped_into_it(tmp_path):
    (tmp_path / "a.json").write_text('{"name": "m", "model_path": "m", "token: s3cret": 1}')
    assert reading("a.json").services[0].notes == ("a.json: passed over 'token...'",)
