"""Reads what a `tensorflow_model_server` command line says about its models. The flags are those of release 2.20.

This module is imported for `--help`, so it imports what needs NumPy only when it is used.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritongate_core.errors import UserError

if TYPE_CHECKING:
    from model_repository_tools.sources.section import Section
    from model_repository_tools.sources.service import ServiceConfig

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
    batching_parameters_file: str | None = None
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

    def apply(self, service: ServiceConfig) -> ServiceConfig:
        from model_repository_tools.sources.service import Mode, Scheduling

        mode = {True: Mode.ASKED, False: Mode.OFF, None: None}[self.batching]
        versions, policy = service.versions, service.policy
        if self.labels_may_be_absent:
            versions = dataclasses.replace(versions, optional=(*versions.optional, *service.labels.values()))
        return dataclasses.replace(
            service,
            versions=versions,
            poll_seconds=service.poll_seconds if self.poll_seconds is None else self.poll_seconds,
            scheduling=Scheduling(mode).over(service.scheduling),
            threads=self.threads or service.threads,
            concurrency=self.concurrency or service.concurrency,
            tags=self.tags or service.tags,
            policy=dataclasses.replace(policy, deadline_ms=max(self.deadline_ms, policy.deadline_ms)),
        )


def read_flags(given: Section, locate: Callable[[str], str]) -> TfServingFlags:
    """`locate` turns a path in the flags into a location. The flags that are still unread count as ignored."""
    from model_repository_tools.sources.service import MAX_CONCURRENCY, MAX_THREADS

    def location(name: str) -> str | None:
        text = given.text(name)
        return text and locate(text)

    def count(name: str, maximum: int = 2**31 - 1) -> int | None:
        """TensorFlow Serving treats 0 and negative numbers as not set."""
        return max(given.integer(name, -maximum, maximum) or 0, 0) or None

    config = location("model_config_file")
    both = count("tensorflow_session_parallelism", MAX_THREADS)
    tags = given.text("saved_model_tags")
    # With this flag, only the parameters that an export holds ask for batching, and the common ones do not apply.
    per_model, batching = given.flag("enable_per_model_batching_parameters"), given.flag("enable_batching")
    deadline_ms = count("rest_api_timeout_in_ms") or 0
    effective = {
        "enable_grpc_healthcheck_service": given.flag("enable_grpc_healthcheck_service"),
        "enable_model_warmup": given.flag("enable_model_warmup"),
        "model_config_file_poll_wait_seconds": count("model_config_file_poll_wait_seconds"),
        # Our deadline holds for gRPC too, which this flag did not limit. So it may only lengthen the deadline.
        "rest_api_timeout_in_ms": deadline_ms >= _DEFAULT_DEADLINE_MS,
    }
    poll = "file_system_poll_wait_seconds"
    flags = TfServingFlags(
        model_config_file=config,
        model_name=(None if config else given.text("model_name")) or "default",
        model_base_path=None if config else location("model_base_path"),
        rest_port=count("rest_api_port", 65535),
        batching=None if per_model and batching else batching,
        batching_parameters_file=None if per_model else location("batching_parameters_file"),
        threads=count("tensorflow_intra_op_parallelism", MAX_THREADS) or both,
        concurrency=count("tensorflow_inter_op_parallelism", MAX_CONCURRENCY) or both,
        tags=tuple(tag.strip() for tag in tags.split(",")) if tags else (),
        deadline_ms=deadline_ms if effective["rest_api_timeout_in_ms"] else 0,
        poll_seconds=(count(poll) or 0) if given.has(poll) else None,
        labels_may_be_absent=bool(given.flag("allow_version_labels_for_unavailable_models")),
    )
    ignored = [*given.unread_keys(), *(name for name, holds in effective.items() if given.has(name) and not holds)]
    return dataclasses.replace(flags, ignored=tuple(f"--{name}" for name in ignored))


def split_flags(argv: Sequence[str], own_flags: Collection[str]) -> tuple[list[str], dict[str, str]]:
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
    return rest, {name: value for name, value in found.items() if value}  # An empty flag counts as absent there.
