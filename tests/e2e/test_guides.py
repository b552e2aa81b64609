"""The shell commands of the README and the migration guides, taken from the pages and run by a shell.

The old server is the one outside service, so the new one stands in for it. The ports become free ones.
"""

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import commands, corpus, eas, models, servables


def for_eas(folder):
    models.times(folder / "ranker.onnx", 3)
    service = {"name": "ranker", "model_path": "ranker.onnx", "processor": "tensorflow_gpu_2.4", "generate_token": True}
    (folder / "service.json").write_text(json.dumps(service))
    (folder / "requests" / "warm_up.bin").write_bytes(eas.encode({"x": np.ones((1, 2), np.float32)}))


def for_tf_serving(folder):
    models.times(folder / "models" / "ranker" / "7" / "model.onnx", 3)
    (folder / "models.config").write_text('model_config_list { config { name: "ranker" base_path: "models/ranker" } }')
    (folder / "requests" / "body.json").write_text('{"instances": [[1.0, 2.0]]}')


def for_mindspore(folder):
    shutil.copytree(servables.SAMPLES / "mlp", folder / "servables" / "mlp")
    (folder / "requests" / "body.json").write_text(json.dumps({"instances": [{"x": list(range(784))}]}))


def follow(page, folder):
    """Runs the page's shell blocks in order, and returns what all but the servers printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shell = {"command": ["bash", "-ec"], "cwd": folder, "env": {"PATH": path}}
    printed = ""
    with contextlib.ExitStack() as servers:
        for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
            if "tritongate serve" in block:
                # With `exec`, the process that is stopped and waited for is the server, not its shell.
                server = commands.start(block.replace("tritongate serve", "exec tritongate serve"), **shell)
                servers.enter_context(server).wait_for_output("Ready on")
            else:
                printed += commands.run(block, **shell)
    return printed


def with_free_ports(path):
    page = (corpus.ROOT / path).read_text()
    for port in set(re.findall(r"--(?:rest_api_)?port (\d+)", page)):
        page = re.sub(rf"(?<=[ :]){port}\b", str(commands.free_port()), page)
    return page


@pytest.mark.parametrize(
    ("guide", "prepare", "comparisons"),
    [("eas", for_eas, 2), ("tf-serving", for_tf_serving, 2), ("mindspore", for_mindspore, 1)],
)
def test_a_guides_commands_lead_to_equal_answers(guide, prepare, comparisons, tmp_path):
    (tmp_path / "requests").mkdir()
    prepare(tmp_path)
    page = with_free_ports(f"docs/guides/migrate-{guide}.md")
    new = re.search(r'compare "\$OLD" (\S+)', page)[1]
    page = re.sub(r"export OLD=\S+", f"export OLD={new}", page)
    assert follow(page, tmp_path).count("Equal: ") == comparisons


def test_the_readmes_commands_serve_call_compare_and_build(tmp_path):
    shutil.copytree(corpus.export("tf1_mnist_softmax"), tmp_path / "path/to/saved_model")
    models.times(tmp_path / "model.onnx", 3)
    (tmp_path / "request.json").write_text('{"x": [[7, 9]]}')
    # test_example.py does what `make run` does, and test_installation.py puts a gateway before another Triton.
    page = re.sub(r"(?m)^(make |.* --triton ).*\n", "", with_free_ports("README.md"))
    printed = follow(page, tmp_path)
    assert re.search(r"21\.?0?,? +27", printed) and "Equal: " in printed
    assert "KIND_GPU" in (tmp_path / "repository/ranker.1.serving_default/config.pbtxt").read_text()
