"""Keeps a request that crashes a model's process, or a whole Triton, from doing so again and again.

Every request that was in flight at a death becomes a suspect, known by a hash of its inputs. A suspect that is sent
again, by the gateway or by its client, gets a trial: it is merged with nothing, it goes to a process that has just been
seen alive, and no other trial runs meanwhile in any worker. If the model answers, it is cleared. If there is another
death, it is refused. So the requests that merely shared the first death are not blamed for the second.

A request to a signature with no suspects is not hashed.
"""

import asyncio
import contextlib
import fcntl
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from gateway.dispatch.inference import Tensors
from gateway.dispatch.offload import offload
from gateway.dispatch.services import ServedSignature
from gateway.dispatch.shared_times import SharedTimes, make_key
from gateway.dispatch.triton_pool import ReplicaPin
from tritongate_core.errors import InternalError, InvalidArgumentError, NotReadyError, QuarantinedError, quote
from tritongate_core.strings import ProtoStrings
from tritongate_core.tensor import size_of

Send = Callable[[ReplicaPin | None], Awaitable[Tensors]]

_log = logging.getLogger(__name__)

_MINUTES = 10
_TURN_POLL_SECONDS = 0.005


class Quarantine:
    def __init__(self, shared: SharedTimes, folder: Path) -> None:
        self._shared = shared
        self._own_turn = asyncio.Lock()
        self._turn_file = os.open(folder / "trial.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._trials: set[asyncio.Task[Tensors]] = set()

    def has_suspects(self, signature: ServedSignature) -> bool:
        return self._shared.is_future(_signature_key(signature.key, signature.model.stamp))

    def suspect(self, signature: ServedSignature, inputs: Tensors, outputs: tuple[str, ...]) -> None:
        self._hold(signature, _request_key(signature, inputs, outputs))

    async def run(self, signature: ServedSignature, inputs: Tensors, outputs: tuple[str, ...], send: Send) -> Tensors:
        """For a signature that has suspects: send the request as usual, give it a trial, or refuse it."""
        key = await offload(size_of(inputs), 0, _request_key, signature, inputs, outputs)
        if self._needs_trial(signature, key):
            with contextlib.ExitStack() as turn:
                await self._wait_for_turn(turn)
                if self._needs_trial(signature, key):  # A copy of it may have had its trial meanwhile.
                    # It outlasts a caller that gives up, since a call that hangs dies only long after its deadline.
                    trial = asyncio.create_task(self._run_trial(signature, key, send, turn.pop_all()))
                    self._trials.add(trial)
                    trial.add_done_callback(self._forget)
                    return await asyncio.shield(trial)
        return await send(None)

    def _needs_trial(self, signature: ServedSignature, key: bytes) -> bool:
        """Raises if it has already failed one."""
        if self._shared.is_future(_refused_key(key)):
            raise _refusal(signature)
        return self._shared.is_future(key)

    async def _wait_for_turn(self, turn: contextlib.ExitStack) -> None:
        await self._own_turn.acquire()
        turn.callback(self._own_turn.release)
        turn.callback(fcntl.flock, self._turn_file, fcntl.LOCK_UN)
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._turn_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            await asyncio.sleep(_TURN_POLL_SECONDS)

    async def _run_trial(
        self, signature: ServedSignature, key: bytes, send: Send, turn: contextlib.ExitStack
    ) -> Tensors:
        pin = ReplicaPin(trial=True)
        with turn:
            try:
                answer = await send(pin)
            except (InvalidArgumentError, InternalError):
                self._clear(key)
                raise
            except NotReadyError:
                if not pin.crashed:
                    raise
                self._hold(signature, _refused_key(key))
                service = signature.model.manifest.service
                _log.warning("a request crashed service %r twice, and is refused for %d minutes", service, _MINUTES)
                raise _refusal(signature) from None
            self._clear(key)
            return answer

    def _forget(self, trial: asyncio.Task[Tensors]) -> None:
        self._trials.remove(trial)
        if not trial.cancelled():
            trial.exception()  # Stops asyncio from logging it, if the caller has left.

    def _hold(self, signature: ServedSignature, key: bytes) -> None:
        until = time.monotonic_ns() + _MINUTES * 60 * 10**9
        with self._shared:
            self._shared.put(key, until)
            self._shared.put(_signature_key(signature.key, signature.model.stamp), until)

    def _clear(self, key: bytes) -> None:
        with self._shared:
            self._shared.put(key, 0)


@functools.lru_cache(maxsize=4096)
def _signature_key(key: str, stamp: str) -> bytes:
    """With the stamp, so that a rebuilt model starts with no suspects."""
    return make_key(b"signature", ascii((key, stamp)).encode())


def _request_key(signature: ServedSignature, inputs: Tensors, outputs: tuple[str, ...]) -> bytes:
    layout = ascii((outputs, [(name, tensor.shape) for name, tensor in inputs.items()])).encode()
    values = [data.message if isinstance(data, ProtoStrings) else data for _, _, data in inputs.values()]
    return make_key(_signature_key(signature.key, signature.model.stamp), layout, *values)


def _refused_key(request_key: bytes) -> bytes:
    return make_key(b"refused", request_key)


def _refusal(signature: ServedSignature) -> QuarantinedError:
    return QuarantinedError(
        f"this request crashed service {quote(signature.model.manifest.service)} twice, and is refused for {_MINUTES} "
        "minutes; do not send it again, and check its values, such as an integer divisor"
    )
