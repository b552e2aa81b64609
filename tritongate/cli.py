"""The command line. It imports little, so that it can say which extra is missing instead of failing on an import."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tritongate import __version__
from tritongate.commands import console, options
from tritongate.supervisor.process import stopping
from tritongate_core.errors import UserError, require_extra

_SOURCE = (
    "a SavedModel, a folder of versions, an .onnx file, an archive or URL of one, "
    "an EAS service .json, a models.config or a .yaml"
)
_COMMANDS = {
    "serve": "build the sources, start the embedded Triton and answer clients; or, with --triton, only answer",
    "build": "write a Triton model repository",
    "triton": "run the embedded Triton on a repository",
    "inspect": "show what a build would make of a source, and why",
    "predict": "call a service and print its answer",
    "compare": "send the same requests to two sides and compare their answers",
}
_CLIENT_COMMANDS = ("predict", "compare")
"""They need only the base install, declare their own arguments, and take none of the servers' options."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else list(argv))
    stopping.install()
    try:
        if arguments.command == "serve":
            require_extra("gateway", "`tritongate serve`", "pyvoy", "tritonclient", "grpc", "prometheus_client")
        elif arguments.command == "triton":
            require_extra("triton", "`tritongate triton`", "tritonclient", "grpc", "json5")
        elif arguments.command not in _CLIENT_COMMANDS:
            require_extra("build", f"`tritongate {arguments.command}`", "tritonclient", "grpc", "json5", "cramjam")
        if arguments.command not in _CLIENT_COMMANDS:
            options.fill(arguments)
        status: int = importlib.import_module(f"tritongate.commands.{arguments.command}").run(arguments)
    except UserError as error:
        console.error(error)
        return 2 if arguments.command == "compare" else 1  # For `compare`, 1 means that the answers differ.
    except stopping.Stop:
        return 0 if arguments.command in ("serve", "triton") else 130
    except BrokenPipeError:  # As in `tritongate inspect model | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tritongate", description="Move models onto Triton without touching clients.")
    parser.add_argument("--version", action="version", version=f"tritongate {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in _COMMANDS.items()
    }
    for name in ("serve", "build", "inspect"):
        commands[name].add_argument("sources", nargs="*", metavar="[NAME=]SOURCE", help=_SOURCE)
    commands["build"].add_argument("-o", "--output", required=True, metavar="REPOSITORY", help="the folder to write")
    commands["inspect"].add_argument("--json", action="store_true", help="print JSON instead of a table")
    commands["triton"].add_argument("repository", metavar="REPOSITORY")
    for name, command in commands.items():
        if name not in _CLIENT_COMMANDS:
            options.add_flags(command, name)
        elif argv[:1] == [name]:
            importlib.import_module(f"tritongate.commands.{name}").add_arguments(command)
        command.set_defaults(command=name)
    # Only a parser without subcommands lets sources stand on both sides of a flag.
    return (
        commands[argv[0]].parse_intermixed_args(argv[1:]) if argv and argv[0] in commands else parser.parse_args(argv)
    )
