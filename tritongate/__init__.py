"""Tritongate's public interface: the `tritongate` command, and `Client`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tritongate.client import Client

__all__ = ["Client"]
__version__ = "0.1.0"

if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        """The client is imported on first use, so that the command line starts without NumPy."""
        if name != "Client":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from tritongate.client import Client

        return Client
