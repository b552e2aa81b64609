"""What EAS clients put in `Authorization`: the token itself, or an HMAC made with it.

The official SDKs each sign something slightly different from what they send, so a signature is tried against
each form that one of them produces. Every form covers the service's name and the body's MD5. `Date` is signed
but not held against the clock: two SDKs send local time labelled GMT.
"""

from __future__ import annotations

import binascii
import hashlib
import hmac
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from gateway.errors import UnauthorizedError

_SIGNED = b"EAS "
_ROUTE = b"/api/predict/"
_DEFAULT_CONTENT_TYPE = b"application/octet-stream"


class Credential:
    __slots__ = ("_headers", "_scope", "signed")

    def __init__(self, scope: Mapping[str, Any], headers: Mapping[bytes, bytes]) -> None:
        self._scope = scope
        self._headers = headers
        self.signed = False
        """Whether a signature was accepted. If so, the body must be checked against it."""

    def proves(self, token: bytes) -> bool:
        given = self._headers.get(b"authorization", b"")
        if hmac.compare_digest(given, token) or hmac.compare_digest(given, b"Bearer " + token):
            return True
        if given.startswith(_SIGNED):
            for message in self._messages():
                digest = binascii.b2a_base64(hmac.digest(token, message, "sha1"), newline=False)
                if hmac.compare_digest(given, _SIGNED + digest):
                    self.signed = True
                    return True
        return False

    def check_body(self, body: bytes) -> None:
        # Java drops the MD5's leading zeros.
        claimed = self._headers.get(b"content-md5", b"").lower().rjust(32, b"0")
        if not hmac.compare_digest(claimed, hashlib.md5(body, usedforsecurity=False).hexdigest().encode()):
            raise UnauthorizedError("the body does not match the signed Content-MD5; sign the bytes that are sent")

    def _messages(self) -> Iterator[bytes]:
        header = self._headers.get
        method, md5, date = self._scope["method"].encode(), header(b"content-md5", b""), header(b"date", b"")
        # Go, and Python with an extra header, send another content type and still sign the default.
        content_types = dict.fromkeys((header(b"content-type", b""), _DEFAULT_CONTENT_TYPE))
        for resource in self._resources():
            for content_type in content_types:
                yield b"\n".join((method, md5, content_type, date, resource))

    def _resources(self) -> Iterator[bytes]:
        path, query = self._scope["raw_path"], self._scope["query_string"]
        tail = b"?" + query if query else b""
        yield path + tail
        bare = path[max(path.find(_ROUTE), 0) :]  # No SDK signs a prefix in the endpoint, or Java's doubled slash.
        yield bare + tail
        yield bare  # Java does not sign a query given to setUrl.
        yield path
        yield unquote_to_bytes(bare + tail)  # Python signs before it escapes.
        yield bare + b"/" + tail  # Go signs a trailing slash that it does not send.
