"""What `serve`, `build` and `inspect` share: from arguments to a built repository."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from model_repository_tools.build import BuiltService, build
from model_repository_tools.sources import tf_serving_config
from model_repository_tools.sources.arguments import read_arguments
from model_repository_tools.sources.service import ServiceConfig, Versions
from tritongate.commands import console
from tritongate_core.errors import UserError


def read_services(arguments: argparse.Namespace) -> tuple[list[ServiceConfig], int]:
    """Return the services with the options applied, and how many could not be read. Each fault is printed."""
    services, faults = read_arguments(arguments.sources, arguments.config)
    for fault in faults:
        console.error(fault)
    return [_with_options(service, arguments) for service in services], len(faults)


def require_sources(services: Sequence[ServiceConfig], faults: int) -> None:
    if not services and not faults:
        raise UserError("there is no source; name a model, as in mnist=path/to/saved_model")


def _with_options(service: ServiceConfig, arguments: argparse.Namespace) -> ServiceConfig:
    scheduling = service.scheduling
    if arguments.batching_parameters:
        scheduling = scheduling.over(tf_serving_config.read_batching(Path(arguments.batching_parameters)))
    return dataclasses.replace(
        service,
        versions=Versions(latest=None) if arguments.all_versions else service.versions,
        signatures=arguments.signature or service.signatures,
        warmup=arguments.warmup or service.warmup,
        scheduling=scheduling,
        device=arguments.device or service.device,
        tensorrt=arguments.tensorrt or service.tensorrt,
        mixed_precision=arguments.mixed_precision or service.mixed_precision,
    )


def build_all(
    services: Sequence[ServiceConfig],
    repository: Path,
    arguments: argparse.Namespace,
    show: Callable[[BuiltService], None],
) -> list[BuiltService]:
    """Return the services that could be built. Each failure is printed, and stops no other service."""
    done = []
    for outcome in build(services, repository, arguments.max_source_mb << 20) if services else ():
        if isinstance(outcome, UserError):
            console.error(outcome)
        else:
            show(outcome)
            done.append(outcome)
    return done
