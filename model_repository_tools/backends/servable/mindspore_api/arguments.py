"""The arguments of the `register` API: checks of plain values, and the context and option classes.

A bad argument raises RuntimeError, as in MindSpore Serving. Contexts and options tune MindSpore's own runtimes, so they
are validated and then ignored, except for the thread count.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, TypeVar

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


class DeviceInfoContext:
    _OPTIONS: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The allowed values of each option. Empty if it takes any text."""

    def __init__(self, **options: Any) -> None:
        for name, value in options.items():
            choice(f"an option of {type(self).__name__}", name, self._OPTIONS)
            choices = self._OPTIONS[name]
            setattr(self, name, choice(name, value, choices) if choices else text(name, value))


class CPUDeviceInfo(DeviceInfoContext):
    _OPTIONS: ClassVar = {"precision_mode": ("origin", "fp16")}


class GPUDeviceInfo(DeviceInfoContext):
    _OPTIONS: ClassVar = {"precision_mode": ("origin", "fp16")}


class AscendDeviceInfo(DeviceInfoContext):
    _OPTIONS: ClassVar = {
        "insert_op_cfg_path": (),
        "input_format": ("ND", "NCHW", "NHWC", "CHWN", "NC1HWC0", "NHWC1C0"),
        "input_shape": (),
        "output_type": ("FP32", "FP16", "UINT8"),
        "precision_mode": ("force_fp16", "allow_fp32_to_fp16", "must_keep_origin_dtype", "allow_mix_precision"),
        "op_select_impl_mode": ("high_performance", "high_precision"),
        "fusion_switch_config_path": (),
        "buffer_optimize_mode": ("l1_optimize", "l2_optimize", "off_optimize", "l1_and_l2_optimize"),
    }


class GpuOptions(GPUDeviceInfo):
    pass


class AclOptions(AscendDeviceInfo):
    pass


class Context:
    def __init__(self, **options: Any) -> None:
        self.thread_num: int | None = None
        self._devices: set[type] = set()
        for name, value in options.items():
            choice("an option of Context", name, ("thread_num", "thread_affinity_core_list", "enable_parallel"))
            if name == "thread_num":
                self.thread_num = number(name, value, 1)
            elif name == "enable_parallel":
                flag(name, value)
            else:
                expect(isinstance(value, list | tuple), name, "a list of core numbers", value)
                distinct(name, value, number)

    def append_device_info(self, device_info: DeviceInfoContext) -> None:
        wanted = "a CPUDeviceInfo, GPUDeviceInfo or AscendDeviceInfo"
        expect(isinstance(device_info, DeviceInfoContext), "device_info", wanted, device_info)
        if type(device_info) in self._devices:
            raise RuntimeError(f"this context has a {type(device_info).__name__} already; append each kind once")
        self._devices.add(type(device_info))
