"""Multiplying one axis of an array of channel vectors by a small constant matrix."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from faltung.jit.arguments import Static
from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import is_known
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.transformed.circuits import Circuit
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dense_strides, dot

Row = Sequence[float]


@dataclass(frozen=True)
class Coefficients(Static):
    """With `terms`, it acts on each of those in a word. Results are divided by `divisor`."""

    rows: tuple[tuple[float, ...], ...]
    circuit: Circuit | None = None  # a quicker way to the same product
    terms: str | None = None
    divisor: int = 1

    def __hash__(self) -> int:
        return hash(self.rows[-1]) + len(self.rows)  # enough to tell them apart, at every plan


@dataclass(frozen=True)
class Matrix:
    """Its size is a run-time argument, so that one kernel's code drives matrices of any size."""

    coefficients: Coefficients
    height: int
    width: int

    @classmethod
    def of(cls, rows: Sequence[Row], circuit: Circuit | None = None) -> Matrix:
        return cls(Coefficients(tuple(map(tuple, rows)), circuit), len(rows), len(rows[0]))

    @property
    def transposed(self) -> Matrix:
        columns = tuple(zip(*self.coefficients.rows, strict=True))
        circuit = self.coefficients.circuit
        return Matrix(
            Coefficients(columns, circuit and circuit.transposed), self.width, self.height
        )


@dataclass(frozen=True)
class ChannelRuns:
    """Strided axes, each element a contiguous run of channels. The last axis counts items."""

    start: Pointer
    counts: Shape
    strides: Shape

    @classmethod
    def dense(cls, start: Pointer, counts: Shape, pitch: int) -> ChannelRuns:
        return cls(start, counts, dense_strides(counts, pitch))

    def in_tiles(self, length: int, distance: int, tiles: int) -> ChannelRuns:
        """See the one long row of a single item as many items, which may overlap."""
        strides = (*self.strides[:-1], distance * self.strides[-2])
        return ChannelRuns(self.start, (*self.counts[:-2], length, tiles), strides)

    def after(self, matrix: Matrix, axis: int) -> Shape:
        """The counts once an axis is transformed."""
        return (*self.counts[:axis], matrix.height, *self.counts[axis + 1 :])


def transform(
    builder: Builder,
    matrix: Matrix,
    axis: int,
    source: ChannelRuns,
    target: ChannelRuns,
    channels: int,
) -> None:
    """target = matrix @ source along an axis."""
    others = [other for other in range(len(source.counts)) if other != axis]
    others.sort(key=lambda other: not is_known(source.counts[other], 1))
    reads, writes = (tuple(a.strides[i] for i in (*others, axis)) for a in (source, target))
    counts = tuple(source.counts[other] for other in others)
    coefficients = matrix.coefficients
    _transform(builder, coefficients, counts, channels, source.start, reads, target.start, writes)


@routine
def _transform(
    builder: Builder,
    matrix: Coefficients,
    counts: Shape,
    channels: int,
    source: Pointer,
    reads: Shape,
    target: Pointer,
    writes: Shape,
) -> None:
    for index in builder.grid(counts):
        first, copy = source + dot(index, reads[:-1]), target + dot(index, writes[:-1])
        for channel in builder.range(channels, step=source.lanes):
            values = [(first + channel + j * reads[-1]).load() for j in range(len(matrix.rows[0]))]
            for i, result in enumerate(_product(matrix, values)):
                (copy + channel + i * writes[-1]).store(result)


def _product(matrix: Coefficients, values: list[Vector]) -> list[Vector]:
    if matrix.circuit:
        return matrix.circuit.run(values, _combine)
    if matrix.terms:
        terms = [value.as_bits_of(np.dtype(matrix.terms)) for value in values]
        return [result.as_bits_of(values[0].dtype) for result in apply(matrix.rows, terms)]
    return [_divided(result, matrix.divisor) for result in apply(matrix.rows, values)]


def _divided(multiple: Vector, divisor: int) -> Vector:
    """Modulo 2**32, an odd factor has an inverse. Each factor of two costs the result a bit."""
    twos = (divisor & -divisor).bit_length() - 1
    if divisor >> twos > 1:
        multiple *= pow(divisor >> twos, -1, 1 << 32)
    return multiple >> twos if twos else multiple


def apply(rows: Sequence[Row], values: list[Vector]) -> list[Vector]:
    """rows @ values. The rows or columns of the points +p and -p share their two halves."""
    if len(rows) < len(values) and (pairs := _mirrored(list(zip(*rows, strict=True)))):
        table, values = [list(row) for row in rows], list(values)
        for a, b in pairs:
            values[a], values[b] = values[a] + values[b], values[a] - values[b]
            for row in table:
                row[a], row[b] = (row[a] + row[b]) / 2, (row[a] - row[b]) / 2
        return [_combine(row, values) for row in table]
    results = {}
    for a, b in _mirrored(rows):
        even = _combine([(p + q) / 2 for p, q in zip(rows[a], rows[b], strict=True)], values)
        odd = [(p - q) / 2 for p, q in zip(rows[a], rows[b], strict=True)]
        # One factor of the odd half rides on the final FMAs for free.
        scale = next(c for c in reversed(odd) if c) if values[0].dtype.kind == "f" else 1
        half = _combine([c / scale for c in odd], values)
        results[a], results[b] = (_combine([1, s], [even, half]) for s in (scale, -scale))
    return [results.get(i) or _combine(row, values) for i, row in enumerate(rows)]


def _mirrored(rows: Sequence[Row]) -> list[tuple[int, int]]:
    """Pairs of rows that agree in some entries and are opposite in all the others."""

    def mirror(first: Row, second: Row) -> bool:
        entries = [(p, q) for p, q in zip(first, second, strict=True) if p or q]
        return {q / p if p else 0 for p, q in entries} == {1, -1}

    pairs: list[tuple[int, int]] = []
    for a, b in combinations(range(len(rows)), 2):
        if mirror(rows[a], rows[b]) and not any(a in pair or b in pair for pair in pairs):
            pairs.append((a, b))
    return pairs


def _combine(row: Row, values: list[Vector]) -> Vector:
    terms = [(c, value) for c, value in zip(row, values, strict=True) if c]
    (c, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if c == 1 else total * c
    for c, value in rest:
        total = total + value if c == 1 else total - value if c == -1 else value.fma(c, total)
    return total
