"""The two kinds of side: a running service, and an export that local.py runs with its framework."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence

import numpy as np

from model_repository_tools.sources import locations
from model_repository_tools.sources.service import ServiceConfig
from tritongate import client
from tritongate.client.urls import EAS, MINDSPORE, TF_SERVING, CallTarget, InvalidUrlError, parse_url
from tritongate.compare.interface import Predictor, TensorOrder
from tritongate_core.compare.answers import Answer, CallFailure, FailureKind, Outputs, with_bytes
from tritongate_core.compare.replies import SIDE_HEADER, RawReply
from tritongate_core.errors import UserError, require_extra
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.request_files import Sample
from tritongate_core.wire.eas.bodies import BODIES

_WRONG_SIDE = {
    "old": "Tritongate answered, not the old server; give the old server's own URL, or an export",
    "new": "the old server answered, not our model: the service is below 100%, or our model failed the call; "
    "see `tritongate status`, or compare with a gateway that has no --cutover",
}
SideSpec = CallTarget | ServiceConfig
"""A service to call, or an export to run."""


def parse_side(name: str, text: str) -> SideSpec:
    """Reads the argument OLD or NEW, without calling or loading anything."""
    try:
        if locations.is_url(text.strip()):
            return parse_url(text).target
        if not os.path.exists(text) and (":" in text or "/api/predict/" in text):
            parse_url(text)  # Probably a URL without its scheme. This raises the error that lists the valid forms.
    except ValueError as error:
        # The URL's query may hold a secret.
        redacted = InvalidUrlError(locations.redacted(text)) if isinstance(error, InvalidUrlError) else error
        raise UserError(f"{name.upper()}: {redacted}") from None
    extra = "onnx" if text.lower().endswith(".onnx") else "tensorflow"
    require_extra(extra, "running an export", "tritonclient", "yaml")
    from model_repository_tools.sources.arguments import read_arguments

    services, faults = read_arguments([text])
    if faults:
        raise faults[0]
    if len(services) != 1:
        raise UserError(f"{name.upper()}: {text} lists {len(services)} services; name one export")
    return services[0]


def open_export(service: ServiceConfig, other: SideSpec) -> contextlib.AbstractContextManager[Predictor]:
    from tritongate.compare.local import open_local  # The base install cannot import it.

    if isinstance(other, CallTarget) and other.protocol == TF_SERVING:
        # TensorFlow Serving always uses this signature for a request that names none, so the export must too.
        service = dataclasses.replace(service, default_signature=DEFAULT_SIGNATURE)
    return open_local(service)


class RemoteSide:
    remote = True
    in_cutover = False

    def __init__(
        self, name: str, caller: client.Client, target: CallTarget, other: SideSpec, eas_body: str, token_advice: str
    ) -> None:
        """`name` is "old" or "new"."""
        self._name = name
        self._client = caller
        self._target = target
        self.takes_positions = target.protocol == EAS and BODIES[eas_body].by_position
        # If the other side answers with tensors, a servable's instances must be stacked into rows to match.
        self._as_tensors = not (isinstance(other, CallTarget) and other.protocol == MINDSPORE)
        self._advice: dict[type, str] = {
            client.UnauthorizedError: token_advice,
            client.UnreachableError: "check that the server runs, and the URL's scheme and port",
            client.OverloadedError: "lower --concurrency, or raise the service's limits",
            client.DeadlineError: "raise --timeout, or the service's deadline",
            client.UnavailableError: "if it was ready before, see its log for a crash",
        }

    def tensor_order(self) -> TensorOrder | None:
        """Only EAS lists a signature's tensors. TensorFlow Serving has a map, whose order means nothing."""
        with contextlib.suppress(client.ClientError):
            if self._target.protocol == EAS:
                found = self._client.describe()
                return TensorOrder(list(found.inputs), list(found.outputs))
        return None

    def answer(self, sample: Sample) -> Answer:
        started = time.perf_counter()
        try:
            call = self._client.prepare(dataclasses.replace(sample, signature=self._target.method or sample.signature))
            answer = self._client.send(call._replace(read=lambda reply: call.read(self._of_this_side(reply))))
        except ValueError as error:
            return Answer([CallFailure(FailureKind.UNSENT, str(error))])
        except client.ClientError as error:
            unreplied = FailureKind.NOT_FOUND if isinstance(error, client.NotFoundError) else FailureKind.NO_ANSWER
            text = "; ".join(filter(None, (str(error), self._advice.get(type(error)))))
            return Answer([CallFailure(error.failure.kind if error.failure else unreplied, text)])
        answer = dataclasses.replace(answer, seconds=time.perf_counter() - started)
        return self._from_instances(answer, sample) if self._target.protocol == MINDSPORE else answer

    def _of_this_side(self, reply: RawReply) -> RawReply:
        """A gateway in a cut-over may answer for either side, and an answer shows nothing about the other one."""
        if answered := reply.headers.get(SIDE_HEADER):
            self.in_cutover = True
            if answered != self._name:
                raise UserError(f"{self._name.upper()} is a gateway in a cut-over, and {_WRONG_SIDE[self._name]}")
        return reply

    def _from_instances(self, answer: Answer, sample: Sample) -> Answer:
        answer = answer.map_outputs(
            lambda found: {key: found[key] for key in found if key in (sample.outputs or found)}
        )
        if not self._as_tensors:
            return answer
        answer = answer.map_outputs(with_bytes)
        return dataclasses.replace(answer, parts=[_stack_instances(answer.parts)]) if sample.rows else answer


def _stack_instances(parts: Sequence[Outputs | CallFailure]) -> Outputs | CallFailure:
    """Instance i becomes row i. If any instance failed, the whole request does, as it would with tensors."""
    rows = []
    for part in parts:
        if isinstance(part, CallFailure):
            return part
        rows.append(part)
    layouts = [{name: (array.dtype, array.shape) for name, array in row.items()} for row in rows]
    if any(layout != layouts[0] for layout in layouts):
        return CallFailure(
            FailureKind.UNSENT, "its instances' outputs do not make rows of one tensor; send one at a time"
        )
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
