"""Keeps a sample of the requests that were answered."""

from __future__ import annotations

import random

from gateway.server.appender import Appender
from tritongate_core.request_files import recording
from tritongate_core.request_files.recording import RecordedRequest

_LARGEST_REQUEST = 8 << 20  # bytes


class Recorder:
    def __init__(self, file: Appender, rate: float) -> None:
        self._file = file
        self._rate = rate

    def offer(self, record: RecordedRequest) -> None:
        if self._file.full or random.random() >= self._rate:
            return
        values = [*record.inputs.values(), *(value for instance in record.instances for value in instance.values())]
        if sum(len(data) for *_, data in values) <= _LARGEST_REQUEST:
            self._file.add(recording.encode(record))
