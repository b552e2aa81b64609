"""MindSpore Serving: `MSService.Predict` over gRPC, and `POST /model/NAME[/version/N]:METHOD`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from gateway.dispatch.catalog import ServiceRef
from gateway.dispatch.dispatcher import Dispatcher
from gateway.protocols import unary
from gateway.protocols.exchange import JSON, Exchange, Reply, work
from tritongate_core.contract.rows import Failure
from tritongate_core.errors import (
    CallError,
    InvalidArgumentError,
    MethodNotAllowedError,
    NotServedError,
    quote,
    quote_all,
)
from tritongate_core.wire.mindspore import grpc_codec, rest_codec
from tritongate_core.wire.mindspore.grpc_codec import ServableSpec
from tritongate_core.wire.mindspore.instances import Instance

ROUTE = "/model/"

# The original's codes: 1 is a general failure, 2 an invalid input or an unknown target, 5 no live worker.
_CODES = {400: 2, 404: 2, 405: 2, 413: 2, 503: 5}
_INSTANCE_FAILED = 422
_VERSION = re.compile(r"version.([^/]*)|version$")
_NUMBER = re.compile(r"\+?([0-9]{1,20})")
_ITEM_WEIGHT = 256  # What one value costs beside its bytes, in bytes' worth of time.

Answers = Sequence[Instance | Failure]


class _MindSpore:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def _admit(self, exchange: Exchange, spec: ServableSpec) -> Sequence[str]:
        """Returns the names of the method's inputs."""
        try:
            service = self._dispatcher.admit(exchange, ServiceRef(spec.name, spec.version or None), exchange.shows)
        except NotServedError:
            raise NotServedError(f"{_named(spec)}, servable is not available") from None
        model = service.methods.get(spec.method)
        if model is None:
            methods = [name for name in service.methods if not name.startswith("@")]
            hint = f"use one of {quote_all(methods)}" if methods else "it takes EAS and TensorFlow Serving calls"
            raise NotServedError(f"{_named(spec)}, method is not available; {hint}")
        return model.manifest.methods[spec.method].inputs

    async def _run(
        self, exchange: Exchange, spec: ServableSpec, instances: Sequence[Instance], encode: Callable[[Answers], bytes]
    ) -> bytes:
        answers = await self._dispatcher.run_method(exchange, spec.method, instances)
        size = 0
        for answer in answers:
            if isinstance(answer, Failure):
                exchange.outcome = _INSTANCE_FAILED
            else:
                size += sum([len(value.data) + _ITEM_WEIGHT for value in answer.values()])
        return await work(size, encode, answers)


class MindSporeGrpc(_MindSpore):
    name = "mindspore_grpc"

    async def handle(self, exchange: Exchange) -> Reply:
        self._dispatcher.screen(exchange.headers.get(b"authorization", b""))
        message = await unary.receive(exchange)
        request = await work(len(message), grpc_codec.MindSporeRequest, message)
        exchange.echo = spec = request.spec
        instances = await work(len(message) * 16, request.instances, self._admit(exchange, spec))
        del message, request
        return unary.reply(await self._run(exchange, spec, instances, lambda a: grpc_codec.encode_reply(spec, a)))

    def refusal(self, exchange: Exchange, error: CallError) -> Reply:
        """The gRPC status is OK whatever the application makes of a request, once that has been let in."""
        if exchange.echo is None or error.status == 401:
            return unary.refusal(error)
        return unary.reply(grpc_codec.encode_reply(exchange.echo, [_failure(error)]))


class MindSporeRest(_MindSpore):
    name = "mindspore_rest"

    async def handle(self, exchange: Exchange) -> Reply:
        scope = exchange.scope
        if scope["method"] != "POST":
            raise MethodNotAllowedError("http message only support POST")
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        spec = _read_path((scope["raw_path"] + query).decode(errors="replace"))
        names = self._admit(exchange, spec)
        body = await exchange.body()
        instances = await exchange.read_json(rest_codec.decode_request, body, spec, names)
        del body
        return Reply(200, JSON, await self._run(exchange, spec, instances, rest_codec.encode_reply))

    def refusal(self, _exchange: Exchange, error: CallError) -> Reply:
        """The original answers 200 to everything. It has no tokens."""
        return Reply(401 if error.status == 401 else 200, JSON, rest_codec.encode_reply([_failure(error)]))


def _failure(error: CallError) -> Failure:
    return Failure(_CODES.get(error.status, 1), str(error))


def _named(spec: ServableSpec) -> str:
    """As the original words it, odd spacing included."""
    version = f" version({spec.version}) " if spec.version else ""
    return f"Request servable({spec.name[:200]}) method({spec.method[:200]}) {version}"


def _read_path(path: str) -> ServableSpec:
    """The original searches the path instead of routing it, and decodes nothing. A query is part of the method."""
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
