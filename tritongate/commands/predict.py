"""`tritongate predict`: calls a service, prints its answers, and can save the requests for warm-up."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from model_repository_tools.sources import values
from tritongate.client import Client, ClientError, inputs
from tritongate.client.client import DEFAULT_TIMEOUT
from tritongate.client.urls import FORMS_HELP, MINDSPORE
from tritongate.commands import console, flags, predict_output
from tritongate.commands.credentials import CredentialOptions
from tritongate.commands.predict_inputs import has_private_source, read_requests
from tritongate_core.errors import UserError
from tritongate_core.manifest import EAS_BODIES
from tritongate_core.request_files import Sample, writing
from tritongate_core.request_files.recording import RecordedRequest
from tritongate_core.text import file_errors
from tritongate_core.wire.mindspore.instance_values import to_value

_EPILOG = f"""URL:
{FORMS_HELP}

INPUT:
  request.json, .jsonl, .npy, .npz, .bin, .tfrecord                 whole requests
  '{{"x": [[1, 2]]}}', or - for standard input                        a request in JSON
  NAME=x.npy, NAME=x.json, NAME='[[1, 2]]'                          one input
  NAME=cat.jpg, or just cat.jpg                                     a file's bytes; repeat it for a batch
"""


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    EPILOG: ClassVar = _EPILOG
    url: str = flags.positional("URL", "the service")
    inputs: Sequence[str] = flags.positional("[NAME=]INPUT", "what to send; with none, describe the service", "*")
    signature: str = flags.option(str, "NAME", "the signature, or a method", "", flags=("--signature", "--method"))
    outputs: Sequence[str] = flags.repeated(str, "NAME", "ask for this output only", flags=("--output",))
    json: bool = flags.switch("print every value, as a line of JSON for each request")
    save_warmup: Path | None = flags.option(Path, "FILE", "save the request as a .bin, .json, .jsonl or .tfrecord")
    timeout: float = flags.option(values.number(0.001, 1e6), "SECONDS", "per request", DEFAULT_TIMEOUT)
    eas_body: str = flags.option(values.choice(*EAS_BODIES), "|".join(EAS_BODIES), "what EAS takes", "tensorflow")
    credentials: CredentialOptions = flags.group(CredentialOptions)


def run(options: PredictOptions) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Else gRPC logs a failed handshake, which we report ourselves.
    with options.credentials.open_client(options.url, timeout=options.timeout, eas_body=options.eas_body) as client:
        try:
            return _predict(client, options) if options.inputs else _describe(client, options)
        except ClientError as error:
            raise UserError(predict_output.explain(error)) from None


def _describe(client: Client, options: PredictOptions) -> int:
    if options.save_warmup:
        raise UserError("there is no request to save; give the inputs after the URL")
    found = client.describe(options.signature)
    console.say(json.dumps(dataclasses.asdict(found)) if options.json else predict_output.format_description(found))
    return 0


def _predict(client: Client, options: PredictOptions) -> int:
    signature = options.signature or client.target.method
    requests = [
        dataclasses.replace(
            request,
            # Such a body cannot name a signature, although a recording of one does.
            signature=signature or ("" if client.target.by_position else request.signature),
            outputs=tuple(options.outputs or request.outputs),
        )
        for request in read_requests(options.inputs, client.service, options.eas_body)
    ]
    if path := options.save_warmup:
        with file_errors(f"--save-warmup {path}: "):
            writing.check_name(path, len(requests), servable=client.protocol == MINDSPORE)
    succeeded = True
    for number, request in enumerate(requests, 1):
        if len(requests) > 1 and not options.json:
            console.say(f"request {number} of {len(requests)}")
        succeeded &= _send(client, request, as_json=options.json)
    if path and succeeded:
        records = [_record(client, request) for request in requests]
        with file_errors(f"--save-warmup {path}: "):
            writing.write_file(path, records, options.eas_body, private=has_private_source(options.inputs))
        console.say(f"Saved to {path}; use it with: tritongate build --warmup", sys.stderr)  # stdout holds only data.
    elif path:
        console.warn(f"{path} is not written, since an instance failed")
    return 0 if succeeded else 1


def _send(client: Client, request: Sample, *, as_json: bool) -> bool:
    """Prints the answer. Returns False if one of a servable's instances failed."""
    if client.protocol != MINDSPORE:
        outputs = client.predict(request.values, signature=request.signature, outputs=request.outputs)
        predict_output.print_outputs(outputs, as_json=as_json)
        return True
    results = client.predict_instances(_instances(request), method=request.signature)
    predict_output.print_instances(results, request.outputs, as_json=as_json)
    return not any(isinstance(result, ClientError) for result in results)


def _instances(request: Sample) -> list[dict[str, Any]]:
    try:
        return request.instances()
    except ValueError as error:
        raise UserError(str(error)) from None


def _record(client: Client, request: Sample) -> RecordedRequest:
    """The request as it was sent. Its version is written as 0: we do not know it, and no reader needs it."""
    if client.protocol == MINDSPORE:
        instances = [{name: to_value(name, value) for name, value in one.items()} for one in _instances(request)]
        return RecordedRequest(client.service, 0, request.signature, instances=instances)
    description = None
    with contextlib.suppress(ClientError):
        description = client.describe(request.signature)
    tensors = inputs.to_tensors(request.values, description, convert=True)
    signature = description.signature if description else request.signature
    return RecordedRequest(client.service, 0, signature, tensors, request.outputs)
