"""examples/resnet50, on its real weights and a real photograph."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import commands, corpus


def test_the_example_recognises_a_cup_of_coffee_and_refuses_what_is_no_image(tmp_path):
    example = shutil.copytree(
        corpus.ROOT / "examples/resnet50", tmp_path / "example", ignore=shutil.ignore_patterns("1")
    )
    exported = subprocess.run([sys.executable, example / "export.py"], capture_output=True, text=True, check=False)
    if "LocalEntryNotFoundError" in exported.stderr:
        stop = pytest.fail if os.environ.get("REQUIRE_DOWNLOADS") else pytest.skip
        stop(f"the model cannot be downloaded: {exported.stderr.splitlines()[-1]}")
    assert exported.returncode == 0, exported.stderr
    # Most of a build's time would go into probing the batch axis.
    (example / "fleet.yaml").write_text("services: [{source: resnet50, batching: off}]")
    with commands.serve(example / "fleet.yaml") as server:
        client = [sys.executable, example / "client.py", f"--url=http://127.0.0.1:{server.port}"]
        lines = subprocess.check_output(
            [*client, example / "coffee.jpg", example / "README.md"], text=True
        ).splitlines()
    score, label = lines[1].split()
    assert label == "espresso" and float(score) > 0.5
    assert lines[6] == "README.md" and "not an image" in lines[7]
