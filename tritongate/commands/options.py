"""The options of `serve`, `build`, `inspect` and `triton`: one frozen class each, whose fields declare the flags.

A flag overrides its TRITONGATE_* environment variable, which overrides the `options` section of a YAML file.
"""

import argparse
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from model_repository_tools.sources import access, locations
from model_repository_tools.sources.section import BOOLEANS, Section, excerpt
from tritongate.commands.tf_serving_flags import TfServingFlags
from tritongate_core.errors import UserError


def _integer(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not minimum <= int(text) <= maximum:
            raise ValueError(f"expected a whole number from {minimum} to {maximum}, got {excerpt(text)}")
        return int(text)

    return parse


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected {' or '.join(choices)}, got {excerpt(text)}")
        return text.lower()

    return parse


def _release(text: str) -> str:
    if not re.fullmatch(r"[0-9]{2}\.(0[1-9]|1[0-2])", text):
        raise ValueError(f"expected a release of NVIDIA's image as YY.MM, such as 25.07, got {excerpt(text)}")
    return text


def _boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError(f"expected true or false, got {excerpt(text)}")
    return BOOLEANS[text.lower()]


def _token(text: str) -> str:
    if problem := access.token_problem(access.split_line(text)[1]):
        raise ValueError(problem)
    if text.endswith(":"):  # An unset variable in "NAME: $TOKEN" would make the name a token for every service.
        raise ValueError("the token after NAME: is empty; give one, and put NAME: TOKEN in quotes")
    return text


def _address(text: str) -> str:
    found = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", text)
    if not found or not 0 < int(found[2]) <= 65535:
        raise ValueError(f"expected Triton's gRPC address as HOST:PORT, got {excerpt(text)}")
    return text


def _file_or_url(text: str) -> str:
    if not locations.is_url(text) and not os.path.isfile(text):
        raise ValueError(f"there is no file {locations.redacted(text)}; check the path")
    return text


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


def _host(text: str) -> str:
    if re.search(r"[\s@?=]", text):
        raise ValueError(f"expected a host's name or address, got {excerpt(text)}")
    return text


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


def _url_path(text: str) -> str:
    if not re.fullmatch(r"(/[\w.~:-]+)+/?", text, re.ASCII):
        raise ValueError("expected a URL's path, such as /monitoring/prometheus/metrics")
    return text


def _log_file(text: str) -> str:
    return text if text == "-" else _writable(text)


def _fraction(text: str) -> float:
    if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE]-?[0-9]+)?", text) or not 0 < float(text) <= 1:
        raise ValueError(f"expected a share above 0 and up to 1, such as 0.01, got {excerpt(text)}")
    return float(text)


_PORT = _integer(1, 65535)
_PATH_PARSERS = (_file_or_url, _readable, _secret_file, _writable, _folder, _log_file)
_GUARDS = ("token_file", "tls_cert", "tls_client_ca")
_REQUIRES = {
    "tls_cert": "tls_key",
    "tls_key": "tls_cert",
    "tls_client_ca": "tls_cert",
    "triton_tls": "triton",
    "triton_ca": "triton",
    "triton_cert": "triton_key",
    "triton_key": "triton_cert",
}


@dataclass(frozen=True)
class _Spec:
    parse: Callable[[str], object]
    metavar: str | None
    help: str
    default: Any
    repeatable: bool = False


def _field(spec: _Spec) -> Any:
    return field(default=spec.default, metadata={"spec": spec}, repr=spec.parse is not _token)


def _option(parse: Callable[[str], object], metavar: str, help: str, default: object = None) -> Any:
    return _field(_Spec(parse, metavar, help, default))


def _repeated(parse: Callable[[str], object], metavar: str, help: str, *defaults: object) -> Any:
    return _field(_Spec(parse, metavar, help, defaults, repeatable=True))


def _switch(help: str) -> Any:
    return _field(_Spec(_boolean, None, help, False))


def _target_option(default: str) -> Any:
    text = "portable suits any Triton and client; tritongate is faster, and needs our backends and gateway"
    return _option(_choice("portable", "tritongate"), "portable|tritongate", text, default)


@dataclass(frozen=True, kw_only=True)
class _CommonOptions:
    config: str | None = None
    yaml_files: Mapping[Path, Section] = field(default_factory=dict, repr=False)
    """The YAML files that were parsed for their options, kept so that their services can be read too."""
    overridden: frozenset[str] = frozenset()
    """The options that a flag or a variable sets, so that the YAML has no say in them."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SourceOptions(_CommonOptions):
    """For the commands that build."""

    sources: tuple[str, ...] = ()
    tf_serving: TfServingFlags = field(default_factory=TfServingFlags)
    target: str = _target_option("portable")
    all_versions: bool = _switch("every version, not only the newest")
    signature: tuple[str, ...] = _repeated(str, "NAME", "serve only this signature")
    warmup: str | None = _option(_file_or_url, "FILE", "a real request to warm up and probe with")
    batching_parameters: str | None = _option(_file_or_url, "FILE", "TensorFlow Serving's batching parameters")
    device: str | None = _option(_choice("cpu", "gpu"), "cpu|gpu", "where models run, whatever their sources say")
    tensorrt: bool = _switch("use TensorRT on the GPU")
    mixed_precision: bool = _switch("compute in half precision on the GPU")
    max_source_mb: int = _option(_integer(1, 2**30), "MB", "the most to download or unpack per source", 16384)


@dataclass(frozen=True, kw_only=True)
class _ServerOptions(_CommonOptions):
    host: str = _option(_host, "HOST", "the address to listen on", "127.0.0.1")
    triton_log: str | None = _option(_log_file, "FILE", "append Triton's log; - prints it")
    triton_metrics_port: int | None = _option(_PORT, "PORT", "serve the embedded Triton's own metrics on this port")

    def triton_log_file(self, default_folder: Path) -> Path | None:
        return None if self.triton_log == "-" else Path(self.triton_log or default_folder / "triton.log")


@dataclass(frozen=True, kw_only=True)
class _GatewayOptions(_ServerOptions):
    port: tuple[int, ...] = _repeated(_integer(0, 65535), "PORT", "a port to listen on; 0 picks one", 8080)
    status_port: int | None = _option(_PORT, "PORT", "a plain HTTP port with only the probes, /metrics and /statusz")
    metrics_path: str | None = _option(_url_path, "PATH", "answer on this path as on /metrics")
    cors: bool = _switch("let web pages of any origin call TensorFlow Serving's REST routes")
    token: tuple[str, ...] = _repeated(_token, "TOKEN", "a token that guards every service")
    token_file: tuple[str, ...] = _repeated(_secret_file, "FILE", "tokens, one a line: TOKEN or NAME: TOKEN")
    tls_cert: str | None = _option(_secret_file, "FILE", "serve TLS with this certificate chain")
    tls_key: str | None = _option(_secret_file, "FILE", "the key of --tls-cert")
    tls_client_ca: str | None = _option(_readable, "FILE", "let in only clients with a certificate from these CAs")
    workers: int = _option(_integer(1, 256), "N", "gateway processes", 1)
    triton: tuple[str, ...] = _repeated(_address, "HOST:PORT", "call this Triton instead of starting one")
    triton_tls: bool = _switch("call Triton over TLS")
    triton_ca: str | None = _option(_readable, "FILE", "trust these CAs for Triton; implies --triton-tls")
    triton_cert: str | None = _option(_secret_file, "FILE", "show Triton this certificate; implies --triton-tls")
    triton_key: str | None = _option(_secret_file, "FILE", "the key of --triton-cert")
    max_body_mb: int = _option(_integer(1, 2000), "MB", "the largest request, packed or unpacked", 128)
    max_flight_mb: int = _option(_integer(1, 2**20), "MB", "request bytes that a worker holds at once", 512)
    max_flight_requests: int = _option(_integer(1, 2**20), "N", "requests that a worker holds at once", 8192)
    cutover: str | None = _option(_readable, "FILE", "share the traffic with the old servers, as this file says")
    access_log: str | None = _option(_log_file, "FILE", "append a JSON line per request; - prints it")
    record: str | None = _option(_writable, "FILE", "append a sample of the requests, for `compare`")
    record_rate: float = _option(_fraction, "SHARE", "the share of requests to record", 0.01)
    record_max_mb: int = _option(_integer(1, 2**30), "MB", "stop recording at this size", 256)


@dataclass(frozen=True, kw_only=True)
class ServeOptions(SourceOptions, _GatewayOptions):
    """`--help` lists the options of the last base class first."""

    target: str = _target_option("tritongate")
    repository: str | None = _option(_folder, "DIR", "keep the builds here, so that a restart builds nothing again")


@dataclass(frozen=True, kw_only=True)
class RepositoryOptions(SourceOptions):
    """For the commands that build for a Triton other than the embedded one."""

    triton_release: str | None = _option(_release, "YY.MM", "the release of NVIDIA's image that must load it")


@dataclass(frozen=True, kw_only=True)
class BuildOptions(RepositoryOptions):
    output: str
    strict: bool = _switch("exit with 1 if there is any warning")


@dataclass(frozen=True, kw_only=True)
class InspectOptions(RepositoryOptions):
    json: bool


@dataclass(frozen=True, kw_only=True)
class TritonOptions(_ServerOptions):
    repository: str
    grpc_port: int = _option(_PORT, "PORT", "the port for gRPC", 8001)
    http_port: int | None = _option(_PORT, "PORT", "also serve HTTP, on this port")
    metrics_port: int | None = _option(_PORT, "PORT", "serve /metrics, with restarts and failed updates, on this port")
    fixed: bool = _switch("read the repository once, and put no proxy before Triton")


_Options = TypeVar("_Options", bound=_CommonOptions)


class _Given(NamedTuple):
    """An option's values before parsing, where they were given, and the folder that relative paths start from."""

    texts: Sequence[str]
    origin: str
    base: Path


def add_flags(parser: argparse.ArgumentParser, kind: type[_CommonOptions]) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options and services")
    for name, spec in _specs(kind).items():
        if spec.parse is _boolean:
            parser.add_argument(_flag(name), action="append_const", const="true", help=spec.help)
            continue
        default = spec.default[0] if spec.repeatable and spec.default else spec.default
        remarks = ["repeatable"] * spec.repeatable + [f"default {default}"] * bool(default)
        text = f"{spec.help} ({'; '.join(remarks)})" if remarks else spec.help
        parser.add_argument(_flag(name), action="append", metavar=spec.metavar, help=text)


def resolve(kind: type[_Options], arguments: argparse.Namespace) -> _Options:
    """Merge the command line, the environment and the YAML files into a command's validated options."""
    from model_repository_tools.sources.arguments import fleet_files  # These import NumPy, and `--help` must not.
    from model_repository_tools.sources.fleet import open_fleet

    values = {name: value for name, value in vars(arguments).items() if name != "command"}
    if "sources" in values:
        values["sources"] = tuple(values["sources"])
    values["config"] = values["config"] or os.environ.get("TRITONGATE_CONFIG")
    names = [*filter(None, [values["config"]]), *fleet_files(values.get("sources", ()))]
    paths = [locations.local_file(locations.resolve(name, Path.cwd())) for name in names]
    yaml_files = {path: open_fleet(path) for path in paths}
    from_yaml, overridden, warnings = _from_yaml(yaml_files), set(), []
    if kind is TritonOptions:  # Triton checks no token, so it must not take the address that the gateway listens on.
        if from_yaml.pop("host", None) and not ("triton_host" in from_yaml or values["host"]):
            warnings.append("options.host in the YAML is the gateway's; to give Triton a host, set options.triton_host")
        if "triton_host" in from_yaml:
            from_yaml["host"] = from_yaml["triton_host"]
    for name, spec in _specs(kind).items():
        from_flag = _Given(values[name], _flag(name), Path.cwd()) if values[name] else None
        if given := from_flag or _from_environment(name, spec):
            overridden.add(name)
        given = given or from_yaml.get(name)
        values[name] = _parse(spec, given) if given else spec.default
    if tf_serving := values.get("tf_serving"):
        values["port"] = tf_serving.ports(values["port"], given="port" in overridden or "port" in from_yaml)
        if tf_serving.names_models and values["triton"]:
            raise UserError("--triton serves what that Triton holds; remove --model_base_path and --model_config_file")
    for name, required in _REQUIRES.items():
        if values.get(name) and not values[required]:
            raise UserError(f"{_flag(name)} needs {_flag(required)}; give both, or neither")
    for name in _GUARDS:
        if name in values and not values[name]:
            _refuse_empty_guard(name, yaml_files)
    return kind(**values, yaml_files=yaml_files, overridden=frozenset(overridden), warnings=tuple(warnings))


def _refuse_empty_guard(name: str, yaml_files: Mapping[Path, Section]) -> None:
    """Any other empty setting counts as not given. This one is more likely a template's variable that was not set."""
    places = [_variable(name)] if _variable(name) in os.environ else []
    sections = {path: top.child("options", top.raw("options")) for path, top in yaml_files.items()}
    places += [f"options.{name} in {path}" for path, section in sections.items() if section.has(name)]
    if places:
        raise UserError(f"{places[0]} is empty, so it guards nothing; give it a value, or remove it")


def changed_in_yaml(options: _CommonOptions, yaml_files: Mapping[Path, Section]) -> dict[str, Any]:
    """The options that these newer contents of the YAML files would change, with their new values."""
    before, after = _from_yaml(options.yaml_files), _from_yaml(yaml_files)
    return {
        name: _parse(spec, after[name]) if name in after else spec.default
        for name, spec in _specs(type(options)).items()
        if name not in options.overridden and before.get(name) != after.get(name)
    }


def _specs(kind: type[_CommonOptions]) -> dict[str, _Spec]:
    return {one.name: one.metadata["spec"] for one in fields(kind) if one.metadata}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return f"TRITONGATE_{name.upper()}"


def _from_environment(name: str, spec: _Spec) -> _Given | None:
    variable = _variable(name)
    text, is_token = os.environ.get(variable), spec.parse is _token
    # If a Kubernetes Service is named tritongate, every pod gets TRITONGATE_PORT=tcp://..., which is not meant for us.
    if text is None or text.startswith("tcp://") or not (text or is_token):
        return None
    if is_token:  # A token may contain a comma, but not a line break.
        return _Given(_token_lines(text, variable), variable, Path.cwd())
    return _Given(text.split(",") if spec.repeatable else [text], variable, Path.cwd())


def _token_lines(text: str, variable: str) -> list[str]:
    """Several lines are read like those of a token file."""
    lines = re.split(r"\s*\n\s*", text.strip())
    if len(lines) > 1:
        lines = [line for line in lines if not line.startswith("#")] or [""]
        if any(
            " " in token or access.is_markup(token, alone=bool(name)) for name, token in map(access.split_line, lines)
        ):
            raise UserError(f"{variable}: expected TOKEN or NAME: TOKEN on each line; start a heading with #")
    return lines


def _from_yaml(files: Mapping[Path, Section]) -> dict[str, _Given]:
    """One file may be used with several commands, so every command's options are valid in it."""
    found: dict[str, _Given] = {}
    for path, top in files.items():
        section = top.child("options", top.raw("options"))
        for name in (*_specs(ServeOptions) | _specs(TritonOptions) | _specs(BuildOptions), "triton_host"):
            # An empty value counts as not given, except that an empty token must be refused.
            texts = section.texts(name) or (("",) if name == "token" and section.has(name) else ())
            given = _Given(texts, f"{path}, at options.{name}", path.parent)
            if texts and found.setdefault(name, given).texts != texts:
                raise section.error(name, "another YAML file sets it differently; set it in one")
        section.reject_unknown_keys()
    return found


def _parse(spec: _Spec, given: _Given) -> object:
    is_path = spec.parse in _PATH_PARSERS
    try:
        texts = [locations.resolve(one, given.base) if is_path and one != "-" else one.strip() for one in given.texts]
        values = [spec.parse(text) for text in texts]
    except ValueError as error:
        raise UserError(f"{given.origin}: {error}") from None
    return tuple(dict.fromkeys(values)) if spec.repeatable else values[-1]
