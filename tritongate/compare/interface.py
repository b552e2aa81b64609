"""What a comparison needs from each of its two sides, and the adapter that makes unlike sides comparable."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tritongate.client.urls import CLASSIFY, PREDICT
from tritongate_core.compare.answers import Answer, Outputs
from tritongate_core.request_files import Sample


class TensorOrder(NamedTuple):
    """The names of a signature's tensors, in the graph's order."""

    inputs: Sequence[str]
    outputs: Sequence[str]


class Predictor(Protocol):
    """A running service, or an export."""

    remote: bool
    """A remote one may batch, and is called from several threads at once."""
    in_cutover: bool
    """Whether a reply has shown it to be a gateway in a cut-over, which may pass any call on to the old server."""
    takes_positions: bool
    """Whether a request may give its tensors by position, as in `#0`."""

    def tensor_order(self) -> TensorOrder | None:
        """That of the default signature, if it can tell."""

    def answer(self, sample: Sample) -> Answer:
        """A failed call is an Answer too. Raises UserError only if the run cannot go on."""


class Side:
    """Makes up for what a predictor and the other side's do differently.

    With `order`, tensors that are known by position, as on EAS's PyTorch processor, get their names. If the other side
    is asked to Classify or Regress, the outputs take the form that `other_call` returns.
    """

    def __init__(self, predictor: Predictor, order: TensorOrder | None, other_call: str) -> None:
        self.remote = predictor.remote
        self._predictor, self._order, self._other_call = predictor, order, other_call

    @property
    def in_cutover(self) -> bool:
        return self._predictor.in_cutover

    def answer(self, sample: Sample) -> Answer:
        order = self._order
        answer = self._predictor.answer(
            sample.named(*order) if order and not self._predictor.takes_positions else sample
        )
        if self._other_call != PREDICT:
            answer = answer.map_outputs(lambda outputs: self._as_returned(outputs, sample.outputs))
        return dataclasses.replace(answer, order=tuple(order.outputs)) if order else answer

    def _as_returned(self, outputs: Outputs, output_filter: Sequence[str]) -> Outputs:
        if len(outputs) != 1:
            return outputs
        ((name, array),) = outputs.items()
        if self._other_call != CLASSIFY:
            return {name: array.reshape(-1) if array.shape[1:] == (1,) else array}
        if output_filter:
            return outputs
        # A signature may lack either output. Classify then returns empty labels, or scores of 0.
        return {"classes": np.full(array.shape, b"", object), "scores": np.zeros(array.shape, np.float32), name: array}
