"""The common operators of `mindspore.dataset.vision.c_transforms`, built on OpenCV like the originals."""

import enum
from collections.abc import Sequence
from typing import Any

import cv2  # type: ignore[import-not-found, unused-ignore]
import numpy as np
from numpy.typing import NDArray

_Image = NDArray[Any]
_INTERPOLATIONS = {0: cv2.INTER_NEAREST, 2: cv2.INTER_LINEAR, 3: cv2.INTER_CUBIC, 4: cv2.INTER_AREA}


class Inter(enum.IntEnum):
    NEAREST = 0
    BILINEAR = LINEAR = 2
    BICUBIC = CUBIC = 3
    AREA = 4


class Decode:
    def __init__(self, rgb: bool = True) -> None:
        if not rgb:
            raise ValueError("Decode gives only RGB, so rgb must be True")

    def __call__(self, image: _Image | bytes) -> _Image:
        data = np.frombuffer(image, np.uint8) if isinstance(image, bytes) else np.asarray(image)
        if data.dtype != np.uint8 or data.ndim != 1:
            raise TypeError(f"Decode takes an image file's bytes, not {data.dtype} {list(data.shape)}")
        decoded = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION) if data.size else None
        if decoded is None:
            raise RuntimeError("Decode: the bytes are not an image, or it is damaged; send a JPEG, PNG or BMP file")
        return np.asarray(cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB))


class Resize:
    """`size` is (height, width), or one number: the new length of the shorter side."""

    def __init__(self, size: int | Sequence[int], interpolation: int = Inter.LINEAR) -> None:
        if interpolation not in _INTERPOLATIONS:
            raise ValueError(f"Resize has no interpolation {interpolation!r}; use NEAREST, LINEAR, CUBIC or AREA")
        self.size = _sizes("Resize", size)
        self.interpolation = interpolation

    def __call__(self, image: _Image) -> _Image:
        image = _as_image("Resize", image)
        sides = image.shape[:2]
        height, width = self.size if len(self.size) == 2 else (side * self.size[0] // min(sides) for side in sides)
        if height > 1000 * sides[0] or width > 1000 * sides[1] or height * width > 1 << 28:
            raise RuntimeError(f"Resize: {list(sides)} cannot be enlarged to {[height, width]}; send another image")
        resized = cv2.resize(image, (width, height), interpolation=_INTERPOLATIONS[self.interpolation])
        return np.asarray(resized).reshape((height, width, *image.shape[2:]))  # OpenCV drops a channel axis of size 1.


class CenterCrop:
    """A smaller image is first padded with black."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = (_sizes("CenterCrop", size) * 2)[:2]

    def __call__(self, image: _Image) -> _Image:
        image = _as_image("CenterCrop", image)
        padding = [max(wanted - side, 0) for wanted, side in zip(self.size, image.shape, strict=False)]
        if any(padding):
            image = np.pad(image, [(gap - gap // 2, gap // 2) for gap in (*padding, 0)][: image.ndim])
        height, width = self.size
        top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
        return image[top : top + height, left : left + width].copy()


class Rescale:
    def __init__(self, rescale: float, shift: float) -> None:
        self.rescale, self.shift = np.float32(rescale), np.float32(shift)

    def __call__(self, image: _Image) -> _Image:
        return np.asarray(image, np.float32) * self.rescale + self.shift


class Normalize:
    def __init__(self, mean: Sequence[float], std: Sequence[float], is_hwc: bool = True) -> None:
        self.mean, self.std, self.is_hwc = np.array(mean, np.float32), np.array(std, np.float32), is_hwc
        if self.mean.ndim != 1 or self.mean.shape != self.std.shape or not (self.std > 0).all():
            raise ValueError("Normalize takes two lists of one length, and each std must be above 0")

    def __call__(self, image: _Image) -> _Image:
        image = _as_image("Normalize", image)
        channels = 1 if image.ndim == 2 else image.shape[2 if self.is_hwc else 0]
        if len(self.mean) not in (1, channels):
            raise RuntimeError(f"Normalize: the image has {channels} channels, and mean has {len(self.mean)}")
        shape = (-1,) if self.is_hwc or image.ndim == 2 else (-1, 1, 1)
        return np.asarray((image.astype(np.float32) - self.mean.reshape(shape)) / self.std.reshape(shape))


class HWC2CHW:
    def __call__(self, image: _Image) -> _Image:
        image = _as_image("HWC2CHW", image)
        return image if image.ndim == 2 else np.ascontiguousarray(image.transpose(2, 0, 1))


def _sizes(operator: str, size: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(size) if isinstance(size, list | tuple) else (size,)
    valid = tuple(int(one) for one in sizes if isinstance(one, int | np.integer) and one > 0)
    if len(valid) != len(sizes) or len(sizes) not in (1, 2):
        raise ValueError(f"{operator} takes a size above 0, or a height and a width, not {size!r}")
    return valid


def _as_image(operator: str, image: _Image) -> _Image:
    image = np.asarray(image)
    if image.ndim not in (2, 3) or not image.size:
        raise RuntimeError(f"{operator} takes an image of shape [H, W] or [H, W, C], not {list(image.shape)}")
    return image
