import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import commands

pytest.register_assert_rewrite("tests.released.stored", "tests.released.calls")

from tests.released import stored  # noqa: E402


@dataclass(frozen=True)
class Served:
    port: int
    triton_port: int
    access_log: Path
    recording: Path


@pytest.fixture
def copy(tmp_path):
    """The released files, in a place where they may change."""
    return shutil.copytree(stored.DATA, tmp_path / "released")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    repository = shutil.copytree(stored.DATA / "repository", folder / "repository")
    log, recording = folder / "access.log", folder / "recording.jsonl"
    options = ["--token", f"guarded: {stored.TOKEN}", "--access-log", log, "--record", recording, "--record-rate", 1]
    with (
        commands.triton(repository) as triton,
        commands.serve("--triton", f"127.0.0.1:{triton.port}", *options) as gateway,
    ):
        yield Served(gateway.port, triton.port, log, recording)
