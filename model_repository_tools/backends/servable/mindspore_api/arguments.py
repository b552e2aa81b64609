"""The arguments of the `register` API: checks of plain values, and the context and option classes.

A bad argument raises RuntimeError, as in MindSpore Serving.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

_T = TypeVar("_T")


def expect(condition: object, name: str, wanted: str, value: Any) -> None:
    if not condition:
        raise RuntimeError(f"{name} must be {wanted}, not {value!r:.80}")


def text(name: str, value: Any) -> str:
    expect(isinstance(value, str) and value, name, "a string that is not empty", value)
    return str(value)


def flag(name: str, value: Any) -> bool:
    expect(isinstance(value, bool), name, "True or False", value)
    return bool(value)


def number(name: str, value: Any, minimum: int = 0) -> int:
    is_integer = isinstance(value, int) and not isinstance(value, bool)
    expect(is_integer and value >= minimum, name, f"an integer of at least {minimum}", value)
    return int(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    expect(isinstance(value, str) and value in choices, name, f"one of {', '.join(choices)}", value)
    return str(value)


def distinct(name: str, value: Any, check: Callable[[str, Any], _T]) -> tuple[_T, ...]:
    """Accept one item or a list of items, without duplicates."""
    items = tuple(check(name, item) for item in (value if isinstance(value, list | tuple) else [value]))
    expect(len(set(items)) == len(items), name, "free of repeats", value)
    return items


class DeviceOptions:
    """`AclOptions` and the like. They tune MindSpore's own runtimes, so they are ignored."""

    def __init__(self, **options: Any) -> None:
        self.converts = bool(options.get("insert_op_cfg_path")) or options.get("output_type", "FP32") != "FP32"
        """Whether Ascend is to preprocess the model's inputs or convert its outputs, which changes its answers."""


class Context:
    """Only the thread count has an effect."""

    def __init__(self, **options: Any) -> None:
        for name in options:
            choice("an option of Context", name, ("thread_num", "thread_affinity_core_list", "enable_parallel"))
        self.thread_num = number("thread_num", options["thread_num"], 1) if "thread_num" in options else None
        self.devices: list[DeviceOptions] = []

    def append_device_info(self, device_info: DeviceOptions) -> None:
        self.devices.append(device_info)
