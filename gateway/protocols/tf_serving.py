"""The logic that TensorFlow Serving's gRPC and REST APIs share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.dispatch.checks import InputTolerance
from gateway.dispatch.context import RequestContext
from gateway.dispatch.inference import Tensors
from gateway.dispatch.offload import offload
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols.call import Call, Inference, ProtocolHandler
from tritongate_core.errors import InvalidArgumentError, TooLargeError, UnknownSignatureError, quote, quote_all
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.strings import pack_strings
from tritongate_core.tensor import DTYPES, STRING, DType, Tensor, element_count, to_array

Examples = tuple[bytes, Sequence[bytes]]
"""A context, and serialized tf.Examples."""

_FLOAT32 = DTYPES["float32"]
_OUTPUTS: Mapping[str, Mapping[str, DType]] = {
    "Classify": {"classes": STRING, "scores": _FLOAT32},
    "Regress": {"outputs": _FLOAT32},
}


class TfServingBase(ProtocolHandler):
    tolerance = InputTolerance(any_shape=True)

    def _set_target(self, call: Call, ref: ServiceRef, action: str, *, runs_model: bool) -> None:
        """A name that is no service's may be the `model_name` of one, and of only one."""
        call.set_target(ref, action, runs_model=runs_model)
        catalog, called = self._catalog, ref.name
        if called in catalog.services or called.casefold() in catalog.known_names or catalog.starting:
            return
        owners = [name for name, (newest, *_) in catalog.services.items() if newest.policy.model_name == called]
        if len(owners) == 1:
            call.ref = ref._replace(name=owners[0])
            call.names = (owners[0], owners[0].removesuffix(f"/{called}"), called)

    def _versions(self, call: Call, context: RequestContext) -> list[int]:
        """The versions that a status call reports."""
        served = self._catalog.services.get(context.service.name, ()) if call.ref and call.ref.version is None else ()
        return [one.version for one in served or [context.service]]


def model_name(service: Service) -> str:
    """The name that a reply gives."""
    return service.policy.model_name or service.name


async def examples_inference(
    request: RequestContext, call: str, signature: str, examples: Examples, limit: int
) -> Inference:
    """`call` is "Classify" or "Regress"."""
    signature, known = signature or DEFAULT_SIGNATURE, _OUTPUTS[call]
    try:
        served = request.service.signature(signature)
    except UnknownSignatureError as error:  # Only Predict has a code of its own for this.
        raise InvalidArgumentError(str(error)) from None
    names = [name for name in known if name in served.outputs]
    typed = all(served.outputs[name].dtype is known[name] for name in names)
    if list(served.inputs) != ["inputs"] or not names or not typed or len(served.outputs) > len(known):
        wanted = " or ".join(f"{dtype.name} {name!r}" for name, dtype in known.items())
        raise InvalidArgumentError(
            f"{call} needs a signature from 'inputs' to {wanted}, and {quote(signature)} goes from "
            f"{quote_all(served.inputs)} to {quote_all(served.outputs)}; use Predict, or another signature"
        )
    context, items = examples
    if not element_count("examples", (len(items),), STRING):
        raise InvalidArgumentError("the input is empty; send at least one example")
    if (repeated := len(context) * len(items)) > limit:
        raise TooLargeError("with its context in every example, the request is past the size limit; send fewer")
    request.reserve(request.reserved + repeated)
    data = await offload(repeated, len(items), _with_context, context, items)
    return Inference(signature, {"inputs": Tensor(STRING, (len(items),), data)}, names)


def _with_context(context: bytes, examples: Sequence[bytes]) -> bytes:
    """Concatenating two serialized protobuf messages merges them."""
    return pack_strings([context + example for example in examples])


def classes_of(tensors: Tensors, examples: int) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """Labels and scores, each [examples, classes]."""
    outputs = {name: to_array(tensor) for name, tensor in tensors.items()}
    shape, *others = {array.shape for array in outputs.values()}
    if others or len(shape) != 2 or shape[0] != examples:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
        raise InvalidArgumentError(f"Classify needs outputs of shape [examples, classes], got {shapes}; use Predict")
    return outputs.get("classes", np.full(shape, b"", object)), outputs.get("scores", np.zeros(shape, np.float32))


def regressions_of(tensors: Tensors, examples: int) -> NDArray[np.float32]:
    (values,) = map(to_array, tensors.values())
    if values.shape not in ((examples,), (examples, 1)):
        raise InvalidArgumentError(f"Regress needs one value for each example, got {list(values.shape)}; use Predict")
    return values.reshape(-1)
