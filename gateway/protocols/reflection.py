"""gRPC's server reflection, with which tools such as grpcurl learn the calls and their messages.

It tells nothing about the models, so it needs no token. It is our one streaming call: a client asks its next question
only after the last answer.
"""

import asyncio

from grpc import StatusCode

from gateway.dispatch.context import RequestContext
from gateway.protocols import grpc_framing
from gateway.protocols.call import Call, ProtocolHandler
from gateway.protocols.exchange import Exchange, Headers, Reply
from tritongate_core.errors import CallError, DeadlineExceededError, InvalidArgumentError
from tritongate_core.wire import descriptors
from tritongate_core.wire.generated.reflection_pb2 import ReflectionRequest, ReflectionResponse
from tritongate_core.wire.grpc_frames import PREFIX_BYTES, parse

PATHS = [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]


class ReflectionHandler(ProtocolHandler):
    name = "reflection"

    async def decode(self, call: Call, _context: RequestContext) -> Reply:
        return Reply(200, grpc_framing.CONTENT_TYPE, b"", trailers=(), rest=_Answers(call.exchange))

    def error_reply(self, _call: Call, error: CallError) -> Reply:
        return grpc_framing.error_reply(error)


class _Answers:
    """The reply's body, of which each piece answers the request's next message."""

    trailers: Headers = grpc_framing.OK

    def __init__(self, exchange: Exchange) -> None:
        self._chunks = exchange.chunks()
        self._deadline = exchange.context.deadline
        self._unread = b""

    async def read(self) -> bytes:
        while len(self._unread) < (end := PREFIX_BYTES + int.from_bytes(self._unread[1:PREFIX_BYTES])):
            if end > grpc_framing.MAX_QUERY_BYTES:
                raise InvalidArgumentError("the message is too long for a question about the server's calls")
            try:
                async with asyncio.timeout_at(self._deadline):
                    self._unread += await anext(self._chunks)
            except StopAsyncIteration:
                return b""
            except TimeoutError:
                raise DeadlineExceededError("the stream has been open for too long; open another") from None
        message, self._unread = self._unread[PREFIX_BYTES:end], self._unread[end:]
        return grpc_framing.reply(_answer(parse(ReflectionRequest, message)).SerializeToString()).body

    async def close(self) -> None:
        pass


def _answer(request: ReflectionRequest) -> ReflectionResponse:
    response, pool = ReflectionResponse(valid_host=request.host, original_request=request), descriptors.public_pool()
    try:
        match request.WhichOneof("asked"):
            case "list_services":
                for name in descriptors.SERVICES:
                    response.list_services_response.service.add(name=name)
                return response
            case "all_extension_numbers_of_type":
                found = pool.FindMessageTypeByName(request.all_extension_numbers_of_type)
                response.all_extension_numbers_response.base_type_name = found.full_name
                return response
            case "file_by_filename":
                file = pool.FindFileByName(request.file_by_filename)
            case _:  # A call is described by its service's file.
                service = request.file_containing_symbol.rpartition(".")[0]
                file = pool.FindFileContainingSymbol(
                    service if service in descriptors.SERVICES else request.file_containing_symbol
                )
        response.file_descriptor_response.file_descriptor_proto.extend(
            one.serialized_pb for one in (file, *file.dependencies)
        )
    except KeyError:
        response.error_response.error_code = StatusCode.NOT_FOUND.value[0]
        response.error_response.error_message = "there is no such file or symbol"
    return response
