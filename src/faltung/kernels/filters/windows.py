"""Gathering a window of an image with any number of axes, each with a padding mode of its own.

It is done through tables, which give the offset in x of each position on each axis.
"""

from __future__ import annotations

from dataclasses import dataclass
from operator import add

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import maximum, minimum, select
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.filters.sums import Rows
from faltung.kernels.window import padded_source
from faltung.problem.geometry import PADDING_MODES
from faltung.problem.nest import Shape, dot

_MISSING = -(1 << 56)  # any sum of offsets with it is under half of it


@dataclass(frozen=True)
class Line:
    """An axis of x, and what a filter reads around it. `mode` is its place in PADDING_MODES.

    Interleaved channels are part of the last axis, whose pixels then have `unit` elements. All
    else counts elements.
    """

    size: int
    stride: int
    unit: int
    before: int
    halo: int
    mode: int

    def inside(self, start: int, count: int) -> tuple[int, int]:
        """The part of a window that is not padding."""
        first = minimum(maximum(self.before - start, 0), count)
        return first, minimum(maximum(self.before + self.size - start, first), count)


@dataclass(frozen=True)
class Window:
    """`places` has room for a word for each position on each axis."""

    start: Pointer
    pitches: Shape
    places: Pointer
    fill: float


def gather(
    builder: Builder,
    x: Pointer,
    lines: tuple[Line, ...],
    corner: Shape,
    block: Shape,
    window: Window,
) -> None:
    """What a block of outputs reads. It may write one vector too far."""
    *counts, length = map(add, block, (line.halo for line in lines))
    tables, row = [window.places], lines[-1]
    for line, start, count in zip(lines, corner, counts, strict=False):
        _list_places(builder, tables[-1], line, start, count)
        tables.append(tables[-1] + count)
    first, end = row.inside(corner[-1], length)
    end = select(end - first < x.lanes, first, end)
    _list_places(builder, tables[-1], row, corner[-1], first)
    _list_places(builder, tables[-1] + first, row, corner[-1] + end, length - end)
    columns = _Columns(tables[-1], first, end, length, corner[-1] - row.before, row.stride)
    for index in builder.grid(counts[:-1]):
        plane = sum(table[i] for table, i in zip(tables, index, strict=False))
        target = Rows(window.start + dot(index, window.pitches[:-2]), window.pitches[-2])
        _gather_rows(builder, x, plane, tables[-2], counts[-1], columns, target, window.fill)


@routine
def _list_places(builder: Builder, table: Pointer, line: Line, start: int, count: int) -> None:
    for i in builder.range(count):
        position = start + i - line.before
        table[i] = position * line.stride
        with builder.when((position < 0) | (position >= line.size)):
            pixel = select(position < 0, -1 - (-1 - position) // line.unit, position // line.unit)
            for number, mode in enumerate(PADDING_MODES):
                with builder.when(line.mode == number):
                    source, exists = padded_source(pixel, line.size // line.unit, mode)
                    offset = (position + (source - pixel) * line.unit) * line.stride
                    table[i] = select(exists, offset, _MISSING)


@dataclass(frozen=True)
class _Columns:
    """Those from `first` to `end` are copied by vectors, and `edges` has the places of the rest."""

    edges: Pointer
    first: int
    end: int
    length: int
    origin: int
    stride: int


@routine
def _gather_rows(
    builder: Builder,
    x: Pointer,
    plane: int,
    places: Pointer,
    rows: int,
    columns: _Columns,
    target: Rows,
    fill: float,
) -> None:
    constant, lanes = builder.zero(x.dtype).like(fill), x.lanes
    first, end, stride = columns.first, columns.end, columns.stride
    for row in builder.range(rows):
        offset, copy = plane + places[row], target.at(row, 0)
        for missing in builder.branch(offset < _MISSING // 2):
            if missing:
                for column in builder.range(columns.length, step=lanes):
                    (copy + column).store(constant)
                continue
            _copy_edge(builder, x + offset, columns.edges, first, copy, constant)
            line = x + (offset + columns.origin * stride)
            with builder.when(first < end):
                (copy + first).store((line + first * stride).load(stride=stride))
                for column in builder.range(end - lanes, (first & -lanes) + lanes, lanes):
                    (copy + column).store((line + column * stride).load(stride=stride))
                (copy + (end - lanes)).store((line + (end - lanes) * stride).load(stride=stride))
            rest = columns.length - end
            _copy_edge(builder, x + offset, columns.edges + first, rest, copy + end, constant)


def _copy_edge(
    builder: Builder, line: Pointer, places: Pointer, count: int, target: Pointer, constant: Vector
) -> None:
    for i in builder.range(count):
        for missing in builder.branch(places[i] == _MISSING):
            (target + i).store(constant if missing else (line + places[i]).broadcast())


def restore_padding(
    builder: Builder, window: Window, extents: Shape, insides: list[tuple[int, int]]
) -> None:
    """Put the constant back around what is inside on each axis, where a pass has changed it."""
    (first, end), length = insides[-1], extents[-1]
    for index in builder.grid(extents[:-1]):
        stop, row = first, window.start + dot(index, window.pitches[:-1])
        for i, (low, high) in zip(index, insides, strict=False):
            stop = select((i < low) | (i >= high), end, stop)
        _fill(builder, row, stop, window.fill)
        _fill(builder, row + end, length - end, window.fill)


@routine
def _fill(builder: Builder, target: Pointer, length: int, fill: float) -> None:
    for start, count in builder.vectors(length, target.lanes):
        (target + start).store(builder.zero(target.dtype).like(fill), count)
