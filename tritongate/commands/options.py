"""The options of all commands, in one table. A flag goes over a TRITONGATE_* variable, and that over the YAML."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model_repository_tools.sources import locations
from model_repository_tools.sources.section import TRUTH
from tritongate_core.errors import UserError

_BUILDERS = ("serve", "build", "inspect")


def _integer(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not least <= int(text) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}, got {text!r}")
        return int(text)

    return parse


def _device(text: str) -> str:
    if text.lower() not in ("cpu", "gpu"):
        raise ValueError(f"expected cpu or gpu, got {text!r}")
    return text.lower()


def _switch(text: str) -> bool:
    if text.lower() not in TRUTH:
        raise ValueError(f"expected true or false, got {text!r}")
    return TRUTH[text.lower()]


def _token(text: str) -> str:
    if not text:  # Most likely an unset shell variable, which must not leave the services open.
        raise ValueError("the token is empty; give one, or leave the option out to serve without")
    return text


def _address(text: str) -> str:
    found = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", text)
    if not found or not 0 < int(found[2]) <= 65535:
        raise ValueError(f"expected Triton's gRPC address as HOST:PORT, got {text!r}")
    return text


def _file(text: str) -> str:
    if not locations.is_url(text) and not os.path.isfile(text):
        raise ValueError(f"there is no file {text}; check the path")
    return text


def _readable(text: str) -> str:
    if not os.path.isfile(text):
        raise ValueError(f"there is no file {locations.shown(text)}; check the path")
    if not os.access(text, os.R_OK):
        raise ValueError(f"{text} cannot be read by this user; check its permissions")
    return text


def _writable(text: str) -> str:
    folder = os.path.dirname(text)
    if os.path.isdir(text):
        raise ValueError(f"{text} is a folder; name a file")
    if not os.path.isdir(folder):
        raise ValueError(f"there is no folder {locations.shown(folder)}; make it, or check the path")
    if not os.access(text if os.path.exists(text) else folder, os.W_OK):
        raise ValueError(f"{text} cannot be written by this user; check the permissions")
    return text


def _writable_or_output(text: str) -> str:
    return text if text == "-" else _writable(text)


def _share(text: str) -> float:
    if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE]-?[0-9]+)?", text) or not 0 < float(text) <= 1:
        raise ValueError(f"expected a share above 0 and up to 1, such as 0.01, got {text!r}")
    return float(text)


_PATHS = (_file, _readable, _writable, _writable_or_output)
_NEEDS = {
    "tls_cert": "tls_key",
    "tls_key": "tls_cert",
    "tls_client_ca": "tls_cert",
    "triton_tls": "triton",
    "triton_ca": "triton",
    "triton_cert": "triton_key",
    "triton_key": "triton_cert",
}


@dataclass(frozen=True)
class Option:
    name: str
    commands: Sequence[str]
    parse: Callable[[str], Any]
    help: str
    metavar: str | None = None
    default: Any = None
    repeats: bool = False

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return f"TRITONGATE_{self.name.upper()}"


_PORT = _integer(1, 65535)
OPTIONS = (
    Option("host", ("serve", "triton"), str, "the address to listen on", "HOST", "127.0.0.1"),
    Option("port", ("serve",), _integer(0, 65535), "a port to listen on; 0 picks one", "PORT", (8080,), repeats=True),
    Option("status_port", ("serve",), _PORT, "a plain HTTP port with only /healthz, /readyz and /metrics", "PORT"),
    Option("token", ("serve",), _token, "a token that guards every service", "TOKEN", (), repeats=True),
    Option("token_file", ("serve",), _readable, "tokens, one a line: TOKEN or NAME: TOKEN", "FILE", (), repeats=True),
    Option("tls_cert", ("serve",), _readable, "serve TLS with this certificate chain", "FILE"),
    Option("tls_key", ("serve",), _readable, "the key of --tls-cert", "FILE"),
    Option("tls_client_ca", ("serve",), _readable, "let in only clients with a certificate from these CAs", "FILE"),
    Option("workers", ("serve",), _integer(1, 256), "gateway processes", "N", 1),
    Option("triton", ("serve",), _address, "call this Triton instead of starting one", "HOST:PORT", (), repeats=True),
    Option("triton_tls", ("serve",), _switch, "call Triton over TLS", default=False),
    Option("triton_ca", ("serve",), _readable, "trust these CAs for Triton; implies --triton-tls", "FILE"),
    Option("triton_cert", ("serve",), _readable, "show Triton this certificate; implies --triton-tls", "FILE"),
    Option("triton_key", ("serve",), _readable, "the key of --triton-cert", "FILE"),
    Option("max_body_mb", ("serve",), _integer(1, 2000), "the largest request, packed or unpacked", "MB", 128),
    Option("max_flight_mb", ("serve",), _integer(1, 2**20), "request bytes that a worker holds at once", "MB", 512),
    Option("max_flight_requests", ("serve",), _integer(1, 2**20), "requests that a worker holds at once", "N", 8192),
    Option("access_log", ("serve",), _writable_or_output, "append a JSON line per request; - prints it", "FILE"),
    Option("record", ("serve",), _writable, "append a sample of the requests, for `compare`", "FILE"),
    Option("record_rate", ("serve",), _share, "the share of requests to record", "SHARE", 0.01),
    Option("record_max_mb", ("serve",), _integer(1, 2**30), "stop recording at this size", "MB", 256),
    Option("triton_log", ("serve", "triton"), _writable_or_output, "append Triton's log; - prints it", "FILE"),
    Option("grpc_port", ("triton",), _PORT, "the port for gRPC", "PORT", 8001),
    Option("http_port", ("triton",), _PORT, "also serve HTTP, on this port", "PORT"),
    Option("fixed", ("triton",), _switch, "read the repository once, and put no proxy before Triton", default=False),
    Option("all_versions", _BUILDERS, _switch, "every version, not only the newest", default=False),
    Option("signature", _BUILDERS, str, "serve only this signature", "NAME", (), repeats=True),
    Option("warmup", _BUILDERS, _file, "a real request to warm up and probe with", "FILE"),
    Option("batching_parameters", _BUILDERS, _file, "TensorFlow Serving's batching parameters", "FILE"),
    Option("device", _BUILDERS, _device, "where models run, whatever their sources say", "cpu|gpu"),
    Option("tensorrt", _BUILDERS, _switch, "use TensorRT on the GPU", default=False),
    Option("mixed_precision", _BUILDERS, _switch, "compute in half precision on the GPU", default=False),
    Option("max_source_mb", _BUILDERS, _integer(1, 2**30), "the most to download or unpack per source", "MB", 16384),
)


def add_flags(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options and services")
    for option in OPTIONS:
        if command not in option.commands:
            continue
        if option.parse is _switch:
            parser.add_argument(option.flag, action="append_const", const="true", help=option.help)
            continue
        default = option.default[0] if option.repeats and option.default else option.default
        remarks = ["repeatable"] * option.repeats + [f"default {default}"] * bool(default)
        text = f"{option.help} ({'; '.join(remarks)})" if remarks else option.help
        parser.add_argument(option.flag, action="append", metavar=option.metavar, help=text)


def fill(arguments: argparse.Namespace) -> None:
    """Give each of the command's options its final, checked value."""
    from model_repository_tools.sources.arguments import fleet_files
    from model_repository_tools.sources.fleet import open_fleet

    arguments.config = arguments.config or os.environ.get("TRITONGATE_CONFIG")
    fleets = [arguments.config] if arguments.config else []
    fleets += fleet_files(getattr(arguments, "sources", ()))
    saved: dict[str, tuple[str, Sequence[str], Path]] = {}
    for path in (Path(locations.resolve(fleet, Path.cwd())) for fleet in fleets):
        top = open_fleet(path)
        section = top.child("options", top.raw("options"))
        for option in OPTIONS:
            values = section.texts(option.name) or ([""] if option.parse is _token and section.has("token") else [])
            if (
                values
                and saved.setdefault(option.name, (f"{path}, at options.{option.name}", values, path.parent))[1]
                != values
            ):
                raise section.error(option.name, "another YAML file sets it differently; set it in one")
        section.refuse_unasked()
    for option in OPTIONS:
        if arguments.command in option.commands:
            setattr(arguments, option.name, _value(option, getattr(arguments, option.name), saved.get(option.name)))
    flags = {option.name: option.flag for option in OPTIONS}
    for name, needed in _NEEDS.items():
        if getattr(arguments, name, None) and not getattr(arguments, needed):
            raise UserError(f"{flags[name]} needs {flags[needed]}; give both, or neither")


def _value(option: Option, flags: Sequence[str] | None, saved: tuple[str, Sequence[str], Path] | None) -> Any:
    variable = os.environ.get(option.variable)
    if variable and variable.startswith("tcp://"):
        variable = None  # Kubernetes sets TRITONGATE_PORT so in every pod, if a Service is named tritongate.
    if flags:
        origin, texts, base = option.flag, flags, Path.cwd()
    elif variable or (variable is not None and option.parse is _token):
        # A token may hold a comma, but no line break.
        separator = r"\s*\n\s*" if option.parse is _token else ","
        texts = re.split(separator, variable.strip()) if option.repeats else [variable]
        origin, base = option.variable, Path.cwd()
    elif saved:
        origin, texts, base = saved
    else:
        return option.default
    try:
        paths = option.parse in _PATHS
        values = [option.parse(locations.resolve(t, base) if paths and t != "-" else t.strip()) for t in texts]
    except ValueError as error:
        raise UserError(f"{origin}: {error}") from None
    return tuple(dict.fromkeys(values)) if option.repeats else values[-1]
