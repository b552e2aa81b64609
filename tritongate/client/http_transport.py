"""Pooled HTTP calls to one endpoint. Those to EAS are signed."""

import base64
import hashlib
import hmac
import os
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from typing import Any, cast

import urllib3
from urllib3 import connection, exceptions

from tritongate.client import errors
from tritongate.client.transport import CONNECT_SECONDS, Credentials
from tritongate.client.urls import Url
from tritongate_core.compare.replies import RawReply

_MAX_CONNECTIONS = 100
_AS_IT_COMES: dict[str, Any] = {"retries": False, "redirect": False, "decode_content": False}
_EAS_ROUTE = "/api/predict/"


class _Connection(connection.HTTPConnection):
    """Limits connecting to CONNECT_SECONDS. urllib3's own connect timeout would also limit the request's upload."""

    def connect(self) -> None:
        request_timeout = cast(float, self.timeout)
        self.timeout = min(request_timeout, CONNECT_SECONDS)
        try:
            super().connect()
        except TimeoutError:  # In the TLS handshake. urllib3 would report it as a read timeout.
            raise exceptions.ConnectTimeoutError from None
        self.timeout = request_timeout
        self.sock.settimeout(request_timeout)


class _TlsConnection(_Connection, connection.HTTPSConnection):
    pass


class HttpTransport:
    def __init__(self, url: Url, credentials: Credentials) -> None:
        self._url = url
        self._token = credentials.token.encode(errors="surrogateescape")
        self._headers = {"Content-Type": "application/json" if url.target.rest else "application/octet-stream"}
        self._signs = bool(self._token) and _EAS_ROUTE in url.resource
        if self._token and not self._signs:
            self._headers["Authorization"] = credentials.bearer()
        self._context = credentials.tls_context() if url.tls else None
        # The signature must cover the path exactly as it is sent, so escape it now, the way urllib3 will.
        self._path, _, self._query = urllib3.util.parse_url(f"http://host{url.resource}").request_uri.partition("?")
        self._open()

    def _open(self) -> None:
        host, port = self._url.host, self._url.port
        self._pool = (
            urllib3.HTTPSConnectionPool(host, port, maxsize=_MAX_CONNECTIONS, ssl_context=self._context)
            if self._context
            else urllib3.HTTPConnectionPool(host, port, maxsize=_MAX_CONNECTIONS)
        )
        self._pool.ConnectionCls = _TlsConnection if self._context else _Connection
        self._threads = ThreadPoolExecutor(_MAX_CONNECTIONS, "tritongate-client")
        self._pid = os.getpid()

    def _reopen_after_fork(self) -> None:
        """Two processes that shared a socket would read each other's answers."""
        if self._pid != os.getpid():
            self._open()

    def send(self, route: str, body: bytes | None, timeout: float) -> RawReply:
        """The path and the query of `route` are appended to the URL's own."""
        self._reopen_after_fork()
        suffix, _, query = route.partition("?")
        query = "&".join(filter(None, (self._query, query)))
        resource = f"{self._path}{suffix}?{query}" if query else self._path + suffix
        method, address = "GET" if body is None else "POST", self._url.address
        headers = self._signed_headers(method, resource, body or b"") if self._signs else self._headers
        limit = urllib3.Timeout(total=timeout)
        try:
            reply = self._pool.urlopen(method, resource, body, headers, timeout=limit, **_AS_IT_COMES)
        except exceptions.ConnectTimeoutError as error:  # Also what a refused connection raises.
            reason = getattr(error.__cause__, "strerror", None) or "timed out"
            raise errors.UnreachableError(f"cannot connect to {address} ({reason})", retryable=True) from None
        except exceptions.ReadTimeoutError:
            raise errors.DeadlineError(f"{address} did not answer within the timeout") from None
        except exceptions.SSLError as error:
            raise errors.UnreachableError(f"TLS with {address} failed ({error})") from None
        except exceptions.HTTPError as error:
            if isinstance(error.args[-1], TimeoutError):
                raise errors.DeadlineError(f"{address} did not take the request within the timeout") from None
            raise errors.UnreachableError(f"the connection to {address} broke ({error.args[-1]!r})") from None
        return RawReply(reply.status, {name.lower(): value for name, value in reply.headers.items()}, reply.data)

    async def send_async(self, route: str, body: bytes | None, timeout: float) -> RawReply:
        import asyncio

        self._reopen_after_fork()
        deadline = time.monotonic() + timeout

        def send_in_time() -> RawReply:
            if (left := deadline - time.monotonic()) <= 0:
                raise errors.DeadlineError(f"none of the {_MAX_CONNECTIONS} connections came free within the timeout")
            return self.send(route, body, left)

        return await asyncio.get_running_loop().run_in_executor(self._threads, send_in_time)

    def _signed_headers(self, method: str, resource: str, body: bytes) -> dict[str, str]:
        md5, date = hashlib.md5(body, usedforsecurity=False).hexdigest(), formatdate(usegmt=True)
        # Like the official SDKs, leave any path prefix out of the signature: a proxy may strip it.
        signed = resource[max(resource.find(_EAS_ROUTE), 0) :]
        message = "\n".join((method, md5, self._headers["Content-Type"], date, signed))
        signature = base64.b64encode(hmac.digest(self._token, message.encode(), "sha1")).decode()
        return {**self._headers, "Content-MD5": md5, "Date": date, "Authorization": f"EAS {signature}"}

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._pool.close()
