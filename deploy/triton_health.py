"""The Triton container's health probe.

Triton reports a model as ready even after its Python process has died, or after a CUDA error that fails every later
call, so the probe also looks for those. It uses only the standard library: it must start quickly.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

_STUB = "triton_python_b"  # The kernel truncates a process's name to 15 characters.
_CUDA_ERROR = re.compile(r"CUDA|CUDNN|CUBLAS|cudaError")
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|Failed to allocate")
_REPLAY_SECONDS = 1


def find_problem(port: int, triton_pid: int, repository: Path) -> str | None:
    try:
        if _call(port, "/v2/health/ready")[0] != http.client.OK:
            return "Triton is not ready"
    except (OSError, http.client.HTTPException) as error:
        return f"Triton does not answer: {error}"
    return _dead_process(triton_pid) or _lasting_cuda_error(port, repository)


def _dead_process(triton_pid: int) -> str | None:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if f" ({_STUB}) Z {triton_pid} " in status.read_text(errors="replace"):
                return f"process {status.parent.name}, which ran a model, has died"
    return None


def _lasting_cuda_error(port: int, repository: Path) -> str | None:
    """Our backends end their process after such an error. A native one runs inside Triton, and just goes on failing.

    Bad requests fail too, so a count of failures proves nothing. A warm-up sample does: it passed at start-up.
    Native models share Triton's CUDA context, so one is enough. One that is too busy to answer counts as healthy.
    """
    with contextlib.suppress(OSError, http.client.HTTPException):
        statistics = json.loads(_call(port, "/v2/models/stats")[1]).get("model_stats", [])
        for name in (model["name"] for model in statistics if model["inference_stats"]["fail"]["count"]):
            config = json.loads(_call(port, f"/v2/models/{quote(name, safe='')}/config")[1])
            if _can_replay(config):
                error = _replay_warm_up(port, config, repository / name / "warmup", _REPLAY_SECONDS)
                lasting = _CUDA_ERROR.search(error) and not _OUT_OF_MEMORY.search(error)
                return f"{name} now fails its own warm-up on the GPU: {error}" if lasting else None
    return None


def _can_replay(config: dict[str, Any]) -> bool:
    """Whether it runs on a native backend and a GPU, and has a warm-up. A model with state has none."""
    on_gpu = any(group["kind"] == "KIND_GPU" for group in config.get("instance_group", []))
    return on_gpu and not config.get("runtime", "").endswith(".py") and bool(config.get("model_warmup"))


def _replay_warm_up(port: int, config: dict[str, Any], folder: Path, seconds: float) -> str:
    """Send one row of the first sample. Return Triton's error, or "" if it answers."""
    inputs, values = [], []
    for name, tensor in config["model_warmup"][0]["inputs"].items():
        values.append((folder / tensor.get("input_data_file", "")).read_bytes())
        inputs.append(
            {
                "name": name,
                "datatype": tensor["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES"),
                "shape": [1] * (config["max_batch_size"] > 0) + [int(size) for size in tensor["dims"]],
                "parameters": {"binary_data_size": len(values[-1])},
            }
        )
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    path = f"/v2/models/{quote(config['name'], safe='')}/infer"
    headers = {"Inference-Header-Content-Length": str(len(head))}
    status, reply = _call(port, path, b"".join([head, *values]), headers, seconds)
    return "" if status == http.client.OK else reply.decode(errors="replace")


def _call(
    port: int, path: str, body: bytes | None = None, headers: dict[str, str] | None = None, seconds: float = 4
) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=seconds)) as connection:
        connection.request("POST" if body else "GET", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="Triton's HTTP port")
    parser.add_argument("--pid", type=int, default=1, help="Triton's process id")
    parser.add_argument("--repository", type=Path, default=Path("/models/repository"), help="Triton's repository")
    arguments = parser.parse_args()
    sys.exit(find_problem(arguments.port, arguments.pid, arguments.repository))
