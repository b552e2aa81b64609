"""The Triton container's health probe.

Triton reports a model as ready even after its Python process has died, so the probe also looks for such a process.
It uses only the standard library: it must start quickly, and the image has no psutil.
"""

from __future__ import annotations

import argparse
import contextlib
import http.client
import sys
from pathlib import Path

_STUB = "triton_python_b"  # The kernel truncates a process's name to 15 characters.


def find_problem(port: int, triton_pid: int) -> str | None:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
    try:
        connection.request("GET", "/v2/health/ready")
        if connection.getresponse().status != http.client.OK:
            return "Triton is not ready"
    except (OSError, http.client.HTTPException) as error:
        return f"Triton does not answer: {error}"
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if f" ({_STUB}) Z {triton_pid} " in status.read_text(errors="replace"):
                return f"process {status.parent.name}, which ran a model, has died"
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="Triton's HTTP port")
    parser.add_argument("--pid", type=int, default=1, help="Triton's process id")
    arguments = parser.parse_args()
    sys.exit(find_problem(arguments.port, arguments.pid))
