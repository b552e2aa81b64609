"""A call is written once, as a generator of steps. One driver takes the steps blocking, and one awaits them."""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import NamedTuple, TypeVar

from tritongate.client.errors import ClientError
from tritongate.client.link import Link

_T = TypeVar("_T")


class Send(NamedTuple):
    """Wait `pause` seconds and then send. The generator is given the reply, or has the ClientError raised in it."""

    pause: float
    link: Link
    route: str
    body: bytes | None
    timeout: float


Steps = Generator[Send, bytes, _T]


def run(steps: Steps[_T]) -> _T:
    try:
        step = next(steps)
        while True:
            if step.pause:
                time.sleep(step.pause)
            try:
                reply = step.link.send(step.route, step.body, step.timeout)
            except ClientError as error:
                step = steps.throw(error)
            else:
                step = steps.send(reply)
    except StopIteration as stop:
        result: _T = stop.value
        return result


async def run_async(steps: Steps[_T]) -> _T:
    import asyncio

    try:
        step = next(steps)
        while True:
            if step.pause:
                await asyncio.sleep(step.pause)
            try:
                reply = await step.link.send_async(step.route, step.body, step.timeout)
            except ClientError as error:
                step = steps.throw(error)
            else:
                step = steps.send(reply)
    except StopIteration as stop:
        result: _T = stop.value
        return result
