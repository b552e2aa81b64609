"""Lets a side that knows tensors by position, as EAS's PyTorch processor does, be compared with one that names them."""

from collections.abc import Sequence

from tritongate.compare.interface import Side, TensorOrder
from tritongate_core.compare.answers import Answer, Outputs
from tritongate_core.request_files import Sample
from tritongate_core.wire.eas import real_name


class NamedSide:
    """A side whose outputs always have their names, and which is sent names if it cannot take positions."""

    def __init__(self, side: Side, order: TensorOrder) -> None:
        self.remote, self.takes_positions = side.remote, True
        self._side = side
        self._order = order

    def tensor_order(self) -> TensorOrder:
        return self._order

    def answer(self, sample: Sample) -> Answer:
        answer = self._side.answer(sample if self._side.takes_positions else sample.named(*self._order))
        return answer.map_outputs(self._named)

    def _named(self, outputs: Outputs) -> Outputs:
        return {real_name(name, self._order.outputs): array for name, array in outputs.items()}


def with_names(sides: Sequence[Side]) -> Sequence[Side]:
    """The names come from the first side that knows their order. If neither does, both keep their positions."""
    order = next(filter(None, (side.tensor_order() for side in sides)), None)
    return [NamedSide(side, order) for side in sides] if order else sides
