"""Prints the values of one release of the Helm chart, for one EAS service JSON or many. It never prints a token."""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from model_repository_tools.sources import eas_json, locations
from model_repository_tools.sources.arguments import read_arguments
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import Mode, ServiceConfig, Versions
from tritongate.commands import console
from tritongate_core.errors import UserError
from tritongate_core.files import private_opener

_FLEET_SECRET = "tritongate-tokens"
_DEFAULT_MEGABYTES = 2048
"""For one of several services whose file gives no memory."""


@dataclass(frozen=True)
class EasService:
    config: ServiceConfig
    instances: int | None
    cores: int
    """Of one instance, like the two below. 0 if the file does not say."""
    megabytes: int
    gpus: int


def read_fleet(files: Sequence[Path]) -> list[EasService]:
    """Leaves out, with a warning, the services that will not work. A file that cannot be read is an error."""
    fleet: list[EasService] = []
    first_file: dict[str, Path] = {}
    errors = []
    for file in files:
        try:
            keys = eas_json.open_keys(file)
            # Every pod builds every service, so one that fails would keep the others from starting.
            if len(files) > 1 and (reason := eas_json.unserved_reason(keys)):
                console.warn(f"{file.name} is left out, because {reason}")
                continue
            configs, refused = read_arguments([str(file)])
            if refused:
                raise refused[0]
            config, *more = configs
            if more or config.versions != Versions() or config.labels:
                console.warn(f"{file.name} is left out, because it has a models.config; list its models in the values")
                continue
            if (other := first_file.setdefault(config.name, file)) != file:
                raise UserError(f"{other} and {file} both name the service {config.name}; leave one out")
            if reason := _why_it_cannot_build(config):
                console.warn(f"{file.name} is left out, because {reason}")
                continue
            fleet.append(_read_sizes(config, keys))
        except UserError as error:
            errors.append(str(error))
    if errors:
        raise UserError("\n  ".join(errors))
    if not fleet:
        raise UserError("no service is left; see the warnings above")
    return fleet


def _locations(service: ServiceConfig) -> dict[str, str]:
    return {"model_path": service.location, **({"warm_up_data_path": service.warmup} if service.warmup else {})}


def _why_it_cannot_build(service: ServiceConfig) -> str | None:
    for key, location in _locations(service).items():
        if locations.redacted(location) != location:
            return (
                f"{key} has a password or a query, which may be a secret and would end up in a ConfigMap; "
                "use an oss:// or s3:// URL, and give the chart its credentials with build.envSecret"
            )
    if (service.entry or service.location).lower().endswith((".pt", ".pth")):
        return "its model is a PyTorch file; export it to ONNX and name that in model_path, and its clients can stay"
    return None


def _read_sizes(service: ServiceConfig, keys: Section) -> EasService:
    instances = keys.integer("metadata.instance", 0)
    cores, megabytes, gpus = (keys.integer(f"metadata.{key}", 0) or 0 for key in ("cpu", "memory", "gpu"))
    if service.device == "gpu" and not gpus:
        _warn(service, "the processor needs a GPU and metadata.gpu asks for no whole one, so each pod gets one")
        gpus = 1
    elif service.device != "gpu" and gpus:
        _warn(service, "metadata.gpu asks for GPUs that the processor does not use; set `device: gpu`, or `gpus: 0`")
    given = {"instance": instances is not None, "cpu": cores, "memory": megabytes}
    if missing := [f"metadata.{key}" for key, value in given.items() if not value]:
        _warn(service, f"defaults stand in for {', '.join(missing)}; check `triton` in the values")
    if any(key.lower().startswith("autoscaler") for key in keys.unread_keys()):
        _warn(service, "EAS's autoscaler is not carried over; set triton.autoscaling")
    return EasService(service, instances, cores, megabytes, gpus)


def _warn(service: ServiceConfig, text: str) -> None:
    console.warn(f"{service.name}: {text}")


def _warn_of_settings(service: ServiceConfig) -> None:
    for warning in service.all_warnings:
        _warn(service, warning)
    for key, location in _locations(service).items():
        if not locations.is_url(location):
            _warn(service, f"{key} is {location} on this machine; use a URL, or mount it with build.volumeMounts")
    if service.policy.eas_body == "torch" and not (service.entry or service.location).lower().endswith(".onnx"):
        _warn(service, "model_path must hold an ONNX export of the PyTorch model, or no pod of the release will start")
    if service.scheduling.batching is Mode.ASKED:
        _warn(service, "the build will batch only what it finds safe; to force it, add `batching: on` to the service")
    if service.policy.token_presumed:
        _warn(service, "the file has no token, so EAS made one; if the service is open, set `token_required: false`")
    if service.policy.group:
        _warn(service, "if it shares its group with others and takes the group's calls, give it a `group_weight`")


def _entry(service: ServiceConfig) -> dict[str, Any]:
    """Only known settings are copied, since the file's other keys may hold credentials."""
    policy, scheduling = service.policy, service.scheduling
    entry = {
        "name": service.name,
        "source": service.location,
        "entry": service.entry,
        "oss_endpoint": service.oss_endpoint,
        "default_signature": service.default_signature,
        "device": service.device,
        "concurrency": service.concurrency,
        "warmup": service.warmup,
        "token_required": not service.declared_open,
        "deadline_ms": policy.deadline_ms,
        "max_queue": policy.max_queue,
        "rate_limit": policy.rate_limit or None,
        "decompressor": policy.decompressor,
        "compressor": policy.compressor,
        "broadcast_rows": policy.broadcast_rows or None,
        "eas_body": policy.eas_body,
        "group": policy.group,
        "model_name": policy.model_name,
        "batching": "off" if scheduling.batching is Mode.OFF else None,
        "max_batch_size": scheduling.max_batch_size,
        "batch_delay_ms": scheduling.batch_delay_us and scheduling.batch_delay_us / 1000,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _triton(fleet: Sequence[EasService]) -> dict[str, Any]:
    """Every pod holds every service. So it needs the memory of all, and the pods together need the cores of all."""
    replicas = max((one.instances for one in fleet if one.instances is not None), default=None)
    cores = megabytes = 0
    if any(one.cores for one in fleet):
        cores = math.ceil(sum((one.cores or 1) * (one.instances or 1) for one in fleet) / (replicas or 1))
    if any(one.megabytes for one in fleet) or len(fleet) > 1:
        megabytes = sum(one.megabytes or _DEFAULT_MEGABYTES for one in fleet)
    gpus = max(one.gpus for one in fleet)
    if len(fleet) > 1:
        console.warn(
            f"every Triton pod holds all {len(fleet)} services, and asks for {megabytes} MiB and {gpus} GPUs, which "
            "they share; check `triton` in the values against your nodes"
        )
    limits = {"memory": f"{megabytes}Mi"} if megabytes else {}
    requests = {**({"cpu": cores} if cores else {}), **limits}
    triton = {"replicas": replicas, "gpus": gpus, "resources": {"requests": requests, "limits": limits}}
    return {key: value for key, value in triton.items() if value is not None}


def _export_tokens(guarded: Sequence[ServiceConfig], secret: str, file: Path | None) -> None:
    lines = [f"{service.name}: {token}\n" for service in guarded for token in service.tokens]
    if saved := bool(file and lines):
        try:
            with open(str(file), "x", encoding="utf-8", opener=private_opener) as out:
                out.writelines(lines)
        except OSError as error:
            raise UserError(f"{file}: {error.strerror}; name a new file in a folder that exists") from None
    for service in guarded:
        if not (saved and service.tokens):
            why = "is left out (--token-file saves it)" if service.tokens else "was made by EAS, and is not in the file"
            console.say(f"The token {why}. Write the line `{service.name}: TOKEN` in {file or 'FILE'}.", sys.stderr)
    command = f"kubectl create secret generic {secret} --from-file=tokens={file or 'FILE'}"
    console.say(f"Put the tokens in the Secret, then delete the file:\n  {command}", sys.stderr)


def _service_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in map(Path.absolute, paths):
        found = sorted(one for one in path.iterdir() if one.suffix.lower() == ".json") if path.is_dir() else [path]
        if not found:
            raise UserError(f"{path} holds no .json file; name the service JSONs, or their folder")
        files += found
    return list(dict.fromkeys(files))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("services", nargs="+", type=Path, metavar="SERVICE.json", help="or a folder of them")
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="write the tokens to this new, private file")
    parser.add_argument("--token-secret", metavar="NAME", help=f"default NAME-tokens, or for several {_FLEET_SECRET}")
    arguments = parser.parse_intermixed_args()
    try:
        files = _service_files(arguments.services)
        fleet = read_fleet(files)
        services = [one.config for one in fleet]
        for service in services:
            _warn_of_settings(service)
        values: dict[str, Any] = {"services": list(map(_entry, services)), "triton": _triton(fleet)}
        if guarded := [service for service in services if not service.declared_open]:
            own = "-".join([*re.findall(r"[a-z0-9]+", guarded[0].name.lower()), "tokens"])
            values["tokenSecret"] = arguments.token_secret or (own if len(files) == 1 else _FLEET_SECRET)
            _export_tokens(guarded, values["tokenSecret"], arguments.token_file)
    except (UserError, OSError) as error:
        console.error(error)
        return 1
    print(yaml.safe_dump(values, sort_keys=False), end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
