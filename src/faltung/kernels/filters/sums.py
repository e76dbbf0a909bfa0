"""Weighted sums of shifted rows. A table says where each tap lies, so any footprint will do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import numpy as np

from faltung.jit.arguments import Static
from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import minimum
from faltung.jit.pointers import Pointer
from faltung.jit.storage import Storage
from faltung.jit.vectors import ROUNDER, Vector
from faltung.kernels.filters.endings import Ending
from faltung.problem.dtypes import INT32
from faltung.problem.frozen import dataclass
from faltung.system.caches import CACHE_LINE

_MOST_ROWS_IN_PLACE, _FEWEST_TILES_IN_PLACE = 5, 8
WIDE = np.dtype(np.float64)
MOST_SETS = 3  # with their weights and an input, they fill 16 registers


@dataclass(frozen=True)
class Form(Static):
    """The sums that are kept in registers, and how they are added up.

    Several `sets` of `vectors` lie a step apart, and share their loads over runs of taps that do
    too. A step is a row or, `abreast`, a vector. No run has fewer taps than `sets` - 1.

    A single set adds its taps in the table's order, and then pairs that share a weight. The second
    of a pair has the `sign`, which is 0 if there are none. Unless `fused`, products are rounded.
    """

    sets: int
    vectors: int
    abreast: bool = False
    sign: int = 0
    fused: bool = True

    @property
    def rows(self) -> int:
        return 1 if self.abreast else self.sets

    @property
    def columns(self) -> int:
        """In vectors."""
        return self.sets * self.vectors // self.rows


def pays_in_place(form: Form, rows: int, vectors: int) -> bool:
    """Rather than in a window, for outputs that read so many rows, which are so long.

    Rows of x may all fall into one set of the cache, and their ends are gathered anyway.
    """
    return rows <= _MOST_ROWS_IN_PLACE and vectors >= _FEWEST_TILES_IN_PLACE * form.columns


def form_for(shortest_run: int, abreast: bool) -> Form:
    """With 0, taps form no runs."""
    return Form(min(1 + shortest_run, MOST_SETS), 4, abreast) if shortest_run else Form(1, 8)


@dataclass(frozen=True)
class Taps:
    """The table has two words an entry: a run's offset and length, and then a pair's offsets."""

    table: Pointer
    weights: Pointer
    runs: int
    pairs: int


@dataclass(frozen=True)
class Doubts:
    """Sums in float32 that will be truncated are taken again, with these taps and in float64, if
    they round to a whole number on a grid of so many `parts`, a power of two."""

    form: Form
    taps: Taps
    parts: int

    def fraction(self, total: Vector) -> Vector:
        """In parts, as an integer."""
        return total.fma(self.parts, ROUNDER).as_bits_of(INT32) & self.parts - 1


@dataclass(frozen=True)
class Rows:
    start: Pointer
    pitch: int

    def at(self, row: int, column: int) -> Pointer:
        return self.start + (row * self.pitch + column)


@dataclass(frozen=True)
class Walk:
    """Over so many outputs. The last tiles jut out, or else step back to stay `inside`.

    Tiles that go `downwards` find most of their rows in L1. Meanwhile, as much is fetched `ahead`
    of some other rows, which will be needed soon.
    """

    rows: int
    columns: int
    inside: bool
    downwards: bool
    ahead: tuple[Rows, ...]

    def corners(self, builder: Builder, height: int, width: int) -> Iterator[tuple[int, ...]]:
        def starts(extent: int, step: int) -> Iterator[int]:
            for first in builder.range(extent, step=step):
                yield minimum(first, extent - step) if self.inside and step > 1 else first

        order = -1 if self.downwards else 1
        outer, inner = [(self.rows, height), (self.columns, width)][::order]
        for first in starts(*outer):
            for second in starts(*inner):
                yield (first, second)[::order]


@routine
def sum_rows(
    builder: Builder,
    form: Form,
    taps: Taps,
    source: Rows,
    ending: Ending,
    target: Rows,
    walk: Walk,
    doubts: Doubts | None,
) -> None:
    """No offset is negative, so unless tiles step back the target may be the source."""
    lanes = source.start.lanes
    for row, column in walk.corners(builder, form.rows, form.columns * lanes):
        for rows, i in product(walk.ahead, range(form.rows)):
            for line in range(0, form.columns * lanes, CACHE_LINE // rows.start.itemsize):
                (rows.at(row + i, column) + line).prefetch()
        corner = Rows(source.at(row, column), source.pitch)
        tile = _sum_tile(builder, form, taps, corner)
        for i, sums in enumerate(_settled(builder, tile, corner, doubts) if doubts else tile):
            results = [ending.applied(v, corner.at(i, j * lanes)) for j, v in enumerate(sums)]
            target.at(row + i, column).store_all(results)


def _sum_tile(builder: Builder, form: Form, taps: Taps, source: Rows) -> list[list[Vector]]:
    """Row by row."""
    zero, lanes = builder.zero(source.start.dtype), source.start.lanes
    step, gap = (lanes, form.sets * lanes) if form.abreast else (source.pitch, lanes)
    sums = [[builder.variable(zero) for _ in range(form.vectors)] for _ in range(form.sets)]
    entry, weight = builder.variable(taps.table), builder.variable(taps.weights)

    def next_weight() -> Vector:
        weight.value += 1
        return (weight.value + -1).broadcast()

    def add(line: Pointer, weights: Sequence[Vector | None], other: Pointer | None = None) -> None:
        """With a weight for each set that has a tap there."""
        for i in range(form.vectors):
            x = (line + i * gap).load()
            if other:
                partner = (other + i * gap).load()
                x = x + partner if form.sign > 0 else x - partner
            for totals, w in zip(sums, weights, strict=False):
                if w is not None:
                    total = x.fma(w, totals[i].value) if form.fused else x * w + totals[i].value
                    totals[i].value = total.pinned() if form.sets > 2 else total

    for _ in builder.range(taps.runs):
        line, latest = builder.variable(source.start + entry.value[0]), list[Vector]()
        for _ in range(max(form.sets - 1, 1)):
            latest.insert(0, next_weight())
            add(line.value, latest)
            line.value += step
        if form.sets > 1:
            held = list(map(builder.variable, latest))
            for _ in builder.range(entry.value[1], len(held)):
                latest = [next_weight(), *(each.value for each in held)]
                add(line.value, latest)
                line.value += step
                for each, value in zip(held, latest, strict=False):
                    each.value = value
            for done in range(1, form.sets):
                add(line.value, [*[None] * done, *(each.value for each in held)])
                line.value += step
        entry.value += 2
    for _ in builder.range(taps.pairs) if form.sign else ():
        first, second = (source.start + entry.value[i] for i in (0, 1))
        add(first, [next_weight()], second)
        entry.value += 2
    rows = [[total.value for total in totals] for totals in sums]
    return [[v for column in zip(*rows, strict=True) for v in column]] if form.abreast else rows


def _settled(
    builder: Builder, tile: list[list[Vector]], source: Rows, doubts: Doubts
) -> list[list[Vector]]:
    flat = [total for row in tile for total in row]
    sums, cells = (
        list(map(builder.variable, flat)),
        builder.stack(len(flat) * flat[0].lanes, flat[0].dtype),
    )
    with builder.when(reduce(Vector.at_most, map(doubts.fraction, flat)).equals(0).any()):
        cells.store_all(flat)
        _sum_again(builder, doubts, source, len(tile), len(tile[0]) * cells.lanes, cells)
        for i, total in enumerate(sums):
            total.value = (cells + i * cells.lanes).load()
    values = (total.value for total in sums)
    return [[next(values) for _ in row] for row in tile]


@routine
def _sum_again(
    builder: Builder, doubts: Doubts, source: Rows, rows: int, columns: int, sums: Pointer
) -> None:
    narrow, whole = Storage(sums.dtype.name), Storage("int32", truncates=True)
    for row in builder.range(rows):
        for column in builder.range(columns, step=sums.lanes):
            cell = sums + (row * columns + column)
            jumps = abs(total := cell.load()) > 0.5  # truncation does not at zero
            with builder.when((doubts.fraction(total).equals(0) & jumps).any()):
                wide = Rows(source.at(row, column).cast(WIDE, narrow), 0)
                (halves,) = _sum_tile(builder, replace(doubts.form, vectors=2), doubts.taps, wide)
                cell.cast(WIDE, narrow).store_all([whole.round_trip(half) for half in halves])
