"""Reads TensorFlow Serving's models.config, batching parameters and monitoring config."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from google.protobuf import text_format
from google.protobuf.message import Message

from model_repository_tools.sources import locations
from model_repository_tools.sources.service import MAX_BATCH_SIZE, Mode, Scheduling, ServiceConfig, Versions
from tritongate_core.errors import UserError
from tritongate_core.text import read_text
from tritongate_core.wire.generated import tf_serving_files_pb2 as files

_M = TypeVar("_M", bound=Message)
_SUFFIXES = (".config", ".conf", ".cfg")
_START = re.compile(r"\s*(#.*\n\s*)*model_config_list\b")


def is_model_config(path: Path) -> bool:
    """By its suffix, or else by its first word, since TensorFlow Serving takes a file of any name."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    try:
        return not locations.has_model_suffix(path) and os.path.isfile(path) and bool(_START.match(read_text(path)))
    except UserError:  # Too large, or not text.
        return False


def read_services(path: Path, locate: Callable[[str], str]) -> list[ServiceConfig]:
    """`locate` turns a `base_path` into a location."""
    text = read_text(path)
    config = _parse(path, text, files.ModelServerConfig())
    _refuse_unknown_fields(path, text)
    services = []
    for index, model in enumerate(config.model_config_list.config, 1):
        if not model.name or not model.base_path:
            raise UserError(f"{path}, config {index}: it needs both name and base_path")
        policy = model.model_version_policy
        latest = {"all": None, "specific": 0}.get(policy.WhichOneof("choice") or "", policy.latest.num_versions or 1)
        named, labels = tuple(policy.specific.versions), dict(sorted(model.version_labels.items()))
        versions = Versions(latest, named, optional=tuple(one for one in named if one not in labels.values()))
        services.append(ServiceConfig(model.name, locate(model.base_path), versions=versions, labels=labels))
    return services


def _refuse_unknown_fields(path: Path, text: str) -> None:
    """A misspelt or misplaced field could drop a service or its pin. Only `logging_config` can do neither."""
    words, tokens, skipped_depth = [""], text_format.Tokenizer(text.split("\n")), 0
    while not tokens.AtEnd():
        word = tokens.token
        if skipped_depth and word == "model_version_policy":
            raise UserError(f"{path}: model_version_policy has no effect inside logging_config; check the braces")
        if skipped_depth:
            skipped_depth += (word in "{<") - (word in "}>")
        if not skipped_depth:
            skipped_depth = int(word in "{<" and "logging_config" in words[-2:])
            words.append(word)
        tokens.NextToken()
    try:
        text_format.Parse(" ".join(words), files.ModelServerConfig())
    except text_format.ParseError as error:
        unknown = re.search(r'Message type "([\w.]+)" has no field named "(\w+)"', str(error))
        if not unknown:
            raise UserError(f"{path}: it has a field that TensorFlow Serving does not know; remove it") from None
        known = files.DESCRIPTOR.pool.FindMessageTypeByName(unknown[1]).fields_by_name
        raise UserError(
            f"{path}: the field {unknown[2]} is unknown there, and could change which version is served; "
            f"check the spelling and the braces, since that place takes only {', '.join(known) or 'empty braces'}"
        ) from None


def read_batching(path: Path) -> Scheduling:
    parameters = _parse(path, read_text(path), files.BatchingParameters())
    size = parameters.max_execution_batch_size.value or parameters.max_batch_size.value
    delay, batches = parameters.batch_timeout_micros.value, parameters.max_enqueued_batches.value
    if not 0 <= size <= MAX_BATCH_SIZE or delay < 0 or batches < 0:
        raise UserError(f"{path}: expected a batch size up to {MAX_BATCH_SIZE} and no negative number; correct it")
    # TensorFlow Serving's queue counts batches, and ours counts requests. Allow as many as its queue could hold.
    queue, pad = size * batches or None, parameters.pad_variable_length_inputs or None
    allowed = tuple(sorted({rows for rows in parameters.allowed_batch_sizes if 0 < rows <= (size or MAX_BATCH_SIZE)}))
    return Scheduling(
        Mode.ASKED,
        size or None,
        delay or None,
        max_queue=queue,
        pad_variable_length=pad,
        allowed_batch_sizes=allowed or None,
    )


def read_bundled_batching(export: Path) -> Scheduling:
    """The batching parameters that an export's folder may hold. If it has none, nothing is set."""
    paths = (export / "assets.extra/batching_params.pbtxt", export / "batching_params.pbtxt")
    return next((read_batching(path) for path in paths if path.is_file()), Scheduling())


def read_metrics_path(path: Path) -> str | None:
    """Where a monitoring config has Prometheus's metrics served, if it enables them."""
    prometheus = _parse(path, read_text(path), files.MonitoringConfig()).prometheus_config
    return (prometheus.path or "/monitoring/prometheus/metrics") if prometheus.enable else None


def _parse(path: Path, text: str, message: _M) -> _M:
    try:
        return text_format.Parse(text, message, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        # The error's own text quotes the line, which may hold a signed URL.
        line = error.GetLine() if isinstance(error, text_format.ParseError) else None
        place = f", line {line}" if line else ""
        raise UserError(f"{path}{place}: not valid protobuf text; check its quotes, braces and numbers") from None
