"""One JSON line for each request."""

from __future__ import annotations

import json
import re
import secrets
from datetime import UTC, datetime

from gateway.dispatch.service import Service
from gateway.protocols.exchange import Exchange, Reply
from gateway.server.appender import Appender

ID_HEADER = b"x-request-id"

_FIT_ID = re.compile(rb"[!-~]{1,128}")


class AccessLog:
    def __init__(self, file: Appender) -> None:
        self._file = file

    def add(self, exchange: Exchange, service: Service | None, protocol: str, reply: Reply, seconds: float) -> bytes:
        """Returns the request's id: the caller's own, if it sent a fit one."""
        given, scope = exchange.headers.get(ID_HEADER, b""), exchange.scope
        request_id = given.decode() if _FIT_ID.fullmatch(given) else secrets.token_hex(16)
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": request_id,
            "trace": exchange.trace[0][1].split("-")[1] if exchange.trace else None,
            "client": (scope.get("client") or [None])[0],
            "protocol": protocol,
            "method": scope["method"][:20],
            "path": scope["path"][:200],  # Without the query, in which some clients put secrets.
            "service": service and service.name,
            "version": service and service.version,
            "status": exchange.outcome,
            "ms": round(seconds * 1000, 3),
            "bytes_in": exchange.size,
            "bytes_out": len(reply.body),
        }
        self._file.add(json.dumps(entry, separators=(",", ":")).encode() + b"\n")
        return request_id.encode()
