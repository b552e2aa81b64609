"""Synthesises inputs that a signature accepts, for warm-up and for the probe.

A signature says little about valid values: an integer may be an index, a string an image. So a few recipes are
tried in turn, and the first that the graph accepts is used. The generator is seeded, so a build is repeatable.
"""

import dataclasses
import itertools
import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model_repository_tools.formats.export import Signature
from tritongate_core.errors import first_line
from tritongate_core.manifest import TensorSpec
from tritongate_core.tensor import STRING, Arrays

_LENGTHS = (8, 1, 3, 32, 224)
_INTEGERS = ("bits", "sizes", "ones")
_STRINGS = ("words", "numbers", "image", "empty")
_WORDS = b"the a of and to in is it good bad not very model item user one two red blue zq".split()
_MAX_ROW_ELEMENTS = 1 << 20  # The limit on the product of a row's dynamic axes.


@dataclass(frozen=True)
class Recipe:
    length: int
    """The size of each dynamic axis after the first."""
    integers: str
    strings: str


class Synthesiser:
    def __init__(self, specs: tuple[TensorSpec, ...], recipe: Recipe) -> None:
        self.recipe = recipe
        self._specs = [spec for spec in specs if not spec.optional]
        self._random = np.random.default_rng(0)

    @property
    def varies(self) -> bool:
        """Whether every input differs from row to row."""
        return self.recipe.integers == "bits" and self.recipe.strings != "empty"

    def allows(self, length: int) -> bool:
        return _fits_a_row(self._specs, length)

    def probe_recipes(self) -> list[Recipe]:
        """The recipe itself and, if any axis after the first is dynamic, the same at other lengths."""
        length = self.recipe.length
        dynamic = any(-1 in (spec.shape or ())[1:] for spec in self._specs)
        lengths = dict.fromkeys((length, max(length // 4, 1), length * 2) if dynamic else (length,))
        return [dataclasses.replace(self.recipe, length=length) for length in lengths]

    def make(self, rows: int, recipe: Recipe | None = None) -> Arrays:
        """Inputs with ordinary values."""
        return {spec.name: self._ordinary(spec, rows, recipe or self.recipe) for spec in self._specs}

    def make_extreme(self, rows: int, recipe: Recipe, magnitude: float, *, integers: bool) -> Arrays:
        arrays = self.make(rows, recipe)
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                with np.errstate(over="ignore"):
                    arrays[name] = (self._random.standard_normal(array.shape) * magnitude).astype(array.dtype)
                if math.isnan(magnitude):
                    arrays[name].flat[1::2] = array.flat[1::2]  # Real data has NaNs among ordinary values.
            elif array.dtype.kind in "iu" and integers:
                bound = 0 if math.isnan(magnitude) else min(int(magnitude), 10_000, np.iinfo(array.dtype).max)
                minimum = -1 if math.isnan(magnitude) and array.dtype.kind == "i" else 0  # -1 is a usual padding id.
                arrays[name] = self._random.integers(minimum, bound, array.shape, array.dtype, endpoint=True)
            elif array.dtype.kind == "O" and recipe.strings == "words":
                arrays[name] = self._strings(array.shape, "words", 40 if magnitude > 1 else 0)
        return arrays

    def _ordinary(self, spec: TensorSpec, rows: int, recipe: Recipe) -> NDArray[Any]:
        declared = (-1,) if spec.shape is None else spec.shape
        shape = tuple(size if size != -1 else recipe.length if axis else rows for axis, size in enumerate(declared))
        dtype = spec.dtype.numpy
        if spec.dtype is STRING:
            return self._strings(shape, recipe.strings, None)
        if dtype.kind == "f":
            return np.asarray(self._random.uniform(0.05, 1, shape), dtype)
        if recipe.integers != "bits" and dtype.kind != "b":
            # "sizes" suits a sparse tensor: its indexes get zeros, and its dense shape, of fixed length, gets ones.
            return np.full(shape, recipe.integers == "ones" or -1 not in declared, dtype)
        bits = np.asarray(self._random.integers(0, 2, shape), dtype)
        # A single column has to vary, unless it is only the shortest of the lengths that are tried.
        if bits.ndim > 1 and (bits.shape[-1] > 1 or (declared[-1] == -1 and self.recipe.length > 1)):
            bits[..., 0] = 1  # A mask of only zeros gives answers that are all rounding error.
        elif bits.ndim and bits.size > 1:
            bits.flat[:2] = (0, 1)
        return bits

    def _strings(self, shape: tuple[int, ...], style: str, words: int | None) -> NDArray[Any]:
        def one() -> bytes:
            if style == "words":
                count = self._random.integers(1, 7) if words is None else words
                return b" ".join(_WORDS[index] for index in self._random.integers(len(_WORDS), size=count))
            if style == "numbers":
                return b"%d" % self._random.integers(100)
            return self._png() if style == "image" else b""

        return np.array([one() for _ in range(math.prod(shape))], dtype=object).reshape(shape)

    def _png(self) -> bytes:
        """A small colour image. TensorFlow's JPEG decoder takes PNG too."""

        def chunk(kind: bytes, data: bytes) -> bytes:
            return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

        side = 32
        lines = b"".join(b"\0" + self._random.bytes(side * 3) for _ in range(side))
        header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
        return (
            b"\x89PNG\r\n\x1a\n"
            + chunk(b"IHDR", header)
            + chunk(b"IDAT", zlib.compress(lines, 0))
            + chunk(b"IEND", b"")
        )


def _fits_a_row(specs: Sequence[TensorSpec], length: int) -> bool:
    return all(length ** (spec.shape or ())[1:].count(-1) <= _MAX_ROW_ELEMENTS for spec in specs)


def find_synthesiser(signature: Signature) -> tuple[Synthesiser | None, str]:
    """Return a synthesiser whose inputs the signature accepts; or None, with the first attempt's error."""
    errors = []
    specs = signature.inputs
    is_dynamic = any(-1 in (spec.shape or ())[1:] for spec in specs)
    lengths = [length for length in _LENGTHS if _fits_a_row(specs, length)]
    kinds = {spec.dtype.numpy.kind for spec in specs}
    for integers, strings, length in itertools.product(
        _INTEGERS if kinds & {"i", "u"} else _INTEGERS[:1],
        _STRINGS if "O" in kinds else _STRINGS[:1],
        lengths if is_dynamic else lengths[:1],
    ):
        synthesiser = Synthesiser(specs, Recipe(length, integers, strings))
        try:
            for _ in range(3):  # A single run may pass by luck, for example if its words happen to parse.
                signature.run(synthesiser.make(1))
        except Exception as error:
            errors.append(first_line(error)[:200])
        else:
            return synthesiser, ""
    return None, errors[0]
