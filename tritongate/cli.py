"""The command line. A command's module is imported only when it runs, after a check for the extra that it needs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from tritongate import __version__
from tritongate.commands import console, options, tf_serving_flags
from tritongate.commands.parser import Parser
from tritongate.supervisor.process import signals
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
    "status": "show a running gateway's services, and the progress of a cut-over",
    "doctor": "check this machine or image, and run a tiny model of each framework through Triton",
}
_OPTIONS = {
    "serve": options.ServeOptions,
    "build": options.BuildOptions,
    "triton": options.TritonOptions,
    "inspect": options.InspectOptions,
}
"""The other commands declare their own arguments, so their modules must be importable with the base install."""


def main(argv: Sequence[str] | None = None) -> int:
    signals.install_handlers()  # Before parsing, which for `predict` and `compare` imports the client.
    argv = sys.argv[1:] if argv is None else list(argv)
    try:
        with console.printing_supervisor_log():
            return _run(parse(argv))
    except UserError as error:
        console.error(error)
        return 2 if argv[:1] == ["compare"] else 1  # For `compare`, 1 means that the answers differ.
    except signals.StopRequested:
        return 0 if argv[:1] in (["serve"], ["triton"]) else 130
    except BrokenPipeError:  # As in `tritongate inspect model | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(arguments: argparse.Namespace) -> int:
    name = arguments.command
    if name == "serve":
        modules = ("pyvoy", "tritonclient", "grpc", "prometheus_client", "cryptography")
        require_extra("gateway", "`tritongate serve`", *modules)
        from tritongate.commands import serve

        if ignored := arguments.tf_serving.ignored:
            console.warn(f"these flags of TensorFlow Serving are ignored: {', '.join(ignored)}")
        return serve.run(options.resolve(options.ServeOptions, arguments))
    if name == "triton":
        require_extra("triton", "`tritongate triton`", "tritonclient", "grpc", "json5", "envoy", "psutil")
        from tritongate.commands import triton

        resolved = options.resolve(options.TritonOptions, arguments)
        for warning in resolved.warnings:
            console.warn(warning)
        return triton.run(resolved)
    if name in ("build", "inspect"):
        require_extra("build", f"`tritongate {name}`", "tritonclient", "grpc", "json5", "cramjam")
        from tritongate.commands import build

        if name == "build":
            return build.run_build(options.resolve(options.BuildOptions, arguments))
        return build.run_inspect(options.resolve(options.InspectOptions, arguments))
    return int(importlib.import_module(f"tritongate.commands.{name}").run(arguments))


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="tritongate", description="Move models onto Triton without touching clients.")
    parser.add_argument("--version", action="version", version=f"tritongate {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in _COMMANDS.items()
    }
    for name in ("serve", "build", "inspect"):
        commands[name].add_argument("sources", nargs="*", metavar="[NAME=]SOURCE", help=_SOURCE)
    commands["serve"].epilog = tf_serving_flags.HELP
    commands["build"].add_argument("-o", "--output", required=True, metavar="REPOSITORY", help="the folder to write")
    commands["inspect"].add_argument("--json", action="store_true", help="print JSON instead of a table")
    commands["triton"].add_argument("repository", metavar="REPOSITORY")
    for name, command in commands.items():
        if name in _OPTIONS:
            options.add_flags(command, _OPTIONS[name])
        elif argv[:1] == [name]:
            importlib.import_module(f"tritongate.commands.{name}").add_arguments(command)
        command.set_defaults(command=name)
    if not argv or argv[0] not in commands:
        return parser.read(argv, intermixed=False)
    command, argv = commands[argv[0]], argv[1:]
    if command is commands["serve"]:
        argv, flags = tf_serving_flags.translate(argv, command.flags)
        command.set_defaults(tf_serving=flags)
    # Sources may come before and after flags, which argparse allows only in a parser without subcommands.
    return command.read(argv, intermixed=True)
