"""One side of a comparison: a running service."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence

import numpy as np

from tritongate import client
from tritongate.client.urls import EAS, MINDSPORE
from tritongate.compare.side import Side, TensorOrder
from tritongate_core.compare.answers import Answer, CallFailure, FailureKind, Outputs, with_bytes
from tritongate_core.compare.replies import SIDE_HEADER, RawReply
from tritongate_core.errors import UserError
from tritongate_core.request_files import Sample

_WRONG_SIDE = {
    "old": "Tritongate answered, not the old server; give the old server's own URL, or an export",
    "new": "the old server answered, not our model: the service is below 100%, or our model failed the call; "
    "see `tritongate status`, or compare with a gateway that has no --cutover",
}


class RemoteSide(Side):
    remote = True

    def __init__(self, name: str, caller: client.Client, other_protocol: str, token_advice: str) -> None:
        """`name` is "old" or "new". `other_protocol` is empty if the other side is an export."""
        self._name = name
        self._client = caller
        self.takes_positions = caller.target.by_position
        # If the other side answers with tensors, a servable's instances must be stacked into rows to match.
        self._as_tensors = caller.protocol == MINDSPORE and other_protocol != MINDSPORE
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
            if self._client.protocol == EAS:
                found = self._client.describe()
                return TensorOrder(list(found.inputs), list(found.outputs))
        return None

    def call(self, sample: Sample) -> Answer:
        started = time.perf_counter()
        sample = dataclasses.replace(sample, signature=self._client.target.method or sample.signature)
        try:
            call = self._client.prepare(sample)
            answer = self._client.send(call._replace(read=lambda reply: call.read(self._of_this_side(reply))))
        except ValueError as error:
            return Answer([CallFailure(FailureKind.UNSENT, str(error))])
        except client.ClientError as error:
            unreplied = FailureKind.NOT_FOUND if isinstance(error, client.NotFoundError) else FailureKind.NO_ANSWER
            text = "; ".join(filter(None, (str(error), self._advice.get(type(error)))))
            return Answer([CallFailure(error.failure.kind if error.failure else unreplied, text)])
        answer = dataclasses.replace(answer, seconds=time.perf_counter() - started)
        if not self._as_tensors:
            return answer
        answer = answer.map_outputs(with_bytes)
        return dataclasses.replace(answer, parts=[_stack_instances(answer.parts)]) if sample.rows else answer

    def _of_this_side(self, reply: RawReply) -> RawReply:
        """A gateway in a cut-over may answer for either side, and an answer shows nothing about the other one."""
        if answered := reply.headers.get(SIDE_HEADER):
            self.in_cutover = True
            if answered != self._name:
                raise UserError(f"{self._name.upper()} is a gateway in a cut-over, and {_WRONG_SIDE[self._name]}")
        return reply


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
