"""softmax(formula(q @ kᵀ)) @ v, a block of keys at a time, so that the scores are never stored.

The lanes hold queries, and so all matrices here have a column for each query:

    scores[key, :] = Σ_d k[key, d] * queries[d, :]
    sums[d, :]    += Σ_key v[key, d] * exp(scores[key, :] - greatest[:])

The register tile reads k and v in place, and the sums of its first product are the panel of the
second. A softmax runs down the rows, and never across lanes. When a later block has a greater
score, the sums so far are scaled down to match.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from faltung.jit.builder import Builder, Variable
from faltung.jit.integers import Const, ceil_div, is_known, minimum, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.formulas import evaluate
from faltung.kernels.functions import lift, lifted_exp
from faltung.kernels.matrices import Matrices, Matrix, pack, times_panel, unpack
from faltung.kernels.softmax import Weighing, greater, lowest
from faltung.kernels.tile import Tile
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape


@dataclass(frozen=True)
class AttentionBlocks:
    """A task is a panel of queries, which meets `block` keys at a time.

    y is (width, queries), q (depth, queries), k (keys, depth) and v (width, keys). The formula
    takes the scores, and then the `operands`, which are (keys, queries).

    q is multiplied by `scale`, and each power by `unit`, so that their total cannot exceed 1.
    """

    dtype: np.dtype[Any]
    tile: Tile
    weighing: Weighing
    y: Matrices
    q: Matrices
    k: Matrices
    v: Matrices
    operands: tuple[Matrices, ...]
    batch: Shape
    queries: int
    keys: int
    depth: int
    width: int
    block: int
    piece: int
    scale: float
    unit: float

    @property
    def grid(self) -> Shape:
        return (*self.batch, ceil_div(self.queries, self.tile.width))

    @property
    def scratch_rows(self) -> int:
        """The queries, the sums, the scores, and a block of each operand."""
        return self.depth + self.width + self.block * (1 + len(self.operands))


def attention_kernel(builder: Builder, worker: Worker, of: AttentionBlocks) -> None:
    tile, zero = of.tile, builder.zero(of.dtype)
    for task in worker.tasks(builder):
        *batch, panel = unravel(task, of.grid)
        every = of.y, of.q, of.k, of.v, *of.operands
        y, q, k, v, *operands = (x.bind(builder, worker, of.dtype, (*batch,)) for x in every)
        first = panel * tile.width
        count = minimum(tile.width, of.queries - first)
        queries = _Panel(builder, tile, worker.scratch(builder).cast(of.dtype))
        sums, scores = queries.below(of.depth), queries.below(of.depth + of.width)
        queries.fill(q.at(0, first), (of.depth, count))
        queries.scale(of.depth, [zero.like(of.scale)] * tile.vectors)
        greatest = [builder.variable(lowest(zero)) for _ in range(tile.vectors)]
        totals = [builder.variable(zero) for _ in range(tile.vectors)]
        seen = minimum(of.keys, first + count) if of.weighing.causal else of.keys
        for key in builder.range(seen, step=of.block):
            keys = minimum(of.block, seen - key)
            for d in builder.range(of.depth, step=of.piece):
                shape = keys, minimum(of.piece, of.depth - d)
                scores.multiply(k.at(key, d), shape, queries.below(d), resume=d)
            before = [each.value for each in greatest]
            blocks = [x.at(key, first) for x in operands]
            _finish_scores(of, scores, blocks, (keys, count), key - first, greatest)
            after = [each.value for each in greatest]
            decays = [_tamed(lifted_exp(a - b), 1.0) for a, b in zip(before, after, strict=True)]
            added = _exponentiate(scores, keys, after, of.unit)
            for total, decay, more in zip(totals, decays, added, strict=True):
                total.value = total.value.fma(decay, more)
            with builder.when(key > 0):
                sums.scale(of.width, decays)
            sums.multiply(v.at(0, key), (of.width, keys), scores, resume=key)
        unit = zero.like(of.unit) * (1 / lift(zero))
        sums.scale(of.width, [of.weighing.share(total.value * unit) for total in totals])
        unpack(builder, sums.start, tile.width, y.at(0, first), (of.width, count))


@dataclass(frozen=True)
class _Panel:
    """Rows in scratch, with a lane for each query."""

    builder: Builder
    tile: Tile
    start: Pointer

    def below(self, rows: int) -> _Panel:
        return _Panel(self.builder, self.tile, self.start + rows * self.tile.width)

    def places(self, row: int) -> list[Pointer]:
        line = self.below(row).start
        return [line + first for first in range(0, self.tile.width, self.tile.lanes)]

    def fill(self, x: Matrix, shape: tuple[int, int]) -> None:
        pack(self.builder, x, shape, self.start, Const(self.tile.width))

    def multiply(self, x: Matrix, shape: tuple[int, int], panel: _Panel, resume: int) -> None:
        times_panel(self.builder, self.tile, x, shape, panel.start, self.start, resume)

    def scale(self, rows: int, factors: Sequence[Vector]) -> None:
        for row in self.builder.range(rows):
            for place, factor in zip(self.places(row), factors, strict=True):
                place.store(place.load() * factor)


def _finish_scores(
    of: AttentionBlocks,
    scores: _Panel,
    operands: Sequence[Matrix],
    shape: tuple[int, int],
    lead: int,
    greatest: Sequence[Variable[Vector]],
) -> None:
    """Apply the formula, and note the greatest. The first key is `lead` past the first query."""
    builder, tile, weighing = scores.builder, of.tile, of.weighing
    zero = builder.zero(of.dtype)
    readers = [_reader(x, scores.below(n * of.block), shape) for n, x in enumerate(operands, 1)]
    ranks = builder.constants(np.arange(tile.width, dtype=of.dtype))
    for key in builder.range(shape[0]):
        for j, (place, most) in enumerate(zip(scores.places(key), greatest, strict=True)):
            product = place.load()
            score = evaluate(weighing.formula, [product, *(read(key, j) for read in readers)], zero)
            if weighing.causal:
                score = score.where((ranks + j * tile.lanes).load() < lead + key, -math.inf)
            if score is not product:
                place.store(score)
            most.value = greater(most.value, score)


def _reader(x: Matrix, spare: _Panel, shape: tuple[int, int]) -> Callable[[int, int], Vector]:
    """What loads a vector of a row of this block."""
    if is_known(x.column, 0):
        return lambda row, _: x.at(row, 0).start.broadcast()
    spare.fill(x, shape)
    return lambda row, vector: spare.places(row)[vector].load()


def _exponentiate(scores: _Panel, keys: int, shifts: Sequence[Vector], unit: float) -> list[Vector]:
    """Replace the scores by their powers. Returns the totals of those, lifted."""
    builder = scores.builder
    totals = [builder.variable(shift.like(0.0)) for shift in shifts]
    for key in builder.range(keys):
        for place, shift, total in zip(scores.places(key), shifts, totals, strict=True):
            lifted = lifted_exp(place.load() - shift)
            place.store(_tamed(lifted, unit))
            total.value += lifted
    return [total.value for total in totals]


def _tamed(lifted: Vector, unit: float) -> Vector:
    """The power times `unit`. It is 0 for a NaN, which its total keeps, and for a slow denormal."""
    factor = lifted.like(unit) * (1 / lift(lifted))
    return (
        lifted.like(0.0).where(lifted > float(np.finfo(lifted.dtype).tiny) / factor, lifted)
        * factor
    )
