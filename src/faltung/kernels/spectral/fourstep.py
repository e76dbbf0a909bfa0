"""One long Fourier transform of real numbers, as a matrix: its columns, twiddles, and its rows.

The two halves of a plane are the real and imaginary parts of n complex numbers, whose polynomial is
evaluated where z^n = i. Those are the bins of a plain transform, each moved on by a quarter.

The matrix lies in strips of one vector of columns, [strip][row][element], so that a strip is a
transform in each lane. A vector of rows is transposed into a buffer to be one too. Spectra keep
those transposed squares where the untransposed ones were. Each routine does a piece of its work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import minimum, select
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.copies import transpose
from faltung.kernels.spectral.butterflies import Complex, Roots, transform
from faltung.problem.frozen import dataclass

WIDE = np.dtype(np.float64)
_STRIPS_AT_ONCE = 4  # so that whole cache lines of a plane are used
_ROWS_AHEAD, _STRIPS_AHEAD = 6, 2


def matrix_size(rows: int, columns: int) -> int:
    """A strip has a spare row, lest all fall into the same cache sets."""
    return 2 * (rows + 1) * columns


def tables_size(rows: int, columns: int, lanes: int) -> int:
    return 2 * columns + 2 * rows * (1 + lanes + columns // lanes)


@dataclass(frozen=True)
class Portion:
    """One of so many equal parts of some work."""

    index: int
    count: int

    def bounds(self, total: int) -> tuple[int, int]:
        return total * self.index // self.count, total * (self.index + 1) // self.count

    def of(self, builder: Builder, total: int) -> Iterator[int]:
        first, end = self.bounds(total)
        return builder.range(end, first)


@dataclass(frozen=True)
class Fourier:
    """Both sides are powers of two, from a vector on, and there are no more rows than columns.

    The tables hold the roots of unity, and each row's share of the quarter. Then for each vector of
    rows come the twiddles of the first vector of columns, and those of each strip's first column.
    The rest are products of the two.
    """

    rows: int
    columns: int
    tables: Pointer

    @property
    def lanes(self) -> int:
        return self.tables.lanes

    @property
    def strips(self) -> int:
        return self.columns // self.lanes

    @property
    def roots(self) -> Roots:
        return Roots(self.tables, self.columns)

    @property
    def twists(self) -> Roots:
        return Roots(self.tables + 2 * self.columns, self.rows)

    def at(self, matrix: Pointer, strip: int, row: int) -> Pointer:
        return matrix + (strip * (self.rows + 1) + row) * (2 * self.lanes)

    def twiddles(self, group: int) -> Pointer:
        return self.tables + 2 * (
            self.columns + self.rows + group * (self.lanes + self.strips) * self.lanes
        )

    def bands(self, builder: Builder, piece: Portion) -> Iterator[tuple[int, int]]:
        """Loop over a piece's strips, a few at a time: the first, and the end."""
        first, end = piece.bounds(self.strips)
        for strip in builder.range(end, first, _STRIPS_AT_ONCE):
            yield strip, minimum(strip + _STRIPS_AT_ONCE, end)

    def entries(
        self, builder: Builder, matrix: Pointer, plane: Pointer, band: tuple[int, int]
    ) -> Iterator[tuple[Pointer, list[Pointer], Complex]]:
        """Loop over a band's elements: each one's place, those of its parts, and its twist."""
        pitch, half = (self.rows + 1) * 2 * self.lanes, self.rows * self.columns
        for row in builder.range(self.rows):
            place, twist = builder.variable(self.at(matrix, band[0], row)), self.twists[row]
            line = plane + row * self.columns
            for column in builder.range(band[1] * self.lanes, band[0] * self.lanes, self.lanes):
                parts = [line + column, line + half + column]
                for part in parts:  # the hardware does not foresee such long strides
                    (part + _ROWS_AHEAD * self.columns).prefetch()
                yield place.value, parts, twist
                place.value += pitch

    def transform_band(
        self, builder: Builder, matrix: Pointer, band: tuple[int, int], inverse: bool
    ) -> None:
        for strip in builder.range(band[1], band[0]):
            transform(builder, self.at(matrix, strip, 0), self.rows, self.roots, inverse)


@routine
def fill_tables(builder: Builder, fourier: Fourier, piece: Portion) -> None:
    lanes, dtype = fourier.lanes, fourier.tables.dtype
    with builder.when(piece.index == 0):
        fourier.roots.fill(builder, 1.0)
        fourier.twists.fill(builder, 0.25)
    reversed_lanes = [int(f"{lane:0{lanes.bit_length() - 1}b}"[::-1], 2) for lane in range(lanes)]
    coarse = builder.constants(np.array(reversed_lanes, dtype)).load() * (fourier.rows // lanes)
    for group in piece.of(builder, fourier.rows // lanes):
        bins = coarse + _bit_reversed(builder, group, fourier.rows // lanes)
        turns = (bins + 0.25) / (fourier.rows * fourier.columns)
        for entry in builder.range(lanes + fourier.strips):
            column = select(entry < lanes, entry, (entry - lanes) * lanes)
            Complex.unit(turns * column).store(fourier.twiddles(group) + entry * 2 * lanes)


def _bit_reversed(builder: Builder, index: int, count: int) -> int:
    result, bit = builder.variable(0), builder.variable(1)
    with builder.loop() as leave_if:
        leave_if(bit.value == count)
        result.value = 2 * result.value + select(index & bit.value != 0, 1, 0)
        bit.value *= 2
    return result.value


def columns_forward(
    builder: Builder,
    fourier: Fourier,
    plane: Pointer,
    read: Callable[[Vector, Vector], Complex],
    matrix: Pointer,
    piece: Portion,
) -> None:
    """`read` makes an element of what the plane holds."""
    for band in fourier.bands(builder, piece):
        for place, (real, imaginary), twist in fourier.entries(builder, matrix, plane, band):
            read(real.load(), imaginary.load()).times(twist).store(place)
        fourier.transform_band(builder, matrix, band, False)


def columns_back(
    builder: Builder, fourier: Fourier, matrix: Pointer, plane: Pointer, piece: Portion
) -> Iterator[Complex]:
    """Loop over the elements as they go into the plane."""
    for band in fourier.bands(builder, piece):
        fourier.transform_band(builder, matrix, band, True)
        for place, (real, imaginary), twist in fourier.entries(builder, matrix, plane, band):
            value = Complex.load(place).times(twist, conjugate=True)
            real.store(value.real)
            imaginary.store(value.imaginary)
            yield value


@routine
def rows_to_spectrum(
    builder: Builder,
    fourier: Fourier,
    matrix: Pointer,
    buffer: Pointer,
    line: Pointer,
    piece: Portion,
) -> None:
    """In place, and scaled as the inverse transform needs. It raises `line` to the largest bin."""
    scale = 1 / builder.zero(matrix.dtype).like(fourier.rows * fourier.columns)
    largest = builder.variable(builder.zero(matrix.dtype))
    for group in piece.of(builder, fourier.rows // fourier.lanes):
        _rows_forward(builder, fourier, matrix, group, buffer)
        for offset, place in _bins(builder, fourier, group, buffer):
            value = Complex.load(place)
            value = Complex(value.real * scale, value.imaginary * scale)
            value.store(matrix + offset)
            largest.value = largest.value.at_least(value.larger_part)
    _raise(builder, line, largest.value)


def _raise(builder: Builder, line: Pointer, sizes: Vector) -> None:
    """A float64 that all pieces share. Positive numbers are ordered as their bits are."""
    own, shared = builder.stack(1, WIDE), line.cast(WORDS)
    own.store(builder.zero(WIDE).like(sizes.across_lanes(Vector.at_least).first()), count=1)
    with builder.loop() as leave_if:
        seen, bits = shared.atomic_load(), own.cast(WORDS)[0]
        leave_if(seen >= bits)
        shared.atomic_replace(seen, bits)


@dataclass(frozen=True)
class SpectralTerm:
    """Of a sum of products of spectra. `sums` hands that on from one term to the next."""

    spectrum: Pointer
    sums: Pointer
    line: Pointer  # is raised to the largest bin of the other factor
    index: int
    count: int


@routine
def multiply_rows(
    builder: Builder,
    fourier: Fourier,
    matrix: Pointer,
    term: SpectralTerm,
    buffer: Pointer,
    piece: Portion,
) -> None:
    """Rows go there and, after the last term, back while they are in the nearest cache."""
    ahead = _STRIPS_AHEAD * (fourier.rows + 1) * 2 * fourier.lanes
    largest = builder.variable(builder.zero(matrix.dtype))
    for group in piece.of(builder, fourier.rows // fourier.lanes):
        _rows_forward(builder, fourier, matrix, group, buffer)
        for alone in builder.branch(term.count == 1):
            for offset, place in _bins(builder, fourier, group, buffer):
                (term.spectrum + (offset + ahead)).prefetch()
                weight = Complex.load(term.spectrum + offset)
                (value := Complex.load(place)).times(weight, conjugate=True).store(place)
                largest.value = largest.value.at_least(value.larger_part)
                if not alone:
                    with builder.when(term.index > 0):
                        (Complex.load(place) + Complex.load(term.sums + offset)).store(place)
                    Complex.load(place).store(term.sums + offset)
        with builder.when(term.index == term.count - 1):
            _rows_back(builder, fourier, buffer, matrix, group)
    _raise(builder, term.line, largest.value)


def _bins(
    builder: Builder, fourier: Fourier, group: int, buffer: Pointer
) -> Iterator[tuple[int, Pointer]]:
    """Loop over a vector of rows: offsets in a spectrum, and places in the buffer."""
    lanes, element = fourier.lanes, 2 * fourier.lanes
    for strip in builder.range(fourier.strips):
        square = (strip * (fourier.rows + 1) + group * lanes) * element
        for offset in builder.range(lanes * element, step=element):
            yield square + offset, buffer + (strip * lanes * element + offset)


@routine
def _rows_forward(
    builder: Builder, fourier: Fourier, matrix: Pointer, group: int, buffer: Pointer
) -> None:
    for strip in builder.range(fourier.strips):
        square = buffer + strip * 2 * fourier.lanes**2
        ahead = fourier.at(matrix, strip + _STRIPS_AHEAD, group * fourier.lanes)
        for row in range(fourier.lanes):
            (ahead + row * 2 * fourier.lanes).prefetch()
        _transpose(fourier.at(matrix, strip, group * fourier.lanes), square)
        _twiddle(builder, fourier, group, strip, square, False)
    transform(builder, buffer, fourier.columns, fourier.roots, False)


def _rows_back(
    builder: Builder, fourier: Fourier, buffer: Pointer, matrix: Pointer, group: int
) -> None:
    transform(builder, buffer, fourier.columns, fourier.roots, True)
    for strip in builder.range(fourier.strips):
        square = buffer + strip * 2 * fourier.lanes**2
        _twiddle(builder, fourier, group, strip, square, True)
        _transpose(square, fourier.at(matrix, strip, group * fourier.lanes))


def _transpose(source: Pointer, target: Pointer) -> None:
    lanes = source.lanes
    for part in (0, lanes):
        offsets = [part + 2 * lanes * i for i in range(lanes)]
        rows: list[Vector] = transpose([(source + offset).load() for offset in offsets])
        for offset, row in zip(offsets, rows, strict=True):
            (target + offset).store(row)


def _twiddle(
    builder: Builder, fourier: Fourier, group: int, strip: int, square: Pointer, inverse: bool
) -> None:
    element, table = 2 * fourier.lanes, fourier.twiddles(group)
    first = Complex.load(table + (fourier.lanes + strip) * element)
    for offset in builder.range(fourier.lanes * element, step=element):
        twiddle = Complex.load(table + offset).times(first)
        Complex.load(square + offset).times(twiddle, inverse).store(square + offset)
