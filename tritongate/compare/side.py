"""One side of a comparison: a running service (remote.py), or an export (local.py)."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tritongate.client.urls import CLASSIFY, PREDICT
from tritongate_core.compare.answers import Answer, Outputs
from tritongate_core.request_files import Sample


class TensorOrder(NamedTuple):
    """The names of a signature's tensors, in the graph's order."""

    inputs: Sequence[str]
    outputs: Sequence[str]


class Side(abc.ABC):
    remote = False
    """A remote side may batch, and is called from several threads at once."""
    in_cutover = False
    """Whether a reply has shown it to be a gateway in a cut-over, which may pass any call on to the old server."""
    takes_positions = False
    """Whether a request may give its tensors by position, as in `#0`."""
    order: TensorOrder | None = None
    """If set, tensors that are known by position, as on EAS's PyTorch processor, get these names."""
    other_call = PREDICT
    """If the other side is asked to Classify or Regress, the outputs take the form in which that call returns them."""

    @abc.abstractmethod
    def tensor_order(self) -> TensorOrder | None:
        """That of the default signature, if the side can tell."""

    @abc.abstractmethod
    def call(self, sample: Sample) -> Answer:
        """A failed call is an Answer too. Raises UserError only if the run cannot go on."""

    def answer(self, sample: Sample) -> Answer:
        """The call's answer, in a form that can be compared with the other side's."""
        answer = self.call(sample.named(*self.order) if self.order and not self.takes_positions else sample)
        if self.other_call != PREDICT:
            answer = answer.map_outputs(lambda outputs: self._as_returned(outputs, sample.outputs))
        return dataclasses.replace(answer, order=tuple(self.order.outputs)) if self.order else answer

    def _as_returned(self, outputs: Outputs, output_filter: Sequence[str]) -> Outputs:
        if len(outputs) != 1:
            return outputs
        ((name, array),) = outputs.items()
        if self.other_call != CLASSIFY:
            return {name: array.reshape(-1) if array.shape[1:] == (1,) else array}
        if output_filter:
            return outputs
        # A signature may lack either output. Classify then returns empty labels, or scores of 0.
        return {"classes": np.full(array.shape, b"", object), "scores": np.zeros(array.shape, np.float32), name: array}
