"""The context and option classes. They tune MindSpore's runtimes, so only the thread count has an effect here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from . import arguments


class DeviceInfoContext:
    _OPTIONS: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Each option's choices; none for free text."""

    def __init__(self, **options: Any) -> None:
        for name, value in options.items():
            arguments.choice(f"an option of {type(self).__name__}", name, self._OPTIONS)
            choices = self._OPTIONS[name]
            setattr(self, name, arguments.choice(name, value, choices) if choices else arguments.text(name, value))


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
            arguments.choice(
                "an option of Context", name, ("thread_num", "thread_affinity_core_list", "enable_parallel")
            )
            if name == "thread_num":
                self.thread_num = arguments.number(name, value, 1)
            elif name == "enable_parallel":
                arguments.flag(name, value)
            else:
                arguments.expect(isinstance(value, list | tuple), name, "a list of core numbers", value)
                arguments.distinct(name, value, arguments.number)

    def append_device_info(self, device_info: DeviceInfoContext) -> None:
        wanted = "a CPUDeviceInfo, GPUDeviceInfo or AscendDeviceInfo"
        arguments.expect(isinstance(device_info, DeviceInfoContext), "device_info", wanted, device_info)
        if type(device_info) in self._devices:
            raise RuntimeError(f"this context has a {type(device_info).__name__} already; append each kind once")
        self._devices.add(type(device_info))
