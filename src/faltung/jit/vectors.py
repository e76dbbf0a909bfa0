"""Run-time vectors of floats or of wrapping integers, as wide as the target's registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from faltung.jit import ir
from faltung.jit.conventions import conventions
from faltung.jit.integers import Int, lift
from faltung.jit.ir import FLAG, INT32, WORD
from faltung.jit.target import Target
from faltung.problem.frozen import dataclass

ROUNDER = 1.5 * 2.0**23  # adding it to a float32 of under 2**22 leaves no bits for a fraction


class Code(ir.Function):
    """The instruction stream of one function, and the target that it is meant for."""

    def __init__(self, target: Target) -> None:
        super().__init__(conventions(target).attributes)
        self.target = target


@cache
def element_type(dtype: np.dtype[Any]) -> ir.Type:
    if dtype.kind == "f":
        return {4: ir.FLOAT, 8: ir.DOUBLE}[dtype.itemsize]
    return ir.integer(8 * dtype.itemsize)


def vector_type(target: Target, dtype: np.dtype[Any]) -> ir.Type:
    return ir.vector(element_type(dtype), target.lanes(dtype))


@dataclass(frozen=True)
class Real:
    """A run-time double that stands in for a Python float. Vectors take it as an operand."""

    value: ir.Value


def _operator(name: str, flipped: bool = False) -> Callable[[Vector, Vector | float], Vector]:
    def apply(self: Vector, other: Vector | float) -> Vector:
        operands = self.value, self.like(other).value
        emit = getattr(self.code, f"f{name}" if self.dtype.kind == "f" else name)
        return self.holding(emit(*operands[:: -1 if flipped else 1]))

    return apply


@dataclass(eq=False, slots=True)
class Vector:
    """Nothing is contracted or reordered: a kernel's bits follow from its formula."""

    code: Code
    value: ir.Value
    dtype: np.dtype[Any]

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", flipped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", flipped=True)
    __and__, __or__, __lshift__, __rshift__ = map(_operator, ("and_", "or_", "shl", "ashr"))

    @classmethod
    def zero(cls, code: Code, dtype: np.dtype[Any]) -> Vector:
        return cls(code, vector_type(code.target, dtype)(None), dtype)

    @property
    def lanes(self) -> int:
        return self.code.target.lanes(self.dtype)

    def holding(self, value: ir.Value) -> Vector:
        return Vector(self.code, value, self.dtype)

    def like(self, other: Vector | Real | float) -> Vector:
        """`other` as a vector of this type."""
        if isinstance(other, Vector):
            return other
        code, kind, floats = self.code, self.value.type, self.dtype.kind == "f"
        if isinstance(other, Real | Int):
            convert = (
                code.fptrunc if isinstance(other, Real) else code.sitofp if floats else code.trunc
            )
            return self.holding(code.splat(convert(other.value, kind.element), self.lanes))
        assert floats or other == int(other)
        return self.holding(kind.repeated(other))

    def converted(self, dtype: np.dtype[Any]) -> Vector:
        """The same numbers in a type of the same size. Floats must be whole to become integers."""
        if (dtype.kind == "f") == (self.dtype.kind == "f"):
            return Vector(self.code, self.value, dtype)
        convert = self.code.sitofp if dtype.kind == "f" else self.code.fptosi
        return Vector(self.code, convert(self.value, vector_type(self.code.target, dtype)), dtype)

    def as_bits_of(self, dtype: np.dtype[Any]) -> Vector:
        code = self.code
        return Vector(code, code.bitcast(self.value, vector_type(code.target, dtype)), dtype)

    def rounded(self) -> Vector:
        """Half to even, for float32 under 2**22."""
        return self + ROUNDER - ROUNDER

    def __neg__(self) -> Vector:
        return self.holding(self.code.fneg(self.value))

    def __abs__(self) -> Vector:
        return self._intrinsic("fabs")

    def __lt__(self, other: Vector | float) -> Mask:
        return self._compared("<", other)

    def __gt__(self, other: Vector | float) -> Mask:
        return self._compared(">", other)

    def equals(self, other: Vector | float) -> Mask:
        return self._compared("==", other)

    def is_nan(self) -> Mask:
        return Mask(self.code, self.code.is_nan(self.value))

    def sqrt(self) -> Vector:
        return self._intrinsic("sqrt")

    def with_sign_of(self, other: Vector) -> Vector:
        return self._intrinsic("copysign", other)

    def fma(self, factor: Vector | float, addend: Vector | float) -> Vector:
        """self * factor + addend, rounded once where the target can."""
        if not (self.code.target.fma and self.dtype.kind == "f"):
            return self * factor + addend
        return self._intrinsic("fma", factor, addend)

    def high_product(self, factor: int) -> Vector:
        """The upper halves of unsigned integers' products. LLVM has one instruction for 16 bits."""
        code, bits = self.code, 8 * self.dtype.itemsize
        wide = ir.vector(ir.integer(2 * bits), self.lanes)
        product = code.mul(*(code.zext(each.value, wide) for each in (self, self.like(factor))))
        return self.holding(code.trunc(code.ashr(product, wide.repeated(bits)), self.value.type))

    def where(self, mask: Mask, other: Vector | float) -> Vector:
        """This vector, with `other` in the lanes of the mask."""
        return self.holding(self.code.select(mask.value, self.like(other).value, self.value))

    def at_least(self, bound: Vector | float) -> Vector:
        """Unlike `llvm.maxnum`, this keeps a NaN."""
        return self.where(self < bound, bound)

    def at_most(self, bound: Vector | float) -> Vector:
        return self.where(self > bound, bound)

    def clamped(self, low: float, high: Vector | float) -> Vector:
        """A NaN becomes `low`."""
        return self.like(low).where(self > low, self).at_most(high)

    def low_bits_as_exponent(self) -> Vector:
        """The number whose exponent field is the low bits of this one's mantissa."""
        return (self._bits << np.finfo(self.dtype).nmant).as_bits_of(self.dtype)

    def split(self) -> tuple[Vector, Vector]:
        """(m, e) with m in [1, 2), for a normal, positive m * 2**e."""
        places, bias = np.finfo(self.dtype).nmant, np.finfo(self.dtype).maxexp - 1
        mantissa = self._bits & (1 << places) - 1 | bias << places
        return mantissa.as_bits_of(self.dtype), (self._bits >> places).converted(self.dtype) - bias

    def pinned(self, register: int | None = None) -> Vector:
        """The same vector, computed before any later load. LLVM hoists loads until it spills.

        On x86 a `register` fixes its place too, or LLVM moves sums round until one spills.
        """
        target, size = self.code.target, self.lanes * self.dtype.itemsize
        if size > target.register_bytes:
            return self
        place = "v" if target.x86 else "w"
        if target.x86 and register is not None and target.registers <= target.real_registers:
            place = f"{{{'xyz'[size // 32]}mm{register}}}"
        return self.holding(self.code.through_assembly(self.value, f"={place},0,~{{memory}}"))

    def first(self) -> Real:
        """Its first lane, which vectors of any type can take."""
        scalar = self.code.extract_element(self.value, INT32(0))
        return Real(self.code.fpext(scalar, ir.DOUBLE))

    def across_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """All lanes combined, in each of them."""
        result = self
        for distance in (1 << bit for bit in range(self.lanes.bit_length() - 1)):
            partners = [lane ^ distance for lane in range(self.lanes)]
            result = combine(result, result.shuffle(result, partners))
        return result

    def shuffle(self, other: Vector, lanes: Sequence[int]) -> Vector:
        """Pick lanes of this vector and `other`, numbered consecutively."""
        return self.holding(self.code.shuffle(self.value, other.value, lanes))

    def permuted(self, picks: Vector) -> Vector:
        """Pick lanes by the low bits of run-time integers. LLVM makes one instruction of this."""
        code, result, indices = self.code, self.value, (picks & self.lanes - 1).value
        for lane in map(INT32, range(self.lanes)):
            picked = code.extract_element(self.value, code.extract_element(indices, lane))
            result = code.insert_element(result, picked, lane)
        return self.holding(result)

    @property
    def _bits(self) -> Vector:
        return self.as_bits_of(np.dtype(f"i{self.dtype.itemsize}"))

    def _compared(self, symbol: str, other: Vector | float) -> Mask:
        compare = self.code.fcmp_ordered if self.dtype.kind == "f" else self.code.icmp_signed
        return Mask(self.code, compare(symbol, self.value, self.like(other).value))

    def _intrinsic(self, name: str, *others: Vector | float) -> Vector:
        operands = [self.like(operand).value for operand in (self, *others)]
        return self.holding(
            self.code.external(f"llvm.{name}.{self.value.type.suffix}", self.value.type, *operands)
        )


@dataclass(eq=False, slots=True)
class Mask:
    code: Code
    value: ir.Value

    @classmethod
    def first(cls, code: Code, count: object, lanes: int) -> Mask:
        """The first `count` lanes, or all of them for None."""
        if not isinstance(count, Int):
            limit = count if isinstance(count, int) else lanes
            return cls(code, ir.vector(FLAG, lanes)([lane < limit for lane in range(lanes)]))
        limits = code.splat(code.trunc(count.value, INT32), lanes)
        return cls(code, code.icmp_signed("<", ir.vector(INT32, lanes)(list(range(lanes))), limits))

    def __and__(self, other: Mask) -> Mask:
        return Mask(self.code, self.code.and_(self.value, other.value))

    def __or__(self, other: Mask) -> Mask:
        return Mask(self.code, self.code.or_(self.value, other.value))

    def __invert__(self) -> Mask:
        return Mask(self.code, self.code.xor(self.value, self.value.type.repeated(True)))

    def bits(self) -> int:
        """Bit i is lane i."""
        packed = self.code.bitcast(self.value, ir.integer(self.value.type.count))
        return lift(self.code, self.code.zext(packed, WORD))

    def any(self) -> Any:
        return self.bits() != 0
