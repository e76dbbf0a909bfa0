"""Reading an operand into a transform: as it is, or through a sieve that keeps one aspect of it."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from math import inf
from typing import NamedTuple

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.spectral.butterflies import Complex
from faltung.kernels.spectral.fourstep import Fourier, Portion, columns_back, columns_forward
from faltung.kernels.wholeness import nearest_whole
from faltung.problem.frozen import dataclass

GRID = 256.0  # of the coarse part of a whole number


class Note(IntEnum):
    """What a piece of a phase found. The pieces' notes add up, but for the first two."""

    PEAK = 0
    LEAST = 1  # of the sizes that are not zero
    ENERGY = 2
    NON_FINITE = 3
    INFINITE = 4
    FRACTIONS = 5
    PRODUCTS = 6  # that direct summation would take for the open outputs
    REACHED = 7  # the same for those that an outlier reaches

    @property
    def combine(self) -> Callable[[Vector, Vector], Vector]:
        return {Note.PEAK: Vector.at_least, Note.LEAST: Vector.at_most}.get(self, Vector.__add__)


def write_note(notes: Pointer, which: Note, value: Vector) -> None:
    """`notes` are of float64, whatever the value is."""
    total = value.across_lanes(which.combine)
    (notes + which).store(Vector.zero(notes.code, notes.dtype).like(total.first()), count=1)


class _Mesh(NamedTuple):
    """The factors on a finite number, on its size and on its coarse part. Then what each class of
    numbers adds: `beyond` stands for the finite ones above a limit."""

    value: float = 0
    size: float = 0
    coarse: float = 0
    positive: float = 0
    negative: float = 0
    zero: float = 0
    beyond: float = 0
    plus_infinity: float = 0
    minus_infinity: float = 0
    nan: float = 0


class Aspect(IntEnum):
    VALUE = 0
    SIZE = 1
    NONZERO = 2
    BEYOND = 3
    COARSE = 4
    FINE = 5
    NON_FINITE = 6
    PRESENT = 7
    INFINITE_SIGN = 8
    SIGN = 9


_MESHES = {
    Aspect.VALUE: _Mesh(value=1),
    Aspect.SIZE: _Mesh(size=1),
    Aspect.NONZERO: _Mesh(positive=1, negative=1),
    Aspect.BEYOND: _Mesh(beyond=1),
    Aspect.COARSE: _Mesh(coarse=1),
    Aspect.FINE: _Mesh(value=1, coarse=-1),
    Aspect.NON_FINITE: _Mesh(plus_infinity=1, minus_infinity=1, nan=1),
    Aspect.PRESENT: _Mesh(0, 0, 0, 1, 1, 1, 1, 1, 1, 1),
    Aspect.INFINITE_SIGN: _Mesh(plus_infinity=1, minus_infinity=-1),
    Aspect.SIGN: _Mesh(positive=1, negative=-1, plus_infinity=1, minus_infinity=-1),
}


@dataclass(frozen=True)
class Sieve:
    """In a kernel, -0.0 are the gaps between its rows."""

    aspect: int
    limit: float
    is_kernel: int


@routine
def read_columns(
    builder: Builder,
    fourier: Fourier,
    plane: Pointer,
    matrix: Pointer,
    notes: Pointer,
    piece: Portion,
) -> None:
    level = _Level(builder, matrix)
    columns_forward(builder, fourier, plane, level.count, matrix, piece)
    level.note(notes)


@routine
def sift_columns(
    builder: Builder,
    fourier: Fourier,
    plane: Pointer,
    sieve: Sieve,
    matrix: Pointer,
    notes: Pointer,
    piece: Portion,
) -> None:
    table = builder.constants(np.array([_MESHES[aspect] for aspect in Aspect], matrix.dtype))
    mesh = table + sieve.aspect * len(_Mesh._fields)
    level, zero = _Level(builder, matrix), builder.zero(matrix.dtype)
    least, non_finite, infinite = map(builder.variable, (zero.like(inf), zero, zero))
    is_kernel, limit = zero.like(sieve.is_kernel) > 0, zero.like(sieve.limit)

    def factor(name: str) -> Vector:
        return (mesh + _Mesh._fields.index(name)).broadcast()

    def sifted(v: Vector) -> Vector:
        size, is_zero = abs(v), v.equals(0)
        least.value = least.value.at_most(size.where(is_zero, inf))
        constant = zero.where(v > 0, factor("positive")).where(v < 0, factor("negative"))
        usual = builder.variable(v.fma(factor("value"), size.fma(factor("size"), constant)))
        with builder.when((~(size < limit) | unusual).any()):
            coarse = nearest_whole(v * (1 / GRID)) * GRID
            result = coarse.fma(factor("coarse"), usual.value).where(size > limit, factor("beyond"))
            gap = is_kernel & (zero.like(1).with_sign_of(v) < 0)
            result = result.where(is_zero & ~gap, factor("zero")).where(v.is_nan(), factor("nan"))
            result = result.where(v.equals(inf), factor("plus_infinity"))
            usual.value = result.where(v.equals(-inf), factor("minus_infinity"))
            non_finite.value = non_finite.value.where(~(size < inf), 1)
            infinite.value = infinite.value.where(size.equals(inf), 1)
        return usual.value

    unusual = abs(factor("coarse")) + factor("zero") > 0
    columns_forward(
        builder, fourier, plane, lambda a, b: level.count(sifted(a), sifted(b)), matrix, piece
    )
    level.note(notes)
    write_note(notes, Note.LEAST, least.value)
    write_note(notes, Note.NON_FINITE, non_finite.value)
    write_note(notes, Note.INFINITE, infinite.value)


@routine
def write_columns(
    builder: Builder,
    fourier: Fourier,
    matrix: Pointer,
    plane: Pointer,
    notes: Pointer,
    piece: Portion,
) -> None:
    """Transform the columns back."""
    level = _Level(builder, matrix)
    for value in columns_back(builder, fourier, matrix, plane, piece):
        level.count(value.real, value.imaginary)
    level.note(notes)


class _Level:
    """The peak and the energy of what passes. Only the energy keeps a NaN."""

    def __init__(self, builder: Builder, like: Pointer) -> None:
        self._peak, self._energy = (builder.variable(builder.zero(like.dtype)) for _ in range(2))

    def count(self, a: Vector, b: Vector) -> Complex:
        self._peak.value = self._peak.value.at_least(Complex(a, b).larger_part)
        self._energy.value += a.fma(a, b * b)
        return Complex(a, b)

    def note(self, notes: Pointer) -> None:
        write_note(notes, Note.PEAK, self._peak.value)
        write_note(notes, Note.ENERGY, self._energy.value)
