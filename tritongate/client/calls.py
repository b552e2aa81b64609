"""What the protocol modules have in common: a call, and what it can return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from tritongate.client.errors import NotFoundError
from tritongate.client.transport import TransportReply
from tritongate_core.tensor import Tensor

_T = TypeVar("_T")
Tensors = Mapping[str, Tensor]


class PreparedCall(NamedTuple, Generic[_T]):
    """An encoded request that any endpoint can be sent, and the function that decodes its reply."""

    route: str
    body: bytes | None
    decode: Callable[[TransportReply], _T]
    """May raise a retryable error, because MindSpore Serving reports its errors inside a successful reply."""


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    """NumPy's name for the type, or "string"."""
    shape: tuple[int, ...] | None
    """-1 stands for an axis of any size, and None for any rank."""


@dataclass(frozen=True)
class Description:
    signature: str
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]


class TensorCalls(Protocol):
    """The calls of a protocol that takes tensors."""

    def predict(self, signature: str, inputs: Tensors, outputs: Sequence[str]) -> PreparedCall[Tensors]: ...

    def describe(self, signature: str) -> PreparedCall[Description]: ...


def select_outputs(outputs: Mapping[str, _T], names: Sequence[str], owner: str) -> dict[str, _T]:
    """The output filter, for protocols whose requests cannot carry one. Empty `names` selects every output."""
    if unknown := set(names).difference(outputs):
        raise NotFoundError(f"there is no output {min(unknown)!r}; the {owner} gives {list(outputs)}")
    return {name: outputs[name] for name in names or outputs}
