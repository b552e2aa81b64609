"""Starts child processes that cannot outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_QUIET_LIBRARIES = {"TF_CPP_MIN_LOG_LEVEL": "2", "GRPC_VERBOSITY": "NONE", "ORT_DISABLE_TELEMETRY": "1"}


def spawn(
    command: Sequence[str], environment: Mapping[str, str], *, on_orphan: signal.Signals | None, **options: Any
) -> subprocess.Popen[bytes]:
    """The kernel sends the child `on_orphan` when the thread that started it ends, so that thread must outlive it.

    The child starts its own session, so Ctrl-C reaches only the parent, which then stops things in order.
    """
    parent = os.getpid()
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def die_with_parent() -> None:
        if prctl is not None and on_orphan is not None:
            prctl(_PR_SET_PDEATHSIG, on_orphan.value)
        if os.getppid() != parent:
            os._exit(1)  # The parent died before the signal was requested.

    # Do not pass on our own variables: they may hold a token, and no child needs them.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TRITONGATE_")}
    options["env"] = {**_QUIET_LIBRARIES, **inherited, **environment}
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(command, start_new_session=True, preexec_fn=die_with_parent, **options)  # noqa: PLW1509


def cuda_environment() -> dict[str, str]:
    """What a child needs for TensorFlow to see a GPU: its own search path omits the cuSOLVER that pip installs."""
    found = [str(folder) for entry in sys.path if (folder := Path(entry, "nvidia/cusolver/lib").absolute()).is_dir()]
    paths = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *found]))
    return {"LD_LIBRARY_PATH": paths} if paths else {}


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
