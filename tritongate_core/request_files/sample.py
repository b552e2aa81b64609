"""One request from a file. Plain JSON values get their types only once the signature is known."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tritongate_core.errors import CallError
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import Arrays
from tritongate_core.wire.eas import real_name
from tritongate_core.wire.mindspore.instance_values import from_json
from tritongate_core.wire.values import is_typed, to_own_array, to_tensor


@dataclass(frozen=True)
class Sample:
    signature: str
    """For a servable, the method. If empty, the request applies to any signature that its inputs fit."""
    values: Mapping[str, Any]
    """Arrays or plain lists, by input name; the name is empty, or a position such as `#0`, if the file gives none."""
    outputs: tuple[str, ...] = ()
    """The output filter."""
    service: str = ""
    """Empty unless it comes from a recording."""
    rows: Sequence[Mapping[str, Any]] = ()
    """Its instances, if the file lists any."""

    def named(self, inputs: Sequence[str], outputs: Sequence[str] = ()) -> "Sample":
        """With the signature's names, given in its order, in place of positions."""
        values = {real_name(name, inputs): value for name, value in self.values.items()}
        return dataclasses.replace(self, values=values, outputs=tuple(real_name(one, outputs) for one in self.outputs))

    def arrays(self, specs: Sequence[TensorSpec]) -> Arrays:
        """The inputs for running a model directly. Floats may be rounded. Raises ValueError if they do not fit."""
        values = dict(self.named([spec.name for spec in specs]).values)
        if "" in values and len(specs) == 1:
            values[specs[0].name] = values.pop("")
        names = [spec.name for spec in specs if spec.name in values or not spec.optional]
        if set(names) != set(values):
            raise ValueError(f"it has the inputs {sorted(values)}, and the signature takes {names}")
        return {spec.name: _array(spec, values[spec.name]) for spec in specs if spec.name in values}

    def instances(self) -> list[dict[str, Any]]:
        """The request as a servable's instances, whose values are arrays, str and bytes. Raises ValueError."""
        rows = self.rows or [self.values]
        if any("" in row for row in rows):
            raise ValueError("a servable takes its inputs by name, and this request names none; name each input")
        try:
            return [
                {name: value if is_typed(value) else from_json(name, value) for name, value in row.items()}
                for row in rows
            ]
        except CallError as error:
            raise ValueError(str(error)) from None


def _array(spec: TensorSpec, value: Any) -> Any:
    try:
        array = to_own_array(to_tensor(spec.name, value, spec.dtype, rounding=True))
    except CallError as error:
        raise ValueError(str(error)) from None
    if not spec.fits(array.shape):
        raise ValueError(f"input {spec.name!r} has shape {list(array.shape)}, and the signature takes {spec}")
    return array
