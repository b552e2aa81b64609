"""examples/mnist, as `make run` runs it."""

import re
import shutil
import subprocess
import sys

from tests.support import commands, corpus


def test_the_example_trains_serves_and_gets_most_held_out_digits_right(tmp_path):
    example = shutil.copytree(
        corpus.ROOT / "examples/mnist", tmp_path / "mnist", ignore=shutil.ignore_patterns("model")
    )
    subprocess.run([sys.executable, example / "export.py"], check=True)
    with commands.serve(example / "service.json") as server:
        printed = subprocess.check_output([sys.executable, example / "client.py", f"--port={server.port}"], text=True)
        assert server.client().get("/api/predict/mnist").status == 401
    assert int(re.search(r"(\d+) of 1000 held-out digits are right", printed)[1]) >= 900
