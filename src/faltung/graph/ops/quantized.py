"""What the bytes of a graph stand for, and how a convolution reads and writes them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.pickles import stored
from faltung.problem.dtypes import BYTE_RANGES
from faltung.problem.formula import Term
from faltung.problem.frozen import dataclass
from faltung.problem.quantization import Quantization
from faltung.problem.values import lazy


def quantizing(x: Any, scale: Any, zero: Any, dtype: str) -> Term:
    """The rounding and the saturation are in the term, so they outlast any fusion."""
    return Term("quantize", (x, scale, zero, *map(float, BYTE_RANGES[dtype])))


def quantize_array(x: Any, scale: Any, zero: Any, low: float, high: float) -> Any:
    levels = np.rint(np.float32(x) / np.float32(scale)) + np.float32(zero)
    return np.fmin(np.fmax(levels, low), high)


def dequantize_array(x: Any, scale: Any, zero: Any) -> Any:
    return (np.float32(x) - np.float32(zero)) * np.float32(scale)


@stored("graph.Levels")
class Levels(NamedTuple):
    """Each byte of a tensor stands for scale * (byte - zero)."""

    scale: float
    zero: int
    dtype: str

    def quantizing(self, x: Any) -> Term:
        return quantizing(x, self.scale, float(self.zero), self.dtype)

    def dequantizing(self, x: Any) -> Term:
        return Term("dequantize", (x, self.scale, float(self.zero)))

    def nearest(self, number: float) -> int:
        with np.errstate(all="ignore"):
            return int(quantize_array(number, self.scale, self.zero, *BYTE_RANGES[self.dtype]))


@stored("graph.ByteOperands")
@dataclass(frozen=True, eq=False)
class ByteOperands:
    """Of a convolution. The weights have one scale and zero point, or one for each output channel.

    Without `w_scale`, the result is the sum in int32. A residual or a result without levels is
    float32. The sum is rounded to `sum`, if there is one, before the residual is added.
    """

    x: Levels
    w_scale: Array | None
    w_zero: Array
    sum: Levels | None = None
    residual: Levels | None = None
    y: Levels | None = None

    @lazy
    def quantization(self) -> Quantization:
        numbers: dict[str, Any] = {"x_zero_point": self.x.zero, "w_zero_point": self.w_zero}
        if self.w_scale is not None:
            numbers |= {"x_scale": self.x.scale, "w_scale": self.w_scale}
        if self.residual:
            numbers["residual_scale"], numbers["residual_zero_point"], _ = self.residual
        if self.y:
            numbers["y_scale"], numbers["y_zero_point"], numbers["y_dtype"] = self.y
        quantization = Quantization(**numbers)
        return quantization._rounding_its_sum(*self.sum) if self.sum else quantization
