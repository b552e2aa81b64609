"""Where a request's time went, for the access log and for traces.

A request is in exactly one phase at a time, so its phases add up to its whole time:

- `receive`: reading its body, admitting it, and decoding it;
- `queue`: waiting in the gateway for its turn at the model;
- `model`: from its first call to Triton until its last answer;
- `old`: waiting for the old side of a cut-over;
- `reply`: encoding the reply, and sending it.
"""

import itertools
import time
from collections.abc import Iterator


class Timeline:
    def __init__(self, arrived: float) -> None:
        self._starts = [("receive", arrived)]
        self.merged: int | None = None
        """How many requests shared its call to Triton, itself included. None if it made no call."""

    def enter(self, phase: str) -> None:
        if phase != self._starts[-1][0]:
            self._starts.append((phase, time.perf_counter()))

    def leave_queue(self, merged: int) -> None:
        # A call that a cut-over has given up on goes on, but is no longer what the caller waits for.
        if self._starts[-1][0] == "queue":
            self.merged = merged
            self.enter("model")

    def leave_model(self) -> None:
        if self._starts[-1][0] == "model":
            self.enter("reply")

    def phases(self, ended: float) -> Iterator[tuple[str, float, float]]:
        """Each phase with its start and its end."""
        for (phase, start), (_, end) in itertools.pairwise([*self._starts, ("", ended)]):
            yield phase, start, end

    def milliseconds_in(self, phase: str, ended: float) -> float | None:
        """None if the request never came to that phase."""
        spent = [end - start for name, start, end in self.phases(ended) if name == phase]
        return round(1000 * sum(spent), 3) if spent else None
