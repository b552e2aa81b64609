"""What EAS clients put in `Authorization`: the token itself, or an HMAC made with it.

The official SDKs each sign something slightly different from what they send, so a signature is tried against
each form that one of them produces. Every form covers the service's name and the body's MD5. `Date` is signed
but not compared with the clock, because two SDKs send local time labelled as GMT.
"""

import binascii
import functools
import hashlib
import hmac
import itertools
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from gateway.dispatch.admission import matches_token
from tritongate_core.errors import UnauthenticatedError

HASH_COST = 4
"""Hashing a body takes about this many times as long as reading it."""
_HMAC_SCHEME = b"EAS "
_ROUTE = b"/api/predict/"
_DEFAULT_CONTENT_TYPE = b"application/octet-stream"
_MD5 = hashlib.md5(usedforsecurity=False)
_MAX_BYTES_UNDER_GIL = 2047  # Above this, hashlib releases the GIL, which costs more than a short hash does.


@functools.cache
def _keyed_hmac(token: bytes) -> hmac.HMAC:
    """Copying this is several times cheaper than having OpenSSL set a key up."""
    return hmac.new(token, digestmod="sha1")


class EasCredential:
    __slots__ = ("_headers", "_scope", "signed")

    def __init__(self, scope: Mapping[str, Any], headers: Mapping[bytes, bytes]) -> None:
        self._scope = scope
        self._headers = headers
        self.signed = False
        """Whether a signature was accepted. If so, the body must be checked against it."""

    def proves(self, token: bytes) -> bool:
        header = self._headers.get
        given = header(b"authorization", b"")
        if given.startswith(_HMAC_SCHEME):
            scope = self._scope
            head = b"%b\n%b\n" % (scope["method"].encode(), header(b"content-md5", b""))
            date = header(b"date", b"")
            forms = _signed_forms(header(b"content-type", b""), scope["raw_path"], scope["query_string"])
            for content_type, resource in forms:
                mac = _keyed_hmac(token).copy()
                mac.update(b"%b%b\n%b\n%b" % (head, content_type, date, resource))
                if hmac.compare_digest(given, _HMAC_SCHEME + binascii.b2a_base64(mac.digest(), newline=False)):
                    self.signed = True
                    return True
        return matches_token(given, token)

    def check_body(self, body: bytes) -> None:
        md5 = _MD5.copy()
        if _MAX_BYTES_UNDER_GIL < len(body) <= 2 * _MAX_BYTES_UNDER_GIL:
            md5.update(body[:_MAX_BYTES_UNDER_GIL])
            md5.update(body[_MAX_BYTES_UNDER_GIL:])
        else:
            md5.update(body)
        # Java drops the MD5's leading zeros.
        claimed = self._headers.get(b"content-md5", b"").lower().rjust(32, b"0")
        if not hmac.compare_digest(claimed, md5.hexdigest().encode()):
            raise UnauthenticatedError("the body does not match the signed Content-MD5; sign the bytes that are sent")


@functools.lru_cache(maxsize=64)
def _signed_forms(content_type: bytes, path: bytes, query: bytes) -> tuple[tuple[bytes, bytes], ...]:
    """Each content type and resource that an SDK may have signed, the usual pair first."""
    tail = b"?" + query if query else b""
    bare = path[max(path.find(_ROUTE), 0) :]  # No SDK signs the endpoint's prefix, or Java's doubled slash.
    # Unescaped, the name `a%2Fb` would read as the service `a`, for which the signature may have been made.
    has_slash = b"%2f" in bare.removeprefix(_ROUTE).partition(b"/")[0].lower()
    resources = (
        bare + tail,
        path + tail,
        bare,  # Java does not sign a query given to setUrl.
        path,
        bare if has_slash else unquote_to_bytes(bare + tail),  # Python signs before it escapes.
        bare + b"/" + tail,  # Go signs a trailing slash that it does not send.
    )
    # Go, and Python with an extra header, send another content type and still sign the default.
    return tuple(dict.fromkeys(itertools.product((content_type, _DEFAULT_CONTENT_TYPE), resources)))
