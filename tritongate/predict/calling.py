"""Makes the calls of `tritongate predict`, prints their answers, and saves them for warm-up."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tritongate.client import Client, ClientError, UnauthorizedError, UnreachableError, inputs
from tritongate.client.outputs import pick
from tritongate.client.urls import MINDSPORE, parse_url
from tritongate.commands import console, credentials
from tritongate.predict import showing
from tritongate.predict.requests import files_of, read_requests
from tritongate_core.errors import UserError
from tritongate_core.request_files import Sample, writing
from tritongate_core.request_files.recording import RecordedRequest
from tritongate_core.wire.mindspore.instance_values import to_value

_STATUS_NAMES = {"eas": "HTTP", "tf_serving": "gRPC", "mindspore": "code"}


def call(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # It would log a failed handshake, which we report ourselves.
    settings = credentials.read(arguments)
    try:
        client = Client(arguments.url, timeout=arguments.timeout, eas_body=arguments.eas_body, **settings)
    except ValueError as error:
        raise UserError(str(error)) from None
    with client:
        try:
            return _predict(client, arguments) if arguments.inputs else _describe(client, arguments)
        except ClientError as error:
            raise UserError(_explain(client, error)) from None


def _explain(client: Client, error: ClientError) -> str:
    status = "" if error.status is None else f" ({_STATUS_NAMES[client.protocol]} {error.status})"
    if isinstance(error, UnauthorizedError):
        return f"{error}{status}; {credentials.token_advice()}"
    if isinstance(error, UnreachableError):
        return f"{error}; check that the server runs, the URL's scheme and port, and any certificates"
    return f"{error}{status}"


def _describe(client: Client, arguments: argparse.Namespace) -> int:
    if arguments.save_warmup:
        raise UserError("there is no request to save; give the inputs after the URL")
    found = client.describe(arguments.signature)
    console.say(json.dumps(dataclasses.asdict(found)) if arguments.json else showing.description(found))
    return 0


def _predict(client: Client, arguments: argparse.Namespace) -> int:
    servable, target = client.protocol == MINDSPORE, arguments.save_warmup
    method = parse_url(arguments.url).target.method
    requests = [
        dataclasses.replace(
            request,
            # An ONNX body names no signature, although its recording does.
            signature=arguments.signature or method or (request.signature if arguments.eas_body != "onnx" else ""),
            outputs=tuple(arguments.outputs or request.outputs),
        )
        for request in read_requests(arguments.inputs, client.service, arguments.eas_body)
    ]
    if target:
        with _saving(target):
            writing.check_name(target, len(requests), servable=servable)
            if target.exists() and any(map(target.samefile, files_of(arguments.inputs))):
                raise UserError("it is one of the inputs; choose another name")
    send = _send_instances if servable else _send_tensors
    worked = True
    for number, request in enumerate(requests, 1):
        if len(requests) > 1 and not arguments.json:
            console.say(f"request {number} of {len(requests)}")
        worked &= send(client, request, arguments.json)
    if target and worked:
        _save(target, [_record(client, request) for request in requests], arguments.eas_body)
    elif target:
        console.warn(f"{target} is not written, since an instance failed")
    return 0 if worked else 1


def _send_tensors(client: Client, request: Sample, as_json: bool) -> bool:
    outputs = client.predict(request.values, signature=request.signature, outputs=request.outputs)
    console.say(json.dumps({"outputs": _as_json(outputs)}) if as_json else showing.outputs(outputs))
    return True


def _send_instances(client: Client, request: Sample, as_json: bool) -> bool:
    answers = client.predict_instances(_instances(request), method=request.signature)
    listed = []
    for number, answer in enumerate(answers):
        if isinstance(answer, ClientError):
            listed.append({"error_msg": str(answer)})
            console.error(f"instance {number}: {_explain(client, answer)}")
            continue
        outputs = pick(answer, request.outputs, "method")
        if as_json:
            listed.append(_as_json(outputs))
        else:
            text = showing.outputs(outputs)
            console.say(f"instance {number}\n{textwrap.indent(text, '  ')}" if len(answers) > 1 else text)
    if as_json:
        console.say(json.dumps({"instances": listed}))
    return not any(isinstance(answer, ClientError) for answer in answers)


def _instances(request: Sample) -> list[dict[str, Any]]:
    try:
        return request.instances()
    except ValueError as error:
        raise UserError(str(error)) from None


def _as_json(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: writing.as_json(value) for name, value in outputs.items()}


def _record(client: Client, request: Sample) -> RecordedRequest:
    """The request as it was sent. Which version answered is not known, and matters to no reader."""
    if client.protocol == MINDSPORE:
        instances = [{name: to_value(name, value) for name, value in one.items()} for one in _instances(request)]
        return RecordedRequest(client.service, 0, request.signature, instances=instances)
    description = None
    with contextlib.suppress(ClientError):
        description = client.describe(request.signature)
    tensors = inputs.to_tensors(request.values, description, convert=True)
    signature = description.signature if description else request.signature
    return RecordedRequest(client.service, 0, signature, tensors, request.outputs)


def _save(path: Path, records: Sequence[RecordedRequest], eas_body: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with _saving(path):
        content = writing.encode_file(path, records, eas_body)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    console.note(f"Saved to {path}; use it with: tritongate build --warmup")


@contextlib.contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        raise UserError(f"--save-warmup {path}: {getattr(error, 'strerror', None) or error}") from None
