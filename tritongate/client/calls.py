"""What the protocol modules have in common: a call, and what it can return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tritongate.client.errors import NotFoundError, error_for
from tritongate_core.compare.answers import Answer, CallFailure
from tritongate_core.compare.replies import RawReply
from tritongate_core.tensor import Tensor

_T = TypeVar("_T")
Tensors = Mapping[str, Tensor]


class PreparedCall(NamedTuple, Generic[_T]):
    """An encoded request that any endpoint can be sent, and the function that reads its reply."""

    route: str
    body: bytes | None
    read: Callable[[RawReply], _T]
    """Raises ClientError if the call failed as a whole."""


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


def accepted(answer: Answer, output_filter: Sequence[str] = ()) -> Answer:
    """Raises the error of a call that failed. Give an `output_filter` if the request could not carry it."""
    if isinstance(failure := answer.parts[0], CallFailure):
        raise error_for(failure)
    return answer.map_outputs(lambda outputs: select_outputs(outputs, output_filter, "signature"))


def select_outputs(outputs: Mapping[str, _T], names: Sequence[str], owner: str) -> dict[str, _T]:
    """The output filter, for protocols whose requests cannot carry one. Empty `names` selects every output."""
    if unknown := set(names).difference(outputs):
        raise NotFoundError(f"there is no output {min(unknown)!r}; the {owner} gives {list(outputs)}")
    return {name: outputs[name] for name in names or outputs}
