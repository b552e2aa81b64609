"""`Client`: one API, blocking and asyncio, for all three protocols."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from tritongate.client import calls, errors
from tritongate.client.calls import PreparedCall
from tritongate.client.endpoints import Endpoints, run_blocking
from tritongate.client.inputs import UNNAMED, Description, by_name, to_tensors
from tritongate.client.transport import Credentials, File, Transport
from tritongate.client.urls import EAS, MINDSPORE, PREDICT, Url, parse_url
from tritongate_core.compare.answers import Answer, CallFailure, Outputs
from tritongate_core.request_files import Sample
from tritongate_core.wire.eas import name_at
from tritongate_core.wire.eas.bodies import BODIES
from tritongate_core.wire.values import is_typed

InstanceResults = list[dict[str, Any] | errors.ClientError]
_Instances = Sequence[Mapping[str, Any]]
"""The inputs of each of a servable's instances. A call with tensors has just one."""

DEFAULT_TIMEOUT = 60.0  # seconds
_MAX_TIMEOUT = 1e7  # seconds; gRPC and sockets overflow on much larger values
_REJECTIONS = (errors.BadRequestError, errors.NotFoundError, errors.UnauthorizedError)


class Client:
    """Calls one service. Threads and event loops may share a client. docs/reference/client.md is its manual.

    `url` selects the protocol. Give a list of URLs to spread calls over several replicas of the service.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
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
        if eas_body not in BODIES:
            raise ValueError(f"expected one of {', '.join(BODIES)} as eas_body, got {eas_body!r}")
        if private_key and not certificate:
            raise ValueError("a private key needs its certificate")
        if (ca or certificate) and not all(one.tls for one in urls):
            raise ValueError("certificates need TLS; start the URL with https://, grpcs:// or mindspore+tls://")
        credentials = Credentials(token or "", ca, certificate, private_key)
        self.target = urls[0].target._replace(eas_body=eas_body)
        self._timeout = _checked_timeout(timeout)
        self._idempotent = idempotent
        self._convert = convert
        self._endpoints = Endpoints([_open_transport(one, credentials) for one in urls], retries)
        self._descriptions: dict[str, Description | None] = {}
        """Cached by signature. None means that the service was asked, and gave no description."""

    @property
    def protocol(self) -> str:
        """One of "eas", "tf_serving" and "mindspore"."""
        return self.target.protocol

    @property
    def service(self) -> str:
        return self.target.service

    def predict(
        self, inputs: Any, *, signature: str = "", outputs: Sequence[str] = (), timeout: float | None = None
    ) -> dict[str, Any]:
        """Returns the output arrays by name. `inputs` is the values by name, or just the value of the only input.

        For MindSpore, `inputs` is one instance and `signature` is the method.
        """
        return run_blocking(self.predict_async(inputs, signature=signature, outputs=outputs, timeout=timeout))

    async def predict_async(
        self, inputs: Any, *, signature: str = "", outputs: Sequence[str] = (), timeout: float | None = None
    ) -> dict[str, Any]:
        (result,) = await self._results([by_name(inputs)], signature, outputs, self._deadline(timeout))
        if isinstance(result, errors.ClientError):
            raise result
        return result

    def predict_instances(
        self, instances: Iterable[Mapping[str, Any]], *, method: str = "", timeout: float | None = None
    ) -> InstanceResults:
        """For MindSpore: the outputs of each instance, or the error that the instance failed with."""
        return run_blocking(self.predict_instances_async(instances, method=method, timeout=timeout))

    async def predict_instances_async(
        self, instances: Iterable[Mapping[str, Any]], *, method: str = "", timeout: float | None = None
    ) -> InstanceResults:
        if self.protocol != MINDSPORE:
            raise errors.InputError("only MindSpore Serving takes instances; call predict")
        listed = [instances] if isinstance(instances, Mapping) else list(instances)
        # MindSpore Serving never answers a request that has no instance.
        return await self._results(listed, method, (), self._deadline(timeout)) if listed else []

    def describe(self, signature: str = "", *, timeout: float | None = None) -> Description:
        return run_blocking(self.describe_async(signature, timeout=timeout))

    async def describe_async(self, signature: str = "", *, timeout: float | None = None) -> Description:
        return await self._describe(signature, self._deadline(timeout))

    def encode(self, inputs: Any, *, signature: str = "", outputs: Sequence[str] = ()) -> bytes:
        """The body that `predict` would send, for example to feed a load generator."""
        return run_blocking(self._prepare([by_name(inputs)], signature, outputs, self._deadline())).body or b""

    def prepare(self, sample: Sample) -> PreparedCall[Answer]:
        """The call for a request from a file. This, `send` and `target` are for our own commands, and not public."""
        instances = sample.instances() if self.protocol == MINDSPORE else [sample.values]
        signature = "" if self.target.by_position else sample.signature  # A recording names one all the same.
        return run_blocking(self._prepare(instances, signature, sample.outputs, self._deadline()))

    def send(self, call: PreparedCall[Answer]) -> Answer:
        return run_blocking(self._endpoints.call(call, self._deadline(), idempotent=self._idempotent))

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

    def _deadline(self, timeout: float | None = None) -> float:
        """On the clock of time.monotonic()."""
        return time.monotonic() + (self._timeout if timeout is None else _checked_timeout(timeout))

    async def _results(
        self, instances: _Instances, signature: str, outputs: Sequence[str], deadline: float
    ) -> InstanceResults:
        try:
            call = await self._prepare(instances, signature, outputs, deadline)
            answer = await self._endpoints.call(call, deadline, idempotent=self._idempotent)
        except _REJECTIONS:
            self._descriptions.pop(signature, None)  # It may be stale: a new version can take other types.
            raise
        return [
            errors.error_for(part, of_instance=True) if isinstance(part, CallFailure) else self._own_values(part)
            for part in answer.parts
        ]

    def _own_values(self, outputs: Outputs) -> dict[str, Any]:
        """Writable arrays, and a servable's strings as they are. Only EAS gives its outputs in an order."""
        values: dict[str, Any] = {}
        for name in outputs if self.protocol == EAS else sorted(outputs):
            is_string = self.protocol == MINDSPORE and outputs[name].dtype == object and not outputs[name].shape
            values[name] = outputs[name].item() if is_string else outputs[name].copy()
        return values

    async def _prepare(
        self, instances: _Instances, signature: str, outputs: Sequence[str], deadline: float
    ) -> PreparedCall[Answer]:
        outputs = [outputs] if isinstance(outputs, str) else list(dict.fromkeys(outputs))
        if self.protocol == MINDSPORE:
            return calls.predict_instances(self.target, signature, instances, outputs)
        (values,) = instances
        description = self._descriptions.get(signature)
        if self.target.call != PREDICT and list(values) == [UNNAMED]:
            values = {"inputs": values[UNNAMED]}  # Every classify and regress signature calls its input this.
        unnamed = UNNAMED in values
        required = unnamed and not (self.target.by_position and len(values) == 1)
        # A REST reply needs the description too, for the name of its only output.
        needs_types = unnamed or self._convert or self.target.rest or not all(map(is_typed, values.values()))
        if not description and (required or (needs_types and signature not in self._descriptions)):
            description = await self._try_describe(signature, deadline, required=required)
        if unnamed and not description:
            values = {name_at(0): values[UNNAMED]}
        tensors = to_tensors(values, description, convert=self._convert)
        return calls.predict(self.target, signature, tensors, outputs, description)

    async def _try_describe(self, signature: str, deadline: float, *, required: bool) -> Description | None:
        """A service that cannot be described may still predict. If it cannot, the prediction reports the error."""
        try:
            return await self._describe(signature, deadline)
        except (*_REJECTIONS, errors.ServerError) as error:
            if not required:
                self._descriptions[signature] = None
                return None
            if isinstance(error, errors.ServerError) or error.status == 405:
                raise errors.InputError(f"give each input its name: there is no description ({error})") from None
            raise

    async def _describe(self, signature: str, deadline: float) -> Description:
        if self.protocol == MINDSPORE:
            raise errors.InputError("MindSpore Serving does not describe its methods; see their servable_config.py")
        call = calls.describe(self.target, signature)
        description = self._descriptions[signature] = await self._endpoints.call(call, deadline, idempotent=True)
        return description


def _checked_timeout(timeout: float) -> float:
    if math.isnan(timeout) or timeout <= 0:
        raise ValueError(f"expected a timeout above 0 seconds, got {timeout}")
    return min(timeout, _MAX_TIMEOUT)


def _open_transport(url: Url, credentials: Credentials) -> Transport:
    """urllib3 and gRPC are slow to import, so a client imports only the one that it uses."""
    if url.target.protocol == EAS or url.target.rest:
        from tritongate.client.http_transport import HttpTransport

        return HttpTransport(url, credentials)
    from tritongate.client.grpc_transport import GrpcTransport

    return GrpcTransport(url, credentials)
