"""A formula at every element of strided arrays, and its reduction over some of their axes.

The operands are the workspace, the result, and then the formula's. Vectors lie along the last axis.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, is_known, minimum, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Mask, Vector
from faltung.kernels import functions
from faltung.kernels.copies import copy_rows
from faltung.kernels.formulas import evaluate
from faltung.kernels.operands import block_at
from faltung.problem.formula import Formula
from faltung.problem.nest import Shape, dot

SQUARE = 32  # the side of a block in which operands are transposed
MOST_TRANSPOSED = 3  # their squares stand on the stack
_RUN = 64  # terms in the inner of two running sums, for accuracy
REDUCTIONS: dict[str, tuple[float, Callable[[Vector, Vector], Vector]]] = {
    "sum": (0.0, operator.add),
    "prod": (1.0, operator.mul),
    "max": (-math.inf, functions.maximum),
    "min": (math.inf, functions.minimum),
}


@dataclass(frozen=True)
class Sweep:
    """`storages` and `strides` are the result's, then each operand's.

    A task is a block of the last axes.
    """

    dtype: np.dtype[Any]
    storages: tuple[Storage | None, ...]
    formula: Formula
    extents: Shape
    block: Shape
    strides: tuple[Shape, ...]

    @property
    def grid(self) -> Shape:
        outer = len(self.extents) - len(self.block)
        return (*self.extents[:outer], *map(ceil_div, self.extents[outer:], self.block))

    def corners(self, builder: Builder, worker: Worker, task: int) -> tuple[list[Pointer], Shape]:
        """Where a task's block starts in each array, and its extents."""
        position, outer = unravel(task, self.grid), len(self.extents) - len(self.block)
        box = block_at(position[outer:], self.block, self.extents[outer:])
        start = (*position[:outer], *box.start)
        return [
            worker.operand(builder, slot, self.dtype).cast(self.dtype, storage) + dot(start, by)
            for slot, (storage, by) in enumerate(zip(self.storages, self.strides, strict=True), 1)
        ], box.extents

    def value(
        self, builder: Builder, lines: Sequence[tuple[Pointer, int]], start: int, count: int | None
    ) -> Vector:
        """The formula at one vector of some lines, each given with its stride."""
        operands = [
            line.broadcast() if is_known(step, 0) else (line + start * step).load(count, step)
            for line, step in lines
        ]
        return evaluate(self.formula, operands, builder.zero(self.dtype))


def map_kernel(builder: Builder, worker: Worker, sweep: Sweep) -> None:
    """A block has three axes."""
    for task in worker.tasks(builder):
        corners, (planes, rows, columns) = sweep.corners(builder, worker, task)
        for plane in builder.range(planes):
            places = [c + plane * by[-3] for c, by in zip(corners, sweep.strides, strict=True)]
            _map_plane(builder, sweep, places, (rows, columns), worker.scratch(builder))


def _map_plane(
    builder: Builder, sweep: Sweep, places: list[Pointer], shape: tuple[int, int], scratch: Pointer
) -> None:
    """An operand that is known to be contiguous from row to row is transposed first."""
    (y, *corners), (rows, columns) = places, shape
    (*_, y_row, y_column), square = sweep.strides[0], scratch.cast(sweep.dtype)
    operands = []
    for corner, (*_, by_row, by_column) in zip(corners, sweep.strides[1:], strict=True):
        if is_known(by_row, 1):
            copy_rows(builder, corner, (by_row, by_column), square, SQUARE, shape)
            corner, by_row, by_column, square = square, SQUARE, Const(1), square + SQUARE**2
        operands.append((corner, by_row, by_column))
    for row in builder.range(rows):
        lines = [(corner + row * by_row, by_column) for corner, by_row, by_column in operands]
        line = y + row * y_row
        for start, count in builder.vectors(columns, y.lanes):
            value = sweep.value(builder, lines, start, count)
            (line + start * y_column).store(value, count, y_column)


@dataclass(frozen=True)
class Reduced:
    """The axes that are reduced, with each operand's strides, and what becomes of each total."""

    kind: str
    extents: Shape
    strides: tuple[Shape, ...]
    divisor: float
    after: Formula

    def finish(self, builder: Builder, total: Vector) -> Vector:
        return evaluate(self.after, [total / self.divisor], builder.zero(total.dtype))

    def runs(self, builder: Builder, length: int) -> Iterator[tuple[Shape, int]]:
        """Cover them in runs along the last axis: (first index, length)."""
        for outer in builder.grid(self.extents[:-1]):
            for first in builder.range(self.extents[-1], step=length):
                yield (*outer, first), minimum(length, self.extents[-1] - first)


def reduce_across_kernel(builder: Builder, worker: Worker, sweep: Sweep, reduced: Reduced) -> None:
    """Each lane is a result of its own. A block is part of a row, with its totals in scratch."""
    (neutral, combine), zero = REDUCTIONS[reduced.kind], builder.zero(sweep.dtype)
    for task in worker.tasks(builder):
        (y, *corners), (columns,) = sweep.corners(builder, worker, task)
        totals = worker.scratch(builder).cast(sweep.dtype)
        for start in builder.range(columns, step=y.lanes):
            (totals + start).store(zero.like(neutral))
        operands = list(zip(corners, reduced.strides, sweep.strides[1:], strict=True))
        for first, length in reduced.runs(builder, _RUN):
            starts = [(corner + dot(first, by), by[-1], kept[-1]) for corner, by, kept in operands]
            for start, count in builder.vectors(columns, y.lanes):
                run = builder.variable(zero.like(neutral))
                for i in builder.range(length):
                    lines = [(place + i * along, step) for place, along, step in starts]
                    run.value = combine(run.value, sweep.value(builder, lines, start, count))
                (totals + start).store(combine((totals + start).load(), run.value))
        step = sweep.strides[0][-1]
        for start, count in builder.vectors(columns, y.lanes):
            (y + start * step).store(reduced.finish(builder, (totals + start).load()), count, step)


def reduce_along_kernel(builder: Builder, worker: Worker, sweep: Sweep, reduced: Reduced) -> None:
    """Vectors lie along the last reduced axis, and their lanes are combined at the end."""
    (neutral, combine), zero = REDUCTIONS[reduced.kind], builder.zero(sweep.dtype)
    lanes = zero.lanes
    for task in worker.tasks(builder):
        (y, *corners), (columns,) = sweep.corners(builder, worker, task)
        for column in builder.range(columns):
            total = builder.variable(zero.like(neutral))
            for first, length in reduced.runs(builder, _RUN * lanes):
                operands = zip(corners, reduced.strides, sweep.strides[1:], strict=True)
                lines = [
                    (c + column * kept[-1] + dot(first, by), by[-1]) for c, by, kept in operands
                ]
                run = builder.variable(zero.like(neutral))
                for start, count in builder.vectors(length, lanes):
                    value = sweep.value(builder, lines, start, count)
                    if count is not None:
                        real = Mask.first(builder.code, count, lanes)
                        value = zero.like(neutral).where(real, value)
                    run.value = combine(run.value, value)
                total.value = combine(total.value, run.value)
            value = total.value
            for bit in range(lanes.bit_length() - 1):
                value = combine(value, value.shuffle(value, [i ^ 1 << bit for i in range(lanes)]))
            (y + column * sweep.strides[0][-1]).store(reduced.finish(builder, value), count=1)
