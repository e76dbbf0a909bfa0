"""A formula at every element of strided arrays.

The operands are the workspace, the result, and then the formula's. Vectors lie along the last axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, is_known, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.copies import copy_rows
from faltung.kernels.formulas import evaluate, evaluate_all, has_long_activation
from faltung.kernels.operands import block_at
from faltung.problem.formula import Formula
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dot

SQUARE = 32  # the side of a block in which operands are transposed
MOST_TRANSPOSED = 3  # their squares stand on the stack
_ABREAST = 4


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
        return evaluate(self.formula, _loaded(lines, start, count), builder.zero(self.dtype))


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
    is_long, width = has_long_activation(sweep.formula), _ABREAST * y.lanes
    bulk = columns // width * width if is_long else 0
    for row in builder.range(rows):
        lines = [(corner + row * by_row, by_column) for corner, by_row, by_column in operands]
        line = y + row * y_row
        for first in builder.range(bulk, step=width) if is_long else ():
            starts = [first + i for i in range(0, width, y.lanes)]
            loaded = [_loaded(lines, start, None) for start in starts]
            values = evaluate_all(sweep.formula, loaded, builder.zero(sweep.dtype))
            for start, value in zip(starts, values, strict=True):
                (line + start * y_column).store(value, None, y_column)
        for start, count in builder.vectors(columns - bulk, y.lanes):
            value = sweep.value(builder, lines, bulk + start, count)
            (line + (bulk + start) * y_column).store(value, count, y_column)


def _loaded(lines: Sequence[tuple[Pointer, int]], start: int, count: int | None) -> list[Vector]:
    return [
        line.broadcast() if is_known(step, 0) else (line + start * step).load(count, step)
        for line, step in lines
    ]
