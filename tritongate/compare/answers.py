"""What a side makes of a request, whatever its protocol."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from tritongate_core.request_files import Sample


class Kind(enum.Enum):
    """Servers word their errors differently, so only the kinds are compared."""

    REFUSED = "refused"
    """The request is at fault."""
    NOT_FOUND = "not found"
    """A refusal too, as protocols disagree on which of the two an unknown signature is."""
    FAILED = "failed"
    """The server or the model is at fault."""
    UNSENT = "not sent"
    """The request cannot be put in the side's protocol."""
    SILENT = "no answer"
    """The model never saw it, or its answer did not arrive."""


@dataclass(frozen=True)
class Failure:
    kind: Kind
    text: str


Outputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Answer:
    parts: Sequence[Outputs | Failure]
    """One, or for a servable one for each instance."""
    seconds: float | None = None
    """None if it was not measured."""
    after: Failure | None = None
    """Set if the call was made alone because of this failure under load."""

    @property
    def silence(self) -> Failure | None:
        return next((part for part in self.parts if isinstance(part, Failure) and part.kind is Kind.SILENT), None)


class Side(Protocol):
    remote: bool
    """A remote side may batch, and is called from several threads at once."""

    def answer(self, sample: Sample) -> Answer:
        """Raises UserError only if no request could be answered any more."""
