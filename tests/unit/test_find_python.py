"""Which Python `make` chooses. The script is the real one; the Pythons and installers on its PATH are stand-ins."""

import shutil
import subprocess
import sys

import pytest

from tests.support import corpus

# Runs the script's real checks, as an interpreter of another version or with parts missing would.
PYTHON = """#!{executable}
import os, shutil, sys, sysconfig, types
sys.version_info, sys.executable = (3, {minor}, 0), __file__
sysconfig.get_config_vars().update(LIBDIR={libraries!r})
sysconfig.get_python_version = lambda: "3.{minor}"
sys.modules.update(dict.fromkeys(["ensurepip", "pip", "venv"], types.ModuleType("present")))
sys.modules.update(dict.fromkeys({missing}))
if sys.argv[1] == "-c":
    exec(sys.argv[2])
elif sys.argv[1:4] == ["-m", "pip", "install"] and sys.argv[-1] == "uv":
    shutil.copytree({pypi!r}, os.path.join(sys.argv[sys.argv.index("--target") + 1], "bin"))
else:
    sys.exit(1)
"""
INSTALLERS = {
    "micromamba": 'while [ "$1" != --prefix ]; do shift; done; mkdir "$2" "$2/bin" && cp "$NEW" "$2/bin/python"',
    "uv": 'to=$UV_PYTHON_INSTALL_DIR/cpython/bin; mkdir -p "$to" && cp "$NEW" "$to/python3"',
}
BY_MICROMAMBA = "my checkout/.venv-python/conda/bin/python"
BY_UV = "my checkout/.venv-python/standalone/cpython/bin/python3"


class Machine:
    def __init__(self, root):
        self.root = root
        for folder in ("bin", "pypi", "my checkout/.venv-python"):
            (root / folder).mkdir(parents=True)
        for name in ("cp", "ln", "mkdir", "rm"):
            (root / "bin" / name).symlink_to(shutil.which(name))
        self.python("new", 11)
        self.installer("pypi/uv")

    def python(self, path, minor, *, shared=True, missing=()):
        libraries = self.root / f"{path}.lib"
        libraries.mkdir()
        (libraries / f"libpython3.{minor}{'.so.1.0' if shared else '.a'}").touch()
        folders = {"libraries": str(libraries), "pypi": str(self.root / "pypi")}
        self._write(path, PYTHON.format(executable=sys.executable, minor=minor, missing=missing, **folders))

    def installer(self, path, *, online=True):
        work = INSTALLERS[path.partition("/")[2]] if online else "exit 1"
        self._write(path, f"#!/bin/sh\necho downloading\n{work}\n")

    def _write(self, path, text):
        (self.root / path).write_text(text)
        (self.root / path).chmod(0o755)

    def find(self, given=""):
        """The chosen Python, or else the last line that was printed."""
        done = subprocess.run(
            ["/bin/sh", corpus.ROOT / "scripts/find-python.sh", given],
            cwd=self.root / "my checkout",
            env={"PATH": str(self.root / "bin"), "HOME": str(self.root), "NEW": str(self.root / "new")},
            capture_output=True,
            text=True,
            check=False,
        )
        assert bool(done.stdout) == (done.returncode == 0), done
        return done.stdout.removeprefix(f"{self.root}/").removesuffix("\n") or done.stderr.splitlines()[-1]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_suitable_python_on_path_is_taken_and_nothing_is_installed(machine):
    machine.python("bin/python3", 13)
    machine.python("bin/python3.12", 12)
    machine.installer("bin/micromamba")
    assert machine.find() == "bin/python3.12"
    assert not list((machine.root / "my checkout/.venv-python").iterdir())


@pytest.mark.parametrize(
    "kind",
    [{"minor": 13}, {"minor": 10}, {"minor": 12, "shared": False}, {"minor": 11, "missing": ["ensurepip"]}],
    ids=["newer", "older", "no libpython", "no venv"],
)
def test_micromamba_replaces_an_unsuitable_python_also_over_an_earlier_attempt(machine, kind):
    machine.python("bin/python3", **kind)
    machine.installer("bin/micromamba")
    machine.installer("bin/uv")
    assert [machine.find(), machine.find()] == [BY_MICROMAMBA] * 2


def test_uv_needs_no_python_and_steps_in_when_micromamba_fails(machine):
    machine.installer("bin/micromamba", online=False)
    machine.installer("bin/uv")
    assert machine.find() == BY_UV


def test_a_newer_python_installs_uv(machine):
    machine.python("bin/python3", 14)
    assert machine.find() == BY_UV


def test_a_given_python_overrides_the_others_and_is_never_replaced(machine):
    machine.python("bin/python3", 11)
    machine.python("bin/mine", 12)
    machine.python("bin/newer", 13)
    assert machine.find("mine") == "bin/mine"
    for name in ("newer", "absent"):
        assert machine.find(name).startswith(f"PYTHON={name} is not Python 3.11 or 3.12 with its venv module")


@pytest.mark.parametrize("present", ["nothing", "a Python without pip", "uv without a network"])
def test_if_no_route_works_the_last_line_gives_the_remedy(machine, present):
    if present == "a Python without pip":
        machine.python("bin/python3", 13, missing=["pip", "ensurepip"])
    elif present == "uv without a network":
        machine.installer("bin/uv", online=False)
    line = machine.find()
    assert "put micromamba or uv on PATH" in line and "make PYTHON=" in line
