"""Sends a reply to its caller, whether it is ours or an old server's."""

import asyncio

from gateway.dispatch.context import LARGE_BYTES
from gateway.protocols import grpc_framing
from gateway.protocols.exchange import BodyStream, Exchange, Reply, Send
from tritongate_core.errors import AbandonedError, CallError

_SLOW_READER_SECONDS = 30
"""How long a client may take to read each piece of a large reply."""
_SHORT_BYTES = 16 << 10
"""The listener takes a reply of this size at once, so the request is about to release all that it holds."""


class CutShortError(Exception):
    """The caller has only a part of the reply. Nothing but an exception makes the listener break the reply off."""


def is_listener_gone(error: BaseException) -> bool:
    """A call whose caller has left may outlast the drain. pyvoy panics at a reply once it has shut down."""
    return type(error).__name__ == "PanicException" and "SendError" in str(error)


async def send_reply(exchange: Exchange, reply: Reply, send: Send) -> None:
    """The reply counts against the request's share of the budget until the caller has read it."""
    headers, body, rest = reply.headers, reply.body, reply.rest
    size, drains = len(body), False
    if reply.content_type == grpc_framing.CONTENT_TYPE:
        headers = [*headers, (b"content-type", reply.content_type)]
    elif reply.content_type:
        headers = [*headers, (b"content-type", reply.content_type), (b"content-length", b"%d" % size)]
        drains = not exchange.body_complete and exchange.is_still_uploading()
    if not rest and (size > _SHORT_BYTES or exchange.context.reserved > _SHORT_BYTES):
        exchange.context.resize(size + len(exchange.kept_body))
    has_trailers = reply.trailers is not None
    try:
        await send(
            {"type": "http.response.start", "status": reply.status, "headers": headers, "trailers": has_trailers}
        )
        exchange.bytes_sent = size
        if rest or size > LARGE_BYTES:
            await _send_in_pieces(body, send)
            body = b""
        if rest:
            await _send_rest(exchange, reply, rest, send)
        await send({"type": "http.response.body", "body": body, "more_body": drains})
        if reply.trailers is not None:
            await send({"type": "http.response.trailers", "headers": reply.trailers})
        elif drains:
            await exchange.discard_body()
            await send({"type": "http.response.body"})
    except (OSError, AbandonedError):
        pass  # The client disconnected, or stopped reading.
    finally:
        if rest:
            await rest.close()


async def _send_in_pieces(body: bytes, send: Send) -> None:
    for start in range(0, len(body), LARGE_BYTES):
        async with asyncio.timeout(_SLOW_READER_SECONDS):
            await send({"type": "http.response.body", "body": body[start : start + LARGE_BYTES], "more_body": True})


async def _send_rest(exchange: Exchange, reply: Reply, rest: BodyStream, send: Send) -> None:
    """The next piece is fetched only when the caller has taken the last, so an unread reply stays with its server."""
    try:
        while piece := await rest.read():
            exchange.bytes_sent += len(piece)
            await _send_in_pieces(piece, send)
        reply.trailers = None if reply.trailers is None else rest.trailers
    except AbandonedError:
        raise
    except CallError as error:
        reply.outcome, reply.error = error.status, str(error)
        if reply.trailers is None:
            raise CutShortError("the old server's reply was cut short") from None
        reply.trailers = grpc_framing.error_trailers(error)
