"""The command line. A command's module is imported only when it runs, after a check for the extra that it needs."""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any, NamedTuple, NoReturn

from model_repository_tools.sources import locations
from tritongate import __version__
from tritongate.commands import console, flags, options, tf_serving_flags
from tritongate.supervisor.process import signals
from tritongate_core.errors import UserError, require_extra


class _Command(NamedTuple):
    help: str
    options: str
    """Its class of options, in `tritongate.commands`. That module must be importable with the base install."""
    run: str
    extra: str = ""


_COMMANDS = {
    "serve": _Command(
        "build the sources, start the embedded Triton and answer clients; or, with --triton, only answer",
        "options:ServeOptions",
        "serve:run",
        "gateway",
    ),
    "build": _Command("write a Triton model repository", "options:BuildOptions", "build:run_build", "build"),
    "triton": _Command("run the embedded Triton on a repository", "options:TritonOptions", "triton:run", "triton"),
    "inspect": _Command(
        "show what a build would make of a source, and why", "options:InspectOptions", "build:run_inspect", "build"
    ),
    "predict": _Command("call a service and print its answer", "predict:PredictOptions", "predict:run"),
    "compare": _Command(
        "send the same requests to two sides and compare their answers", "compare:CompareOptions", "compare:run"
    ),
    "tune": _Command(
        "find the settings with which a service answers the most requests within a p99",
        "tune:TuneOptions",
        "tune:run",
        "triton",
    ),
    "status": _Command(
        "show a running gateway's services, and the progress of a cut-over", "status:StatusOptions", "status:run"
    ),
    "doctor": _Command(
        "check this machine or image, and run a tiny model of each framework through Triton",
        "options:DoctorOptions",
        "doctor:run",
        "build",
    ),
}
_MODULES_OF_EXTRA = {
    "gateway": ("pyvoy", "tritonclient", "grpc", "prometheus_client", "cryptography"),
    "triton": ("tritonclient", "grpc", "envoy", "psutil"),
    "build": ("tritonclient", "grpc"),
}
_FLAG = re.compile(r"--?token(?:[-_]file)?|--[a-z][a-z_-]*|-.?", re.IGNORECASE)
_NOT_A_SOURCE = re.compile(r"[-\u2013\u2014]|(tritongate_)?(token|sig|signature|password)\s*[=:\s]", re.IGNORECASE)


def main(argv: Sequence[str] | None = None) -> int:
    signals.install_handlers()  # Before parsing, which for `predict` and `compare` imports the client.
    argv = sys.argv[1:] if argv is None else list(argv)
    try:
        with console.printing_supervisor_log():
            return run(parse(argv))
    except UserError as error:
        console.error(error)
        return 2 if argv[:1] == ["compare"] else 1  # For `compare`, 1 means that the answers differ.
    except signals.StopRequested:
        return 0 if argv[:1] in (["serve"], ["triton"]) else 130
    except BrokenPipeError:  # As in `tritongate inspect model | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def run(arguments: argparse.Namespace) -> int:
    command = _COMMANDS[arguments.command]
    require_extra(command.extra, f"`tritongate {arguments.command}`", *_MODULES_OF_EXTRA.get(command.extra, ()))
    return int(_load(command.run)(options.resolve(_load(command.options), arguments)))


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="tritongate", description="Move models onto Triton without touching clients.")
    parser.add_argument("--version", action="version", version=f"tritongate {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    parsers = {
        name: subparsers.add_parser(name, help=one.help, description=one.help, allow_abbrev=False)
        for name, one in _COMMANDS.items()
    }
    if not argv or argv[0] not in parsers:
        return parser.read(argv, intermixed=False)
    name, *argv = argv
    chosen, kind = parsers[name], _load(_COMMANDS[name].options)
    chosen.epilog, chosen.formatter_class = getattr(kind, "EPILOG", None), argparse.RawDescriptionHelpFormatter
    flags.add_arguments(chosen, kind)
    chosen.set_defaults(command=name)
    if name == "serve":
        argv, tf_serving = tf_serving_flags.translate(argv, chosen.flags)
        chosen.set_defaults(tf_serving=tf_serving)
    # Sources may come before and after flags, which argparse allows only in a parser without subcommands.
    return chosen.read(argv, intermixed=True)


def _load(name: str) -> Any:
    return resolve_name(f"tritongate.commands.{name}")


class _Parser(argparse.ArgumentParser):
    """Its errors repeat no value, since a mistyped command line may have a secret anywhere."""

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        super().error(re.split(r""":? ['"]""", message)[0])  # argparse puts the user's text in quotes.

    def read(self, argv: Sequence[str], *, intermixed: bool) -> argparse.Namespace:
        arguments, unknown = (self.parse_known_intermixed_args if intermixed else self.parse_known_args)(argv)
        if flag := next(filter(None, map(_FLAG.match, unknown)), None):
            self.error(self._unknown_flag(flag[0]))
        if unknown:
            self.error("there are too many arguments; put a value that has spaces in quotes")
        sources = getattr(arguments, "sources", ())
        for flag_before, before, word in zip(["", "", *argv], ["", *argv], argv, strict=False):
            follows_token = before.startswith("--token=") or flag_before == "--token"
            if word in sources and _is_stray(word, follows_token=follows_token):
                self.error(
                    "an argument is neither a flag nor a source that exists, and is not shown as it may be a secret; "
                    "write a flag as --flag=VALUE, and put a value that has spaces in quotes"
                )
        return arguments

    def _unknown_flag(self, flag: str) -> str:
        if flag in self.flags:
            return f"{flag} runs into its value; write {flag}=VALUE"
        close = difflib.get_close_matches(flag.lower().replace("_", "-"), self.flags, 1, cutoff=0.75)
        return f"unrecognized arguments: {flag}" + (f"; did you mean {close[0]}?" if close else "")


def _is_stray(source: str, *, follows_token: bool) -> bool:
    """Whether a source is rather a mistyped flag, or the rest of a token that has a space in it."""
    if any(os.path.exists(one) or locations.is_url(one) for one in (source, source.partition("=")[2])):
        return False
    return (follows_token and not re.search(r"[./]", source)) or bool(_NOT_A_SOURCE.match(source))
