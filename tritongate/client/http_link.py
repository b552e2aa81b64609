"""Pooled, signed HTTP calls to one EAS endpoint."""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from typing import cast

import urllib3
from urllib3 import connection, exceptions

from tritongate.client import errors
from tritongate.client.link import CONNECT_SECONDS, Credentials
from tritongate.client.urls import Url

_CONNECTIONS = 100
_CONTENT_TYPE = "application/octet-stream"
_LONGEST_TEXT = 2000
_KINDS: dict[int, type[errors.ClientError]] = {
    401: errors.UnauthorizedError,
    403: errors.UnauthorizedError,
    404: errors.NotFoundError,
    408: errors.DeadlineError,
    429: errors.OverloadedError,
    450: errors.OverloadedError,
    502: errors.UnavailableError,
    503: errors.UnavailableError,
    504: errors.DeadlineError,
}
_NOT_RUN = (429, 450, 503)


class _Connection(connection.HTTPConnection):
    """urllib3 allows as long for sending the request as for connecting, so only this knows the shorter limit."""

    def connect(self) -> None:
        whole = cast(float, self.timeout)
        self.timeout = min(whole, CONNECT_SECONDS)
        try:
            super().connect()
        except TimeoutError:  # In the TLS handshake, which urllib3 would report as a late answer.
            raise exceptions.ConnectTimeoutError from None
        self.timeout = whole
        self.sock.settimeout(whole)


class _TlsConnection(_Connection, connection.HTTPSConnection):
    pass


class HttpLink:
    def __init__(self, url: Url, credentials: Credentials) -> None:
        self._url = url
        self._token = credentials.token.encode(errors="surrogateescape")
        self._context = credentials.tls_context() if url.tls else None
        # What is signed must be what is sent, so it is escaped here as urllib3 would.
        self._resource = urllib3.util.parse_url(f"http://host{url.resource}").request_uri
        self._open()

    def _open(self) -> None:
        host, port = self._url.host, self._url.port
        self._pool = (
            urllib3.HTTPSConnectionPool(host, port, maxsize=_CONNECTIONS, ssl_context=self._context)
            if self._context
            else urllib3.HTTPConnectionPool(host, port, maxsize=_CONNECTIONS)
        )
        self._pool.ConnectionCls = _TlsConnection if self._context else _Connection
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "tritongate-client")
        self._process = os.getpid()

    def _leave_parents_connections(self) -> None:
        """After a fork, two processes that share a socket would read each other's answers."""
        if self._process != os.getpid():
            self._open()

    def send(self, route: str, body: bytes | None, timeout: float) -> bytes:
        """`route` is added to the query."""
        self._leave_parents_connections()
        resource = f"{self._resource}{'&' if '?' in self._resource else '?'}{route}" if route else self._resource
        method, address = "GET" if body is None else "POST", self._url.address
        headers = self._headers(method, resource, body or b"")
        limit = urllib3.Timeout(total=timeout)
        try:
            reply = self._pool.urlopen(method, resource, body, headers, retries=False, redirect=False, timeout=limit)
        except exceptions.ConnectTimeoutError as error:  # Also what a refused connection raises.
            cause = getattr(error.__cause__, "strerror", None) or "timed out"
            raise errors.UnreachableError(f"cannot connect to {address} ({cause})", retryable=True) from None
        except exceptions.ReadTimeoutError:
            raise errors.DeadlineError(f"{address} did not answer within the timeout") from None
        except exceptions.SSLError as error:
            raise errors.UnreachableError(f"TLS with {address} failed ({error})") from None
        except exceptions.HTTPError as error:
            if isinstance(error.args[-1], TimeoutError):
                raise errors.DeadlineError(f"{address} did not take the request within the timeout") from None
            raise errors.UnreachableError(f"the connection to {address} broke ({error.args[-1]!r})") from None
        if reply.status != 200:
            kind = _KINDS.get(reply.status, errors.BadRequestError if 400 <= reply.status < 500 else errors.ServerError)
            text = reply.data[:_LONGEST_TEXT].decode(errors="replace").strip() or f"{address} gave no reason"
            raise kind(text, reply.status, retryable=reply.status in _NOT_RUN and not errors.proxy_lost_it(text))
        return reply.data

    async def send_async(self, route: str, body: bytes | None, timeout: float) -> bytes:
        import asyncio

        self._leave_parents_connections()
        deadline = time.monotonic() + timeout

        def send_in_time() -> bytes:
            if (left := deadline - time.monotonic()) <= 0:
                raise errors.DeadlineError(f"none of the {_CONNECTIONS} connections came free within the timeout")
            return self.send(route, body, left)

        return await asyncio.get_running_loop().run_in_executor(self._threads, send_in_time)

    def _headers(self, method: str, resource: str, body: bytes) -> dict[str, str]:
        if not self._token:
            return {"Content-Type": _CONTENT_TYPE}
        md5, date = hashlib.md5(body, usedforsecurity=False).hexdigest(), formatdate(usegmt=True)
        # Like the official SDKs, we do not sign a prefix that a proxy may strip.
        message = "\n".join((method, md5, _CONTENT_TYPE, date, resource[max(resource.find("/api/predict/"), 0) :]))
        signature = base64.b64encode(hmac.digest(self._token, message.encode(), "sha1")).decode()
        return {"Content-Type": _CONTENT_TYPE, "Content-MD5": md5, "Date": date, "Authorization": f"EAS {signature}"}

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._pool.close()
