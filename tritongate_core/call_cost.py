"""Predicts a model call's time and the size of its reply from the calls before it, to bound how much one call holds."""

import math

_WEIGHT_OF_A_CHEAPER_CALL = 0.2


class CallCost:
    """Takes both as proportional to the input's size.

    A call's fixed cost makes that an overestimate for larger calls, so merged calls grow step by step. A dearer call
    raises the estimate at once, and cheaper ones lower it slowly.
    """

    __slots__ = ("_large_seconds_per_byte", "_largest_bytes", "_reply_per_byte", "_seconds_per_byte")

    def __init__(self) -> None:
        self._seconds_per_byte = self._large_seconds_per_byte = self._reply_per_byte = 0.0
        self._largest_bytes = 0

    def observe(self, input_bytes: int, seconds: float, reply_bytes: int = 0) -> None:
        input_bytes = input_bytes or 1
        seconds_per_byte = max(seconds, 1e-6) / input_bytes
        self._seconds_per_byte = _updated(self._seconds_per_byte, seconds_per_byte)
        self._reply_per_byte = _updated(self._reply_per_byte, reply_bytes / input_bytes)
        if input_bytes > self._largest_bytes:
            self._largest_bytes, self._large_seconds_per_byte = input_bytes, seconds_per_byte
        elif 2 * input_bytes >= self._largest_bytes or seconds_per_byte < self._large_seconds_per_byte:
            self._large_seconds_per_byte = _updated(self._large_seconds_per_byte, seconds_per_byte)

    def max_input_bytes(self, seconds: float, reply_bytes: float = math.inf) -> float:
        """The largest call that should stay within both limits; 0 until a call has been observed."""
        if not self._seconds_per_byte:
            return 0
        return min(seconds / self._seconds_per_byte, reply_bytes / (self._reply_per_byte or 1e-9))

    def max_unsplit_bytes(self, seconds: float) -> float:
        """The largest request that should end in time; 0 until a call has been observed.

        Small calls cannot lower it, because their time is mostly the fixed cost, which splitting would only multiply.
        """
        return seconds / self._large_seconds_per_byte if self._large_seconds_per_byte else 0


def _updated(estimate: float, observed: float) -> float:
    return max(observed, estimate + _WEIGHT_OF_A_CHEAPER_CALL * (observed - estimate))
