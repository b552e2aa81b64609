"""A side's answer to a request, in one form for every protocol."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tritongate_core.wire.values import as_bytes


class FailureKind(enum.Enum):
    """Servers word their errors differently, so only the kinds are compared."""

    REFUSED = "refused"
    """The request is at fault."""
    NOT_FOUND = "not found"
    """Compared as equal to REFUSED, because protocols disagree on which of the two an unknown signature is."""
    FAILED = "failed"
    """The server or the model is at fault."""
    UNSPECIFIED = "error"
    """MindSpore's REST errors do not say who is at fault, so this is compared as equal to any of the three above."""
    UNSENT = "not sent"
    """The request cannot be encoded in the side's protocol."""
    NO_ANSWER = "no answer"
    """The request never reached the model, or the answer did not arrive."""


class Notation(enum.Enum):
    """How a reply wrote its values, which decides what it could not say about them."""

    TYPED = enum.auto()
    TF_SERVING_JSON = enum.auto()
    MINDSPORE_JSON = enum.auto()


@dataclass(frozen=True)
class CallFailure:
    kind: FailureKind
    text: str
    cause: int | None = field(default=None, compare=False)
    """As in wire/causes.py. None if the reply does not tell it."""
    status: int | str | None = field(default=None, compare=False)
    """What the server answered with: an HTTP status, the name of a gRPC code, or MindSpore's code."""


Outputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Answer:
    parts: Sequence[Outputs | CallFailure]
    """One part, or for a servable one part per instance."""
    seconds: float = 0
    failure_under_load: CallFailure | None = None
    """If the call was repeated alone, why its first, concurrent attempt got no answer."""
    notation: Notation = Notation.TYPED
    order: tuple[str, ...] = ()
    """The outputs' names by position, if the reply gives both. The other side's may give only positions."""
    by_instance: bool = False
    """Whether a servable's reply was read. A lone failure may then be that of all its instances."""

    @property
    def no_answer(self) -> CallFailure | None:
        return next(
            (part for part in self.parts if isinstance(part, CallFailure) and part.kind is FailureKind.NO_ANSWER), None
        )

    def map_outputs(self, change: Callable[[Outputs], Outputs]) -> "Answer":
        """With each part changed that is not a failure."""
        return replace(self, parts=[part if isinstance(part, CallFailure) else change(part) for part in self.parts])


def with_bytes(outputs: Outputs) -> Outputs:
    """ONNX Runtime and servables may return strings as `str`, but every protocol of tensors returns bytes."""
    encode = np.vectorize(as_bytes, [object])
    return {name: encode(array) if array.dtype == object else array for name, array in outputs.items()}
