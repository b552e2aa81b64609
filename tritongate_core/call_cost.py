"""Predicts a model call's time and the size of its reply from the calls before it, to bound how much is merged."""

import math

_WEIGHT_OF_A_CHEAPER_CALL = 0.2


class CallCost:
    """Takes both as proportional to the input's size.

    A call's fixed cost makes that an overestimate for larger calls, so merged calls grow step by step. A dearer call
    raises the estimate at once, and cheaper ones lower it slowly.
    """

    __slots__ = ("_reply_per_byte", "_seconds_per_byte")

    def __init__(self) -> None:
        self._seconds_per_byte = self._reply_per_byte = 0.0

    def observe(self, input_bytes: int, seconds: float, reply_bytes: int = 0) -> None:
        input_bytes = input_bytes or 1
        self._seconds_per_byte = _updated(self._seconds_per_byte, max(seconds, 1e-6) / input_bytes)
        self._reply_per_byte = _updated(self._reply_per_byte, reply_bytes / input_bytes)

    def max_input_bytes(self, seconds: float, reply_bytes: float = math.inf) -> float:
        """The largest call that should stay within both limits; 0 until a call has been observed."""
        if not self._seconds_per_byte:
            return 0
        return min(seconds / self._seconds_per_byte, reply_bytes / (self._reply_per_byte or 1e-9))


def _updated(estimate: float, observed: float) -> float:
    return max(observed, estimate + _WEIGHT_OF_A_CHEAPER_CALL * (observed - estimate))
