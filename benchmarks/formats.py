"""Layers of quantized weights, whose codes are drawn at random instead of being rounded."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import MoeCell, Random

FP8_BLOCK = 128
_E2M1_BOUNDS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


class Codes(NamedTuple):
    """The arrays of a `jax_moe.Quantized`."""

    values: Any
    scales: Any


def _int8(normal: np.ndarray) -> np.ndarray:
    return np.round(normal * FORMATS["int8"].spread).clip(-127, 127)


def _fp8(normal: np.ndarray) -> np.ndarray:
    return (normal * FORMATS["fp8"].spread).clip(-448, 448)


def _pairs(nibbles: np.ndarray) -> np.ndarray:
    return (nibbles + 16 * nibbles[::-1]).astype(np.float32)


def _int4(normal: np.ndarray) -> np.ndarray:
    return _pairs(np.round(normal * FORMATS["int4"].spread).clip(-7, 7) + 8)


def _mxfp4(normal: np.ndarray) -> np.ndarray:
    sizes = np.searchsorted(_E2M1_BOUNDS, np.abs(normal) * FORMATS["mxfp4"].spread)
    return _pairs(sizes + 8 * (normal < 0))


def _near_one(normal: np.ndarray) -> np.ndarray:
    return 1 + normal / 8


@dataclasses.dataclass(frozen=True)
class _Exponents:
    """E8M0 codes of the two powers of two around `scale`."""

    scale: float

    def __call__(self, normal: np.ndarray) -> np.ndarray:
        return (normal > 0) + np.float32(127 + math.floor(math.log2(self.scale)))


class Format(NamedTuple):
    bits: int
    values: str
    scales: str
    scale_bytes: int
    block: tuple[int, int | None]  # What shares a scale, of `[out, in]`; None for all of `in`.
    spread: float  # The values' standard deviation, about as `quantize` leaves it.
    encode: Callable[[np.ndarray], np.ndarray]


FORMATS = {
    "int8": Format(8, "int8", "float32", 4, (1, None), 35, _int8),
    "fp8": Format(8, "float8_e4m3fn", "float32", 4, (FP8_BLOCK, FP8_BLOCK), 110, _fp8),
    "int4": Format(4, "uint8", "bfloat16", 2, (1, 32), 3.3, _int4),
    "mxfp4": Format(4, "uint8", "uint8", 1, (1, 32), 2, _mxfp4),
}


@dataclasses.dataclass(frozen=True)
class QuantizedCell(MoeCell):
    format: str = "int8"
    activations: bool = False

    def matrices(
        self, stack: tuple[int, ...], size_in: int, size_out: int, transposed: bool, copy: int
    ) -> Codes:
        """Codes lie the same way in both orientations."""
        format = FORMATS[self.format]
        rows, columns = format.block
        shape = (*stack, size_out, size_in * format.bits // 8)
        values = Random(shape, format.values, 1, copy, format.encode)
        shape = (*stack, math.ceil(size_out / rows), math.ceil(size_in / (columns or size_in)))
        scale = size_in**-0.5 / format.spread
        if self.format == "mxfp4":
            return Codes(values, Random(shape, format.scales, 1, copy, _Exponents(scale)))
        return Codes(values, Random(shape, format.scales, scale, copy, _near_one))

    def expert_bytes(self) -> int:
        _, _, hidden, intermediate = self.sizes
        both = [
            self.matrices((), *widths, True, 0)
            for widths in ((hidden, 2 * intermediate), (intermediate, hidden))
        ]
        return sum(
            math.prod(values.shape) + math.prod(scales.shape) * FORMATS[self.format].scale_bytes
            for values, scales in both
        )
