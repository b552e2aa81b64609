"""Runs a TensorFlow session through callables, without making a caller wait for one to be prepared.

TensorFlow optimizes the graph anew for each set of fetched tensors. On a wide ranker that takes seconds, where a call
takes milliseconds, and callers choose the sets through `output_filter`. So a new set is answered by a callable that is
ready and fetches more. A set gets a callable of its own only when the wider one fails, since the fault may lie in an
output that was not asked for, or when it is used enough to pay for being prepared.
"""

import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from . import watchdog

_Names = tuple[str, ...]

_MAX_CALLABLES = 32  # Callers choose the sets, and each callable holds an executor.
_NO_THREAD_LIMIT = 1_000_000  # As in TensorFlow.
_PAYBACK = 20  # A set is prepared once its calls have taken this many times as long as preparing does.


@dataclass(frozen=True)
class _Prepared:
    fetches: _Names
    call: Callable[..., list[Any]]
    seconds_to_prepare: float

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.fetches, self.call(*values.values()), strict=True))


class _CallersThread:
    """Sets the caller's thread up to run ops. Only TensorFlow's library has these settings for one thread."""

    def __init__(self) -> None:
        library = ctypes.PyDLL(f"{tf.sysconfig.get_lib()}/libtensorflow_framework.so.2")
        self._set_thread_limit = library._ZN10tensorflow26SetPerThreadMaxParallelismEi
        self._set_flushing = library._ZN3tsl4port16SetDenormalStateERKNS0_13DenormalStateE

    def run(self, call: Callable[..., list[Any]], *values: Any) -> list[Any]:
        self._set_thread_limit(1)
        # TensorFlow's own threads take a denormal float for zero, as a result and as an operand. Each is one flag.
        self._set_flushing(bytes([True, True]))
        try:
            return call(*values)
        finally:
            self._set_flushing(bytes([False, False]))
            self._set_thread_limit(_NO_THREAD_LIMIT)


class Callables:
    """Safe to use from several threads."""

    def __init__(
        self, session: Any, *, may_fetch_more: bool, inline: bool = False, connections: Mapping[str, str] | None = None
    ) -> None:
        """`may_fetch_more` says that computing an extra output has no side effect.

        `inline` runs the ops one after another on the caller's thread alone, which saves waking TensorFlow's own.
        `connections` gives, for a tensor that is not fed, another tensor whose value it takes.
        """
        self._connections = [{"from_tensor": new, "to_tensor": old} for old, new in (connections or {}).items()]
        self._session = session
        self._inline = _CallersThread() if inline else None
        self._may_fetch_more = may_fetch_more
        self._prepared: dict[tuple[_Names, _Names], _Prepared] = {}
        self._seconds_on_wider: dict[tuple[_Names, _Names], float] = {}
        self._preparing = threading.Lock()

    def run(self, values: Mapping[str, Any], fetches: _Names) -> dict[str, Any]:
        """Return at least `fetches`, which must be sorted, by tensor name."""
        feeds = tuple(values)
        if prepared := self._prepared.get((feeds, fetches)):
            return prepared.run(values)
        if wider := self._narrowest_superset(feeds, fetches):
            # A UnicodeDecodeError is an OpError whose message quoted a binary input.
            with contextlib.suppress(tf.errors.OpError, UnicodeDecodeError):
                return self._run_wider(wider, values, fetches)
        return self.prepare(feeds, fetches).run(values)

    def prepare(self, feeds: _Names, fetches: _Names) -> _Prepared:
        with watchdog.preparing(), self._preparing:
            if (feeds, fetches) in self._prepared:
                return self._prepared[feeds, fetches]
            started = time.monotonic()
            options = config_pb2.CallableOptions(feed=feeds, fetch=fetches, tensor_connection=self._connections)
            options.run_options.inter_op_thread_pool = -1 if self._inline else 0
            call = self._session._make_callable_from_options(options)
            if self._inline:
                call = functools.partial(self._inline.run, call)
            if len(self._prepared) >= _MAX_CALLABLES:
                # The oldest of the narrowest, so that those which can stand in for others stay.
                del self._prepared[min(self._prepared, key=lambda key: len(key[1]))]
            prepared = self._prepared[feeds, fetches] = _Prepared(fetches, call, time.monotonic() - started)
            return prepared

    def _narrowest_superset(self, feeds: _Names, fetches: _Names) -> _Prepared | None:
        ready = list(self._prepared.items()) if self._may_fetch_more else []
        wider = [prepared for (fed, fetched), prepared in ready if fed == feeds and set(fetches) <= set(fetched)]
        return min(wider, key=lambda prepared: len(prepared.fetches), default=None)

    def _run_wider(self, wider: _Prepared, values: Mapping[str, Any], fetches: _Names) -> dict[str, Any]:
        key, started = (tuple(values), fetches), time.monotonic()
        results = wider.run(values)
        spent = self._seconds_on_wider.pop(key, 0) + time.monotonic() - started
        if spent > _PAYBACK * wider.seconds_to_prepare and not self._preparing.locked():
            threading.Thread(target=self._prepare_unasked, args=key, daemon=True).start()
        else:
            if len(self._seconds_on_wider) >= _MAX_CALLABLES**2:
                self._seconds_on_wider.clear()
            self._seconds_on_wider[key] = spent
        return results

    def _prepare_unasked(self, feeds: _Names, fetches: _Names) -> None:
        with contextlib.suppress(tf.errors.OpError):  # The wider callable then goes on answering.
            self.prepare(feeds, fetches)
