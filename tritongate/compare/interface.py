"""What a comparison needs from each of its two sides."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tritongate_core.compare.answers import Answer
from tritongate_core.request_files import Sample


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
