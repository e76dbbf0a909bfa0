"""Batches of strided matrices, and their product in the register tile."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, is_known, minimum, round_up, select, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.copies import add_round, copy_rows, fill_with_zeros
from faltung.kernels.epilogue import Output, store_block
from faltung.kernels.operands import Operand, block_at
from faltung.kernels.streams import Runs, Stream
from faltung.kernels.tile import Product, Series, Tile, multiply
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dot


@dataclass(frozen=True)
class Matrix:
    """Its first element, and the strides from row to row and from column to column."""

    start: Pointer
    row: int
    column: int

    def at(self, row: int, column: int) -> Matrix:
        return replace(self, start=self.start + (row * self.row + column * self.column))

    def load(self, column: int, count: int | None) -> Vector:
        """From its first row."""
        if is_known(self.column, 0):
            return self.start.broadcast()
        return self.at(0, column).start.load(count, self.column)

    def store(self, vector: Vector, column: int, count: int | None) -> None:
        self.at(0, column).start.store(vector, count, self.column)


@dataclass(frozen=True)
class Matrices:
    """An operand of a step. Its `strides` are those of the batch axes, and then a matrix's."""

    slot: int
    storage: Storage | None
    strides: Shape

    def bind(self, builder: Builder, worker: Worker, dtype: np.dtype[Any], batch: Shape) -> Matrix:
        start = worker.operand(builder, self.slot, dtype).cast(dtype, self.storage)
        return Matrix(start + dot(batch, self.strides[:-2]), *self.strides[-2:])


@dataclass(frozen=True)
class Rows:
    """A result and its operands, all of one shape. A task is so many rows of one matrix."""

    dtype: np.dtype[Any]
    arrays: tuple[Matrices, ...]
    batch: Shape
    shape: Shape
    height: int

    @property
    def grid(self) -> Shape:
        return (*self.batch, ceil_div(self.shape[0], self.height))

    def blocks(self, builder: Builder, worker: Worker) -> Iterator[tuple[list[Matrix], int, int]]:
        """Loop over this thread's tasks: their matrices, and where their rows begin and end."""
        for task in worker.tasks(builder):
            *batch, block = unravel(task, self.grid)
            arrays = [each.bind(builder, worker, self.dtype, (*batch,)) for each in self.arrays]
            yield arrays, block * self.height, minimum((block + 1) * self.height, self.shape[0])


@dataclass(frozen=True)
class Multiplication:
    """y = a @ b. A task is a block of y that is one panel wide.

    Its sum comes in pieces of the depth, and so many of those make a `round`, which is added apart.
    """

    dtype: np.dtype[Any]
    tile: Tile
    y: Matrices
    a: Matrices
    b: Matrices
    batch: Shape
    shape: Shape
    depth: int
    height: int
    piece: int
    round: int

    @property
    def grid(self) -> Shape:
        return (*self.batch, *map(ceil_div, self.shape, (self.height, self.tile.width)))

    @property
    def scratch_rows(self) -> int:
        """A panel, the totals and, if there are several rounds, the sums of one."""
        return self.piece + self.height * (1 + (self.depth > self.piece * self.round))


def multiplication_kernel(builder: Builder, worker: Worker, of: Multiplication) -> None:
    tile, length = of.tile, of.piece * of.round
    for task in worker.tasks(builder):
        *batch, i, j = unravel(task, of.grid)
        y, a, b = (each.bind(builder, worker, of.dtype, (*batch,)) for each in (of.y, of.a, of.b))
        box = block_at((i, j), (of.height, tile.width), of.shape)
        (top, left), (rows, columns) = box.start, box.extents
        panel = worker.scratch(builder).cast(of.dtype)
        totals = panel + of.piece * tile.width
        for start in builder.range(of.depth, step=length):
            sums = totals + minimum(start, 1) * of.height * tile.width
            for first in builder.range(minimum(start + length, of.depth), start, of.piece):
                depth = minimum(of.piece, of.depth - first)
                pack(builder, b.at(first, left), (depth, columns), panel, Const(tile.width))
                x, ahead = a.at(top, first), []
                if is_known(b.column, 1):  # rows so short and far apart escape the prefetcher
                    following = b.at(first, left + tile.width).start
                    runs = select(left + tile.width < of.shape[1], depth, 0)
                    ahead.append(Stream(following, Runs(tile.width, runs, b.row)))
                times_panel(builder, tile, x, (rows, depth), panel, sums, first - start, *ahead)
            with builder.when(start > 0):
                add_round(builder, totals, sums, rows * tile.width, 1)
        unpack(builder, totals, tile.width, y.at(top, left), (rows, columns))


@routine
def pack(builder: Builder, x: Matrix, shape: tuple[int, int], panel: Pointer, width: int) -> None:
    """Columns past the last are harmless."""
    with builder.when(round_up(shape[1], panel.lanes) < width):
        fill_with_zeros(builder, panel, shape[0] * width)
    copy_rows(builder, x.start, (x.row, x.column), panel, width, shape)


def unpack(builder: Builder, panel: Pointer, width: int, y: Matrix, shape: tuple[int, int]) -> None:
    output = Output(Operand(y.start, y.column, (0, 0, 0, y.row)), None, None, None)
    store_block(builder, panel, (0, 0, 0, width), (1, 1, 1, shape[0]), shape[1], output)


def times_panel(
    builder: Builder,
    tile: Tile,
    x: Matrix,
    shape: tuple[int, int],
    panel: Pointer,
    sums: Pointer,
    resume: int,
    *ahead: Stream,
) -> None:
    """sums = x @ panel, or += if `resume` is not 0. x is read in place, and sums is a panel."""
    product = Product(x.start, x.row, x.column, *shape, panel, sums, tile.width, resume)
    multiply(builder, tile, product, Series(1, 0, 0, 0, panel, ahead), None)
