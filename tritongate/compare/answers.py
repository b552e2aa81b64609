"""A side's answer to a request, in one form for every protocol."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from tritongate_core.request_files import Sample


class FailureKind(enum.Enum):
    """Servers word their errors differently, so only the kinds are compared."""

    REFUSED = "refused"
    """The request is at fault."""
    NOT_FOUND = "not found"
    """Compared as equal to REFUSED, because protocols disagree on which of the two an unknown signature is."""
    FAILED = "failed"
    """The server or the model is at fault."""
    UNSENT = "not sent"
    """The request cannot be encoded in the side's protocol."""
    NO_ANSWER = "no answer"
    """The request never reached the model, or the answer did not arrive."""


@dataclass(frozen=True)
class CallFailure:
    kind: FailureKind
    text: str


Outputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Answer:
    parts: Sequence[Outputs | CallFailure]
    """One part, or for a servable one part per instance."""
    seconds: float | None = None
    """None if it was not measured."""
    failure_under_load: CallFailure | None = None
    """If the call was repeated alone, why its first, concurrent attempt got no answer."""

    @property
    def no_answer(self) -> CallFailure | None:
        return next(
            (part for part in self.parts if isinstance(part, CallFailure) and part.kind is FailureKind.NO_ANSWER), None
        )


class TensorOrder(NamedTuple):
    """The names of a signature's tensors, in the graph's order."""

    inputs: Sequence[str]
    outputs: Sequence[str]


class Side(Protocol):
    remote: bool
    """A remote side may batch, and is called from several threads at once."""
    takes_positions: bool
    """Whether a request may give its tensors by position, as in `#0`."""

    def tensor_order(self) -> TensorOrder | None:
        """That of the default signature, if the side can tell."""

    def answer(self, sample: Sample) -> Answer:
        """A failed call is an Answer too. Raises UserError only if the side can answer no further request."""
