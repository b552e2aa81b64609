"""Prints the Helm chart's values for an EAS service JSON. It never prints the token."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

import yaml

from model_repository_tools.sources import eas_json, locations
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.service import Mode, ServiceConfig
from tritongate.commands import console
from tritongate_core.errors import UserError


def values(service: ServiceConfig, keys: Section) -> dict[str, Any]:
    """Only known settings are copied, since the file's other keys may hold credentials."""
    found: dict[str, Any] = {"services": [_entry(service)], "triton": _triton(service, keys)}
    if service.policy.token_required:
        found["tokenSecret"] = "-".join([*re.findall(r"[a-z0-9]+", service.name.lower()), "tokens"])
    return found


def _entry(service: ServiceConfig) -> dict[str, Any]:
    policy, scheduling = service.policy, service.scheduling
    if scheduling.batching is Mode.ASKED:
        console.warn("the build will batch only what it finds safe; to force it, add `batching: on` to the service")
    entry = {
        "name": service.name,
        "source": _location("model_path", service.location),
        "entry": service.entry,
        "oss_endpoint": service.oss_endpoint,
        "default_signature": service.default_signature,
        "device": service.device,
        "warmup": service.warmup and _location("warm_up_data_path", service.warmup),
        "token_required": policy.token_required,
        "deadline_ms": policy.deadline_ms,
        "max_queue": policy.max_queue,
        "rate_limit": policy.rate_limit or None,
        "decompressor": policy.decompressor,
        "eas_body": policy.eas_body,
        "batching": "off" if scheduling.batching is Mode.OFF else None,
        "max_batch_size": scheduling.max_batch_size,
        "batch_delay_ms": scheduling.batch_delay_us and scheduling.batch_delay_us / 1000,
    }
    return {key: value for key, value in entry.items() if value is not None}


def _location(key: str, location: str) -> str:
    if locations.redacted(location) != location:
        raise UserError(
            f"{key} has a password or a query, which may be a secret and would end up in a ConfigMap; "
            "use an oss:// or s3:// URL, and give the chart its credentials with build.envSecret"
        )
    if not locations.is_url(location):
        console.warn(f"{key} is {location} on this machine; use a URL, or mount it there with build.volumeMounts")
    return location


def _triton(service: ServiceConfig, keys: Section) -> dict[str, Any]:
    replicas = keys.integer("metadata.instance", 0)
    cores = keys.integer("metadata.cpu", 0)
    megabytes = keys.integer("metadata.memory", 0)
    gpus = keys.integer("metadata.gpu", 0) or 0
    if service.device == "gpu" and not gpus:
        console.warn("the processor needs a GPU and metadata.gpu asks for no whole one, so each pod gets one")
        gpus = 1
    elif service.device != "gpu" and gpus:
        console.warn("metadata.gpu asks for GPUs that the processor does not use; set `device: gpu`, or `gpus: 0`")
    given = {"instance": replicas is not None, "cpu": cores, "memory": megabytes}
    if missing := [f"metadata.{key}" for key, value in given.items() if not value]:
        console.warn(f"the chart's defaults stand in for {', '.join(missing)}; see `triton` in its values.yaml")
    if any(key.lower().startswith("autoscaler") for key in keys.unread_keys()):
        console.warn("EAS's autoscaler is not carried over; set triton.autoscaling")
    limits = {"memory": f"{megabytes}Mi"} if megabytes else {}
    requests = {**({"cpu": cores} if cores else {}), **limits}
    triton = {"replicas": replicas, "gpus": gpus, "resources": {"requests": requests, "limits": limits}}
    return {key: value for key, value in triton.items() if value is not None}


def _export_token(service: ServiceConfig, secret: str, file: Path | None) -> None:
    if file and service.tokens:
        try:
            with open(file, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as tokens:
                tokens.writelines(f"{service.name}: {token}\n" for token in service.tokens)
        except OSError as error:
            raise UserError(f"{file}: {error.strerror}; name a new file in a folder that exists") from None
        step = f"The token is in {file}. Put it in the Secret, then delete the file"
    else:
        why = "is left out (--token-file saves it)" if service.tokens else "was made by EAS, and is not in the file"
        step = f"The token {why}. Write the line `{service.name}: TOKEN` in a file, and put that in the Secret"
    console.say(f"{step}:\n  kubectl create secret generic {secret} --from-file=tokens={file or 'FILE'}", sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("service", type=Path, metavar="SERVICE.json")
    parser.add_argument("--token-file", type=Path, metavar="FILE", help="write the token to this new, private file")
    arguments = parser.parse_args()
    path = arguments.service.absolute()
    try:
        service = eas_json.read_service(path)
        found = values(service, eas_json.open_keys(path))
        if "tokenSecret" in found:
            _export_token(service, found["tokenSecret"], arguments.token_file)
        else:
            console.warn("the file has no token, so the service will be open; to guard it, set tokenSecret")
    except UserError as error:
        console.error(error)
        return 1
    print(yaml.safe_dump(found, sort_keys=False), end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
