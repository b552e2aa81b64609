"""An open-loop load generator for HTTP/1.1, in one thread.

Requests leave at random times that are drawn in advance, whatever became of the earlier ones, and each is timed from
when it was due. So a stall counts against every request that it delays. The generator shares the machine with the
server, and a general HTTP client would take several times its CPU.
"""

import contextlib
import selectors
import socket
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tritongate.tune.search import MAX_LATE_SHARE
from tritongate_core.compare.replies import RawReply
from tritongate_core.errors import CAUSE_HEADER, UserError

_MIN_CONNECTIONS = 32  # Enough to reach every worker.
_MAX_CONNECTIONS = 512  # A process may often have only 1024 open files.
_SILENCE_SECONDS = 120
_KEPT_REPLIES = 100
_MAX_BACKLOG_SHARE = 0.05  # Of a run's length, or of the limit on latency if that is longer.
_USUAL_BACKLOG_SECONDS = 0.25  # A slow model has such a queue now and then, without falling behind.


@dataclass
class Outcome:
    seconds: list[float] = field(default_factory=list)
    """The latency of each request that was sent."""
    failed: int = 0
    held: bool = False
    replies: list[tuple[int, RawReply]] = field(default_factory=list)
    """A sample of the successful replies, each with the number of its message."""


@dataclass
class _Pending:
    number: int
    due: float
    received: bytearray = field(default_factory=bytearray)


class Load:
    def __init__(self, port: int, messages: Sequence[bytes]) -> None:
        """`messages` are whole HTTP requests, which take turns."""
        self._port, self._messages = port, messages
        self._selector = selectors.DefaultSelector()
        self._idle: deque[socket.socket] = deque()
        self._pending: dict[socket.socket, _Pending] = {}

    def run(self, rate: float, count: int, limit: float) -> Outcome:
        """Sends `count` requests, and gives up once too many have failed or taken more than `limit` seconds."""
        offsets = np.sort(np.random.default_rng().uniform(0, count / rate, count))
        try:
            while len(self._idle) < _MIN_CONNECTIONS:
                self._idle.append(self._connect())
            return self._run((offsets + time.perf_counter()).tolist(), count / rate, limit)
        except OSError as error:
            raise UserError(f"the gateway stopped answering under load ({error}); check the free memory") from None

    def _run(self, times: Sequence[float], duration: float, limit: float) -> Outcome:
        outcome, sent, late, stride = Outcome(), 0, 0, len(times) // _KEPT_REPLIES | 1
        while True:
            may_send = late <= MAX_LATE_SHARE * len(times) and len(self._pending) < _MAX_CONNECTIONS
            wait = times[sent] - time.perf_counter() if may_send and sent < len(times) else None
            if wait is None and not self._pending:
                break
            if wait is not None and wait <= 0:
                self._send(_Pending(sent, times[sent]))
                sent += 1
            ready = self._selector.select(_SILENCE_SECONDS if wait is None else wait)
            if wait is None and not ready:
                raise TimeoutError(f"no reply in {_SILENCE_SECONDS} s")
            for key, _ in ready:
                if not (reply := self._receive(key.data)):
                    continue
                request = self._pending.pop(key.data)
                outcome.seconds.append(time.perf_counter() - request.due)
                failed = reply.status != 200 or CAUSE_HEADER in reply.headers
                outcome.failed += failed
                late += failed or outcome.seconds[-1] > limit
                if not failed and request.number % stride == 0:
                    outcome.replies.append((request.number % len(self._messages), reply))
        # Under a generous limit, a short run would pass while its queue is still growing.
        backlog = time.perf_counter() - times[-1] - min(outcome.seconds)
        keeps_up = backlog <= max(_MAX_BACKLOG_SHARE * max(duration, limit), _USUAL_BACKLOG_SECONDS)
        outcome.held = keeps_up and late <= MAX_LATE_SHARE * len(times)
        return outcome

    def _connect(self) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self._port), _SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector.register(connection, selectors.EVENT_READ, connection)
        return connection

    def _send(self, request: _Pending) -> None:
        connection = self._idle.popleft() if self._idle else self._connect()
        self._pending[connection] = request
        connection.sendall(self._messages[request.number % len(self._messages)])

    def _receive(self, connection: socket.socket) -> RawReply | None:
        """The reply, once it is whole. The gateway gives each reply's length."""
        data, request = b"", self._pending.get(connection)
        with contextlib.suppress(ConnectionResetError):
            data = connection.recv(1 << 17)
        if not (data and request):  # The gateway has closed it, as it may after a refusal.
            self._selector.unregister(connection)
            connection.close()
            if not request:
                self._idle.remove(connection)
            return RawReply(502, {}, b"") if request else None
        request.received += data
        if (end := request.received.find(b"\r\n\r\n")) < 0:
            return None
        status, *lines = request.received[:end].decode("latin-1").lower().split("\r\n")
        headers = {name: value for name, _, value in (line.partition(": ") for line in lines)}
        if len(request.received) < end + 4 + int(headers["content-length"]):
            return None
        self._idle.append(connection)
        return RawReply(int(status.split()[1]), headers, bytes(request.received[end + 4 :]))

    def close(self) -> None:
        for connection in (*self._idle, *self._pending):
            connection.close()
        self._selector.close()
