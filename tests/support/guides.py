"""Follows a page of the manual as its reader would: saves its files, and runs its commands and programs in order."""

import contextlib
import os
import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import commands, corpus, eas_sdk

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"# (\S+)\n")
_SERVER = re.compile(r"\btritongate (serve|triton) ")
_OUR_PORT = re.compile(r"(?<=[ :\[])(8080|8001|8500|8501|5500|1500)\b")
_NOT_RUN = re.compile(
    # These need root, a container engine or a cluster, or would change the tests' own environment.
    r"^(sudo|docker|kubectl|helm install|\.venv/bin/pip) .*\n"
    # test_example.py and test_doctor.py run these slow ones.
    r"|^(make |tritongate doctor$).*\n",
    re.MULTILINE,
)


def require(program):
    if not shutil.which(program):
        pytest.skip(f"this test needs {program}")


def blocks(page):
    """Each fenced block's language and text."""
    return [(language, textwrap.dedent(text)) for language, text in _BLOCK.findall(page.replace("\\\n", ""))]


def has_steps(page):
    return any(_NOT_RUN.sub("", text) for language, text in blocks(page) if language != "yaml")


class Reader(contextlib.ExitStack):
    """Works in `folder`, where the pages' absolute paths lead too. Their ports become free ones on loopback."""

    def __init__(self, folder, old_port=None, old_rest_port=None):
        """`old_port` is that of the server that stands in for `old-host`. MindSpore Serving has another for REST."""
        super().__init__()
        self.folder = folder
        self.servers = {}
        self._old_port, self._old_rest_port = old_port, old_rest_port or old_port
        self._ports = {}
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._options = {"cwd": folder, "env": {"PATH": path, "no_proxy": "127.0.0.1"}}

    def port(self, written):
        return self._ports.setdefault(written, commands.free_port())

    def localize(self, text):
        text = text.replace("old-host:1500", f"127.0.0.1:{self._old_rest_port}")
        text = _OUR_PORT.sub(lambda port: str(self.port(int(port[0]))), text)
        text = re.sub(r"old-host(:\d+)?", f"127.0.0.1:{self._old_port}", text).replace("https://127", "http://127")
        text = text.replace("/opt/tritongate/.venv/bin", str(Path(sys.executable).parent))
        return re.sub(r"/(etc|srv|var)/", rf"{self.folder}/\1/", text).replace("0.0.0.0", "127.0.0.1")

    def steps(self, page):
        """Does one block of the page at each turn, and yields what that printed."""
        program = ""
        for language, text in blocks(self.localize((corpus.ROOT / page).read_text())):
            if language == "sh":
                if script := _NOT_RUN.sub("", text).replace(".venv/bin/", ""):
                    yield self.shell(script)
            elif language == "python":
                # A block without imports continues the one before.
                program = text if re.match(r"(from|import) ", text) else program + text
                yield self._python(program)
            elif name := _FILE_NAME.match(text):
                (self.folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name[1]).write_text(text)
                yield ""

    def follow(self, page):
        return "".join(self.steps(page))

    def shell(self, script):
        """A script that ends in a server returns once that is ready. It replaces an earlier one of its kind."""
        if "curl " in script:
            require("curl")
        if not (command := _SERVER.search(script)):
            return commands.run(script, command=["bash", "-ec"], **self._options)
        if earlier := self.servers.get(command[1]):
            earlier.interrupt()
        # With `exec`, the process that is stopped and waited for is the server, not its shell.
        script = re.sub(rf"\S*{command[0]}", r"exec \g<0>", script)
        server = self.enter_context(commands.start(script, command=["bash", "-ec"], **self._options))
        server.wait_for_output("Serving the models" if "--triton " in script else "Ctrl-C stops")
        self.servers[command[1]] = server
        return server.output

    def _python(self, program):
        if program.startswith("import mindspore"):  # Only the old server's own MindSpore can run this.
            return ""
        python = eas_sdk.python() if "eas_prediction" in program else sys.executable
        return commands.run(program, command=[python, "-c"], **self._options)
