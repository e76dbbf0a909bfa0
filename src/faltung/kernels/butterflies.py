"""Complex Fourier transforms of any power of two, one in each lane, in place.

An element is a vector of real parts and then one of imaginary parts. The forward transform leaves
its bins in a scrambled order, which the inverse expects: a convolution needs no other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, select
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.functions import polynomial


@dataclass(frozen=True)
class Complex:
    real: Vector
    imaginary: Vector

    @classmethod
    def load(cls, place: Pointer) -> Complex:
        return cls(place.load(), (place + place.lanes).load())

    def store(self, place: Pointer) -> None:
        place.store(self.real)
        (place + place.lanes).store(self.imaginary)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def times(self, other: Complex, conjugate: bool = False) -> Complex:
        (a, b), c, d = (
            (self.real, self.imaginary),
            other.real,
            -other.imaginary if conjugate else other.imaginary,
        )
        return Complex(a.fma(c, -(b * d)), a.fma(d, b * c))

    def turned(self, backwards: bool) -> Complex:
        """By a quarter."""
        return (
            Complex(self.imaginary, -self.real)
            if backwards
            else Complex(-self.imaginary, self.real)
        )


@dataclass(frozen=True)
class Roots:
    """A table of so many roots of unity: their cosines, and then their sines."""

    table: Pointer
    count: int

    def __getitem__(self, index: int) -> Complex:
        return Complex(
            (self.table + index).broadcast(), (self.table + (self.count + index)).broadcast()
        )

    def fill(self, builder: Builder, step: float) -> None:
        """`step` is 1 / count. The count is a whole number of vectors."""
        zero, lanes = builder.zero(self.table.dtype), self.table.lanes
        index = builder.variable(zero.holding(zero.value.type(list(map(float, range(lanes))))))
        terms = range(8 if self.table.dtype.itemsize == 4 else 13)
        for start in builder.range(self.count, step=lanes):
            # Within a quarter turn of 1 or of -1, where the series do not cancel.
            turn = index.value * step
            turn = turn.where(turn > 0.75, turn - 1.0)
            opposite = turn > 0.25
            angle = turn.where(opposite, turn - 0.5) * math.tau
            for odd, factor in ((0, zero.like(1.0)), (1, angle)):
                series = [(-1) ** n / math.factorial(2 * n + odd) for n in terms]
                value = factor * polynomial(angle * angle, series)
                (self.table + (odd * self.count + start)).store(value.where(opposite, -value))
            index.value += float(lanes)


@routine
def transform(
    builder: Builder, data: Pointer, shape: tuple[int, int, int], roots: Roots, inverse: bool
) -> None:
    """Along the middle axis of an array of elements. The inverse is not scaled."""
    outer, length, inner = shape
    lone = (length & 0x2AAA_AAAA_AAAA_AAAA) != 0  # an odd power of two takes one pass of radix 2

    def sweep(radix: int, span: int) -> None:
        _pass(builder, Const(radix), inverse, data, (outer * length // span, span, inner), roots)

    span = builder.variable(select(lone, 8, 4) if inverse else length)
    if inverse:
        with builder.when(lone):
            sweep(2, 2)
    with builder.loop() as leave_if:
        leave_if((span.value < 4) | (span.value > length))
        sweep(4, span.value)
        span.value = span.value * 4 if inverse else span.value // 4
    if not inverse:
        with builder.when(lone):
            sweep(2, 2)


def _pass(
    builder: Builder,
    radix: int,
    inverse: bool,
    data: Pointer,
    shape: tuple[int, int, int],
    roots: Roots,
) -> None:
    """Butterflies between the parts of each block, by decimation in frequency, or its inverse."""
    (blocks, span, inner), element = shape, 2 * data.lanes
    count, step = span // radix, roots.count // span
    distance = count * inner * element
    for block, j in builder.grid((blocks, count)):
        first = data + (block * span + j) * inner * element
        for offset in builder.range(inner * element, step=element):
            places = [first + (offset + part * distance) for part in range(radix)]
            values = [Complex.load(place) for place in places]
            if not inverse:
                values = _butterfly(values, inverse)
            if radix > 2:
                values[1:] = [
                    v.times(roots[n * j * step], inverse) for n, v in enumerate(values[1:], 1)
                ]
            for place, value in zip(
                places, _butterfly(values, inverse) if inverse else values, strict=True
            ):
                value.store(place)


def _butterfly(values: list[Complex], inverse: bool) -> list[Complex]:
    if len(values) == 2:
        return [values[0] + values[1], values[0] - values[1]]
    a, b, c, d = values
    turned = (b - d).turned(inverse)
    even, odd, rest = a + c, b + d, a - c
    return [even + odd, rest + turned, even - odd, rest - turned]
