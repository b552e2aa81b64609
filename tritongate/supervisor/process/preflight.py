"""Checks the folders and ports that a server needs. A bad one would otherwise show as a child's obscure failure."""

import contextlib
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tritongate_core.errors import UserError

SHARED_MEMORY = Path("/dev/shm")

_SYSTEM_TEMP = Path("/tmp")
_MAX_TEMP_PATH = 60  # A Unix socket's whole path must fit in 107 bytes.
_MIN_GATEWAY_BYTES = 256 << 10
_MIN_TRITON_BYTES = 16 << 20  # Its backends alone take half of this.
_MIN_SHARED_BYTES = 2 << 20  # Each model's process starts with 1 MB.


def check_temp_folder(*, runs_triton: bool = True) -> Path:
    """Return the folder for our temporary files: TMPDIR, or /tmp if that is not set or its path is unusable."""
    named = os.path.abspath(os.environ.get("TMPDIR") or _SYSTEM_TEMP)
    # The path goes into gRPC addresses, and unquoted into the shell command that starts a model's process.
    usable = len(named) <= _MAX_TEMP_PATH and re.fullmatch(r"[\w/.+-]+", named, re.ASCII) and os.path.isdir(named)
    folder = Path(named) if usable else _SYSTEM_TEMP
    title = f"the temporary folder {folder}"
    _require_writable(folder, title, "set TMPDIR to a writable folder with a short, plain path")
    needed = _MIN_TRITON_BYTES if runs_triton else _MIN_GATEWAY_BYTES
    _require_space(folder, title, needed, "free some space, or set TMPDIR to a larger folder")
    if runs_triton and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise UserError(
            f"{title} is mounted noexec, and Triton's backend must run from it; set TMPDIR to a folder without noexec"
        )
    return folder


def check_system_temp() -> None:
    remedy = "Triton makes a folder there whatever TMPDIR says, so mount a writable one (Docker: --tmpfs /tmp:exec)"
    _require_writable(_SYSTEM_TEMP, str(_SYSTEM_TEMP), remedy)


def check_shared_memory() -> int:
    """Return the free bytes."""
    remedy = "Triton passes every request through it, so give it more (Docker: --shm-size=1g)"
    _require_writable(SHARED_MEMORY, str(SHARED_MEMORY), remedy)
    return _require_space(SHARED_MEMORY, str(SHARED_MEMORY), _MIN_SHARED_BYTES, remedy)


def _require_writable(folder: Path, title: str, remedy: str) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{title} cannot be written ({error.strerror}); {remedy}") from None


def _require_space(folder: Path, title: str, needed: int, remedy: str) -> int:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:  # A tmpfs without a limit reports no size at all.
        raise UserError(f"{title} has only {usage.free >> 10} KB free, and {needed >> 10} KB are needed; {remedy}")
    return usage.free


def check_ports(host: str, ports: Sequence[int]) -> tuple[str, list[int]]:
    """Return the host as an IP address, preferring IPv4, and the ports with each 0 replaced by a free port."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(f"the host {host!r} is not known; give --host an address of this machine") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    sockets = []
    with contextlib.ExitStack() as stack:
        for port in ports:
            try:
                sockets.append(stack.enter_context(socket.create_server((address[0], port), family=family)))
            except OSError as error:
                cause = (error.strerror or "").partition(" (")[0]
                raise UserError(f"cannot listen on {host}:{port} ({cause}); choose another port or host") from None
        return str(address[0]), [bound.getsockname()[1] for bound in sockets]


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
