"""Writes servables, and speaks the servable backend's rows."""

import contextlib
import json
import os
import sys
import textwrap
from typing import NamedTuple

import numpy as np

from model_repository_tools.backends.servable.loading import load
from model_repository_tools.backends.servable.mindspore_api.substitutes import is_substitute
from tests.support.corpus import DATA

SAMPLES = DATA / "servables"
RECORDED = DATA / "mindspore_golden" / "servables"
PREAMBLE = "import numpy as np\nfrom mindspore_serving.server import register\n"


class Failed(NamedTuple):
    code: int
    text: str


def write_servable(folder, source, files=None):
    """`source` starts on line 3."""
    for name, text in {"servable_config.py": PREAMBLE + textwrap.dedent(source).lstrip("\n"), **(files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@contextlib.contextmanager
def unloading_servables():
    """Undo what loading a servable does to its process, so that one test run can load many."""
    path, meta_path, dont_write_bytecode = sys.path[:], sys.meta_path[:], sys.dont_write_bytecode
    try:
        with contextlib.chdir("."):
            yield
    finally:
        # A servable's folder and its parent are added together, and nothing else adds both a folder and its child.
        added = [entry for entry in sys.path if entry not in path]
        folders = tuple(f"{entry}/" for entry in added if any(os.path.dirname(other) == entry for other in added))
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
            if (spec and is_substitute(name)) or any(place.startswith(folders) for place in places):
                del sys.modules[name]
        sys.path[:], sys.meta_path[:], sys.dont_write_bytecode = path, meta_path, dont_write_bytecode


@contextlib.contextmanager
def loaded(directory, name):
    with unloading_servables():
        yield load(directory, name)


def call_in_this_process(_child, function, *arguments):
    """Stands in for `FrameworkProcess.call`."""
    with unloading_servables() if function.__name__ in ("_import_servable", "replay") else contextlib.nullcontext():
        return function(*arguments)


def row(method, *values):
    layout, columns = [], []
    for value in values:
        if isinstance(value, str | bytes):
            layout.append([type(value).__name__, [1]])
            columns.append(value.encode() if isinstance(value, str) else value)
        else:
            array = np.asarray(value)
            layout.append([array.dtype.name, array.shape])
            columns.append(array.tobytes())
    return [json.dumps({"method": method, "inputs": layout}).encode(), *columns]


def result(columns):
    """A list of outputs, or Failed."""
    header = json.loads(columns[0])
    if "error" in header:
        return Failed(header["code"], header["error"])
    return [
        data.decode() if kind == "str" else data if kind == "bytes" else np.frombuffer(data, kind).reshape(shape)
        for (kind, shape), data in zip(header["outputs"], columns[1:], strict=False)
    ]


def call_triton(port, model, rows):
    import tritonclient.grpc as triton

    width = max(map(len, rows))
    table = np.array([[*one, *[b""] * (width - len(one))] for one in rows], object)
    tensor = triton.InferInput("instances", table.shape, "BYTES").set_data_from_numpy(table)
    with triton.InferenceServerClient(f"127.0.0.1:{port}", channel_args=[("grpc.enable_http_proxy", 0)]) as client:
        return [result(columns) for columns in client.infer(model, [tensor]).as_numpy("results").tolist()]
