"""Elements that are narrower in memory than in a vector: floats, and bytes with a zero point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.jit import ir
from faltung.jit.integers import lower
from faltung.jit.target import Target
from faltung.jit.vectors import Code, Vector, element_type
from faltung.problem.dtypes import BYTE_RANGES, HALVES, bit_dtype
from faltung.problem.frozen import dataclass

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's
_INFINITY, _HALF_INFINITY = 0x7F80_0000, 0x7C00
_LEAST_NORMAL_HALF, _HALF_OVERFLOW = (127 - 14) << 23, (127 + 16) << 23
SPLIT_LIFT = 2.0**24  # every bit of a float32 then lies above the denormals, which products drop


@dataclass(frozen=True)
class Storage:
    """An element stands for its value less `zero`.

    Floats are stored rounded half to even, and saturated if as bytes. Integers wrap. With
    `flushes`, a denormal may become zero, as it does where the CPU rounds to bfloat16 by itself.
    With `low`, numbers are split: multiplied by SPLIT_LIFT and rounded, and what that leaves of
    them is stored so many elements further on. With `truncates`, elements are integers of any
    width, and floats become them as in C: towards zero, and then wrapping.
    """

    name: str
    zero: int | None = None
    flushes: bool = False
    low: int | None = None
    truncates: bool = False

    @property
    def bits(self) -> np.dtype[Any]:
        return bit_dtype(self.name)

    def decode(self, code: Code, stored: ir.Value, dtype: np.dtype[Any]) -> Vector:
        result = Vector.zero(code, dtype)
        if self.name == "float32":
            return result.holding(code.fpext(stored, result.value.type))
        if self.name == "float16" and code.target.converts_float16:
            halves = code.bitcast(stored, _like(stored, ir.HALF))
            return result.holding(code.fpext(halves, result.value.type))
        extend = code.sext if self.bits.kind == "i" else code.zext
        if self.truncates and dtype.kind == "f":
            convert = code.sitofp if self.bits.kind == "i" else code.uitofp
            return result.holding(convert(stored, result.value.type))
        wide = extend(stored, _like(stored, ir.integer(8 * dtype.itemsize)))
        number = Vector(code, wide, np.dtype(f"i{dtype.itemsize}"))
        if self.name in HALVES:
            return (_from_float16(number) if self.name == "float16" else number << 16).as_bits_of(
                dtype
            )
        return (number if self.zero is None else number - self.zero).converted(dtype)

    def encode(self, *vectors: Vector) -> ir.Value:
        """One vector or two, which fill more of a register as they are narrowed."""
        code, floats = vectors[0].code, vectors[0].dtype.kind == "f"
        if self.name == "float32":
            wide = _joined(vectors)
            return code.fptrunc(wide, _like(wide, ir.FLOAT))
        if self.name == "float16" and code.target.converts_float16:
            wide = _joined(vectors)
            halves = code.fptrunc(wide, _like(wide, ir.HALF))
            return code.bitcast(halves, _like(wide, element_type(self.bits)))
        if self.flushes and _rounds_to_bfloat16(code.target):
            return _natively_rounded(vectors)
        if floats and self.truncates:
            return _truncated(code, _joined(vectors), self.bits)
        if floats and self.name in BYTE_RANGES:
            words = _saturated(code, _joined([_nearest(vector) for vector in vectors]), "int16")
            if self.zero is not None:
                zero = code.splat(code.trunc(lower(self.zero), ir.integer(16)), words.type.count)
                words = code.external(f"llvm.sadd.sat.{zero.type.suffix}", zero.type, words, zero)
            return _saturated(code, words, self.name)
        convert = {"float16": _to_float16, "bfloat16": _to_bfloat16}.get(self.name, self._shifted)
        wide = _joined([convert(vector) for vector in vectors])
        return code.trunc(wide, _like(wide, element_type(self.bits)))

    def round_trip(self, vector: Vector) -> Vector:
        """What storing and loading would leave of it."""
        return self.decode(vector.code, self.encode(vector), vector.dtype)

    def split(self, vector: Vector) -> tuple[Vector, Vector]:
        """What to round into the two places."""
        lifted = vector * SPLIT_LIFT
        return lifted, lifted - self.round_trip(lifted)

    def _shifted(self, integers: Vector) -> Vector:
        return integers if self.zero is None else integers + self.zero


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.vector(element, value.type.count)


def _joined(vectors: Sequence[Vector]) -> ir.Value:
    first, *rest = vectors
    return first.shuffle(rest[0], range(2 * first.lanes)).value if rest else first.value


def _nearest(vector: Vector) -> Vector:
    """In int32. Beyond it, x86 gives the least integer, so only large numbers need a bound."""
    code, integers = vector.code, Vector.zero(vector.code, np.dtype(np.int32))
    kind, bounded = integers.value.type, vector.at_most(2.0**30).value
    return integers.holding(
        code.external(f"llvm.lrint.{kind.suffix}.{bounded.type.suffix}", kind, bounded)
    )


def _truncated(code: Code, floats: ir.Value, dtype: np.dtype[Any]) -> ir.Value:
    kind = _like(floats, ir.integer(32 if np.can_cast(dtype, np.int32) else 64))
    integers = code.fptosi(floats, kind)
    if dtype == np.uint64:
        positive = code.fcmp_ordered(">", floats, floats.type(None))
        integers = code.select(positive, code.fptoui(floats, kind), integers)
    return code.trunc(integers, _like(floats, element_type(dtype)))


def _saturated(code: Code, integers: ir.Value, dtype: str) -> ir.Value:
    """At half their width. LLVM makes one instruction of this."""
    kind, ends = integers.type, np.iinfo(dtype)
    for name, end in (("smax", ends.min), ("smin", ends.max)):
        integers = code.external(
            f"llvm.{name}.{kind.suffix}", kind, integers, kind([end] * kind.count)
        )
    return code.trunc(integers, _like(integers, ir.integer(ends.bits)))


def _rounds_to_bfloat16(target: Target) -> bool:
    return "bfloat16" in target.native_dots and target.vector_bytes == target.register_bytes


def _natively_rounded(vectors: Sequence[Vector]) -> ir.Value:
    code, count = vectors[0].code, len(vectors) * vectors[0].lanes
    kind = ir.vector(ir.BFLOAT, count)
    if code.target.x86:
        name = f"llvm.x86.avx512bf16.cvtne{'2' * (len(vectors) - 1)}ps2bf16.512"
        rounded = code.external(name, kind, *(vector.value for vector in reversed(vectors)))
    else:
        rounded = code.fptrunc(_joined(vectors), kind)
    return code.bitcast(rounded, ir.vector(ir.integer(16), count))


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
    subnormal = _nearest(abs(vector) * 2.0**24)
    half = _shifted_to_even(size - _REBIAS, 13).where(size < _LEAST_NORMAL_HALF, subnormal)
    half = half.where(size > _HALF_OVERFLOW - 1, _HALF_INFINITY).where(size > _INFINITY, 0x7E00)
    return half | (bits >> 16) & 0x8000


def _shifted_to_even(bits: Vector, places: int) -> Vector:
    return (bits + ((1 << places - 1) - 1) + ((bits >> places) & 1)) >> places
