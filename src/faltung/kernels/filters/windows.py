"""Gathering a window of an image with any number of axes, each with a padding mode of its own.

It is done through tables, which give the offset in x of each position on each axis.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import add, sub
from typing import Any

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import (
    Const,
    ceil_div,
    is_known,
    maximum,
    minimum,
    round_up,
    select,
    unravel,
)
from faltung.jit.pointers import Pointer
from faltung.kernels.copies import copy_rows, deinterleaved
from faltung.kernels.filters.sums import Rows
from faltung.kernels.window import ONE_CHANNEL, padded_source
from faltung.problem.frozen import dataclass
from faltung.problem.geometry import PADDING_MODES
from faltung.problem.nest import Box, Shape, dot

_MISSING = -(1 << 56)  # any sum of offsets with it is under half of it


@dataclass(frozen=True)
class Cut:
    """An axis of y in nearly equal pieces, none of them shorter than its `grain`."""

    outputs: int
    pieces: int
    grain: int

    def start(self, piece: int) -> int:
        whole = self.outputs // self.grain * piece // self.pieces * self.grain
        return select(piece == self.pieces, self.outputs, whole)

    @property
    def longest(self) -> int:
        whole = ceil_div(self.outputs // self.grain, self.pieces)
        return whole * self.grain + self.outputs % self.grain


def block_of(cuts: tuple[Cut, ...], task: int) -> Box:
    position = unravel(task, [cut.pieces for cut in cuts])
    starts, ends = (
        [cut.start(i + n) for cut, i in zip(cuts, position, strict=True)] for n in (0, 1)
    )
    return Box(tuple(starts), tuple(map(sub, ends, starts)))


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
    """`places` has room for a word for each position on each axis.

    If each pixel of x is some `planes` of channels side by side, those go a `distance` apart.
    """

    start: Pointer
    pitches: Shape
    places: Pointer
    fill: float
    planes: int = ONE_CHANNEL
    distance: int = 0


def parts_of(
    builder: Builder, block: Box, lines: tuple[Line, ...], width: int
) -> Iterator[tuple[Box, Any]]:
    """Loop over the middle of a block's rows and then their ends, and say of each part whether it
    reads no padding. None is narrower than `width`. The lines are those of the last axes."""
    *outer, (row, start, length) = zip(
        lines, block.start[-len(lines) :], block.extents[-len(lines) :], strict=True
    )
    first, end = row.inside(start, length + row.halo)
    left = round_up(first, width)
    right = select(end == length + row.halo, length, minimum(end - row.halo, length - width))
    unpadded: Any = right - left >= width
    for line, at, count in outer:
        unpadded &= (at >= line.before) & (at + count + line.halo <= line.before + line.size)
    left, right = select(unpadded, left, 0), select(unpadded, right, length)
    for part in builder.range(3):
        low = select(part == 0, left, select(part == 1, 0, right))
        high = select(part == 0, right, select(part == 1, left, length))
        with builder.when(low < high):
            box = Box((*block.start[:-1], start + low), (*block.extents[:-1], high - low))
            yield box, unpadded & (part == 0)


def gather(
    builder: Builder,
    x: Pointer,
    lines: tuple[Line, ...],
    corner: Shape,
    block: Shape,
    window: Window,
) -> None:
    """What a block of outputs reads. It may write one vector too far.

    If x is known to be contiguous across the rows, their insides are skipped, and then transposed.
    """
    *counts, length = map(add, block, (line.halo for line in lines))
    tables, row = [window.places], lines[-1]
    for line, start, count in zip(lines, corner, counts, strict=False):
        _list_places(builder, tables[-1], line, start, count)
        tables.append(tables[-1] + count)
    first, end = row.inside(corner[-1], length)
    across = next((i for i, line in enumerate(lines[:-1]) if is_known(line.stride, 1)), None)
    end = select(
        end - first < x.lanes, first, end if across is None else end - (end - first) % x.lanes
    )
    _list_places(builder, tables[-1], row, corner[-1], first)
    _list_places(builder, tables[-1] + first, row, corner[-1] + end, length - end)
    columns = _Columns(tables[-1], first, end, length, corner[-1] - row.before, row.stride)
    low, high = (0, 0) if across is None else lines[across].inside(corner[across], counts[across])
    for index in builder.grid(counts[:-1]):
        plane = sum(table[i] for table, i in zip(tables, index, strict=False))
        rows_start = window.start + dot(index, window.pitches[:-2])
        skipped = low, high
        if across is not None and across < len(index):
            skipped = 0, select((index[across] >= low) & (index[across] < high), counts[-1], 0)
        target = replace(window, start=rows_start, pitches=window.pitches[-2:])
        _gather_rows(builder, x, plane, tables[-2], counts[-1], skipped, columns, target)
    if across is not None:
        for index in builder.grid([1 if i == across else n for i, n in enumerate(counts)]):
            place = [low if i == across else at for i, at in enumerate(index)]
            offset = sum(table[i] for table, i in zip(tables, place, strict=False))
            with builder.when((low < high) & (first < end) & (offset > _MISSING // 2)):
                source = x + (offset + (columns.origin + first) * row.stride)
                rows = Rows(
                    window.start + dot((*place, first), window.pitches), window.pitches[across]
                )
                _transpose(builder, source, row.stride, rows, (high - low, end - first))


@routine
def _transpose(
    builder: Builder, source: Pointer, stride: int, target: Rows, shape: tuple[int, int]
) -> None:
    copy_rows(builder, source, (Const(1), stride), target.start, target.pitch, shape)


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
    skipped: tuple[int, int],
    columns: _Columns,
    window: Window,
) -> None:
    constant, lanes = builder.zero(x.dtype).like(window.fill), x.lanes
    first, end, stride = columns.first, columns.end, columns.stride
    planes = [window.start + c * window.distance for c in range(window.planes)]

    def copy_vector(line: Pointer, column: int, at: int) -> None:
        source = line + column * stride
        if len(planes) == 1:
            vectors = [source.load(stride=stride)]
        else:
            vectors = deinterleaved([(source + c * lanes).load() for c in range(len(planes))])
        for target, vector in zip(planes, vectors, strict=True):
            (target + at + column).store(vector)

    def copy_edge(line: Pointer, edge: Pointer, count: int, at: int) -> None:
        for i in builder.range(count):
            for missing in builder.branch(edge[i] == _MISSING):
                for c, target in enumerate(planes):
                    (target + at + i).store(
                        constant if missing else (line + edge[i] + c).broadcast()
                    )

    for row in builder.range(rows):
        offset, at = plane + places[row], row * window.pitches[0]
        for missing in builder.branch(offset < _MISSING // 2):
            if missing:
                for column in builder.range(columns.length, step=lanes):
                    for target in planes:
                        (target + at + column).store(constant)
                continue
            copy_edge(x + offset, columns.edges, first, at)
            with builder.when((first < end) & ((row < skipped[0]) | (row >= skipped[1]))):
                line = x + (offset + columns.origin * stride)
                copy_vector(line, first, at)
                for column in builder.range(end - lanes, (first & -lanes) + lanes, lanes):
                    copy_vector(line, column, at)
                copy_vector(line, end - lanes, at)
            copy_edge(x + offset, columns.edges + first, columns.length - end, at + end)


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
