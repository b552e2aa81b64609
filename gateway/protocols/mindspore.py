"""MindSpore Serving: `MSService.Predict` over gRPC, and `POST /model/NAME[/version/N]:METHOD`."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from gateway.dispatch.services import ServiceRef
from gateway.protocols import grpc_framing
from gateway.protocols.exchange import JSON, Exchange, ProtocolHandler, Reply, offload_if_large
from tritongate_core import errors
from tritongate_core.contract import rows
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import CallError, InvalidArgumentError, NotServedError, quote, quote_all
from tritongate_core.manifest import own_methods
from tritongate_core.wire.mindspore import grpc_codec, rest_codec
from tritongate_core.wire.mindspore.grpc_codec import ServableSpec
from tritongate_core.wire.mindspore.instances import Instance

ROUTE = "/model/"

# MindSpore Serving's code for each of our statuses. Any other is a general failure.
_CODES = {**dict.fromkeys((400, 404, 405, 413), rows.INVALID_INPUT), 503: rows.NO_WORKER}
INSTANCE_FAILED = 422  # The status in metrics and logs of a request in which some instances failed.
_VERSION = re.compile(r"version.([^/]*)|version$")
_NUMBER = re.compile(r"\+?([0-9]{1,20})")
_VALUE_OVERHEAD_BYTES = 256  # Encoding a value has a fixed cost, about that of this many more bytes.

Answers = Sequence[Instance | Failure]


class _MindSporeBase(ProtocolHandler):
    def _admit(self, exchange: Exchange, spec: ServableSpec) -> Sequence[str]:
        """Returns the names of the method's inputs."""
        try:
            service = self._dispatcher.admit(
                exchange.context, ServiceRef(spec.name, spec.version or None), exchange.has_token
            )
        except NotServedError:
            raise NotServedError(f"{_describe(spec)}, servable is not available") from None
        signature = service.methods.get(spec.method)
        if signature is None:
            methods = own_methods(service.methods)
            hint = f"use one of {quote_all(methods)}" if methods else "it takes EAS and TensorFlow Serving calls"
            raise NotServedError(f"{_describe(spec)}, method is not available; {hint}")
        return signature.model.manifest.methods[spec.method].inputs

    async def _run(
        self, exchange: Exchange, spec: ServableSpec, instances: Sequence[Instance], encode: Callable[[Answers], bytes]
    ) -> bytes:
        answers = await self._dispatcher.run_method(exchange.context, spec.method, instances)
        size = 0
        for answer in answers:
            if isinstance(answer, Failure):
                exchange.outcome, exchange.error = INSTANCE_FAILED, answer.text
            else:
                size += sum([len(value.data) + _VALUE_OVERHEAD_BYTES for value in answer.values()])
        return await offload_if_large(size, encode, answers)


class MindSporeGrpcHandler(_MindSporeBase):
    name = "mindspore_grpc"

    async def handle(self, exchange: Exchange) -> Reply:
        self._dispatcher.precheck_token(exchange.headers.get(b"authorization", b""))
        message = await grpc_framing.receive(exchange)
        request = await offload_if_large(len(message), grpc_codec.MindSporeRequest, message)
        exchange.echoed = spec = request.spec
        instances = await offload_if_large(len(message) * 16, request.instances, self._admit(exchange, spec))
        del message, request
        return grpc_framing.reply(await self._run(exchange, spec, instances, partial(grpc_codec.encode_reply, spec)))

    def error_reply(self, exchange: Exchange, error: CallError) -> Reply:
        """MindSpore Serving reports errors in the message, under the status OK, once it has parsed the request."""
        if exchange.echoed is None or error.status == 401:
            return grpc_framing.error_reply(error)
        return grpc_framing.reply(grpc_codec.encode_reply(exchange.echoed, [_failure(error)]), error)


class MindSporeRestHandler(_MindSporeBase):
    name = "mindspore_rest"

    async def handle(self, exchange: Exchange) -> Reply:
        scope = exchange.scope
        if scope["method"] != "POST":
            raise errors.MethodNotAllowedError("http message only support POST")
        spec = parse_path(exchange.target)
        names = self._admit(exchange, spec)
        body = await exchange.body()
        instances = await exchange.read_json(rest_codec.decode_request, body, spec, names)
        del body
        return Reply(200, JSON, await self._run(exchange, spec, instances, rest_codec.encode_reply))

    def error_reply(self, _exchange: Exchange, error: CallError) -> Reply:
        """MindSpore Serving answers 200 to everything. It has no tokens, so the 401 is our addition."""
        return Reply(401 if error.status == 401 else 200, JSON, rest_codec.encode_reply([_failure(error)]))


def _failure(error: CallError) -> Failure:
    return Failure(_CODES.get(error.status, rows.FAILED), str(error))


def _describe(spec: ServableSpec) -> str:
    """MindSpore Serving's own wording, including its odd spacing."""
    version = f" version({spec.version}) " if spec.version else ""
    return f"Request servable({spec.name[:200]}) method({spec.method[:200]}) {version}"


def parse_path(path: str) -> ServableSpec:
    """Like MindSpore Serving, search the path without decoding it, and treat a query as part of the method."""
    target, _, method = path.partition(":")
    before, _, rest = target.partition(ROUTE)
    name, _, after = rest.partition("/")
    if not name or not method:
        raise InvalidArgumentError(f"expected the path /model/NAME[/version/N]:METHOD, got {quote(path)}")
    version = 0
    if given := _VERSION.search(f"{before}/{after}") if before or after else None:
        if not (number := _NUMBER.match(given[1] or "")):
            raise InvalidArgumentError(
                f"expected the path's version to be a number from 0 up, got {quote(given[1] or '')}"
            )
        version = int(number[1])
    return ServableSpec(name, method, version)
