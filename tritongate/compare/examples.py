"""Lets a side that predicts be compared with one that is asked to Classify or Regress."""

from collections.abc import Sequence

import numpy as np

from tritongate.client.urls import CLASSIFY
from tritongate.compare.interface import Side, TensorOrder
from tritongate_core.compare.answers import Answer, Outputs
from tritongate_core.request_files import Sample


class ExamplesSide:
    """Gives a signature's outputs in the form in which `call` would return them."""

    def __init__(self, side: Side, call: str) -> None:
        self.remote, self.takes_positions = side.remote, side.takes_positions
        self._side = side
        self._call = call

    def tensor_order(self) -> TensorOrder | None:
        return self._side.tensor_order()

    def answer(self, sample: Sample) -> Answer:
        return self._side.answer(sample).map_outputs(lambda outputs: self._as_returned(outputs, sample.outputs))

    def _as_returned(self, outputs: Outputs, output_filter: Sequence[str]) -> Outputs:
        if len(outputs) != 1:
            return outputs
        ((name, array),) = outputs.items()
        if self._call != CLASSIFY:
            return {name: array.reshape(-1) if array.shape[1:] == (1,) else array}
        if output_filter:
            return outputs
        # A signature may lack either output. Classify then returns empty labels, or scores of 0.
        return {"classes": np.full(array.shape, b"", object), "scores": np.zeros(array.shape, np.float32), name: array}
