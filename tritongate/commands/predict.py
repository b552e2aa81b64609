"""`tritongate predict`."""

from __future__ import annotations

import argparse
from pathlib import Path

from tritongate.commands import credentials

_FORMS = """URL:
  http[s]://HOST[:PORT]/api/predict/SERVICE                    EAS
  grpc[s]://HOST:PORT/MODEL[/versions/N|/labels/LABEL]         TensorFlow Serving
  mindspore[+tls]://HOST:PORT/SERVABLE[/versions/N]/METHOD     MindSpore Serving

INPUT:
  request.json, .jsonl, .npy, .npz, .bin, .tfrecord            whole requests
  '{"x": [[1, 2]]}', or - for standard input                   a request in JSON
  NAME=x.npy, NAME=x.json, NAME='[[1, 2]]'                     one input
  NAME=cat.jpg, or just cat.jpg                                a file's bytes; repeat it for a batch
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _FORMS, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add("url", metavar="URL", help="the service")
    add("inputs", nargs="*", default=[], metavar="[NAME=]INPUT", help="what to send; with none, describe the service")
    add("--signature", "--method", default="", metavar="NAME", help="the signature, or a servable's method")
    add("--output", dest="outputs", action="append", metavar="NAME", help="ask for this output only; may be repeated")
    add("--json", action="store_true", help="print every value, as a line of JSON for each request")
    add("--save-warmup", type=Path, metavar="FILE", help="save the request as a .bin, .json, .jsonl or .tfrecord")
    add("--timeout", type=float, default=60.0, metavar="SECONDS", help="for each request (default: 60)")
    add("--eas-body", type=str.lower, choices=("tensorflow", "onnx"), default="tensorflow", help="what EAS takes")
    credentials.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from tritongate.predict import calling  # `--help` need not wait for NumPy.

    return calling.call(arguments)
