"""The bodies of PAI-EAS requests and replies."""

from collections.abc import Mapping
from typing import NamedTuple

from tritongate_core.tensor import Tensor


class EasRequest(NamedTuple):
    signature: str
    inputs: Mapping[str, Tensor]
    output_filter: tuple[str, ...]
