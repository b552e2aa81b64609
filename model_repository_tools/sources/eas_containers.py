"""Reads the containers of an EAS service JSON: what TensorFlow Serving's flags there say, and where its models are."""

import dataclasses
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

from model_repository_tools.sources import locations, tf_serving_config
from model_repository_tools.sources.download import Downloads, fetch_file
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import ServiceConfig
from model_repository_tools.sources.tf_serving_flags import read_flags, split_flags
from tritongate_core.errors import UserError

_T = TypeVar("_T")
_TF_SERVING = re.compile(r"tensorflow[-/_]serving|tensorflow_model_server|tf[-_]?serving")
_PINNING_FLAG = re.compile(r"--\w*(version|model_conf)\w*(?==)")
_MAX_SETTINGS_BYTES = 4 << 20


def container_text(keys: Section) -> str:
    """The images and commands of the service's containers. They may hold secrets, so never show them."""
    containers = keys.raw("containers")
    entries = [one for one in containers if isinstance(one, dict)] if isinstance(containers, list) else []
    parts = [one.get(key) or "" for one in entries for key in ("image", "script", "command", "args")]
    return " ".join(shlex.join(map(str, part)) if isinstance(part, list) else str(part) for part in parts).strip()


def runs_tf_serving(keys: Section) -> bool:
    return bool(_TF_SERVING.search(container_text(keys)))


def hosted_services(
    base: ServiceConfig, keys: Section, mounts: Sequence[Section], on_file: Callable[[Path], None]
) -> list[ServiceConfig]:
    """The models that the container's flags name, each with the settings of `base`. Empty if they name none.

    `on_file` is told of each local settings file that is read.
    """
    endpoints: dict[str, str | None] = {}

    def locate(path: str) -> str:
        inner = PurePosixPath(path)
        for mount in sorted(mounts, key=lambda one: -len(one.text("mount_path") or "")):
            if (mounted_at := mount.text("mount_path")) and inner.is_relative_to(mounted_at):
                location = "/".join([str(mount.location("oss.path")).rstrip("/"), *inner.relative_to(mounted_at).parts])
                endpoints[location] = keys.text("oss_endpoint") or mount.text("oss.endpoint")
                return location
        if locations.is_url(path):
            return path
        raise keys.error("storage", "no OSS mount holds a path that TensorFlow Serving reads; add one, or model_path")

    def read(location: str, reader: Callable[[Path], _T]) -> _T:
        if not locations.is_url(location):
            on_file(Path(location))
        with tempfile.TemporaryDirectory(prefix="tritongate-") as folder:
            try:
                path = fetch_file(location, Downloads(Path(folder), _MAX_SETTINGS_BYTES), endpoints.get(location))
            except UserError as error:
                raise keys.error("containers", f"{locations.redacted(location)}: {error}") from None
            return reader(path)

    rest, found = split_flags(_words(keys), ())
    for flag in filter(None, map(_PINNING_FLAG.match, rest)):
        raise keys.error("containers", f"the unknown flag {flag[0]} may choose a version; correct or remove it")
    given = keys.child("containers", found)
    flags = dataclasses.replace(read_flags(given, locate), deadline_ms=0)  # EAS's own deadline applied before it.
    models = []
    if flags.model_config_file:
        models = read(flags.model_config_file, lambda path: tf_serving_config.read_services(path, locate))
    elif flags.model_base_path:
        models = [ServiceConfig(flags.model_name, flags.model_base_path)]
    if flags.batching_parameters_file:
        batching = read(flags.batching_parameters_file, tf_serving_config.read_batching)
        base = dataclasses.replace(base, scheduling=batching.over(base.scheduling))
    notes = [f"passed over these flags of TensorFlow Serving: {', '.join(flags.ignored)}"] if flags.ignored else []
    if several := len(models) > 1:
        notes.append(f"each model of {base.name} is a service of its own, in no group; give tokens under that name")
    services = []
    for model in models:
        policy = dataclasses.replace(base.policy, model_name=model.name, group=None if several else base.policy.group)
        service = dataclasses.replace(
            base,
            name=f"{base.name}/{model.name}" if several else base.name,
            location=model.location,
            oss_endpoint=endpoints.get(model.location, base.oss_endpoint),
            versions=model.versions,
            labels=model.labels,
            policy=policy,
            notes=tuple(notes),
        )
        services.append(flags.apply(service))
    return services


def _words(keys: Section) -> list[str]:
    """The words of the containers' shell commands, also of those inside `sh -c "..."`."""
    try:
        words = shlex.split(container_text(keys).replace("\\\n", " "))
        return [word.rstrip(";") for outer in words for word in (shlex.split(outer) if " --" in outer else [outer])]
    except ValueError:
        raise keys.error("containers", "a command has a quote that is not closed; correct it") from None
