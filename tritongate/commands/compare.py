"""`tritongate compare`."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

from tritongate.commands import credentials
from tritongate_core.manifest import EAS_BODIES

_N = TypeVar("_N", int, float)
_FORMS = """OLD and NEW:
  http[s]://HOST[:PORT]/api/predict/SERVICE                    EAS
  grpc[s]://HOST:PORT/MODEL[/versions/N|/labels/LABEL]         TensorFlow Serving
  mindspore[+tls]://HOST:PORT/SERVABLE[/versions/N][/METHOD]   MindSpore Serving
  a SavedModel, an .onnx file, or an EAS service .json         run here, by its framework

Exits with 0 if the answers are equal, 1 if they differ, and 2 if they could not be compared.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _FORMS, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("old", metavar="OLD", help="the side that is taken to be right")
    add("new", metavar="NEW", help="the side to check")
    add(
        "requests", nargs="+", metavar="REQUESTS", help="request files, warm-up records, recordings, or folders of them"
    )
    add("--signature", "--method", default="", metavar="NAME", help="call this, whatever the requests name")
    add(
        "--rtol", type=_within(float, 0, 1), default=1e-4, help="floats may differ by this share of OLD (default: 1e-4)"
    )
    add("--atol", type=_within(float, 0, 1e30), default=1e-5, help="and by this much more (default: 1e-5)")
    add("--concurrency", type=_within(int, 1, 100), default=16, metavar="N", help="calls at once (default: 16)")
    add("--repeat", type=_within(int, 1, 10**6), metavar="N", help="calls for each request (default: enough to batch)")
    add("--timeout", type=_within(float, 0.001, 1e6), default=60.0, metavar="SECONDS", help="for a call (default: 60)")
    add("--eas-body", type=str.lower, choices=EAS_BODIES, help="what EAS sides take, and .bin files hold")
    add("--json", action="store_true", help="print JSON instead of tables")
    for side in ("old", "new"):
        credentials.add_arguments(parser.add_argument_group(f"credentials for {side.upper()}"), side)


def run(arguments: argparse.Namespace) -> int:
    from tritongate.compare import comparison  # `--help` need not wait for the client.

    return comparison.compare(arguments)


def _within(kind: Callable[[str], _N], least: float, most: float) -> Callable[[str], _N]:
    def parse(text: str) -> _N:
        try:
            if least <= (number := kind(text)) <= most and math.isfinite(number):
                return number
        except (ValueError, OverflowError):
            pass
        whole = "whole " if kind is int else ""
        raise argparse.ArgumentTypeError(f"expected a {whole}number from {least:g} to {most:g}, got {text!r}")

    return parse
