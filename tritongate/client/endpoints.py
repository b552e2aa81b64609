"""Spreads calls over a service's endpoints, and decides when to send one again."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tritongate.client import errors
from tritongate.client.link import Link
from tritongate.client.steps import Send, Steps

_T = TypeVar("_T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 5.0
_SECONDS_SET_ASIDE = 10.0


class Call(NamedTuple, Generic[_T]):
    route: str
    body: bytes | None
    read: Callable[[bytes], _T]
    """It may raise a retryable error, since MindSpore puts its errors in the reply."""


class Endpoints:
    def __init__(self, links: Sequence[Link], retries: int) -> None:
        self._links = list(links)
        self._retries = retries
        self._turns = itertools.count(random.randrange(len(links)))
        self._set_aside_until = dict.fromkeys(self._links, 0.0)
        self._closed = False

    def call(self, call: Call[_T], deadline: float, *, idempotent: bool) -> Steps[_T]:
        """A round tries each endpoint in turn. After a round that fails, there is a pause and another round."""
        if self._closed:
            raise ValueError("the client is closed")
        failure: errors.ClientError = errors.DeadlineError("the timeout passed before the request could be sent")
        for round_number in range(self._retries + 1):
            pause = _pause(round_number)
            for link in self._in_order():
                left = deadline - time.monotonic() - pause
                if left <= 0:
                    raise failure
                try:
                    reply = yield Send(pause, link, call.route, call.body, left)
                    with errors.reading():
                        return call.read(reply)
                except errors.ClientError as error:
                    if isinstance(error, errors.UnavailableError | errors.DeadlineError):
                        self._set_aside_until[link] = time.monotonic() + _SECONDS_SET_ASIDE
                    if not (error.retryable or (idempotent and isinstance(error, errors.UnavailableError))):
                        raise
                    failure, pause = error, 0
        raise failure

    def _in_order(self) -> list[Link]:
        """Those that failed lately come last. The others take turns."""
        if len(self._links) == 1:
            return self._links
        now = time.monotonic()
        ailing = [link for link in self._links if self._set_aside_until[link] > now]
        well = [link for link in self._links if link not in ailing]
        first = next(self._turns) % max(len(well), 1)
        return [*well[first:], *well[:first], *sorted(ailing, key=self._set_aside_until.__getitem__)]

    def close(self) -> None:
        self._closed = True
        for link in self._links:
            link.close()


def _pause(round_number: int) -> float:
    """It doubles each round, with jitter so that callers who were refused together do not return together."""
    if not round_number:
        return 0
    return min(_FIRST_PAUSE * 2.0 ** min(round_number - 1, 16), _LONGEST_PAUSE) * random.uniform(0.5, 1)
