"""The table of EAS's body formats. Nothing in a request marks its format, so a service is set to take one of them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.message import Message

from tritongate_core.errors import UserError
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import DTYPES, DType, Tensor
from tritongate_core.wire.eas import EasRequest, onnx_body, tf_body, torch_body
from tritongate_core.wire.generated import eas_pb2


@dataclass(frozen=True, kw_only=True)
class EasBody:
    name: str
    """Its value of `eas_body`."""
    title: str
    schema: type[Message]
    """Of a request."""
    dtypes: Collection[DType]
    """The types that it can carry."""
    by_position: bool
    """Whether tensors may go by position. Such a body names no signature, and always calls the default one."""
    own_codec: str | None = None
    """A compression that the SDK's request class applies itself, and that is therefore accepted with no setting."""
    decode_request: Callable[[bytes, Sequence[str], Sequence[str]], EasRequest]
    """Also takes the names of the signature's inputs and outputs, in order, if they are known."""
    encode_response: Callable[[Mapping[str, Tensor], EasRequest], bytes]
    """It must be picklable."""
    encode_request: Callable[[EasRequest], bytes]
    """Leaves out a signature, and an output filter, that the format cannot hold."""
    decode_response: Callable[[bytes, Sequence[str]], dict[str, Tensor]]
    """Also takes the request's output filter."""

    def check_carries(self, specs: Iterable[TensorSpec]) -> None:
        """Raises UserError unless clients can send and receive these tensors."""
        for spec in specs:
            if spec.dtype not in self.dtypes:
                raise UserError(
                    f"{spec.name!r} is {spec.dtype.name}, which {self.title} cannot carry; export the model with "
                    "another type there, or set eas_body: tensorflow, and call it with TFRequest"
                )


_ROWS = (
    EasBody(
        name="tensorflow",
        title="a TensorFlow PredictRequest (the SDKs' TFRequest)",
        schema=eas_pb2.PredictRequest,
        dtypes=frozenset(DTYPES.values()),
        by_position=False,
        decode_request=lambda body, _inputs, _outputs: tf_body.decode_request(body),
        encode_response=tf_body.encode_response,
        encode_request=tf_body.encode_request,
        decode_response=lambda body, _filter: tf_body.decode_response(body),
    ),
    EasBody(
        name="onnx",
        title="the SDK's OnnxRequest",
        schema=eas_pb2.OnnxData,
        dtypes=onnx_body.NUMBERS,
        by_position=True,
        decode_request=lambda body, inputs, _outputs: onnx_body.decode_request(body, inputs),
        encode_response=onnx_body.encode_response,
        encode_request=lambda request: onnx_body.encode_request(request.inputs),
        decode_response=lambda body, _filter: onnx_body.decode_response(body),
    ),
    EasBody(
        name="torch",
        title="the SDKs' TorchRequest",
        schema=eas_pb2.TorchRequest,
        dtypes=torch_body.DTYPES_CARRIED,
        by_position=True,
        own_codec="snappy",
        decode_request=torch_body.decode_request,
        encode_response=torch_body.encode_response,
        encode_request=torch_body.encode_request,
        decode_response=torch_body.decode_response,
    ),
)
BODIES = {body.name: body for body in _ROWS}
