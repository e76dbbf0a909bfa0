"""Pooling and resizing with vectors along the last axis, for channels-first tensors.

The methods and the operands are those of `stencil.py`, and the other axes are taken as there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, cast

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, maximum, minimum, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.formulas import evaluate
from faltung.kernels.stencil import LOWEST_PLACE, Interpolation, Pooling, PoolWindow
from faltung.problem.formula import Formula
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dot

LINES = 2560  # inputs that a pool keeps on the stack
# The outputs in a task's row, whose tables are there too. A resize goes by its width.
POOLED_COLUMNS, RESIZED_COLUMNS = 1024, {1: 4096, 2: 1280, 4: 768}
PICKED_STRIDES = 1, 2, 3, 4  # A pool picks such outputs out of whole vectors. Others it gathers.
_INDICES = np.dtype(np.int32)


@dataclass(frozen=True)
class Rows:
    """The method's axes come after the plain ones, and the last is contiguous in x and y.

    A task is a block of the last two axes. Each vector of outputs comes from so many neighbouring
    vectors of inputs as `sources` says, or is gathered if that is 0. A resize `is_narrow` if a row
    of x is shorter than a vector.
    """

    dtype: np.dtype[Any]
    storages: tuple[Storage | None, ...]  # of y and of x
    method: Pooling | Interpolation
    before: Formula
    after: Formula
    extents: Shape
    block: tuple[int, int]
    x_strides: Shape
    y_strides: Shape
    plain: int
    sources: Const
    is_narrow: bool
    ahead: tuple[int, int]  # elements of y and of x, to the place that is prefetched

    @property
    def grid(self) -> Shape:
        return (*self.extents[:-2], *map(ceil_div, self.extents[-2:], self.block))


class _Task:
    """`columns` outputs from the `first` on, in each of the rows from `top` up to `bottom`."""

    def __init__(self, builder: Builder, worker: Worker, rows: Rows, number: int) -> None:
        self._builder, self._rows = builder, rows
        self._y, self._x = (
            worker.operand(builder, slot, rows.dtype).cast(rows.dtype, storage)
            for slot, storage in enumerate(rows.storages, 1)
        )
        *self._outer, band, panel = unravel(number, rows.grid)
        self.top, self.first = band * rows.block[0], panel * rows.block[1]
        self.bottom = minimum(self.top + rows.block[0], rows.extents[-2])
        self.columns = minimum(rows.block[1], rows.extents[-1] - self.first)

    def source(self, row: int, tables: Any = None) -> tuple[Pointer, list[Any]]:
        """The plane of x, and the row's inputs on each axis before the last."""
        rows, plain, index = self._rows, self._rows.plain, (*self._outer, row)
        return self._x + dot(index[:plain], rows.x_strides[:plain]), [
            rows.method.locate(self._builder, tables, axis - plain, index[axis], step)
            for axis, step in enumerate(rows.x_strides)
            if axis >= plain
        ]

    def target(self, row: int) -> Pointer:
        return self._y + (dot((*self._outer, row), self._rows.y_strides) + self.first)

    def read(self, vectors: int, count: int | None, place: Pointer) -> list[Vector]:
        values = [(place + j * place.lanes).load(count) for j in range(vectors)]
        return [evaluate(self._rows.before, [value], value.like(0.0)) for value in values]

    def write(
        self, place: Pointer, values: Sequence[Vector], count: int | None, repeats: int = 1
    ) -> None:
        """Neighbouring vectors, of one of so many rows that are written side by side."""
        rows, lanes = self._rows, place.lanes
        for j, value in enumerate(values):
            (place + (rows.ahead[0] * repeats + j * lanes)).prefetch()
            (place + j * lanes).store(evaluate(rows.after, [value], value.like(0.0)), count)


def pool_rows_kernel(builder: Builder, worker: Worker, rows: Rows) -> None:
    """The other axes are pooled into padded lines, and the window then slides along those.

    A few rows take each step together, since a load must wait for the recent stores that it spans.
    """
    pooling: Any = rows.method
    window, is_mean, zero = pooling.axes[-1], pooling.kind == "mean", builder.zero(rows.dtype)
    upright = replace(pooling, kind="sum") if is_mean else pooling
    neutral, combine = pooling.reduction(rows.storages[1])
    lines, counts = (builder.stack(n, rows.dtype) for n in (LINES, POOLED_COLUMNS * is_mean))
    lanes = lines.lanes

    def slide(line: Pointer, column: int, vectors: int) -> list[Vector]:
        return _slid(builder, line + column * window.stride, vectors, window, rows.sources, combine)

    def fill_line(task: _Task, row: int, start: int, length: int, line: Pointer) -> None:
        plane, spans = task.source(row)
        below = sum(span.offset + span.length * span.step for span in spans[-1:])
        for at, vectors, count in _runs(builder, length, lanes):
            place, read = plane + (start + at), partial(task.read, vectors, count)
            coming = place + (below + rows.ahead[1])
            for j, total in enumerate(upright.combine(builder, spans, place, read, vectors)):
                (coming + j * lanes).prefetch()
                (line + (at + j * lanes)).store(total, count)

    def finish(task: _Task, row: int, line: Pointer) -> None:
        target = task.target(row)
        counted = prod(span.counted for span in task.source(row)[1]) if is_mean else 1
        for at, vectors, count in _runs(builder, task.columns, lanes):
            totals = slide(line, at, vectors)
            for j in range(vectors * is_mean):
                totals[j] /= ((counts + (at + j * lanes)).load() * counted).at_least(1.0)
            task.write(target + at, totals, count)

    for number in worker.tasks(builder):
        task = _Task(builder, worker, rows, number)
        start = task.first * window.stride - window.before  # the input at the start of a line
        length = line_length(window, task.columns, lanes)
        low = minimum(maximum(-start, 0), length)
        high = maximum(minimum(window.size - start, length), low)
        if is_mean:  # what each output counts is the sum over a line of ones
            ones = (low, high) if window.end is None else (0, minimum(window.end - start, length))
            _fill(builder, lines, 0, length, zero)
            _fill(builder, lines, *ones, zero.like(1.0))
            for column in builder.range(task.columns, step=lanes):
                (counts + column).store(slide(lines, column, 1)[0])
        together = minimum(LINES // length, task.bottom - task.top)
        _fill(builder, lines, 0, together * length, zero.like(neutral))
        for top in builder.range(task.bottom, task.top, together):
            height = minimum(together, task.bottom - top)
            for i in builder.range(height):
                fill_line(task, top + i, start + low, high - low, lines + (i * length + low))
            for i in builder.range(height):
                finish(task, top + i, lines + i * length)


def line_length(window: PoolWindow, columns: int, lanes: int) -> int:
    """What the whole vectors that cover so many outputs read."""
    return ceil_div(columns, lanes) * lanes * window.stride + (window.taps - 1) * window.dilation


def resize_rows_kernel(builder: Builder, worker: Worker, rows: Rows) -> None:
    """Each vector of outputs picks its taps out of a few neighbouring vectors of inputs.

    A task first works out where those start, and each tap's lanes and weights.
    """
    method: Any = rows.method
    tables = worker.operand(builder, 3, WORDS), worker.operand(builder, 4, rows.dtype)
    words, fractions = (table + method.firsts[-1] for table in tables)
    short_words, lanes = worker.operand(builder, 5, _INDICES), fractions.lanes
    size, taps, back = method.sizes[-1], range(method.width), (method.width - 1) // 2
    last_start = 0 if rows.is_narrow else size - rows.sources * lanes
    most = RESIZED_COLUMNS[method.width]
    starts = builder.stack(most // lanes)
    picks = [builder.stack(most, _INDICES) for _ in taps]
    weights = [builder.stack(most, rows.dtype) for _ in taps if method.width > 1]

    def prepare(at: int, column: int, count: int | None) -> None:
        start = minimum(maximum(words[column] // 2 + (LOWEST_PLACE - back), 0), last_start)
        starts[at // lanes], word = start, (short_words + column).load(count)
        floor, is_between = (word >> 1) + LOWEST_PLACE, word & 1
        for tap, table in enumerate(picks):
            place = floor + is_between * (tap - back)
            (table + at).store(place.at_least(0).at_most(size - 1) - start)
        values = method.weights((fractions + column).load(count)) if weights else ()
        for table, value in zip(weights, values, strict=True):
            (table + at).store(value)

    def interpolate(task: _Task, at: int, row: Pointer) -> Vector:
        (row + rows.ahead[1]).prefetch()
        inputs = task.read(rows.sources, size if rows.is_narrow else None, row)
        values = [_picked(inputs, (table + at).load()) for table in picks]
        return cast(Vector, method.blend(values, [(table + at).load() for table in weights]))

    def alike(task: _Task, row: int) -> int:
        """How many rows from this one on read the same inputs."""
        if len(method.sizes) == 1:
            return 1
        own, end = tables[0] + method.firsts[-2], builder.variable(row + 1)
        with builder.loop() as leave_if:
            leave_if(end.value == task.bottom)
            leave_if(own[end.value] != own[row])
            end.value += 1
        return end.value - row

    for number in worker.tasks(builder):
        task = _Task(builder, worker, rows, number)
        for at, count in builder.vectors(task.columns, lanes):
            prepare(at, task.first + at, count)
        row = builder.variable(task.top)
        with builder.loop() as leave_if:
            leave_if(row.value == task.bottom)
            (plane, located), target = task.source(row.value, tables), task.target(row.value)
            repeats = alike(task, row.value)
            offsets = list(map(sum, product(*(axis.offsets for axis in located))))
            for first, vectors, count in _runs(builder, task.columns, lanes, 4 // method.width):
                along_rows = [
                    [interpolate(task, at, plane + (starts[at // lanes] + by)) for by in offsets]
                    for at in (first + j * lanes for j in range(vectors))
                ]
                for repeat in builder.range(repeats):
                    shares = [axis.weights for axis in located[:-1]]
                    if located and weights:
                        fraction = tables[1] + (method.firsts[-2] + row.value + repeat)
                        shares.append(method.weights(fraction.broadcast()))
                    values = [method.blend_all(each, shares) for each in along_rows]
                    task.write(
                        target + (first + repeat * rows.y_strides[-1]), values, count, repeats
                    )
            row.value += repeats


def _runs(
    builder: Builder, length: int, lanes: int, at_once: int = 4
) -> Iterator[tuple[int, int, int | None]]:
    """Cover it by (start, vectors, lanes of the last one or None)."""
    bulk = 0
    if at_once > 1:
        bulk = length // (at_once * lanes) * (at_once * lanes)
        for start in builder.range(bulk, step=at_once * lanes):
            yield start, at_once, None
    for start, count in builder.vectors(length - bulk, lanes):
        yield bulk + start, 1, count


def _fill(builder: Builder, line: Pointer, start: int, stop: int, value: Vector) -> None:
    for at, count in builder.vectors(maximum(stop - start, 0), line.lanes):
        (line + (start + at)).store(value, count)


def _slid(
    builder: Builder,
    line: Pointer,
    vectors: int,
    window: PoolWindow,
    sources: int,
    combine: Callable[[Vector, Vector], Vector],
) -> list[Vector]:
    """With `sources`, it pools at every input, and then keeps one result in so many."""
    lanes, stride = line.lanes, 1 if sources else window.stride

    def read(tap: Pointer) -> list[Vector]:
        starts = range(0, vectors * max(sources, 1) * lanes, lanes)
        return [(tap + start * stride).load(None, stride) for start in starts]

    totals, tap = list(map(builder.variable, read(line))), builder.variable(line)
    for _ in builder.range(window.taps, 1):
        tap.value += window.dilation
        for total, value in zip(totals, read(tap.value), strict=True):
            total.value = combine(total.value, value)
    results, step = [total.value for total in totals], max(sources, 1)
    return [_thinned(results[j * step : (j + 1) * step]) for j in range(vectors)]


def _thinned(vectors: Sequence[Vector]) -> Vector:
    """Of n vectors, every nth lane."""
    result, lanes, step = vectors[0], vectors[0].lanes, len(vectors)
    picks = [lane * step % lanes for lane in range(lanes)]
    for number, other in enumerate(vectors[1:], 1):
        sources = (lane * step // lanes for lane in range(lanes))
        picks = [pick + lanes * (each == number) for pick, each in zip(picks, sources, strict=True)]
        result = result.shuffle(other, picks)
        picks = [lane if lane * step // lanes <= number else picks[lane] for lane in range(lanes)]
    return result


def _picked(vectors: Sequence[Vector], picks: Vector) -> Vector:
    """The lanes of the vectors are numbered consecutively."""
    result = vectors[0].permuted(picks)
    for number, other in enumerate(vectors[1:], 1):
        result = result.where(picks > number * picks.lanes - 1, other.permuted(picks))
    return result
