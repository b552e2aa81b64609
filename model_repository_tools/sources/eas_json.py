"""Reads an EAS service JSON."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from model_repository_tools.sources.access import with_access
from model_repository_tools.sources.eas_containers import container_text, hosted_services, runs_tf_serving
from model_repository_tools.sources.section import Section, key_name
from model_repository_tools.sources.service import (
    MAX_BATCH_SIZE,
    MAX_CONCURRENCY,
    MAX_GPU_MEMORY_MB,
    Mode,
    Scheduling,
    ServiceConfig,
)
from tritongate_core.errors import UserError
from tritongate_core.manifest import DECOMPRESSORS, Policy
from tritongate_core.text import read_json

# EAS's own defaults, which the service's clients may rely on.
_DEFAULT_DEADLINE_MS = 5000
_DEFAULT_MAX_QUEUE = 64
_BODIES = {"tensorflow": "tensorflow", "onnx": "onnx", "pytorch": "torch", "easyrec-torch": "torch"}
"""By how a processor's name starts."""
_CUSTOM_PROCESSOR_KEYS = ("processor_path", "processor_entry", "processor_mainclass", "processor_type")
_VERSION_KEY = re.compile(r"model.*version|version.?(policy|label)", re.IGNORECASE)
_MOVE_CLIENTS = "move that code into the model or the clients, which can then send tensors"


def open_keys(path: Path) -> Section:
    """Every key of the file, by its dotted name."""
    return Section(_flatten(read_json(path), path), path)


def read_services(path: Path, on_file: Callable[[Path], None]) -> list[ServiceConfig]:
    """One service, unless it hosts TensorFlow Serving with several models. `on_file` is told of other files read."""
    keys = open_keys(path)
    service = _read_service(keys)
    services = [service]
    if not service.location:
        mounts = _mounts(keys)
        hosted = hosted_services(service, keys, mounts, on_file) if runs_tf_serving(keys) else []
        services = hosted or [_from_only_mount(service, keys, mounts)]
    unread = [key for key in keys.unread_keys() if keys.raw(key) not in (None, [])]  # The console writes empty keys.
    for key in filter(_VERSION_KEY.search, unread):
        raise keys.error(key, "unknown key, which may choose a version; remove it, and set `versions` in the YAML")
    notes = [f"{path.name}: passed over {', '.join(sorted(ascii(key_name(key)) for key in unread))}"] if unread else []
    return [dataclasses.replace(one, notes=(*notes, *one.notes)) for one in services]


def _read_service(keys: Section) -> ServiceConfig:
    name, inner_name = keys.text("name"), keys.text("metadata.name")
    if name and inner_name and name != inner_name:
        raise keys.error("name", "it differs from metadata.name; remove one")
    if not (name := name or inner_name):
        raise keys.error("name", "missing; an EAS service JSON needs name (or metadata.name) and model_path")
    processor = (keys.text("processor") or "").lower()
    group = group_name(keys, "metadata.group")
    doubt = _token_doubt(keys)
    required = bool(keys.flag("generate_token") or doubt)
    max_queue = keys.integer("metadata.rpc.max_queue_size", 0)
    policy = Policy(
        token_required=required,
        token_presumed=not required,
        deadline_ms=keys.integer("metadata.rpc.keepalive", 0) or _DEFAULT_DEADLINE_MS,
        max_queue=_DEFAULT_MAX_QUEUE if max_queue is None else max_queue,
        rate_limit=keys.integer("metadata.rpc.rate_limit", 0) or 0,
        decompressor=keys.choice("metadata.rpc.decompressor", DECOMPRESSORS),
        eas_body=next((body for start, body in _BODIES.items() if processor.startswith(start)), "tensorflow"),
        compressor=keys.choice("metadata.rpc.compressor", DECOMPRESSORS),
        broadcast_rows=_tiles_inputs(keys),
        group=group,
        group_weight=None if group else Policy().group_weight,
    )
    service = ServiceConfig(
        name=name,
        location=keys.location("model_path") or "",
        entry=keys.text("model_entry"),
        oss_endpoint=keys.text("oss_endpoint"),
        default_signature=keys.text("model_config.signature_name"),
        concurrency=keys.integer("metadata.rpc.worker_threads", 0, MAX_CONCURRENCY) or None,
        device=_device(keys, processor),
        gpu_memory_mb=(keys.integer("metadata.gpu_memory", 0, MAX_GPU_MEMORY_MB >> 10) or 0) << 10 or None,
        warmup=keys.location("warm_up_data_path"),
        scheduling=_scheduling(keys),
        policy=policy,
        token_doubt=doubt,
        unserved=unserved_reason(keys),
    )
    return with_access(service, keys)


def _token_doubt(keys: Section) -> str | None:
    """Whether the file looks as if it was meant to have a token."""
    if keys.has("token") and not any(keys.texts("token")):
        slip = "is empty"
    elif any(map(_is_like_token, keys.unread_keys())):
        slip = 'belongs at the top level, spelt "token"'
    else:
        return None
    return f"the token in {keys.file.name} {slip}, so the service is closed until the gateway gets a token for it"


def _is_like_token(key: str) -> bool:
    word = re.sub(r"[\s_-]", "", key.rpartition(".")[2].lower())
    if word in ("token", "generatetoken", "tokenrequired"):
        return "." in key
    return not key.startswith("model_config.") and ("token" in word or bool(get_close_matches(word, ["token"], 1, 0.8)))


def group_name(keys: Section, key: str) -> str | None:
    group = keys.text(key)
    if group and not re.fullmatch(r"[\w-]{1,200}", group):
        raise keys.error(key, "a group's name may hold only letters, digits, _ and -")
    return group


def unserved_reason(keys: Section) -> str | None:
    """Why the service's clients cannot be served, if they send anything but tensors."""
    processor = (keys.text("processor") or "").lower()
    if runs_tf_serving(keys):
        return None
    if container_text(keys):
        cause = f"it runs its own container, whose code decides what they send; {_MOVE_CLIENTS}"
    elif any(map(keys.raw, _CUSTOM_PROCESSOR_KEYS)):
        cause = f"it has a custom processor, whose code decides what they send; {_MOVE_CLIENTS}"
    elif processor.startswith(("easyrec", "torcheasyrec")):
        if _feature_mode(keys) == "bypass":
            return None
        cause = (
            "they send EasyRec's own body, PBRequest, from which its processor builds the features; "
            'only clients that send the features as tensors, as under "fg_mode": "bypass", are served'
        )
    elif processor and not processor.startswith(tuple(_BODIES)):
        cause = (
            f"they send the body of processor {key_name(processor)!r}; "
            "only TFRequest, TorchRequest and OnnxRequest are served, on a SavedModel or an ONNX export"
        )
    else:
        return None
    return f"its clients cannot be served: {cause}"


def _feature_mode(keys: Section) -> str:
    mode = keys.text("model_config.fg_mode")
    if isinstance(config := keys.raw("model_config"), str):  # It may be JSON inside a string.
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            mode = json.loads(config).get("fg_mode")
    return str(mode).lower()


def _tiles_inputs(keys: Section) -> bool:
    """Under INPUT_TILE, EasyRec's processor lets clients send the user's features as one row."""
    listed = keys.raw("processor_envs")
    entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
    values = [entry.get("value") for entry in entries if entry.get("name") == "INPUT_TILE"]
    return any(str(value or 0).strip() != "0" for value in (*values, keys.raw("processor_envs.INPUT_TILE")))


def _device(keys: Section, processor: str) -> str:
    # A service that shares a GPU asks for memory on it, and for no whole one.
    has_none = keys.raw("metadata.gpu") in (0, "0") and keys.raw("metadata.gpu_memory") in (None, 0, "0")
    return "gpu" if ("gpu" in processor or "_cu" in processor) and not has_none else "cpu"


def _mounts(keys: Section) -> list[Section]:
    """The entries of `storage` that mount something from OSS."""
    storage = keys.raw("storage")
    entries = storage if isinstance(storage, list) else []
    mounts = [keys.child(f"storage[{index}]", _flatten(entry, keys.file)) for index, entry in enumerate(entries)]
    return [mount for mount in mounts if mount.location("oss.path")]


def _from_only_mount(service: ServiceConfig, keys: Section, mounts: list[Section]) -> ServiceConfig:
    if len(mounts) != 1:
        if service.unserved:
            raise keys.error("", f"it names no model, and {service.unserved}")
        raise keys.error("model_path", "missing; set it to the model's folder, archive or URL")
    location, endpoint = mounts[0].location("oss.path") or "", mounts[0].text("oss.endpoint")
    return dataclasses.replace(service, location=location, oss_endpoint=service.oss_endpoint or endpoint)


def _scheduling(keys: Section) -> Scheduling:
    batching = keys.flag("metadata.rpc.batching")
    if not batching:  # EAS ignores the size and the timeout then, and so do we.
        return Scheduling(None if batching is None else Mode.OFF)
    size = keys.integer("metadata.rpc.max_batch_size", 0, MAX_BATCH_SIZE) or None
    return Scheduling(Mode.ASKED, size, keys.microseconds("metadata.rpc.max_batch_timeout"))


def _flatten(value: Any, path: Path) -> dict[str, Any]:
    """Nested and dotted keys mean the same, so write them all dotted."""
    if not isinstance(value, dict):
        raise UserError(f"{path}: expected a JSON object, as in an EAS service JSON")

    def walk(prefix: str, mapping: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, item in mapping.items():
            if isinstance(item, dict) and f"{prefix}{key}".lower() != "token":  # Or the token would go unseen.
                yield from walk(f"{prefix}{key}.", item)
            else:
                yield f"{prefix}{key}", item

    flat: dict[str, Any] = {}
    for key, item in walk("", value):
        if str(flat.setdefault(key, item)) != str(item):
            raise UserError(f"{path}, at {key_name(key)}: given twice with different values; remove one")
    return flat
