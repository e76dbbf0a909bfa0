"""Elements that are narrower in memory than in a vector: halves, and bytes with a zero point."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from faltung.jit.vectors import Code, Vector, element_type
from faltung.problem.dtypes import BYTE_RANGES, HALVES, bit_dtype

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's
_INFINITY, _HALF_INFINITY = 0x7F80_0000, 0x7C00
_LEAST_NORMAL_HALF, _HALF_OVERFLOW = (127 - 14) << 23, (127 + 16) << 23


@dataclass(frozen=True)
class Storage:
    """An element stands for its value less `zero`.

    Floats are stored rounded half to even, and saturated if as bytes. Integers wrap.
    """

    name: str
    zero: int | None = None

    @property
    def bits(self) -> np.dtype[Any]:
        return bit_dtype(self.name)

    def decode(self, code: Code, stored: ir.Value, dtype: np.dtype[Any]) -> Vector:
        result, lanes = Vector.zero(code, dtype), stored.type.count
        if self.name == "float16" and code.target.converts_float16:
            halves = code.bitcast(stored, ir.VectorType(ir.HalfType(), lanes))
            return result.holding(code.fpext(halves, result.value.type))
        extend = code.sext if self.bits.kind == "i" else code.zext
        wide = extend(stored, ir.VectorType(ir.IntType(8 * dtype.itemsize), lanes))
        number = Vector(code, wide, np.dtype(f"i{dtype.itemsize}"))
        if self.name in HALVES:
            return (_from_float16(number) if self.name == "float16" else number << 16).as_bits_of(
                dtype
            )
        return (number if self.zero is None else number - self.zero).converted(dtype)

    def encode(self, vector: Vector) -> ir.Value:
        code, stored = vector.code, ir.VectorType(element_type(self.bits), vector.lanes)
        if self.name == "float16" and code.target.converts_float16:
            halves = code.fptrunc(vector.value, ir.VectorType(ir.HalfType(), vector.lanes))
            return code.bitcast(halves, stored)
        if self.name in HALVES:
            vector = _to_float16(vector) if self.name == "float16" else _to_bfloat16(vector)
        elif vector.dtype.kind == "f":
            low, high = (
                end if self.zero is None else end - self.zero for end in BYTE_RANGES[self.name]
            )
            vector = vector.clamped(low, high).nearest_in_low_bits()
        return code.trunc((vector if self.zero is None else vector + self.zero).value, stored)


def _to_bfloat16(vector: Vector) -> Vector:
    bits = vector.as_bits_of(np.dtype(np.int32))
    return _shifted_to_even(bits, 16).where(vector.is_nan(), 0x7FC0)


def _from_float16(half: Vector) -> Vector:
    size, floats = half & 0x7FFF, np.dtype(np.float32)
    normal = (size << 13) + _REBIAS
    subnormal = (size.converted(floats) * 2.0**-24).as_bits_of(half.dtype)
    bits = normal.where(size < 0x400, subnormal).where(size > _HALF_INFINITY - 1, normal + _REBIAS)
    return bits | (half & 0x8000) << 16


def _to_float16(vector: Vector) -> Vector:
    bits = vector.as_bits_of(np.dtype(np.int32))
    size = bits & 0x7FFF_FFFF
    subnormal = (abs(vector) * 2.0**24).nearest_in_low_bits() & 0x7FF
    half = _shifted_to_even(size - _REBIAS, 13).where(size < _LEAST_NORMAL_HALF, subnormal)
    half = half.where(size > _HALF_OVERFLOW - 1, _HALF_INFINITY).where(size > _INFINITY, 0x7E00)
    return half | (bits >> 16) & 0x8000


def _shifted_to_even(bits: Vector, places: int) -> Vector:
    return (bits + ((1 << places - 1) - 1) + ((bits >> places) & 1)) >> places
