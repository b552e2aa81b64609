"""No slip in a token file, the YAML or a service JSON opens a service, or turns other text into a token."""

import dataclasses
import json
from pathlib import Path

import pytest

from gateway.server.settings import WorkerSettings
from model_repository_tools.sources.arguments import read_arguments
from tests.support.settings import worker_settings
from tritongate import cli
from tritongate.commands import console, options, services
from tritongate.supervisor.gateway.tokens import TokenSources
from tritongate_core.errors import UnauthenticatedError, UserError
from tritongate_core.manifest import Policy

FLEET = "services: [{name: ranker, source: a}, {name: recall, source: b}]"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Gateway:
    """The tokens' way from the user's files to a worker's check. `held` is what a separate Triton holds, if any."""

    def __init__(self, fleet=FLEET, lines=None, *, held=None, on_loopback=True):
        Path("fleet.yaml").write_text(fleet)
        Path("tokens").write_text(lines or "")
        found, errors = read_arguments(["fleet.yaml"])
        if errors:
            raise errors[0]
        self.policies = held or {one.name: one.policy for one in found if one.location}
        files = ["tokens"] * bool(lines)
        self.sources = TokenSources(
            [], found, files, all_known=not held, on_loopback=on_loopback, yaml_files=[Path("fleet.yaml")]
        )
        self.settings = worker_settings()
        self.reload()

    def reload(self):
        self.sources.read_files()
        with console.printing_supervisor_log():
            self.sources.apply(self.settings).save(Path())
        self.settings = WorkerSettings.load(Path())

    def opened_by(self, token=""):
        opened = set()
        for name, policy in self.policies.items():
            try:
                self.settings.token_checker().check(name, token.encode().__eq__, policy, self.policies)
            except UnauthenticatedError:
                continue
            opened.add(name)
        return opened


HELD = {"ranker": Policy(), "recall": Policy()}
PLACEHOLDERS = ["${TOKEN}", "${T:-x}", "$TOKEN", "$(cat)", "{{.token}}", "%TOKEN%", "<token>", "TOKEN", "null", "****"]
PLACEHOLDERS += ["$ranker_token", "__TOKEN__", "@TOKEN@", "%(token)s", "REDACTED", "paste-token-here", "TOKEN_HERE"]
MARKUP = ["---", "...", "[tokens]", "Tokens", "name,token", "=====", "==eas==", "{", ";old", "//old", "TOKEN=x"]


@pytest.mark.parametrize(
    "line",
    [*PLACEHOLDERS, *MARKUP, "ranker", "RANKER", "other", "ranker,t", 'ranker: "${T}"', '"ranker": "t",', "ranker: |"],
)
def test_a_heading_name_or_placeholder_in_a_token_file_is_refused(line):
    with pytest.raises(UserError, match="tokens, line 1: "):
        Gateway(lines=f"{line}\nother: t")


@pytest.mark.parametrize(
    "token", ["t", "0", "no", "token", "secret", "a$b", "$uper", "YWJj==", "//8A+w==", "a:b", "x#"]
)
def test_a_token_that_the_user_chose_is_accepted_however_short(token):
    assert Gateway(lines=token).opened_by(token) == {"ranker", "recall"}
    for gateway in (Gateway(lines=f"ranker: {token}"), Gateway(FLEET.replace("a}", f"a, token: '{token}'}}"))):
        assert (gateway.opened_by(token), gateway.opened_by()) == ({"ranker", "recall"}, {"recall"})


@pytest.mark.parametrize("token", ["!", "changeme", "[a]"])
def test_quotes_make_a_token_of_what_looks_like_none(token):
    assert Gateway(lines=f'"{token}"').opened_by(token) == {"ranker", "recall"}


@pytest.mark.parametrize("token", PLACEHOLDERS)
def test_a_placeholder_is_refused_in_the_yaml_a_json_and_an_option(token):
    Path("a.json").write_text(json.dumps({"name": "a", "model_path": "a", "token": token}))
    for entry in ("{source: a.json}", f"{{source: a, token: [t, '{token}']}}"):
        with pytest.raises(UserError, match="token: the token is a"):
            Gateway(f"services: [{entry}]")
    with pytest.raises(UserError, match="--token: the token is a"):
        options.resolve(options.ServeOptions, cli.parse(["serve", "--token", f"a: {token}"]))


def test_the_lines_of_the_token_variable_are_read_like_a_file(monkeypatch):
    monkeypatch.setenv("TRITONGATE_TOKEN", "# All services\nt")
    assert options.resolve(options.ServeOptions, cli.parse(["serve"])).token == ("t",)
    monkeypatch.setenv("TRITONGATE_TOKEN", "[tokens]\nranker: t")
    with pytest.raises(UserError, match="start a heading with #"):
        options.resolve(options.ServeOptions, cli.parse(["serve"]))


def test_a_line_with_the_name_of_a_separate_tritons_service_opens_nothing():
    gateway = Gateway("services: []", "ranker\nt", held=HELD)
    assert (gateway.opened_by("ranker"), gateway.opened_by("t")) == (set(), {"ranker", "recall"})
    assert "'ranker' is a service's name" in str(gateway.settings.token_checker().mistakes(HELD))


@pytest.mark.parametrize("held", [None, HELD])
@pytest.mark.parametrize("line", ["rankr: s3cret", "s3cret: ranker", "the-model: s3cret"])
def test_a_token_for_no_service_closes_those_that_are_not_declared_open(capsys, line, held):
    gateway = Gateway(FLEET.replace("b}", "b, token_required: false}"), line, held=held)
    assert gateway.opened_by() == gateway.opened_by("s3cret") == {"recall"}
    printed = str(gateway.settings.token_checker().mistakes(held)) if held else capsys.readouterr().err
    assert "no service" in printed and "closed" in printed and "s3cret" not in printed
    Path("tokens").write_text("recall: t")
    gateway.reload()
    assert gateway.opened_by() == {"ranker"}


@pytest.mark.parametrize(("fleet", "held"), [(FLEET, None), ("services: []", HELD)])
def test_a_name_in_another_letter_case_guards_its_service_and_closes_no_other(fleet, held):
    gateway = Gateway(fleet, "Ranker: t", held=held)
    assert (gateway.opened_by(), gateway.opened_by("t")) == ({"recall"}, {"ranker", "recall"})


@pytest.mark.parametrize("entry", ["{token: t}", "{name: ranker, tokens: t}", "{name: ranker, token: t}", "token t"])
def test_a_token_that_slipped_out_of_its_entry_leaves_the_service_unserved(entry):
    Path("a.yaml").write_text(f"services: [{{name: ranker, source: a}}, {entry}]")
    found, errors = read_arguments(["a.yaml"])
    assert (found, len(errors)) == ([], 1)


@pytest.mark.parametrize(
    "keys", [{"token": ""}, {"token": None}, {"metadata": {"token": "t"}}, {"tokn": "t"}, {"access_token": "t"}]
)
def test_a_service_json_with_an_empty_or_misplaced_token_is_closed_and_says_why(keys):
    Path("a.json").write_text(json.dumps({"name": "a", "model_path": "a"} | keys))
    assert Gateway("services: [{source: a.json}]").opened_by() == set()
    (warning,) = services.read(options.resolve(options.ServeOptions, cli.parse(["serve", "a.json"]))).warnings
    assert warning.startswith("a: the token in a.json") and "closed" in warning


@pytest.mark.parametrize(
    ("keys", "entry", "on_loopback", "is_open"),
    [
        ({"model_config": {"tokenizer": "bert"}}, "", True, True),
        ({}, "", False, False),
        ({"generate_token": False}, "", False, False),
        ({}, "token_required: false", False, True),
        ({"token_required": False}, "", False, True),
        ({"generate_token": "true"}, "token_required: false", False, True),
        ({"token": "t"}, "token_required: false", True, False),
    ],
)
def test_a_service_json_without_a_token_is_open_only_on_loopback_or_if_declared(keys, entry, on_loopback, is_open):
    Path("a.json").write_text(json.dumps({"name": "a", "model_path": "a"} | keys))
    embedded = Gateway(f"services: [{{source: a.json, {entry}}}]", on_loopback=on_loopback)
    separate = Gateway("services: []", held=embedded.policies, on_loopback=on_loopback)
    assert bool(embedded.opened_by()) == bool(separate.opened_by()) == is_open


def test_an_open_old_server_lifts_a_presumed_token_and_not_a_required_one():
    checker = Gateway(on_loopback=False).settings.token_checker()
    presumed = Policy(token_presumed=True)
    assert "token_required: false" in checker.why_closed("a", presumed, ())
    checker.check("a", lambda _: False, presumed, (), old_server_is_open=True)
    with pytest.raises(UnauthenticatedError):
        checker.check("a", lambda _: False, Policy(token_required=True), (), old_server_is_open=True)


def test_a_service_that_left_the_settings_but_not_triton_stays_closed_also_after_a_restart():
    gateway = Gateway(lines="ranker: a\nrecall: b", held=HELD)
    Path("tokens").write_text("recall: b")
    del gateway.sources.services["ranker"]
    gateway.reload()
    restarted = Gateway("services: [{name: recall, source: b}]", "recall: b", held=HELD)
    assert gateway.opened_by() == gateway.opened_by("a") == restarted.opened_by() == set()


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_service_that_left_the_token_file_but_not_triton_stays_closed_until_it_is_declared_open(
    is_writable, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    if not is_writable:
        Path(".tokens.guarded").mkdir()
    held = HELD | {"public": Policy()}
    assert Gateway("services: []", "Ranker: a\nrecall: b", held=held).opened_by() == {"public"}
    for _ in range(2):
        restarted = Gateway("services: []", "recall: b", held=held)
        assert restarted.opened_by() == restarted.opened_by("a") == {"public"}
    declared = Gateway("services: [{name: ranker, token_required: false}]", "recall: b", held=held)
    assert declared.opened_by() == {"public", "ranker"}


def test_a_yaml_of_tokens_alone_leaves_tritons_other_services_open():
    assert Gateway("services: [{name: ranker, token: t}]", held=HELD).opened_by() == {"recall"}


def test_a_token_that_left_a_yaml_of_tokens_alone_opens_nothing_at_a_restart():
    Gateway("services: [{name: ranker, token: t}]", held=HELD)
    assert Gateway("services: []", held=HELD).opened_by() == {"recall"}


def test_the_token_of_a_removed_service_closes_no_other():
    gateway = Gateway(lines="ranker: t")
    del gateway.sources.services["ranker"], gateway.policies["ranker"]
    gateway.reload()
    assert gateway.opened_by() == {"recall"}


def test_declaring_a_service_open_takes_effect_without_a_restart():
    gateway = Gateway(FLEET.replace("a}", "a, token: t}"))
    ranker = gateway.sources.services["ranker"]
    gateway.sources.services["ranker"] = dataclasses.replace(ranker, tokens=(), declared_open=True)
    gateway.policies["ranker"] = Policy()
    gateway.reload()
    assert gateway.opened_by() == {"ranker", "recall"}


@pytest.mark.parametrize("name", ["token_file", "tls_cert", "tls_client_ca"])
def test_an_empty_guard_is_refused(monkeypatch, name):
    Path("a.yaml").write_text(f"options: {{{name}: }}")
    with pytest.raises(UserError, match=f"options.{name}: it is empty"):
        options.resolve(options.ServeOptions, cli.parse(["serve", "a.yaml"]))
    monkeypatch.setenv(f"TRITONGATE_{name.upper()}", "")
    with pytest.raises(UserError, match=f"TRITONGATE_{name.upper()}: it is empty"):
        options.resolve(options.ServeOptions, cli.parse(["serve"]))


@pytest.mark.parametrize(("more", "host"), [("", "127.0.0.1"), ("triton_host: 127.0.0.2", "127.0.0.2")])
def test_triton_does_not_take_the_gateways_host(more, host):
    Path("a.yaml").write_text(f"options: {{host: 0.0.0.0, {more}}}")
    assert options.resolve(options.TritonOptions, cli.parse(["triton", "r", "--config", "a.yaml"])).host == host
    assert options.resolve(options.ServeOptions, cli.parse(["serve", "a.yaml"])).host == "0.0.0.0"


@pytest.mark.parametrize("line", ["shop", "ranker\uff1at", "ranker: \u201ct\u201d"])
def test_a_groups_name_and_typographic_signs_are_refused_in_a_token_file(line):
    with pytest.raises(UserError, match="tokens, line 1: "):
        Gateway(FLEET.replace("a}", "a, group: shop}"), line)


@pytest.mark.parametrize(("name", "meant"), [("TOKENS", "TOKEN"), ("TOKENFILE", "TOKEN_FILE")])
def test_a_misspelt_token_variable_is_refused(monkeypatch, name, meant):
    monkeypatch.setenv(f"TRITONGATE_{name}", "t")
    with pytest.raises(UserError, match=rf"did you mean TRITONGATE_{meant}\?"):
        options.resolve(options.ServeOptions, cli.parse(["serve"]))
