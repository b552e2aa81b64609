"""The logic that TensorFlow Serving's gRPC and REST APIs share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gateway.dispatch.checks import InputTolerance
from gateway.dispatch.inference import Tensors
from gateway.dispatch.services import Service, ServiceRef
from gateway.protocols.exchange import Exchange, ProtocolHandler, offload_if_large
from tritongate_core.errors import InvalidArgumentError, TooLargeError, UnknownSignatureError, quote, quote_all
from tritongate_core.manifest import DEFAULT_SIGNATURE
from tritongate_core.strings import pack_strings
from tritongate_core.tensor import DTYPES, STRING, DType, Tensor, element_count, to_array
from tritongate_core.wire.tf_serving.grpc_codec import ModelSpec

Examples = tuple[bytes, Sequence[bytes]]
"""A context, and serialized tf.Examples."""

_TOLERANCE = InputTolerance(any_shape=True)
_FLOAT32 = DTYPES["float32"]
_CLASSIFY_OUTPUTS = {"classes": STRING, "scores": _FLOAT32}


class TfServingBase(ProtocolHandler):
    def _admit(self, exchange: Exchange, spec: ModelSpec) -> Service:
        if not spec.name:
            raise InvalidArgumentError("the request names no model; set model_spec.name")
        return self._dispatcher.admit(
            exchange.context, ServiceRef(spec.name, spec.version, spec.label), exchange.has_token
        )

    def _versions(self, exchange: Exchange, spec: ModelSpec) -> list[int]:
        """The versions that a status call reports. TensorFlow Serving ignores a label here."""
        service = self._admit(exchange, spec._replace(label=None))
        served = self._dispatcher.catalog.services[service.name] if spec.version is None else [service]
        return [one.version for one in served]

    async def _predict(
        self, exchange: Exchange, signature: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] = ()
    ) -> Tensors:
        if len(outputs) > 1 and len(set(outputs)) < len(outputs):
            raise InvalidArgumentError("output_filter names an output twice; name each once")
        signature = signature or DEFAULT_SIGNATURE
        return await self._dispatcher.predict(exchange.context, signature, inputs, outputs, _TOLERANCE)

    async def _classify(
        self, exchange: Exchange, signature: str, examples: Examples
    ) -> tuple[NDArray[Any], NDArray[np.float32]]:
        """Labels and scores, each [examples, classes]."""
        outputs = await self._run_examples(exchange, signature, examples, "Classify", _CLASSIFY_OUTPUTS)
        shape, *others = {array.shape for array in outputs.values()}
        if others or len(shape) != 2 or shape[0] != len(examples[1]):
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
            raise InvalidArgumentError(
                f"Classify needs outputs of shape [examples, classes], got {shapes}; use Predict"
            )
        return outputs.get("classes", np.full(shape, b"", object)), outputs.get("scores", np.zeros(shape, np.float32))

    async def _regress(self, exchange: Exchange, signature: str, examples: Examples) -> NDArray[np.float32]:
        (values,) = (await self._run_examples(exchange, signature, examples, "Regress", {"outputs": _FLOAT32})).values()
        if values.shape not in ((len(examples[1]),), (len(examples[1]), 1)):
            raise InvalidArgumentError(
                f"Regress needs one value for each example, got {list(values.shape)}; use Predict"
            )
        return values.reshape(-1)

    async def _run_examples(
        self, exchange: Exchange, signature: str, examples: Examples, call: str, known: Mapping[str, DType]
    ) -> dict[str, NDArray[Any]]:
        signature = signature or DEFAULT_SIGNATURE
        try:
            served = exchange.context.service.signature(signature)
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
        if (repeated := len(context) * len(items)) > exchange.body_limit:
            raise TooLargeError("with its context in every example, the request is past the size limit; send fewer")
        # Concatenating two serialized protobuf messages merges them.
        data = await offload_if_large(repeated + 64 * len(items), pack_strings, (context + item for item in items))
        outputs = await self._predict(exchange, signature, {"inputs": Tensor(STRING, (len(items),), data)}, names)
        return {name: to_array(tensor) for name, tensor in outputs.items()}
