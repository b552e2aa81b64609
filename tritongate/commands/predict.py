"""`tritongate predict`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from model_repository_tools.errors import UserError
from model_repository_tools.sources.text import read_text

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
    add("--token", help="the service's token; also from TRITONGATE_TOKEN")
    add("--token-file", type=Path, metavar="FILE", help="a file that holds the token")
    add("--timeout", type=float, default=60.0, metavar="SECONDS", help="for each request (default: 60)")
    add("--eas-body", type=str.lower, choices=("tensorflow", "onnx"), default="tensorflow", help="what EAS takes")
    add("--ca", metavar="FILE", help="the authority that signed the server's certificate, as PEM")
    add("--certificate", metavar="FILE", help="our own certificate, for mutual TLS")
    add("--private-key", metavar="FILE", help="its key")


def run(arguments: argparse.Namespace) -> int:
    from tritongate.predict import calling  # `--help` need not wait for NumPy.

    return calling.call(arguments, _token(arguments))


def _token(arguments: argparse.Namespace) -> str | None:
    if not arguments.token_file:
        return os.environ.get("TRITONGATE_TOKEN") if arguments.token is None else str(arguments.token)
    if arguments.token is not None:
        raise UserError("give either --token or --token-file")
    token = read_text(arguments.token_file).strip()
    if not token or "\n" in token:
        raise UserError(f"{arguments.token_file}: expected one line that holds the token; check the file")
    return token
