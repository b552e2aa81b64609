"""From the arguments OLD and NEW to sides that can be called."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Iterator

from model_repository_tools.formats.child import FrameworkProcess
from model_repository_tools.sources import locations
from model_repository_tools.sources.service import ServiceConfig
from tritongate.client import Client
from tritongate.client.urls import EAS, MINDSPORE, TF_SERVING, Target, parse_url
from tritongate.commands import credentials
from tritongate.compare.answers import Side
from tritongate.compare.remote import RemoteSide
from tritongate_core.errors import UserError, require_extra
from tritongate_core.manifest import DEFAULT_SIGNATURE

_RETRIES = 4  # Some seconds in all, which outlasts a rate limit's window.

Place = Target | ServiceConfig


def locate(name: str, text: str) -> Place:
    """Nothing is called or loaded yet."""
    try:
        if locations.is_url(text.strip()):
            return parse_url(text).target
        if not os.path.exists(text) and (":" in text or "/api/predict/" in text):
            parse_url(text)  # A URL without its scheme.
    except ValueError as error:
        raise UserError(f"{name.upper()}: {str(error).replace(text, locations.shown(text))}") from None
    extra = "onnx" if text.lower().endswith(".onnx") else "tensorflow"
    require_extra(extra, "running an export", "tritonclient", "json5", "yaml")
    from model_repository_tools.sources.arguments import read_arguments

    services, faults = read_arguments([text])
    if faults:
        raise faults[0]
    if len(services) != 1:
        raise UserError(f"{name.upper()}: {text} lists {len(services)} services; name one export")
    return services[0]


def service_name(place: Place) -> str:
    return place.name if isinstance(place, ServiceConfig) else place.service


@contextlib.contextmanager
def open_side(name: str, place: Place, other: Place, arguments: argparse.Namespace, eas_body: str) -> Iterator[Side]:
    other_protocol = other.protocol if isinstance(other, Target) else None
    if isinstance(place, ServiceConfig):
        from tritongate.compare.local import open_local

        if other_protocol == TF_SERVING:  # There, a request that names no signature means this one.
            place = dataclasses.replace(place, default_signature=DEFAULT_SIGNATURE)
        child = FrameworkProcess()
        try:
            with open_local(place, child) as side:
                yield side
        finally:
            child.stop()
        return
    settings = {"timeout": arguments.timeout, "eas_body": eas_body, **credentials.read(arguments, name)}
    try:
        # Unconverted, so that a request which is wrong reaches both sides as it is.
        client = Client(getattr(arguments, name), convert=False, retries=_RETRIES, **settings)
    except ValueError as error:
        raise UserError(f"{name.upper()}: {error}") from None
    with client:
        yield RemoteSide(
            client,
            place,
            onnx=place.protocol == EAS and eas_body == "onnx",
            as_tensors=other_protocol != MINDSPORE,
            token_advice=credentials.token_advice(name),
        )
