"""Numbers of twice the precision, each held as the sum of two vectors."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from faltung.jit.vectors import Vector
from faltung.problem.frozen import dataclass


@dataclass(frozen=True)
class Wide:
    """`low` is what `high` lacks. It is meaningless where `high` is not finite."""

    high: Vector
    low: Vector

    @classmethod
    def constant(cls, value: Fraction, like: Vector) -> Wide:
        high = float(like.dtype.type(value))
        return cls(like.like(high), like.like(float(value - Fraction(high))))

    @classmethod
    def sum(cls, a: Vector, b: Vector) -> Wide:
        """Exact, whichever is larger."""
        high = a + b
        taken = high - a
        return cls(high, (a - (high - taken)) + (b - taken))

    @classmethod
    def product(cls, a: Vector, b: Vector) -> Wide:
        high = a * b
        return cls(high, remainder(a, b, high))

    def __add__(self, other: Wide | Vector) -> Wide:
        high, low = (
            (other.high, self.low + other.low) if isinstance(other, Wide) else (other, self.low)
        )
        total = Wide.sum(self.high, high)
        return Wide(total.high, total.low + low)

    def __mul__(self, other: Wide | Vector) -> Wide:
        high = other.high if isinstance(other, Wide) else other
        product = Wide.product(self.high, high)
        low = self.low.fma(high, product.low)
        return Wide(product.high, self.high.fma(other.low, low) if isinstance(other, Wide) else low)

    def __truediv__(self, other: Wide) -> Wide:
        inverse = 1.0 / other.high
        high = self.high * inverse
        missing = self.low - high.fma(other.low, remainder(high, other.high, self.high))
        return Wide(high, missing * inverse)

    def plus_smaller(self, term: Vector) -> Wide:
        """Half the work of `+`. A term that is larger after all loses one rounding of its own."""
        high = self.high + term
        return Wide(high, self.low + (term - (high - self.high)))

    def rounded(self) -> Vector:
        return self.high.where(abs(self.low) < math.inf, self.high + self.low)

    def settled(self) -> Wide:
        """The same number, with as much of it in `high` as fits."""
        high = self.rounded()
        return Wide(high, self.low - (high - self.high))


def remainder(a: Vector, b: Vector, near: Vector) -> Vector:
    """a * b - near, without first rounding the product."""
    if a.code.target.fma:
        return a.fma(b, -near)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return a_high * b_high - near + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Vector) -> tuple[Vector, Vector]:
    """Parts of so few bits that their products are exact."""
    dropped = (np.finfo(x.dtype).nmant + 2) // 2
    bits = x.as_bits_of(np.dtype(f"i{x.dtype.itemsize}"))
    high = (bits & -(1 << dropped)).as_bits_of(x.dtype)
    return high, x - high
