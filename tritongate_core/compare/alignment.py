"""Fills in what one side's reply could not say, such as a name or a type, from the other side's.

Only what a protocol leaves out is filled in. Whatever else differs is left as it is, for differences.py to find.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritongate_core.compare.answers import Answer, Notation, Outputs
from tritongate_core.tensor import NUMPY_DTYPES, cast
from tritongate_core.wire.eas import real_name

_Array = NDArray[Any]
_FLOAT32_DIGITS = 9  # The most that a float32 needs to be read back exactly.


def align(old: Outputs, old_answer: Answer, new: Outputs, new_answer: Answer) -> tuple[Outputs, Outputs]:
    """`old` and `new` are one part of each answer."""
    order = old_answer.order or new_answer.order
    before, after = _named(old, old_answer.notation, new, order), _named(new, new_answer.notation, old, order)
    if len(old) == len(new) == 1 and old_answer.notation is new_answer.notation is Notation.TF_SERVING_JSON:
        after = dict(zip(before, new.values(), strict=True))
    for name in before.keys() & after.keys():
        before[name], after[name] = _typed_alike(before[name], old_answer.notation, after[name], new_answer.notation)
    return before, after


def _named(outputs: Outputs, notation: Notation, other: Outputs, order: tuple[str, ...]) -> dict[str, _Array]:
    if notation is Notation.TF_SERVING_JSON and len(outputs) == 1 and other:
        (array,) = outputs.values()
        # Such a reply does not name its only output. With no rows, it does not name several either.
        if len(other) == 1 or all(one.shape[:1] == (0,) for one in (array, *other.values())):
            return dict.fromkeys(other, array)
    return {real_name(name, order): array for name, array in outputs.items()}


def _typed_alike(old: _Array, old_notation: Notation, new: _Array, new_notation: Notation) -> tuple[_Array, _Array]:
    if old_notation is new_notation is Notation.TYPED:
        return old, new
    if old_notation is Notation.MINDSPORE_JSON is not new_notation:
        old = _as_mindspore_meant(old, new)
    if new_notation is Notation.MINDSPORE_JSON is not old_notation:
        new = _as_mindspore_meant(new, old)
    if new_notation is Notation.TYPED:
        return _as_type_of(new, old, old_notation), new
    if old_notation is Notation.TYPED:
        return old, _as_type_of(old, new, new_notation)
    if _is_empty_like(new, old, old_notation):
        return new, new
    if _is_empty_like(old, new, new_notation):
        return old, old
    return _as_common_type(old, new) if _is_number(old) and _is_number(new) and old.shape == new.shape else (old, new)


def _as_mindspore_meant(printed: _Array, other: _Array) -> _Array:
    if printed.dtype == object and printed.shape == (*other.shape, 1):
        return printed.reshape(other.shape)  # Over gRPC, clients get a string itself, even if its shape is [1].
    if printed.dtype.kind == other.dtype.kind == "f" and printed.shape == other.shape:
        return np.where(np.isnan(printed) & np.isinf(other), other, printed)  # Its null is NaN and both infinities.
    return printed


def _as_type_of(typed: _Array, printed: _Array, notation: Notation) -> _Array:
    if _is_empty_like(typed, printed, notation):
        return typed
    if not (_is_number(typed) and _is_number(printed)):
        return printed
    if typed.dtype.kind != "f":
        return _as_integers(printed, typed.dtype)
    with np.errstate(over="ignore"):
        return printed.astype(typed.dtype)


def _is_empty_like(other: _Array, printed: _Array, notation: Notation) -> bool:
    """JSON shows neither the type of an empty array nor the axes after an empty one."""
    if other.size:
        return False
    if notation is Notation.MINDSPORE_JSON and not printed.shape and printed.dtype.kind == "f":
        return other.shape[0] == 0 and bool(np.isnan(printed))  # MindSpore Serving prints null for no rows.
    return printed.shape == other.shape[: other.shape.index(0) + 1]


def _is_number(array: _Array) -> bool:
    return array.dtype.kind in "iuf"


def _as_integers(array: _Array, dtype: np.dtype[Any]) -> _Array:
    """Returns the array itself if the type cannot hold every value exactly."""
    try:
        return cast(array, NUMPY_DTYPES[dtype])
    except ValueError:
        return array


def _as_common_type(old: _Array, new: _Array) -> tuple[_Array, _Array]:
    """Whole numbers are compared exactly if either side wrote them as integers, since they may be ids."""
    if old.dtype.kind != "f" or new.dtype.kind != "f":
        for dtype in map(np.dtype, ("int64", "uint64")):
            before, after = _as_integers(old, dtype), _as_integers(new, dtype)
            if before.dtype == after.dtype == dtype:
                return before, after
    old, new = old.astype(np.float64, copy=False), new.astype(np.float64, copy=False)
    with np.errstate(all="ignore"):
        # Servers print the same float32 with different numbers of digits.
        single = old.astype(np.float32)
        same = (single == new.astype(np.float32)) & np.isfinite(single) & (single != 0)
        return old, np.where(same & _is_short(old) & _is_short(new), old, new)


def _is_short(values: _Array) -> NDArray[np.bool_]:
    """Which values have so few digits that they may be a printed float32, and not a float64."""
    digits = values * 10 ** (_FLOAT32_DIGITS - 1 - np.floor(np.log10(np.abs(values))))
    return np.asarray(np.abs(digits - np.rint(digits)) < 1e-5)
