"""`Client`. A protocol's modules are imported only by a client that speaks it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from tritongate.client import errors
from tritongate.client import inputs as given
from tritongate.client.description import Description
from tritongate.client.endpoints import Call, Endpoints
from tritongate.client.link import Credentials, File, Link
from tritongate.client.outputs import pick
from tritongate.client.steps import Steps, run, run_async
from tritongate.client.urls import EAS, MINDSPORE, Target, Url, parse_url
from tritongate_core.manifest import EAS_BODIES
from tritongate_core.tensor import Tensor
from tritongate_core.wire.values import to_own_array

if TYPE_CHECKING:
    from tritongate.client.eas import Eas
    from tritongate.client.tf_serving import TfServing

_Answers = list[dict[str, Any] | errors.ClientError]
_LONGEST_TIMEOUT = 1e7  # seconds; gRPC and sockets overflow some way above it


class Client:
    """Calls one service. Threads and event loops may share a client. docs/client.md is its manual.

    `url` says the protocol, and may be several replicas of the service:

        http[s]://HOST[:PORT]/api/predict/SERVICE                      EAS
        grpc[s]://HOST:PORT/MODEL[/versions/N|/labels/LABEL]           TensorFlow Serving
        mindspore[+tls]://HOST:PORT/SERVABLE[/versions/N][/METHOD]     MindSpore Serving
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        token: str | None = None,
        timeout: float = 60.0,
        retries: int = 2,
        idempotent: bool = False,
        convert: bool = True,
        eas_body: str = "tensorflow",
        ca: File | None = None,
        certificate: File | None = None,
        private_key: File | None = None,
    ) -> None:
        urls = [parse_url(text) for text in ([url] if isinstance(url, str) else url)]
        if len({one.target for one in urls}) != 1:
            raise ValueError("expected one or more URLs with the same protocol, service and version")
        if retries < 0:
            raise ValueError(f"expected 0 or more retries, got {retries}")
        if eas_body not in EAS_BODIES:
            raise ValueError(f"expected tensorflow or onnx as eas_body, got {eas_body!r}")
        if private_key and not certificate:
            raise ValueError("a private key needs its certificate")
        if (ca or certificate) and not all(one.tls for one in urls):
            raise ValueError("certificates need TLS; start the URL with https://, grpcs:// or mindspore+tls://")
        credentials = Credentials(token or "", ca, certificate, private_key)
        self._target = urls[0].target
        self._timeout = _checked(timeout)
        self._idempotent = idempotent
        self._convert = convert
        self._calls = _tensor_calls(self._target, eas_body)
        self._endpoints = Endpoints([_link(one, credentials) for one in urls], retries)
        self._descriptions: dict[str, Description | None] = {}

    @property
    def protocol(self) -> str:
        """One of "eas", "tf_serving" and "mindspore"."""
        return self._target.protocol

    @property
    def service(self) -> str:
        return self._target.service

    def predict(
        self, inputs: Any, *, signature: str = "", outputs: Sequence[str] = (), timeout: float | None = None
    ) -> dict[str, Any]:
        """Arrays by name, for values by name or for the only input's value.

        For MindSpore, `inputs` is one instance and `signature` is the method.
        """
        return run(self._predict(inputs, signature, outputs, self._deadline(timeout)))

    async def predict_async(
        self, inputs: Any, *, signature: str = "", outputs: Sequence[str] = (), timeout: float | None = None
    ) -> dict[str, Any]:
        return await run_async(self._predict(inputs, signature, outputs, self._deadline(timeout)))

    def predict_instances(
        self, instances: Iterable[Mapping[str, Any]], *, method: str = "", timeout: float | None = None
    ) -> _Answers:
        """For MindSpore: the outputs of each instance, or in their place the error that it failed with."""
        return run(self._predict_instances(instances, method, self._deadline(timeout)))

    async def predict_instances_async(
        self, instances: Iterable[Mapping[str, Any]], *, method: str = "", timeout: float | None = None
    ) -> _Answers:
        return await run_async(self._predict_instances(instances, method, self._deadline(timeout)))

    def describe(self, signature: str = "", *, timeout: float | None = None) -> Description:
        return run(self._describe(signature, self._deadline(timeout)))

    async def describe_async(self, signature: str = "", *, timeout: float | None = None) -> Description:
        return await run_async(self._describe(signature, self._deadline(timeout)))

    def encode(self, inputs: Any, *, signature: str = "", outputs: Sequence[str] = ()) -> bytes:
        """The body that `predict` would send, as for a load generator."""
        values = given.by_name(inputs)
        if self.protocol == MINDSPORE:
            return self._instances_call([values], signature).body or b""
        return run(self._tensors_call(values, signature, _names(outputs), self._deadline(None))).body or b""

    def close(self) -> None:
        self._endpoints.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self._timeout if timeout is None else _checked(timeout))

    def _predict(self, inputs: Any, signature: str, outputs: Sequence[str], deadline: float) -> Steps[dict[str, Any]]:
        values, outputs = given.by_name(inputs), _names(outputs)
        if self.protocol == MINDSPORE:
            (answer,) = yield from self._predict_instances([values], signature, deadline)
            if isinstance(answer, errors.ClientError):
                raise answer
            return pick(answer, outputs, "method")
        try:
            call = yield from self._tensors_call(values, signature, outputs, deadline)
            tensors = yield from self._endpoints.call(call, deadline, idempotent=self._idempotent)
        except (errors.BadRequestError, errors.NotFoundError, errors.UnauthorizedError):
            self._descriptions.pop(signature, None)  # A new version may take other types.
            raise
        return {name: to_own_array(tensor) for name, tensor in tensors.items()}

    def _tensors_call(
        self, values: Mapping[str, Any], signature: str, outputs: Sequence[str], deadline: float
    ) -> Steps[Call[dict[str, Tensor]]]:
        assert self._calls
        description = self._descriptions.get(signature)
        ask = given.UNNAMED in values or signature not in self._descriptions
        if not description and ask and given.needs_description(values, convert=self._convert):
            description = yield from self._describe_if_able(signature, deadline, given.UNNAMED in values)
        with errors.writing():
            return self._calls.predict(signature, given.to_tensors(values, description, convert=self._convert), outputs)

    def _describe_if_able(self, signature: str, deadline: float, needed: bool) -> Steps[Description | None]:
        """A service that gives no description may still predict. If it does not, that call says why."""
        try:
            return (yield from self._describe(signature, deadline))
        except (errors.BadRequestError, errors.NotFoundError, errors.UnauthorizedError, errors.ServerError) as error:
            if not needed:
                self._descriptions[signature] = None
            elif isinstance(error, errors.ServerError) or error.status == 405:
                raise errors.InputError(f"give each input its name: there is no description ({error})") from None
            else:
                raise
            return None

    def _describe(self, signature: str, deadline: float) -> Steps[Description]:
        if not self._calls:
            raise errors.InputError("MindSpore Serving does not describe its methods; see their servable_config.py")
        with errors.writing():
            call = self._calls.describe(signature)
        description = yield from self._endpoints.call(call, deadline, idempotent=True)
        self._descriptions[signature] = description
        return description

    def _predict_instances(
        self, instances: Iterable[Mapping[str, Any]], method: str, deadline: float
    ) -> Steps[_Answers]:
        if self.protocol != MINDSPORE:
            raise errors.InputError("only a mindspore:// service takes instances; call predict")
        listed = [instances] if isinstance(instances, Mapping) else list(instances)
        if not listed:  # MindSpore Serving would never answer.
            return []
        call = self._instances_call(listed, method)
        return (yield from self._endpoints.call(call, deadline, idempotent=self._idempotent))

    def _instances_call(self, instances: Sequence[Mapping[str, Any]], method: str) -> Call[_Answers]:
        from tritongate.client import mindspore

        with errors.writing():
            return mindspore.predict(self._target, method, instances)


def _checked(timeout: float) -> float:
    if math.isnan(timeout) or timeout <= 0:
        raise ValueError(f"expected a timeout above 0 seconds, got {timeout}")
    return min(timeout, _LONGEST_TIMEOUT)


def _names(outputs: Sequence[str]) -> list[str]:
    return [outputs] if isinstance(outputs, str) else list(dict.fromkeys(outputs))


def _tensor_calls(target: Target, eas_body: str) -> Eas | TfServing | None:
    if target.protocol == MINDSPORE:
        return None
    if target.protocol == EAS:
        from tritongate.client.eas import Eas

        return Eas(onnx=eas_body == "onnx")
    from tritongate.client.tf_serving import TfServing

    return TfServing(target)


def _link(url: Url, credentials: Credentials) -> Link:
    if url.target.protocol == EAS:
        from tritongate.client.http_link import HttpLink

        return HttpLink(url, credentials)
    from tritongate.client.grpc_link import GrpcLink

    return GrpcLink(url, credentials)
