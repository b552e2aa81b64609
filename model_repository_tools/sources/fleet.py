"""Reads our own YAML, which lists a fleet of services. docs/reference/sources.md specifies it."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from model_repository_tools.sources import eas_json, locations, values
from model_repository_tools.sources.access import with_access
from model_repository_tools.sources.section import Section, key_name
from model_repository_tools.sources.service import (
    BACKENDS,
    DEVICES,
    MAX_BATCH_SIZE,
    MAX_CONCURRENCY,
    MAX_GPU_MEMORY_MB,
    MAX_THREADS,
    Distributed,
    Mode,
    Scheduling,
    ServiceConfig,
    Versions,
    replace_given,
)
from tritongate_core.errors import UserError
from tritongate_core.manifest import DECOMPRESSORS, EAS_BODIES
from tritongate_core.text import read_text

FORMAT = 1
SUFFIXES = (".yaml", ".yml")
_VERSION = values.integer(0, 2**63 - 1)
_MAX_GPU = 255
_SPACING = re.compile(r"(?:^|(?<=[:,\[{-]))[ \xa0\u2007\u202f\u3000]+", re.MULTILINE)
"""The spaces of any kind that indent a line, or follow one of YAML's signs."""


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, and reads every scalar as text, so that a name `no` or a token `0123` is unchanged."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key_name(key.value)} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def _read_yaml(path: Path) -> Any:
    # Text that was copied from a web page has non-breaking spaces, which YAML would take for letters.
    text = _SPACING.sub(lambda found: " " * len(found[0]), read_text(path))
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = re.sub(r""" ['"](?!\\?.' |\\?.'$).*""", "", error.problem or "")  # PyYAML may quote a token.
        raise UserError(
            f"{path}{place}: not valid YAML ({problem}); indent with spaces, and put a value in quotes "
            "if it starts with a sign, such as * or !"
        ) from None
    except (ValueError, KeyError, AttributeError):  # PyYAML's, for a value that does not fit its tag.
        raise UserError(f"{path}: a value does not fit its tag, such as !!int; remove the tag") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML ({' '.join(str(error).split())}); correct it") from None


def open_yaml(path: Path, known_format: int) -> Section:
    """Parse one of our YAML files and return its top level, after checking its format number."""
    if (content := _read_yaml(path)) is None:
        raise UserError(f"{path} is empty; check that it was saved whole")
    top = Section(content, path)
    if (found := top.integer("format", 1) or known_format) != known_format:
        raise top.error("format", f"this release reads format {known_format}, not {found}; upgrade Tritongate")
    return top


def open_fleet(path: Path) -> Section:
    top = open_yaml(path, FORMAT)
    for key in ("options", "services"):
        top.raw(key)
    top.reject_unknown_keys()
    return top


def apply_entry(base: ServiceConfig, keys: Section, read_batching: Callable[[str], Scheduling]) -> ServiceConfig:
    """The entry's settings override those of its source, such as an EAS service JSON."""
    for key in ("token", "versions"):  # An empty value is likely a template's variable that was not set.
        if keys.has(key) and not keys.texts(key):
            raise keys.error(key, "it is empty; give a value, or remove the key")
    base = with_access(base, keys)
    policy = replace_given(
        base.policy,
        deadline_ms=keys.integer("deadline_ms", 1),
        rate_limit=keys.integer("rate_limit", 0),
        decompressor=keys.choice("decompressor", DECOMPRESSORS),
        eas_body=keys.choice("eas_body", EAS_BODIES),
        compressor=keys.choice("compressor", DECOMPRESSORS),
        model_name=keys.text("model_name"),
        broadcast_rows=keys.flag("broadcast_rows"),
        idempotent=keys.flag("idempotent"),
        group=eas_json.group_name(keys, "group"),
    )
    if (weight := keys.integer("group_weight", 0)) is not None or policy.group:
        policy = dataclasses.replace(policy, group_weight=weight)
    if keys.text("eas_body"):  # The user says what the clients send, whatever the processor's name suggests.
        base = dataclasses.replace(base, unserved=None)
    scheduling = base.scheduling
    if parameters := keys.location("batching_parameters"):
        scheduling = read_batching(parameters)
    warmup = keys.location("warmup")
    if warmup and not locations.is_url(warmup) and not Path(warmup).is_file():
        raise keys.error("warmup", f"there is no file {locations.redacted(warmup)}; check the path")
    labels = {name: keys.parse_value(f"labels.{name}", one, _VERSION) for name, one in keys.named("labels").items()}
    gpus = _integers(keys, "gpus", 0, _MAX_GPU)
    if gpus and not isinstance(keys.raw("gpus"), list):  # One number could be a count as well.
        raise keys.error("gpus", f"list the numbers of the GPUs, such as [{gpus[0]}] for that one alone")
    return replace_given(
        base,
        entry=keys.text("entry"),
        oss_endpoint=keys.text("oss_endpoint"),
        versions=_versions(keys),
        labels=labels or None,
        signatures=keys.texts("signatures") or None,
        default_signature=keys.text("default_signature"),
        tags=tuple(tag.strip() for tags in keys.texts("tags") for tag in tags.split(",")) or None,
        concurrency=keys.integer("concurrency", 1, MAX_CONCURRENCY),
        backend=keys.choice("backend", BACKENDS),
        threads=keys.integer("threads", 1, MAX_THREADS),
        optimize=keys.flag("optimize"),
        release_check=keys.flag("release_check"),
        tf32=keys.flag("tf32"),
        device=keys.choice("device", DEVICES) or ("gpu" if gpus else None),
        gpus=gpus,
        gpu_memory_mb=keys.integer("gpu_memory_mb", 1, MAX_GPU_MEMORY_MB),
        tensorrt=keys.flag("tensorrt"),
        mixed_precision=keys.flag("mixed_precision"),
        op_libraries=tuple(locations.resolve(path, keys.file.parent) for path in keys.texts("op_libraries")),
        packages=keys.texts("packages"),
        warmup=warmup,
        distributed=_distributed(keys),
        scheduling=_scheduling(keys).over(scheduling),
        signature_scheduling=_per_signature(keys),
        policy=policy,
    )


def _versions(keys: Section) -> Versions | None:
    words = [word.lower() for word in keys.texts("versions")]
    if not words:
        return None
    named = [keys.parse_value("versions", word, _VERSION) for word in words if word not in ("all", "latest")]
    return Versions(None if "all" in words else int("latest" in words), tuple(named))


def _distributed(entry: Section) -> Distributed | None:
    if not entry.has("distributed"):
        entry.raw("distributed")
        return None
    keys = entry.child("distributed", entry.raw("distributed"))
    model, inputs, outputs = keys.text("model"), keys.texts("inputs"), keys.texts("outputs")
    fixed, maximum = (keys.integer(key, 1, MAX_BATCH_SIZE) for key in ("batch_size", "max_batch_size"))
    keys.reject_unknown_keys()
    if not model:
        raise keys.error("model", "missing; set it to the Triton model's name")
    for key, names in (("inputs", inputs), ("outputs", outputs)):
        if not (names and all(names)) or len(set(names)) < len(names):
            raise keys.error(key, f"list the names of the Triton model's {key}, each once, in the stage's order")
    if fixed and maximum:
        raise keys.error("batch_size", "it means exactly that many rows; give either it or max_batch_size")
    return Distributed(model, inputs, outputs, fixed or maximum or 1, padded=bool(fixed))


def _per_signature(keys: Section) -> dict[str, Scheduling]:
    found = {}
    for name, value in keys.named("per_signature").items():
        section = keys.child(f"per_signature.{name}", value)
        found[name] = _scheduling(section)
        section.reject_unknown_keys()
    return found


def _scheduling(keys: Section) -> Scheduling:
    if (keys.text("batching") or "").lower() == "auto":
        mode: Mode | None = Mode.AUTO
    else:
        mode = {True: Mode.ON, False: Mode.OFF, None: None}[keys.flag("batching")]
    return Scheduling(
        batching=mode,
        max_batch_size=keys.integer("max_batch_size", 1, MAX_BATCH_SIZE),
        batch_delay_us=keys.microseconds("batch_delay_ms"),
        instances=keys.integer("instances", 1, 256),
        max_queue=keys.integer("max_queue", 0),
        pad_variable_length=keys.flag("pad_variable_length"),
        allowed_batch_sizes=_integers(keys, "allowed_batch_sizes", 1, MAX_BATCH_SIZE),
    )


def _integers(keys: Section, key: str, minimum: int, maximum: int) -> tuple[int, ...] | None:
    """In rising order, and each once."""
    parse = values.integer(minimum, maximum)
    return tuple(sorted({keys.parse_value(key, word, parse) for word in keys.texts(key)})) or None
