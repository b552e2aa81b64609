"""The real MindSpore Serving 2.0.2, on the CPU, in an environment of its own: it needs Python 3.9."""

import contextlib
import shutil
import socket

from tests.support import commands, environments

_INSTALLS = (
    "mindspore-serving==2.0.2 numpy<1.24 protobuf==3.20.3 packaging",
    # Its CPU backend. The wheel is tagged for Python 3.7, but the libraries in it do not link to Python.
    "--no-deps --only-binary=:all: --python-version=3.7 --target={site}/../lite mindspore-lite==2.0.0",
)
_LIBRARY_NAMES = {
    "libmindspore-lite.so": "libmindspore-extendrt_python.so",
    "libruntime_convert_plugin.so": "libruntime_convert_plugin_python.so",
}
_START = """import sys
from mindspore_serving import server
folder, grpc_port, rest_port, *names = sys.argv[1:]
# Two servables can share a device only if all of MindSpore is installed.
configs = [server.ServableStartConfig(folder, name, device_ids=number) for number, name in enumerate(names)]
server.start_servables(configs, enable_lite=True)
server.start_grpc_server("127.0.0.1:" + grpc_port)
server.start_restful_server("127.0.0.1:" + rest_port)
"""


def python():
    if not shutil.which("micromamba"):
        raise SystemExit("MindSpore Serving needs Python 3.9, which is fetched with micromamba; install that")
    create = ("micromamba", "create", "--yes", "--quiet", "-c", "conda-forge", "python=3.9", "pip", "--prefix")
    return environments.python_with("mindspore-server", *_INSTALLS, create=create)


@contextlib.contextmanager
def serve(folder, *names):
    """Serves the servables of these names in `folder`. Yields the process, its gRPC port and its REST port."""
    libraries = python().parents[1] / "lib/python3.9/lite/mindspore_lite/lib"
    for name, target in _LIBRARY_NAMES.items():
        with contextlib.suppress(FileExistsError):
            (libraries / name).symlink_to(target)
    (folder / "start.py").write_text(_START)
    ports = commands.free_port(), commands.free_port()
    settings = {"command": (python(),), "env": {"LD_LIBRARY_PATH": str(libraries)}, "cwd": folder}
    with commands.start("start.py", folder, *ports, *names, **settings) as running:
        commands.wait_for(lambda: _listens(ports[1]) or running.process.poll() is not None, 180)
        assert running.process.poll() is None, running.output
        yield running, *ports


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
