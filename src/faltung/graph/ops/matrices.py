"""Products of matrices that both may be computed, in batches that broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from faltung.algorithms.direct.blocking import LONGEST_SUM
from faltung.algorithms.shapes import even_part
from faltung.algorithms.sweeps import SHORT
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.pointwise import Reduce
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, agreed, broadcast
from faltung.jit.integers import Const, ceil_div
from faltung.jit.steps import Step
from faltung.jit.storage import Storage
from faltung.jit.target import host_target
from faltung.jit.tracing import settled
from faltung.kernels.matrices import Matrices, Multiplication, multiplication_kernel
from faltung.kernels.tile import BUSY_SUMS, Tile, tiles_for
from faltung.pickles import stored
from faltung.problem.dtypes import WIDE_FLOATS
from faltung.problem.formula import Term, operand
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

PIECE = LONGEST_SUM // 2  # of a sum, so that its panel fits the first cache
PRODUCTS_AN_ELEMENT = 16  # take as long as a map does for one
_ROUND = 256  # pieces
_MOST_ROWS, _FEWEST_ROWS = 192, 48  # of a task, all of which share the packing of its panel
_TASKS_A_THREAD = 4
_PACKING, _TRANSPOSING = 1, 3  # cycles for a vector
_TIMES = (Term("mul", (operand(0), operand(1))),)


@stored("graph.MatMul")
@dataclass(frozen=True)
class MatMul(Op):
    """Of (..., M, K) and (..., K, N)."""

    def infer(self, *shapes: Extents) -> Inferred:
        a, b = shapes
        agreed("the columns of the first factor and the rows of the second", (a[-1], b[-2]))
        return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])

    def products(self, shape: Shape, *shapes: Shape) -> int:
        return prod(shape) * shapes[0][-1]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        a, b = inputs
        y = site.result(order_like(a, site.shape))
        write_product(site, a, b, y)
        return y


def order_like(a: Placed, shape: Shape) -> Shape:
    """For a product with this first factor. Heads that were split off can then be joined again."""
    a = batched(a, shape[:-2])
    is_whole = all(step or n == 1 for n, step in zip(a.shape, a.strides, strict=True))
    return a.order if is_whole and 1 not in a.shape[-2:] else tuple(range(len(shape)))


def write_product(site: Site, a: Placed, b: Placed, y: Placed) -> None:
    a, b = batched(a, y.shape[:-2]), batched(b, y.shape[:-2])
    if not prod(y.shape):
        return
    ways = (y, a, b), (flipped(y), flipped(b), flipped(a))
    are_dots = any(first.shape[-2] == second.strides[-2] == 1 for _, first, second in ways)
    is_tiny = max(y.shape[-2:]) <= SHORT or not a.shape[-1]
    if is_tiny or (are_dots and not site.options.deterministic):
        _sum_products(site, a, b, y)  # of which the register tile would be mostly empty
        return
    y, a, b = min(ways, key=lambda way: _cycles(*way))
    (rows, columns), depth = y.shape[-2:], a.shape[-1]
    tile = panel_tile(y.dtype, columns, rows)
    panels = prod(y.shape[:-2]) * ceil_div(columns, tile.width)
    share = rows // ceil_div(_TASKS_A_THREAD * site.options.threads, panels)
    height = even_part(rows, min(max(share, _FEWEST_ROWS), _MOST_ROWS))
    batch, (y_at, a_at, b_at) = as_matrices([y, a, b])
    sizes = (rows, columns), depth, height, even_part(depth, PIECE), _ROUND
    of = Multiplication(y.dtype, tile, y_at, a_at, b_at, batch, *sizes)
    scratch = of.scratch_rows * tile.width * y.dtype.itemsize
    step = Step(multiplication_kernel, (of,), prod(of.grid), scratch)
    site.sweep(step, [y, a, b], prod(y.shape) * ceil_div(depth, PRODUCTS_AN_ELEMENT))


def batched(x: Placed, batch: Shape) -> Placed:
    return x.broadcast((*batch, *x.shape[-2:]))


def flipped(x: Placed) -> Placed:
    rank = len(x.shape)
    return x.transposed((*range(rank - 2), rank - 1, rank - 2))


def as_matrices(operands: Sequence[Placed]) -> tuple[Shape, list[Matrices]]:
    """A step's operands, and their batch. Most have two such axes, and so share their kernels."""
    shape = operands[0].shape[:-2]
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    missing = 2 - len(axes)

    def matrices(slot: int, x: Placed) -> Matrices:
        row, column = x.strides[-2:]
        own = (row, Const(column)) if column in (0, 1) else (Const(1) if row == 1 else row, column)
        strides = (*[0] * missing, *(x.strides[axis] for axis in axes), *own)
        name = "uint8" if x.dtype == bool else x.dtype.name
        return Matrices(slot, None if name in WIDE_FLOATS else Storage(name), strides)

    batch = (*[1] * missing, *(shape[axis] for axis in axes))
    return batch, [matrices(slot, x) for slot, x in enumerate(operands, 1)]


def panel_tile(dtype: np.dtype[Any], columns: int, rows: int) -> Tile:
    """The fastest for a result of this shape."""
    tiles = tiles_for(host_target(), host_target().lanes(dtype))
    return min(tiles, key=lambda tile: _tile_cycles(tile, settled(columns), settled(rows)))


def _tile_cycles(tile: Tile, columns: int, rows: int) -> float:
    """For one step of depth. A tile with few sums waits for each."""
    waiting = max(1, 1.25 * BUSY_SUMS / (tile.rows * tile.vectors))
    return ceil_div(columns, tile.width) * tile.cycles(rows) * waiting


def _cycles(y: Placed, a: Placed, b: Placed) -> float:
    """For one matrix, with the columns of b and of y in the lanes."""
    (rows, columns), depth = y.shape[-2:], a.shape[-1]
    tile = panel_tile(y.dtype, columns, rows)
    b_cycles, y_cycles = (_PACKING if x.strides[-1] == 1 else _TRANSPOSING for x in (b, y))
    moving = depth * ceil_div(rows, _MOST_ROWS) * b_cycles + rows * y_cycles
    products = depth * _tile_cycles(tile, columns, rows)
    return products * (1 if a.strides[-1] == 1 else 1.05) + moving * ceil_div(columns, tile.lanes)


def _sum_products(site: Site, a: Placed, b: Placed, y: Placed) -> None:
    *batch, rows, columns = y.shape
    shape = (*batch, rows, a.shape[-1], columns)
    operands = [_with_axis(a, len(batch) + 2), _with_axis(b, len(batch))]
    Reduce("sum", (len(batch) + 1,), _TIMES).write(
        site, [each.broadcast(shape) for each in operands], _with_axis(y, len(batch) + 1)
    )


def _with_axis(x: Placed, axis: int) -> Placed:
    shape, strides = ((*v[:axis], n, *v[axis:]) for v, n in ((x.shape, 1), (x.strides, 0)))
    return x._replace(shape=shape, strides=strides)
