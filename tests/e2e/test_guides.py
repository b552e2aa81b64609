"""The shell commands of the migration guides, taken from the pages and run by a shell.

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


@pytest.mark.parametrize(
    ("guide", "prepare", "comparisons"),
    [("eas", for_eas, 2), ("tf-serving", for_tf_serving, 2), ("mindspore", for_mindspore, 1)],
)
def test_a_guides_commands_lead_to_equal_answers(guide, prepare, comparisons, tmp_path):
    (tmp_path / "requests").mkdir()
    prepare(tmp_path)
    page = (corpus.ROOT / "docs" / f"migrate-{guide}.md").read_text()
    for port in set(re.findall(r"--port (\d+)", page)):
        page = re.sub(rf"(?<=[ :]){port}\b", str(commands.free_port()), page)
    new = re.search(r'compare "\$OLD" (\S+)', page)[1]
    page = re.sub(r"export OLD=\S+", f"export OLD={new}", page)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    shell = {"command": ["bash", "-ec"], "cwd": tmp_path, "env": {"PATH": path}}
    printed = ""
    with contextlib.ExitStack() as servers:
        for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
            if "tritongate serve" in block:
                # With `exec`, the process that is stopped and waited for is the server, not its shell.
                server = commands.start(block.replace("tritongate serve", "exec tritongate serve"), **shell)
                servers.enter_context(server).wait_for_output("Ready on")
            else:
                printed += commands.run(block, **shell)
    assert printed.count("Equal: ") == comparisons
