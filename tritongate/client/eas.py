"""The calls to EAS."""

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from tritongate.client.calls import Description, PreparedCall, TensorInfo, Tensors, accepted
from tritongate.client.errors import InputError, NotFoundError
from tritongate_core.compare.answers import Answer
from tritongate_core.compare.replies import RawReply, http_body, read_eas
from tritongate_core.manifest import Policy
from tritongate_core.wire.eas import EasRequest, tf_body
from tritongate_core.wire.eas.bodies import BODIES


class EasCalls:
    def __init__(self, eas_body: str) -> None:
        self._policy, self._format = Policy(eas_body=eas_body), BODIES[eas_body]

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Answer]:
        if self._format.by_position and signature:
            raise InputError(f"{self._format.title} cannot name a signature; leave it out")
        body = self._format.encode_request(EasRequest(signature, inputs, tuple(outputs)))
        if not body:
            raise InputError("the request is empty, which asks EAS for a description; give inputs, or a signature")
        selected = outputs if self._format.by_position else ()
        return PreparedCall("", body, lambda reply: accepted(read_eas(reply, self._policy, None, outputs), selected))

    def describe(self, signature: str) -> PreparedCall[Description]:
        def read(reply: RawReply) -> Description:
            try:
                value = json.loads(http_body(reply))
                found = Description(value["signature_name"], _infos(value["inputs"]), _infos(value["outputs"]))
            except (ValueError, KeyError, TypeError):
                raise ValueError("it is not an EAS service's description") from None
            if signature not in ("", found.signature):  # The real EAS ignores which signature is asked for.
                raise NotFoundError(f"the service describes only its signature {found.signature!r}")
            return found

        return PreparedCall("?" + urlencode({"signature_name": signature}) if signature else "", None, read)


def _infos(tensors: Sequence[Mapping[str, Any]]) -> dict[str, TensorInfo]:
    def info(label: str, shape: Sequence[int] | None) -> TensorInfo:
        dtype = tf_body.labelled_type(label)
        return TensorInfo(dtype.name if dtype else str(label), None if shape is None else tuple(map(int, shape)))

    return {tensor["name"]: info(tensor["type"], tensor.get("shape")) for tensor in tensors}
