"""Reads an EAS service JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import MAX_BATCH_SIZE, MAX_CONCURRENCY, Mode, Scheduling, ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.manifest import DECOMPRESSORS, Policy
from tritongate_core.text import read_json

# EAS's own defaults, which the service's clients may rely on.
_DEFAULT_DEADLINE_MS = 5000
_DEFAULT_MAX_QUEUE = 64


def open_keys(path: Path) -> Section:
    """Every key of the file, by its dotted name."""
    return Section(_flatten(read_json(path), path), path)


def read_service(path: Path) -> ServiceConfig:
    keys = open_keys(path)
    name, inner_name = keys.text("name"), keys.text("metadata.name")
    if name and inner_name and name != inner_name:
        raise keys.error("name", f"{name!r} differs from metadata.name, {inner_name!r}; remove one")
    if not (name := name or inner_name):
        raise keys.error("name", "missing; an EAS service JSON needs name (or metadata.name) and model_path")
    location, endpoint = _model_location(keys)
    processor = (keys.text("processor") or "").lower()
    token = keys.text("token")
    max_queue = keys.integer("metadata.rpc.max_queue_size", 0)
    policy = Policy(
        token_required=bool(keys.flag("generate_token")) or bool(token),
        deadline_ms=keys.integer("metadata.rpc.keepalive", 1) or _DEFAULT_DEADLINE_MS,
        max_queue=_DEFAULT_MAX_QUEUE if max_queue is None else max_queue,
        rate_limit=keys.integer("metadata.rpc.rate_limit", 0) or 0,
        decompressor=keys.choice("metadata.rpc.decompressor", DECOMPRESSORS),
        eas_body="onnx" if processor.startswith("onnx") else "tensorflow",
    )
    return ServiceConfig(
        name=name,
        location=location,
        entry=keys.text("model_entry"),
        oss_endpoint=keys.text("oss_endpoint") or endpoint,
        default_signature=keys.text("model_config.signature_name"),
        concurrency=keys.integer("metadata.rpc.worker_threads", 0, MAX_CONCURRENCY) or None,
        device="gpu" if "gpu" in processor or "_cu" in processor else "cpu",
        warmup=keys.location("warm_up_data_path"),
        scheduling=_scheduling(keys),
        policy=policy,
        tokens=(token,) if token else (),
        notes=_notes(keys, processor),  # Must come last: it lists the keys that were never read.
    )


def _model_location(keys: Section) -> tuple[str, str | None]:
    if location := keys.location("model_path"):
        return location, None
    storage = keys.raw("storage")
    entries = storage if isinstance(storage, list) else []
    mounts = [keys.child(f"storage[{index}]", _flatten(entry, keys.file)) for index, entry in enumerate(entries)]
    found = [(location, mount.text("oss.endpoint")) for mount in mounts if (location := mount.location("oss.path"))]
    if len(found) != 1:
        raise keys.error("model_path", "missing; set it to the model's folder, archive or URL")
    return found[0]


def _scheduling(keys: Section) -> Scheduling:
    batching = keys.flag("metadata.rpc.batching")
    if not batching:  # EAS ignores the size and the timeout then, and so do we.
        return Scheduling(None if batching is None else Mode.OFF)
    size = keys.integer("metadata.rpc.max_batch_size", 1, MAX_BATCH_SIZE)
    return Scheduling(Mode.ASKED, size, keys.microseconds("metadata.rpc.max_batch_timeout"))


def _notes(keys: Section, processor: str) -> tuple[str, ...]:
    notes = []
    if processor and not processor.startswith(("tensorflow", "onnx")):
        notes.append(f"the body format of processor {processor!r} is not served; clients must send TFRequest")
    if unused := keys.unread_keys():
        notes.append(f"{keys.file.name}: passed over {', '.join(map(ascii, sorted(unused)))}")
    return tuple(notes)


def _flatten(value: Any, path: Path) -> dict[str, Any]:
    """Nested and dotted keys mean the same, so write them all dotted."""
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object, as in an EAS service JSON")

    def walk(prefix: str, mapping: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, item in mapping.items():
            if isinstance(item, dict):
                yield from walk(f"{prefix}{key}.", item)
            else:
                yield f"{prefix}{key}", item

    flat: dict[str, Any] = {}
    for key, item in walk("", value):
        if str(flat.setdefault(key, item)) != str(item):
            raise UserError(f"{path}, at {key}: given twice with different values; remove one")
    return flat
