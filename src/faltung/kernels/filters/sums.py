"""Weighted sums of shifted rows. A table says where each tap lies, so any footprint will do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from faltung.jit.arguments import Static
from faltung.jit.builder import Builder, Variable
from faltung.jit.integers import minimum
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector


@dataclass(frozen=True)
class Form(Static):
    """The sums that are kept in registers, and how they are added up.

    Two `rows` share their loads, over runs of taps that lie a row apart. In one row, taps are
    added in the table's order, and are followed by pairs that share a weight: the second of a pair
    has the `sign`, which is 0 if there are none. Unless `fused`, each product is rounded.
    """

    rows: int
    vectors: int
    sign: int = 0
    fused: bool = True


@dataclass(frozen=True)
class Taps:
    """The table has two words an entry: a run's offset and length, and then a pair's offsets."""

    table: Pointer
    weights: Pointer
    runs: int
    pairs: int


@dataclass(frozen=True)
class Rows:
    start: Pointer
    pitch: int

    def at(self, row: int, column: int) -> Pointer:
        return self.start + (row * self.pitch + column)


def tiles(
    builder: Builder, form: Form, lanes: int, shape: tuple[int, int], inside: bool
) -> Iterator[tuple[int, int]]:
    """Their corners. The last ones jut out, or else step back to stay `inside`."""
    (rows, columns), width = shape, form.vectors * lanes
    for first in builder.range(rows, step=form.rows):
        row = minimum(first, rows - form.rows) if inside and form.rows > 1 else first
        for column in builder.range(columns, step=width):
            yield row, minimum(column, columns - width) if inside else column


def sum_tile(builder: Builder, form: Form, taps: Taps, source: Rows) -> list[list[Vector]]:
    """No offset is negative, so the sums may be stored where the source starts."""
    zero = builder.zero(source.start.dtype)
    sums = [[builder.variable(zero) for _ in range(form.vectors)] for _ in range(form.rows)]
    entry, weight = builder.variable(taps.table), builder.variable(taps.weights)

    def next_weight() -> Vector:
        weight.value += 1
        return (weight.value + -1).broadcast()

    def add(
        line: Pointer, *uses: tuple[list[Variable[Vector]], Vector], other: Pointer | None = None
    ) -> None:
        for i in range(form.vectors):
            x = (line + i * zero.lanes).load()
            if other:
                partner = (other + i * zero.lanes).load()
                x = x + partner if form.sign > 0 else x - partner
            for row, w in uses:
                row[i].value = x.fma(w, row[i].value) if form.fused else x * w + row[i].value

    for _ in builder.range(taps.runs):
        line = builder.variable(source.start + entry.value[0])
        earlier = builder.variable(next_weight())
        add(line.value, (sums[0], earlier.value))
        if form.rows == 2:
            for _ in builder.range(entry.value[1], 1):
                line.value += source.pitch
                later = next_weight()
                add(line.value, (sums[0], later), (sums[1], earlier.value))
                earlier.value = later
            add(line.value + source.pitch, (sums[1], earlier.value))
        entry.value += 2
    for _ in builder.range(taps.pairs) if form.sign else ():
        first, second = (source.start + entry.value[i] for i in (0, 1))
        add(first, (sums[0], next_weight()), other=second)
        entry.value += 2
    return [[total.value for total in row] for row in sums]
