"""Reads an EAS service JSON."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Any

from model_repository_tools.sources.access import with_access
from model_repository_tools.sources.section import Section, key_name
from model_repository_tools.sources.service import MAX_BATCH_SIZE, MAX_CONCURRENCY, Mode, Scheduling, ServiceConfig
from tritongate_core.errors import UserError
from tritongate_core.manifest import DECOMPRESSORS, Policy
from tritongate_core.text import read_json

# EAS's own defaults, which the service's clients may rely on.
_DEFAULT_DEADLINE_MS = 5000
_DEFAULT_MAX_QUEUE = 64
_BODIES = {"tensorflow": "tensorflow", "onnx": "onnx", "pytorch": "torch", "easyrec-torch": "torch"}
"""By how a processor's name starts."""
_CUSTOM_PROCESSOR_KEYS = ("processor_path", "processor_entry", "processor_mainclass", "processor_type")
_TF_SERVING = re.compile(r"tensorflow[-/_]serving|tensorflow_model_server|tf[-_]?serving")
_VERSION_KEY = re.compile(r"model.*version|version.?(policy|label)", re.IGNORECASE)
_MOVE_CLIENTS = "move that code into the model or the clients, which can then send tensors"


def open_keys(path: Path) -> Section:
    """Every key of the file, by its dotted name."""
    return Section(_flatten(read_json(path), path), path)


def read_service(path: Path) -> ServiceConfig:
    keys = open_keys(path)
    name, inner_name = keys.text("name"), keys.text("metadata.name")
    if name and inner_name and name != inner_name:
        raise keys.error("name", "it differs from metadata.name; remove one")
    if not (name := name or inner_name):
        raise keys.error("name", "missing; an EAS service JSON needs name (or metadata.name) and model_path")
    location, endpoint = _model_location(keys)
    processor = (keys.text("processor") or "").lower()
    group = group_name(keys, "metadata.group")
    doubt = _token_doubt(keys)
    required = bool(keys.flag("generate_token") or doubt)
    max_queue = keys.integer("metadata.rpc.max_queue_size", 0)
    policy = Policy(
        token_required=required,
        token_presumed=not required,
        deadline_ms=keys.integer("metadata.rpc.keepalive", 1) or _DEFAULT_DEADLINE_MS,
        max_queue=_DEFAULT_MAX_QUEUE if max_queue is None else max_queue,
        rate_limit=keys.integer("metadata.rpc.rate_limit", 0) or 0,
        decompressor=keys.choice("metadata.rpc.decompressor", DECOMPRESSORS),
        eas_body=next((body for start, body in _BODIES.items() if processor.startswith(start)), "tensorflow"),
        compressor=keys.choice("metadata.rpc.compressor", DECOMPRESSORS),
        group=group,
        group_weight=None if group else Policy().group_weight,
    )
    service = ServiceConfig(
        name=name,
        location=location,
        entry=keys.text("model_entry"),
        oss_endpoint=keys.text("oss_endpoint") or endpoint,
        default_signature=keys.text("model_config.signature_name"),
        concurrency=keys.integer("metadata.rpc.worker_threads", 0, MAX_CONCURRENCY) or None,
        device=_device(keys, processor),
        warmup=keys.location("warm_up_data_path"),
        scheduling=_scheduling(keys),
        policy=policy,
        token_doubt=doubt,
        unserved=unserved_reason(keys),
    )
    service = with_access(service, keys)
    for key in filter(_VERSION_KEY.search, keys.unread_keys()):
        raise keys.error(key, "unknown key, which may choose a version; remove it, and set `versions` in the YAML")
    return dataclasses.replace(service, notes=_notes(keys))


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
    if container := _container_text(keys):
        if _TF_SERVING.search(container):
            return None
        cause = f"it runs its own container, whose code decides what they send; {_MOVE_CLIENTS}"
    elif any(map(keys.has, _CUSTOM_PROCESSOR_KEYS)):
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


def _container_text(keys: Section) -> str:
    """The images and commands of the service's containers. They may hold secrets, so never show them."""
    containers = keys.raw("containers")
    entries = [one for one in containers if isinstance(one, dict)] if isinstance(containers, list) else []
    return " ".join(str(one.get(key, "")) for one in entries for key in ("image", "script", "command"))


def _feature_mode(keys: Section) -> str:
    mode = keys.text("model_config.fg_mode")
    if isinstance(config := keys.raw("model_config"), str):  # It may be JSON inside a string.
        with contextlib.suppress(ValueError, AttributeError, RecursionError):
            mode = json.loads(config).get("fg_mode")
    return str(mode).lower()


def _device(keys: Section, processor: str) -> str:
    # A service that shares a GPU asks for memory on it, and for no whole one.
    has_none = keys.raw("metadata.gpu") in (0, "0") and keys.raw("metadata.gpu_memory") in (None, 0, "0")
    return "gpu" if ("gpu" in processor or "_cu" in processor) and not has_none else "cpu"


def _model_location(keys: Section) -> tuple[str, str | None]:
    if location := keys.location("model_path"):
        return location, None
    storage = keys.raw("storage")
    entries = storage if isinstance(storage, list) else []
    mounts = [keys.child(f"storage[{index}]", _flatten(entry, keys.file)) for index, entry in enumerate(entries)]
    mounts = [mount for mount in mounts if mount.location("oss.path")]
    found = [(mount.location("oss.path") or "", mount.text("oss.endpoint")) for mount in mounts]
    if base_path := re.search(r"""--model_base_path=["']?([^\s"']+)""", _container_text(keys)):
        base = PurePosixPath(base_path[1])  # TensorFlow Serving's, inside its container.
        for mount, (location, endpoint) in zip(mounts, found, strict=True):
            if (mounted_at := mount.text("mount_path")) and base.is_relative_to(mounted_at):
                return "/".join([location.rstrip("/"), *base.relative_to(mounted_at).parts]), endpoint
    if len(found) != 1:
        if reason := unserved_reason(keys):
            raise keys.error("", f"it names no model, and {reason}")
        raise keys.error("model_path", "missing; set it to the model's folder, archive or URL")
    return found[0]


def _scheduling(keys: Section) -> Scheduling:
    batching = keys.flag("metadata.rpc.batching")
    if not batching:  # EAS ignores the size and the timeout then, and so do we.
        return Scheduling(None if batching is None else Mode.OFF)
    size = keys.integer("metadata.rpc.max_batch_size", 1, MAX_BATCH_SIZE)
    return Scheduling(Mode.ASKED, size, keys.microseconds("metadata.rpc.max_batch_timeout"))


def _notes(keys: Section) -> tuple[str, ...]:
    unused = sorted(map(key_name, keys.unread_keys()))
    return (f"{keys.file.name}: passed over {', '.join(map(ascii, unused))}",) if unused else ()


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
