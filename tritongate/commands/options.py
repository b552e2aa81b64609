"""The options of the commands that build or serve, and of `doctor`. `flags` says how their fields are read."""

import argparse
import difflib
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from model_repository_tools.sources import access, locations
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.tf_serving_flags import TfServingFlags
from model_repository_tools.sources.values import choice, integer, number
from tritongate.commands import console, flags, tf_serving_flags
from tritongate.commands.flags import Given, flag_of, positional
from tritongate_core.errors import UserError

_Options = TypeVar("_Options")
_option = functools.partial(flags.option, ambient=True)
_repeated = functools.partial(flags.repeated, ambient=True)
_switch = functools.partial(flags.switch, ambient=True)


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}")
        return text

    return parse


def _address(text: str) -> str:
    if not locations.is_server_url(f"http://{text}") or not re.search(r":[0-9]+$", text):
        raise ValueError("expected Triton's gRPC address as HOST:PORT")
    return text


def _share(text: str) -> float:
    if not (share := number(0, 1)(text)):
        raise ValueError("expected a share above 0, such as 0.01")
    return share


def _file_or_url(text: str) -> str:
    return text if locations.is_url(text) else _readable(text)


def _readable(text: str) -> str:
    if not os.path.isfile(text):
        raise ValueError(f"there is no file {locations.redacted(text)}; check the path")
    if not os.access(text, os.R_OK):
        raise ValueError(f"{text} cannot be read by this user; check its permissions")
    return text


def _secret_file(text: str) -> str:
    if not os.path.isfile(text):  # The secret itself may stand where its file's path belongs.
        folder = next(parent for parent in Path(locations.redacted(text)).absolute().parents if os.path.isdir(parent))
        raise ValueError(f"there is no such file in {folder}; check the path, and that it is not the file's contents")
    return _readable(text)


def _writable(text: str) -> str:
    folder = os.path.dirname(text)
    if os.path.isdir(text):
        raise ValueError(f"{text} is a folder; name a file")
    if not os.path.isdir(folder):
        raise ValueError(f"there is no folder {locations.redacted(folder)}; make it, or check the path")
    if not os.access(text if os.path.exists(text) else folder, os.W_OK):
        raise ValueError(f"{text} cannot be written by this user; check the permissions")
    return text


def _folder(text: str) -> str:
    if os.path.exists(text) and not os.path.isdir(text):
        raise ValueError(f"{text} is a file; name a folder")
    if locations.is_url(text):
        raise ValueError("expected a folder on this machine, got a URL")
    return text


def _recording(text: str) -> str:
    from tritongate_core.request_files.recording import is_recording  # It imports NumPy, and `--help` must not.

    if os.path.isfile(_writable(text)) and os.path.getsize(text) and not is_recording(Path(text)):
        raise ValueError(f"{text} holds something other than a recording; choose another name")
    return text


def _log_file(text: str) -> str:
    return text if text == "-" else _writable(text)


def _path(check: Callable[[str], str], help: str, metavar: str = "FILE", **more: Any) -> Any:
    return _option(check, metavar, help, is_path=True, **more)


def _target_option(default: str) -> Any:
    text = "portable suits any Triton and client; tritongate is faster, and needs our backends and gateway"
    return _option(choice("portable", "tritongate"), "portable|tritongate", text, default)


_PORT = integer(1, 65535)
_HOST = _matching(r"[^\s@?=]*", "a host's name or address")
_URL_PATH = _matching(r"(?a)(/[\w.~:-]+)+/?", "a URL's path, such as /monitoring/prometheus/metrics")
_RELEASE = _matching(r"[0-9]{2}\.(0[1-9]|1[0-2])", "a release of NVIDIA's image as YY.MM, such as 25.07")
_DEVICE = choice("cpu", "gpu")
_SOURCE = (
    "a SavedModel, a folder of versions, an .onnx file, an archive or URL of one, "
    "an EAS service .json, a models.config or a .yaml"
)
_REQUIRES = {
    "tls_cert": "tls_key",
    "tls_key": "tls_cert",
    "tls_client_ca": "tls_cert",
    "triton_tls": "triton",
    "triton_ca": "triton",
    "triton_cert": "triton_key",
    "triton_key": "triton_cert",
}


@dataclass(frozen=True, kw_only=True)
class _CommonOptions:
    config: str | None = _option(str, "FILE", "a YAML file of options and services")
    yaml_files: Mapping[Path, Section] = field(default_factory=dict, repr=False)
    """The YAML files that were parsed for their options, kept so that their services can be read too."""
    overridden: frozenset[str] = frozenset()
    """The options that a flag or a variable sets, so that the YAML has no say in them."""


@dataclass(frozen=True, kw_only=True)
class SourceOptions(_CommonOptions):
    """For the commands that build."""

    sources: tuple[str, ...] = positional("[NAME=]SOURCE", _SOURCE, "*")
    tf_serving: TfServingFlags = field(default_factory=TfServingFlags)
    target: str = _target_option("portable")
    all_versions: bool = _switch("every version, not only the newest")
    no_release_check: bool = _switch("let a new version take over without a check")
    signature: tuple[str, ...] = _repeated(str, "NAME", "serve only this signature")
    warmup: str | None = _path(_file_or_url, "a real request to warm up and probe with")
    batching_parameters: str | None = _path(_file_or_url, "TensorFlow Serving's batching parameters")
    device: str | None = _option(_DEVICE, "cpu|gpu", "where models run, whatever their sources say")
    tensorrt: bool = _switch("use TensorRT on the GPU")
    mixed_precision: bool = _switch("compute in half precision on the GPU")
    max_source_mb: int = _option(integer(1, 2**30), "MB", "the most to download or unpack per source", 16384)


@dataclass(frozen=True, kw_only=True)
class _ServerOptions(_CommonOptions):
    host: str = _option(_HOST, "HOST", "the address to listen on", "127.0.0.1")
    triton_log: str | None = _path(_log_file, "append Triton's log; - prints it")
    triton_metrics_port: int | None = _option(_PORT, "PORT", "serve the embedded Triton's own metrics on this port")

    def triton_log_file(self, default_folder: Path) -> Path | None:
        return None if self.triton_log == "-" else Path(self.triton_log or default_folder / "triton.log")


@dataclass(frozen=True, kw_only=True)
class _GatewayOptions(_ServerOptions):
    port: tuple[int, ...] = _repeated(integer(0, 65535), "PORT", "a port to listen on; 0 picks one", 8080)
    status_port: int | None = _option(_PORT, "PORT", "a plain HTTP port with only the probes, /metrics and /statusz")
    metrics_path: str | None = _option(_URL_PATH, "PATH", "answer on this path as on /metrics")
    cors: bool = _switch("let web pages of any origin call TensorFlow Serving's REST routes")
    tensor_content: bool = _switch("put the values of TensorFlow Serving's gRPC replies in tensor_content")
    max_connection_age_ms: int | None = _option(
        integer(1, 2**31 - 1), "MS", "have clients connect anew after this long, so that they find new gateways"
    )
    token: tuple[str, ...] = _repeated(
        access.check_token_option, "TOKEN", "a token that guards every service", split=access.token_lines, is_guard=True
    )
    token_file: tuple[str, ...] = _repeated(
        _secret_file, "FILE", "tokens, one a line: TOKEN or NAME: TOKEN", is_path=True, is_guard=True
    )
    tls_cert: str | None = _path(_secret_file, "serve TLS with this certificate chain", is_guard=True)
    tls_key: str | None = _path(_secret_file, "the key of --tls-cert")
    tls_client_ca: str | None = _path(_readable, "let in only clients with a certificate from these CAs", is_guard=True)
    workers: int = _option(integer(1, 256), "N", "gateway processes", 1)
    triton: tuple[str, ...] = _repeated(_address, "HOST:PORT", "call this Triton instead of starting one")
    triton_tls: bool = _switch("call Triton over TLS")
    triton_ca: str | None = _path(_readable, "trust these CAs for Triton; implies --triton-tls")
    triton_cert: str | None = _path(_secret_file, "show Triton this certificate; implies --triton-tls")
    triton_key: str | None = _path(_secret_file, "the key of --triton-cert")
    max_body_mb: int = _option(integer(1, 2000), "MB", "the largest request, packed or unpacked, and reply", 128)
    max_flight_mb: int = _option(integer(1, 2**20), "MB", "bytes of requests and replies that a worker holds", 512)
    max_flight_requests: int = _option(integer(1, 2**20), "N", "requests that a worker holds at once", 8192)
    cutover: str | None = _path(_readable, "share the traffic with the old servers, as this file says")
    access_log: str | None = _path(_log_file, "append a JSON line per request; - prints it")
    record: str | None = _path(_recording, "append a sample of the requests, for `compare`")
    record_rate: float = _option(_share, "SHARE", "the share of requests to record", 0.01)
    record_max_mb: int = _option(integer(1, 2**30), "MB", "stop recording at this size", 256)


@dataclass(frozen=True, kw_only=True)
class ServeOptions(SourceOptions, _GatewayOptions):
    """`--help` lists the options of the last base class first."""

    EPILOG: ClassVar = tf_serving_flags.HELP
    target: str = _target_option("tritongate")
    repository: str | None = _path(_folder, "keep the builds here, so that a restart builds nothing again", "DIR")


@dataclass(frozen=True, kw_only=True)
class RepositoryOptions(SourceOptions):
    """For the commands that build for a Triton other than the embedded one."""

    triton_release: str | None = _option(_RELEASE, "YY.MM", "the release of NVIDIA's image that must load it")


@dataclass(frozen=True, kw_only=True)
class BuildOptions(RepositoryOptions):
    output: str = flags.option(str, "REPOSITORY", "the folder to write", flags=("-o", "--output"), required=True)
    strict: bool = _switch("exit with 1 if there is any warning")


@dataclass(frozen=True, kw_only=True)
class InspectOptions(RepositoryOptions):
    json: bool = flags.switch("print JSON instead of a table")


@dataclass(frozen=True, kw_only=True)
class TritonOptions(_ServerOptions):
    repository: str = positional("REPOSITORY", "a folder that `build` wrote")
    grpc_port: int = _option(_PORT, "PORT", "the port for gRPC", 8001)
    http_port: int | None = _option(_PORT, "PORT", "also serve HTTP, on this port")
    metrics_port: int | None = _option(_PORT, "PORT", "serve /metrics, with restarts and failed updates, on this port")
    fixed: bool = _switch("read the repository once, and put no proxy before Triton")


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    repository: str | None = positional("REPOSITORY", "also check that there is memory for this repository", "?")
    device: str = _option(_DEVICE, "cpu|gpu", "the device to check", "cpu")


def resolve(kind: type[_Options], arguments: argparse.Namespace) -> _Options:
    """Merge the command line, the environment and the YAML files into a command's validated options."""
    if not issubclass(kind, _CommonOptions):
        return kind(**flags.read_values(kind, arguments, {}))
    specs = flags.specs(kind)
    overridden = frozenset(name for name, spec in specs.items() if flags.given_directly(name, spec, arguments))
    config = flags.parse(specs["config"], flags.given_directly("config", specs["config"], arguments))
    yaml_files = _open_yaml_files(config, getattr(arguments, "sources", []))
    from_yaml = _from_yaml(yaml_files)
    if kind is TritonOptions:  # Triton checks no token, so it must not take the address that the gateway listens on.
        if from_yaml.pop("host", None) and not ("triton_host" in from_yaml or "host" in overridden):
            console.warn("options.host in the YAML is the gateway's; to give Triton a host, set options.triton_host")
        if "triton_host" in from_yaml:
            from_yaml["host"] = from_yaml["triton_host"]
    values = flags.read_values(kind, arguments, from_yaml)
    if tf_serving := getattr(arguments, "tf_serving", None):
        values["tf_serving"] = tf_serving
        values["port"] = tf_serving.ports(values["port"], given="port" in overridden or "port" in from_yaml)
        if tf_serving.names_models and values["triton"]:
            raise UserError("--triton serves what that Triton holds; remove --model_base_path and --model_config_file")
        if tf_serving.ignored:
            console.warn(f"these flags of TensorFlow Serving are ignored: {', '.join(tf_serving.ignored)}")
    if "token" in specs:
        _refuse_misspelt_guards(specs)
    for name, required in _REQUIRES.items():
        if values.get(name) and not values[required]:
            raise UserError(f"{flag_of(name)} needs {flag_of(required)}; give both, or neither")
    return kind(**values, yaml_files=yaml_files, overridden=overridden)


def changed_in_yaml(options: _CommonOptions, yaml_files: Mapping[Path, Section]) -> dict[str, Any]:
    """The options that these newer contents of the YAML files would change, with their new values."""
    before, after = _from_yaml(options.yaml_files), _from_yaml(yaml_files)
    return {
        name: flags.parse(spec, after.get(name))
        for name, spec in flags.specs(type(options)).items()
        if name not in options.overridden and before.get(name) != after.get(name)
    }


def _refuse_misspelt_guards(specs: Mapping[str, flags.Spec]) -> None:
    """Any other unknown variable is ignored. Ignoring one of these would leave the gateway open."""
    known = [flags.variable_of(name) for name in (*specs, "old_token", "new_token")]
    guards = [flags.variable_of(name).removeprefix("TRITONGATE_") for name, spec in specs.items() if spec.is_guard]
    for variable in os.environ:
        if variable.startswith("TRITONGATE_") and variable not in known:
            for close in difflib.get_close_matches(variable.removeprefix("TRITONGATE_"), guards, 1, cutoff=0.8):
                raise UserError(f"{variable} is not a variable of ours; did you mean TRITONGATE_{close}?")


def _open_yaml_files(config: str | None, sources: list[str]) -> dict[Path, Section]:
    from model_repository_tools.sources.arguments import fleet_files  # These import NumPy, and `--help` must not.
    from model_repository_tools.sources.fleet import open_fleet

    names = [*filter(None, [config]), *fleet_files(sources)]
    paths = [locations.local_file(locations.resolve(name, Path.cwd())) for name in names]
    return {path: open_fleet(path) for path in paths}


def _from_yaml(files: Mapping[Path, Section]) -> dict[str, Given]:
    """One file may be used with several commands, so every command's options are valid in it."""
    specs = flags.specs(ServeOptions) | flags.specs(TritonOptions) | flags.specs(BuildOptions)
    specs = {name: spec for name, spec in specs.items() if spec.ambient and name != "config"}
    found: dict[str, Given] = {}
    for path, top in files.items():
        section = top.child("options", top.raw("options"))
        for name, spec in (specs | {"triton_host": specs["host"]}).items():
            texts = section.texts(name) or (("",) if spec.is_guard and section.has(name) else ())
            given = Given(texts, f"{path}, at options.{name}", path.parent)
            if texts and found.setdefault(name, given).texts != texts:
                raise section.error(name, "another YAML file sets it differently; set it in one")
        section.reject_unknown_keys()
    return found
