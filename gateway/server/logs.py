"""What a worker writes: its warnings, the access log, and the recording of requests. No write can hold up a request."""

import asyncio
import contextlib
import errno
import fcntl
import json
import logging
import os
import queue
import random
import re
import secrets
import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from gateway.dispatch.timeline import Timeline
from gateway.protocols.call import Call
from gateway.protocols.exchange import Reply
from gateway.server.settings import WorkerSettings
from tritongate_core.errors import shorten
from tritongate_core.files import private_opener
from tritongate_core.request_files import recording

_log = logging.getLogger(__name__)

_Opener = Callable[[str, int], int]

_REQUEST_ID = b"x-request-id"
_VALID_REQUEST_ID = re.compile(rb"[!-~]{1,128}")
_STANDARD_OUTPUT = "-"
_FLUSH_SECONDS = 0.2
_MAX_BUFFERED_BYTES = 32 << 20  # If the disk or the reader falls further behind than this, lines are dropped.
_MAX_RECORDED_BYTES = 8 << 20  # A larger request is not recorded as a sample.
_MAX_QUEUED_WARNINGS = 1000
_MAX_ERROR_LENGTH = 300


class BackgroundStderr(logging.Handler):
    """Writes from a thread, since a pipe that nobody reads would block the event loop. Drops what it cannot write."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_MAX_QUEUED_WARNINGS)
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def _keep_writing(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                os.write(2, f"{self._lines.get()}\n".encode(errors="backslashreplace"))


class LogFile:
    """Appends lines to a file that all workers share, without ever blocking a request."""

    def __init__(self, path: str, max_bytes: int | None = None, opener: _Opener = private_opener) -> None:
        """No line is added that would make the file larger than `max_bytes`."""
        self.full = False
        self._path = path
        self._opener = opener
        self._max_bytes = max_bytes
        self._lines: list[bytes] = []
        self._buffered_bytes = 0
        self._warned = False

    def add(self, line: bytes) -> None:
        if self._buffered_bytes < _MAX_BUFFERED_BYTES:
            self._lines.append(line)
            self._buffered_bytes += len(line)

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await self.flush()

    async def flush(self) -> None:
        lines, self._lines, self._buffered_bytes = self._lines, [], 0
        if not lines and not self.full:
            return
        try:
            await asyncio.to_thread(self._write, lines)
            self._warned = False
        except OSError as error:
            if not self._warned:
                _log.warning("cannot write to %r, so lines are lost: %s", self._path, error.strerror)
            self._warned = True

    def _write(self, lines: list[bytes]) -> None:
        if self._path == _STANDARD_OUTPUT:
            for line in lines:  # Only a short write to a pipe is atomic.
                os.write(1, line)
            return
        # Opened each time, so that the file can be rotated by renaming it.
        with open(self._path, "ab", buffering=0, opener=self._opener) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = start = os.fstat(file.fileno()).st_size
            kept = []
            self.full = self.full and size > 0
            for line in lines:
                if self._max_bytes is not None and size + len(line) > self._max_bytes:
                    self.full = self.full or len(line) <= self._max_bytes
                else:
                    kept.append(line)
                    size += len(line)
            data = b"".join(kept)
            if (written := file.write(data)) < len(data):
                file.truncate(start + data.rfind(b"\n", 0, written) + 1)  # Half a line would spoil the next one too.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def assign_request_id(call: Call, reply: Reply) -> bytes:
    """The id is the caller's own if it sent a valid one. It goes back in the reply."""
    given = call.exchange.headers.get(_REQUEST_ID, b"")
    request_id = given if _VALID_REQUEST_ID.fullmatch(given) else secrets.token_hex(16).encode()
    if reply.content_type:  # An old server's reply keeps its own.
        reply.headers = (*reply.headers, (_REQUEST_ID, request_id))
    return request_id


def access_line(call: Call, reply: Reply, request_id: bytes, timeline: Timeline, ended: float) -> bytes:
    exchange, scope, service = call.exchange, call.exchange.scope, reply.service
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "id": request_id.decode(),
        "trace": exchange.context.trace[0][1].split("-")[1] if exchange.context.trace else None,
        "client": (scope.get("client") or [None])[0],
        "protocol": call.protocol.name,
        "method": scope["method"][:20],
        "path": scope["path"][:200],  # Without the query, in which some clients put secrets.
        "service": service.name if service else call.listed or None,
        "version": service and service.version,
        "status": reply.outcome,
        "error": shorten(reply.error, _MAX_ERROR_LENGTH) or None,
        "side": reply.side,
        "ms": round((ended - exchange.arrived) * 1000, 3),
        "queue_ms": timeline.milliseconds_in("queue", ended),
        "model_ms": timeline.milliseconds_in("model", ended),
        "merged": timeline.merged,
        "bytes_in": exchange.bytes_received,
        "bytes_out": exchange.bytes_sent,
    }
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def recorded_bytes(request: recording.RecordedRequest) -> int:
    values = [*request.inputs.values(), *(value for one in request.instances for value in one.values())]
    return sum(len(data) for *_, data in values)


class Recorder:
    """Writes the requests that `compare` can replay."""

    def __init__(self, settings: WorkerSettings) -> None:
        """During a cut-over, samples stop at half of the file's limit, to leave room for the requests that differ."""
        path, max_bytes = settings.record or "", settings.record_max_bytes
        self._samples = LogFile(path, max_bytes // 2 if settings.cutover else max_bytes, recording.opener)
        self._differences = LogFile(path, max_bytes, recording.opener)
        self.files = self._samples, self._differences
        self._rate = settings.record_rate

    def wants_sample(self) -> bool:
        return not self._samples.full and random.random() < self._rate

    def add_sample(self, requests: Iterable[recording.RecordedRequest]) -> None:
        for request in requests:
            if recorded_bytes(request) <= _MAX_RECORDED_BYTES:
                self._samples.add(recording.encode(request))

    def add_difference(self, requests: Iterable[recording.RecordedRequest]) -> None:
        for request in () if self._differences.full else requests:
            self._differences.add(recording.encode(request))
