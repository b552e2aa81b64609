"""Lets `serve` take a `tensorflow_model_server` command line. The flags are those of TensorFlow Serving 2.20.

Each flag is honoured, or named as ignored, or refused if ignoring it would leave the server more open than it was.
This module is imported for `--help`, so it imports what needs NumPy only when it is used.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from model_repository_tools.sources import locations
from model_repository_tools.sources.section import BOOLEANS, excerpt
from tritongate_core.errors import UserError

if TYPE_CHECKING:
    from model_repository_tools.sources.arguments import SourceReader
    from model_repository_tools.sources.service import ServiceConfig

HELP = (
    "The flags of tensorflow_model_server work too, such as --model_name, --model_base_path, --model_config_file and "
    "--rest_api_port. Those that have no effect here are named at the start."
)
_GRPC_PORT = 8500
_DEFAULT_DEADLINE_MS = 60_000
_SWITCHES = {
    "allow_version_labels_for_unavailable_models",
    "enable_batching",
    "enable_grpc_healthcheck_service",
    "enable_model_warmup",
    "enable_per_model_batching_parameters",
    "enable_profiler",
    "enable_serialization_as_tensor_content",
    "enable_signature_method_name_check",
    "flush_filesystem_caches",
    "prefer_tflite_model",
    "remove_unused_fields_from_bundle_metagraph",
    "rest_api_enable_cors_support",
    "skip_initialize_tpu",
    "use_alts_credentials",
    "xla_cpu_compilation_enabled",
    "xla_gpu_compilation_enabled",
}
_WITH_VALUE = {
    "batching_parameters_file",
    "file_system_poll_wait_seconds",
    "grpc_channel_arguments",
    "grpc_max_threads",
    "grpc_socket_path",
    "load_retry_interval_micros",
    "max_num_load_retries",
    "mixed_precision",
    "model_base_path",
    "model_config_file",
    "model_config_file_poll_wait_seconds",
    "model_name",
    "monitoring_config_file",
    "num_load_threads",
    "num_request_iterations_for_warmup",
    "num_tflite_interpreters_per_pool",
    "num_tflite_pools",
    "num_unload_threads",
    "per_process_gpu_memory_fraction",
    "platform_config_file",
    "rest_api_num_threads",
    "rest_api_port",
    "rest_api_timeout_in_ms",
    "saved_model_tags",
    "ssl_config_file",
    "tensorflow_inter_op_parallelism",
    "tensorflow_intra_op_parallelism",
    "tensorflow_session_config_file",
    "tensorflow_session_parallelism",
    "thread_pool_factory_config_file",
}
_ALWAYS_ON = ("enable_grpc_healthcheck_service", "enable_model_warmup", "enable_per_model_batching_parameters")
_FLAG = re.compile(r"--(\w+)(?:=(.*))?", re.DOTALL)
_FOREIGN = re.compile(r"[a-z0-9]+(_[a-z0-9]+)+|v|vmodule|(also)?logtostderr|stderrthreshold|minloglevel")
"""TensorFlow Serving runs on after a flag that it does not know, so real command lines have some."""
_GUARDING = re.compile(
    r"ssl|tls|auth|token|cert|key|cred|secur|secret|pass|verif|allow|acl|_ca\b|bind|host|addr|version|mode?l_?conf"
)
"""An unknown flag that may guard the server, or pin a version, is an error."""


@dataclass(frozen=True, kw_only=True)
class TfServingFlags:
    """What the flags say that no option of ours can."""

    model_name: str = "default"
    model_base_path: str | None = None
    model_config_file: str | None = None
    rest_port: int | None = None
    batching: bool | None = None
    threads: int | None = None
    concurrency: int | None = None
    tags: tuple[str, ...] = ()
    deadline_ms: int = 0
    poll_seconds: int | None = None
    labels_may_be_absent: bool = False
    ignored: tuple[str, ...] = ()

    @property
    def names_models(self) -> bool:
        return bool(self.model_config_file or self.model_base_path)

    def ports(self, ports: tuple[int, ...], *, given: bool) -> tuple[int, ...]:
        """Each of our ports answers both gRPC and REST."""
        first = (_GRPC_PORT,) if self.names_models and not given else ports
        return tuple(dict.fromkeys([*first, *filter(None, [self.rest_port])]))

    def read_services(self, reader: SourceReader) -> list[ServiceConfig | UserError]:
        try:
            if self.model_config_file:
                return reader.read_model_config(self.model_config_file)
            return reader.read_source(self.model_base_path, self.model_name) if self.model_base_path else []
        except UserError as error:
            return [error]

    def apply(self, service: ServiceConfig) -> ServiceConfig:
        from model_repository_tools.sources.service import Mode, Scheduling

        mode = {True: Mode.ASKED, False: Mode.OFF, None: None}[self.batching]
        versions, policy = service.versions, service.policy
        if self.labels_may_be_absent:
            versions = dataclasses.replace(versions, optional=(*versions.optional, *service.labels.values()))
        return dataclasses.replace(
            service,
            versions=versions,
            poll_seconds=self.poll_seconds,
            scheduling=Scheduling(mode).over(service.scheduling),
            threads=self.threads or service.threads,
            concurrency=self.concurrency or service.concurrency,
            tags=self.tags or service.tags,
            policy=dataclasses.replace(policy, deadline_ms=max(self.deadline_ms, policy.deadline_ms)),
        )


class _Values:
    """The flags' values by name. Those that are never taken are the ignored ones."""

    def __init__(self, values: dict[str, str]) -> None:
        self.left = {name: value for name, value in values.items() if value}  # As there, empty means not given.

    def text(self, name: str) -> str | None:
        return self.left.pop(name, None)

    def location(self, name: str) -> str | None:
        text = self.text(name)
        return text and locations.resolve(text, Path.cwd())

    def file(self, name: str) -> str | None:
        location = self.location(name)
        if location and not os.path.isfile(locations.local_file(location)):
            raise UserError(f"--{name}: there is no file {locations.redacted(location)}; check the path")
        return location

    def switch(self, name: str, *, take: bool = True) -> bool | None:
        text = self.text(name) if take else self.left.get(name)
        if text and text.lower() not in BOOLEANS:
            raise UserError(f"--{name}: expected true or false, got {excerpt(text)}")
        return BOOLEANS[text.lower()] if text else None

    def number(self, name: str, maximum: int = 2**31 - 1, *, above: int | None = None) -> int | None:
        """0 and negative numbers mean not set. With `above`, the flag is ignored unless it is larger than that."""
        text = self.left.get(name, "0")
        if not re.fullmatch(r"-?[0-9]{1,18}", text) or int(text) > maximum:
            raise UserError(f"--{name}: expected a whole number up to {maximum}, got {excerpt(text)}")
        if above is not None and int(text) <= above:
            return None
        self.text(name)
        return max(int(text), 0) or None


def translate(argv: Sequence[str], own_flags: Collection[str]) -> tuple[list[str], TfServingFlags]:
    """Return the command line in our own flags, and what those cannot say."""
    rest, found = _split(argv, own_flags)
    if not found:
        return rest, TfServingFlags()
    from model_repository_tools.sources import tf_serving_config
    from model_repository_tools.sources.service import MAX_CONCURRENCY, MAX_THREADS

    values = _Values(found)
    _refuse_guards(values, rest)
    ours = ["--cors"] if values.switch("rest_api_enable_cors_support") else []
    if file := values.file("batching_parameters_file"):
        ours.append(f"--batching-parameters={file}")
    if (file := values.file("monitoring_config_file")) and (path := tf_serving_config.read_metrics_path(Path(file))):
        ours.append(f"--metrics-path={path}")
    for name in _ALWAYS_ON:
        if values.switch(name, take=False):
            values.text(name)
    values.number("model_config_file_poll_wait_seconds", above=0)  # The file is always followed.
    poll = "file_system_poll_wait_seconds"
    config = values.file("model_config_file")
    both = values.number("tensorflow_session_parallelism", MAX_THREADS)
    tags = values.text("saved_model_tags")
    return [*ours, *rest], TfServingFlags(
        model_config_file=config,
        model_name=(None if config else values.text("model_name")) or "default",
        model_base_path=None if config else values.location("model_base_path"),
        rest_port=values.number("rest_api_port", 65535),
        batching=values.switch("enable_batching"),
        threads=values.number("tensorflow_intra_op_parallelism", MAX_THREADS) or both,
        concurrency=values.number("tensorflow_inter_op_parallelism", MAX_CONCURRENCY) or both,
        tags=tuple(tag.strip() for tag in tags.split(",")) if tags else (),
        # Our deadline holds for gRPC too, which this flag did not limit. So it may only lengthen the deadline.
        deadline_ms=values.number("rest_api_timeout_in_ms", above=_DEFAULT_DEADLINE_MS - 1) or 0,
        poll_seconds=values.number(poll) or 0 if poll in values.left else None,
        labels_may_be_absent=bool(values.switch("allow_version_labels_for_unavailable_models")),
        ignored=tuple(f"--{name}" for name in values.left),  # Must come last.
    )


def _split(argv: Sequence[str], own_flags: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Take TensorFlow Serving's flags out. Of one that is given twice, the last value counts."""
    names = {flag[1] for flag in map(_FLAG.fullmatch, argv) if flag}
    known = names & (_SWITCHES | _WITH_VALUE)
    foreign = {
        name
        for name in names - known
        if known and _FOREIGN.fullmatch(name) and not _GUARDING.search(name)
        if f"--{name.replace('_', '-')}" not in own_flags
    }
    rest, found, words = [], {}, list(argv)
    while words:
        flag = _FLAG.fullmatch(word := words.pop(0))
        if not flag or flag[1] not in known | foreign:
            rest.append(word)
        elif flag[2] is not None:
            found[flag[1]] = flag[2]
        elif flag[1] not in _WITH_VALUE:
            found[flag[1]] = words.pop(0) if words and words[0].lower() in ("true", "false") else "true"
        elif words and not words[0].startswith("--"):
            found[flag[1]] = words.pop(0)
        else:
            raise UserError(f"{word} needs a value; write {word}=VALUE")
    return rest, found


def _refuse_guards(values: _Values, rest: Sequence[str]) -> None:
    if values.text("ssl_config_file"):
        raise UserError(
            "--ssl_config_file is not supported, and ignoring it would serve without TLS. Save its server_cert and "
            "server_key as PEM files and give them with --tls-cert and --tls-key; if it has client_verify, give its "
            "custom_ca with --tls-client-ca. TLS then covers the REST port too"
        )
    if values.switch("use_alts_credentials"):
        raise UserError(
            "--use_alts_credentials is not supported, and ignoring it would let anyone call; "
            "use mutual TLS instead, with --tls-cert, --tls-key and --tls-client-ca"
        )
    if "grpc_socket_path" in values.left and "--port=0" in rest:
        raise UserError(
            "--grpc_socket_path is not supported, and with --port=0 that socket was gRPC's only way in; "
            "remove it, and choose a --port"
        )
