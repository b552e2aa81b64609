"""Every released name is still there. Routes, metrics and the access log need a server: see test_serving.py."""

import hashlib
import json
import re
import shutil
import sys

import pytest

import tritongate.client
from tests.released import signatures, stored
from tests.support import commands

CHECKSUMS = {
    "3ac0032": "dd8f800de10a9bc634453dfaaa7d90a418a7188a3f0273879a202fa40daab24d",
    "8a54fc0": "bda834b4ac9d179b0d3a9f1ffea14e1650fe5679c3a6ab938fb0b2ff3ebe49ac",
}
NAMES, LATER = (json.loads((stored.FOLDER / release / "names.json").read_text()) for release in CHECKSUMS)
VARIABLES = NAMES["variables"] | LATER["variables"]
DOCUMENTED_CALLS = re.compile(r".*:(Client(\.[a-z]\w*)?|Sparse.*|pack_\w+)")
"""The manual shows the parameters of these. Of the client's other names, it shows only that they exist."""
TAKE_ANY_TEXT = {f"TRITONGATE_{name}" for name in ("HOST", "SIGNATURE", "OLD_TOKEN", "NEW_TOKEN", "REPOSITORY")}
"""Other tests look for the effect of these."""
SERVABLE = """
import json, pathlib
from mindspore_serving.server import register
import signatures

pathlib.Path({report!r}).write_text(json.dumps({{path: signatures.describe(path) for path in {paths!r}}}))

@register.register_method(output_names="y")
def echo(x):
    return x
"""


def assert_takes_the_same_calls(today, released, path):
    """Parameters may be added, if they are optional and move no other."""
    if released is None:
        return
    by_name = {one["name"]: one for one in today}
    for place, old in enumerate(released):
        if old["kind"].startswith("VAR_"):
            assert old["kind"] in [one["kind"] for one in today], path
            continue
        new = by_name.pop(old["name"], None)
        assert new and old["default"] in (None, new["default"]), (path, old)
        if old["kind"] != "KEYWORD_ONLY":
            assert (today.index(new), new["kind"]) == (place, old["kind"]), (path, old)
    assert all(one["default"] or one["kind"].startswith("VAR_") for one in by_name.values()), path


@pytest.mark.parametrize("release", CHECKSUMS)
def test_the_released_files_are_unchanged(release):
    digest, folder = hashlib.sha256(), stored.FOLDER / release
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest.update(f"{path.relative_to(folder)} {hashlib.sha256(path.read_bytes()).hexdigest()}\n".encode())
    assert digest.hexdigest() == CHECKSUMS[release]


@pytest.mark.parametrize("command", LATER["options"])
def test_a_command_keeps_its_options(command):
    listed = re.findall(r"(?:^ +|, )(--?[a-z][\w-]*)", commands.run(*command.split(), "--help"), re.MULTILINE)
    assert set(listed) >= {*NAMES["options"].get(command, ()), *LATER["options"][command]}


@pytest.mark.parametrize("variable", sorted(VARIABLES.keys() - TAKE_ANY_TEXT))
def test_a_variable_is_read_so_that_a_bad_value_is_refused(variable, tmp_path):
    command, value = VARIABLES[variable][0], "" if variable == "TRITONGATE_TOKEN" else "absent/value"
    # Without a source or a repository, a command that passed over the variable would fail too, but for that cause.
    arguments = {"triton": ["triton", "nowhere"], "build": ["build", "-o", "out"]}.get(command, [command])
    printed = commands.run(*arguments, env={variable: value}, cwd=tmp_path, status=1)
    assert variable in printed or "absent/value" in printed


def test_the_signature_variable_is_read():
    export = stored.DATA / "exports" / "linear"
    for signature, status in (("serving_default", 0), ("absent", 1)):
        commands.run("inspect", export, env={"TRITONGATE_SIGNATURE": signature}, status=status)


def test_the_client_keeps_its_names_and_their_parameters():
    for path, released in NAMES["client"].items():
        assert path.partition(":")[2].partition(".")[0] in tritongate.client.__all__
        today = signatures.describe(path)
        if DOCUMENTED_CALLS.fullmatch(path):
            assert_takes_the_same_calls(today, released, path)


def test_the_clients_errors_are_caught_by_the_same_classes():
    for name, bases in NAMES["client_errors"].items():
        assert {base.__name__ for base in getattr(tritongate.client, name).__mro__} >= set(bases), name


def test_servables_see_the_released_api(tmp_path):
    servable, report = tmp_path / "probe", tmp_path / "report.json"
    servable.mkdir()
    shutil.copy(signatures.__file__, tmp_path)
    (servable / "servable_config.py").write_text(SERVABLE.format(report=str(report), paths=list(NAMES["register"])))
    commands.run("inspect", servable)
    today = json.loads(report.read_text())
    for path, released in NAMES["register"].items():
        assert_takes_the_same_calls(today[path], released, path)


def test_the_installer_adds_the_backends_that_a_triton_lacks(tmp_path):
    native = tmp_path / "onnxruntime" / "libtriton_onnxruntime.so"
    native.parent.mkdir()
    native.touch()
    (tmp_path / "python").mkdir()
    commands.run(*NAMES["installer"]["command"], tmp_path, command=[sys.executable])
    installed = {path.parent.name for path in tmp_path.glob("*/model.py")}
    assert installed >= set(NAMES["installer"]["backends"]) - {"onnxruntime"}
    assert list(native.parent.iterdir()) == [native]
