"""Complex Fourier transforms of any power of two, one in each lane, in place.

An element is a vector of real parts and then one of imaginary parts. The forward transform leaves
its bins in bit-reversed order, which the inverse expects: a convolution needs no other.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import select
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.functions import polynomial
from faltung.problem.frozen import dataclass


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

    @classmethod
    def unit(cls, turn: Vector) -> Complex:
        """The point so far around the unit circle, for a turn in [0, 1)."""
        # Within a quarter turn of 1 or of -1, where the series do not cancel.
        turn = turn.where(turn > 0.75, turn - 1.0)
        opposite = turn > 0.25
        angle, parts = turn.where(opposite, turn - 0.5) * math.tau, []
        for odd, factor in ((0, turn.like(1.0)), (1, angle)):
            terms = range(8 if turn.dtype.itemsize == 4 else 13)
            series = [(-1) ** n / math.factorial(2 * n + odd) for n in terms]
            value = factor * polynomial(angle * angle, series)
            parts.append(value.where(opposite, -value))
        return cls(*parts)

    @property
    def larger_part(self) -> Vector:
        return abs(self.real).at_least(abs(self.imaginary))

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

    def fill(self, builder: Builder, turn: float) -> None:
        """Spread them over this much of the circle. The count is a whole number of vectors."""
        lanes = builder.constants(np.arange(self.table.lanes, dtype=self.table.dtype)).load()
        for start in builder.range(self.count, step=self.table.lanes):
            root = Complex.unit((lanes + start) * turn / self.count)
            (self.table + start).store(root.real)
            (self.table + (self.count + start)).store(root.imaginary)


@routine
def transform(builder: Builder, data: Pointer, length: int, roots: Roots, inverse: bool) -> None:
    """Of at least two elements. The inverse is not scaled."""
    shortest = select((length & 0x2AAA_AAAA_AAAA_AAAA) != 0, 2, 4)  # 2 for an odd power of two

    def innermost() -> None:
        for halves in builder.branch(shortest == 2):
            radix = 2 if halves else 4
            for first in builder.range(length * 2 * data.lanes, step=radix * 2 * data.lanes):
                places = [data + (first + part * 2 * data.lanes) for part in range(radix)]
                _butterfly(places, [], inverse)

    span = builder.variable(4 * shortest if inverse else length)
    if inverse:
        innermost()
    with builder.loop() as leave_if:
        leave_if((span.value <= shortest) | (span.value > length))
        _pass(builder, inverse, data, length, span.value, roots)
        span.value = span.value * 4 if inverse else span.value // 4
    if not inverse:
        innermost()


def _pass(
    builder: Builder, inverse: bool, data: Pointer, length: int, span: int, roots: Roots
) -> None:
    """Butterflies between the quarters of each block, by decimation in frequency, or back."""
    element, step = 2 * data.lanes, roots.count // span
    quarter = span // 4 * element
    for block in builder.range(length * element, step=span * element):
        place, index = builder.variable(data + block), builder.variable(0)
        for _ in builder.range(quarter, step=element):
            places = [place.value + part * quarter for part in range(4)]
            _butterfly(
                places, [partial(roots.__getitem__, n * index.value) for n in (1, 2, 3)], inverse
            )
            place.value += element
            index.value += step


def _butterfly(places: list[Pointer], twiddles: list[Callable[[], Complex]], inverse: bool) -> None:
    """In place. Bins lie in bit-reversed order, and all but the first have a twiddle, if any."""
    bins = places if len(places) == 2 else [places[i] for i in (0, 2, 1, 3)]

    def twiddled(n: int, value: Complex) -> Complex:
        return value.times(twiddles[n - 1](), inverse) if n and twiddles else value

    if inverse:
        values = [twiddled(n, Complex.load(place)) for n, place in enumerate(bins)]
        for place, value in zip(places, _small_transform(values, inverse), strict=True):
            value.store(place)
    else:
        for n, value in enumerate(_small_transform(list(map(Complex.load, places)), inverse)):
            twiddled(n, value).store(bins[n])


def _small_transform(values: list[Complex], inverse: bool) -> list[Complex]:
    if len(values) == 2:
        return [values[0] + values[1], values[0] - values[1]]
    a, b, c, d = values
    turned = (b - d).turned(inverse)
    even, odd, rest = a + c, b + d, a - c
    return [even + odd, rest + turned, even - odd, rest - turned]
