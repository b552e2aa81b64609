"""Tritongate's public face: the `tritongate` command."""

__version__ = "0.1.0"
