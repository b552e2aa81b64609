"""What the tests fetch: environments for the official clients, whose needs clash with ours, and tools and models."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.corpus import ROOT


def python_with(name, *installs, create=(sys.executable, "-m", "venv", "--clear")):
    """Each of `installs` is the arguments of one `pip install`; `{site}` stands for the site-packages folder."""
    folder = ROOT / f".venv-{name}"
    python, mark = folder / "bin" / "python", folder / "installed"
    with open(__file__) as lock:  # Tests run in several processes.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not mark.exists() or mark.read_text() != repr(installs):
            subprocess.run([*create, folder], check=True)
            site = max(folder.glob("lib/python3.*/site-packages")).resolve()
            for arguments in installs:
                words = [word.format(site=site) for word in arguments.split()]
                subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *words], check=True)
            mark.write_text(repr(installs))
    return python


def drive(python, driver, calls):
    """Run a script of this folder on JSON, and return the JSON that it printed last."""
    command = [python, "-I", Path(__file__).with_name(driver)]
    done = subprocess.run(command, input=json.dumps(calls), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def unavailable(reason):
    """Skips the test, except in CI, where it fails."""
    (pytest.fail if os.environ.get("REQUIRE_DOWNLOADS") else pytest.skip)(reason)
