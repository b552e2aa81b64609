"""Checks that ports are free before a child binds them, since Envoy's and Triton's own errors are hard to read."""

import contextlib
import socket
from collections.abc import Sequence

from tritongate_core.errors import UserError


def check_free(host: str, ports: Sequence[int]) -> tuple[str, list[int]]:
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
