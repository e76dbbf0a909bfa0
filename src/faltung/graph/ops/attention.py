"""Softmax, on its own and between the two products of attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from faltung.algorithms.shapes import even_part
from faltung.algorithms.sweeps import SHORT, TASK_ELEMENTS
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.matrices import (
    PIECE,
    PRODUCTS_AN_ELEMENT,
    MatMul,
    as_matrices,
    batched,
    flipped,
    order_like,
    panel_tile,
    write_product,
)
from faltung.graph.ops.pointwise import Reduce, leader
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, broadcast
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.kernels.attention import AttentionBlocks, attention_kernel
from faltung.kernels.formulas import specialise_formula
from faltung.kernels.softmax import SoftmaxRows, Weighing, Zeroes, softmax_kernel
from faltung.pickles import stored
from faltung.problem.formula import COPY, Formula, Term, operand, result

ROW_LENGTHS = range(32, 1 << 17)  # a shorter row wastes its lanes, and a longer leaves the cache
_MOST_FEATURES = 2048  # of a query and of its result together, which stay in scratch
_POWER = Term("sub", (operand(0), operand(1))), Term("exp", (result(0),))
_SCALED, _INVERSE = (Term("mul", (operand(0), operand(1))),), (Term("div", (1.0, operand(0))),)


@stored("graph.Softmax")
@dataclass(frozen=True)
class Softmax(Op):
    """Of a formula, over an `axis` that counts from the end. `Weighing` has the rest."""

    axis: int = -1
    formula: Formula = COPY
    causal: bool = False
    zeroes: Zeroes = None

    @property
    def weighing(self) -> Weighing:
        return Weighing(specialise_formula(self.formula), self.causal, self.zeroes)

    def infer(self, *shapes: Extents) -> Inferred:
        return broadcast(*shapes)

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        operands = [each.broadcast(site.shape) for each in inputs]
        y = site.result(leader(operands).order, reusable=range(len(inputs)))
        self.write(site, operands, y)
        return y

    def write(self, site: Site, operands: Sequence[Placed], y: Placed) -> None:
        """From operands of the shape of y, which may be one of them."""
        if not prod(y.shape):
            return
        is_row = all(x.strides[self.axis] in (0, 1) for x in (y, *operands))
        suits_rows = y.shape[self.axis] in ROW_LENGTHS and (is_row or site.options.deterministic)
        if self.causal or self.zeroes or suits_rows:
            self._by_rows(site, [y, *operands])
        else:
            self._in_sweeps(site, operands, y)

    def _by_rows(self, site: Site, arrays: list[Placed]) -> None:
        rank = max(len(arrays[0].shape), 2)
        last = self.axis % rank
        order = (*(axis for axis in range(rank) if axis != last), last)
        arrays = [x.broadcast((1, *x.shape)[-rank:]).transposed(order) for x in arrays]
        *outer, columns = arrays[0].shape
        joined = [rows for x in arrays if (rows := x.reshaped((prod(outer), columns)))]
        arrays = joined if len(joined) == len(arrays) and not self.causal else arrays
        y, (batch, (target, *operands)) = arrays[0], as_matrices(arrays)
        height = even_part(y.shape[-2], ceil_div(TASK_ELEMENTS, columns))
        of = SoftmaxRows(y.dtype, self.weighing, target, (*operands,), batch, y.shape[-2:], height)
        site.sweep(Step(softmax_kernel, (of,), prod(of.grid)), arrays, 4 * prod(y.shape))

    def _in_sweeps(self, site: Site, operands: Sequence[Placed], y: Placed) -> None:
        axis, scores = self.axis % len(y.shape), operands[0]
        if self.formula != COPY:
            site.map(self.formula, operands, scores := y)
        summary = site.temporary((*y.shape[:axis], 1, *y.shape[axis + 1 :]), y.order)
        Reduce("max", (axis,)).write(site, [scores], summary)
        site.map(_POWER, [scores, summary.broadcast(y.shape)], y)
        Reduce("sum", (axis,), after=_INVERSE).write(site, [y], summary)
        site.map(_SCALED, [y, summary.broadcast(y.shape)], y)


@stored("graph.Attention")
@dataclass(frozen=True)
class Attention(Op):
    """From a, b, the values and further operands: the weights are softmax(scale * a @ b, ...).

    The result is weights @ values if the weights `lead`, and otherwise values @ weights. They are
    transposed where that is needed to sum over the axis of the softmax, one of the last two.
    """

    softmax: Softmax
    lead: bool = True
    scale: float = 1.0

    def infer(self, *shapes: Extents) -> Inferred:
        a, b, values, *operands = shapes
        *batch, rows, columns = broadcast(MatMul().infer(a, b), *operands)  # type: ignore[arg-type]
        sides = (rows, columns) if self.lead == (self.softmax.axis == -1) else (columns, rows)
        factors = (*batch, *sides), values
        return MatMul().infer(*factors[:: 1 if self.lead else -1])  # type: ignore[arg-type]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        """In terms of q (queries, depth), k (keys, depth) and v (keys, width)."""
        a, b, values, *operands = inputs
        scores = np.broadcast_shapes((a.shape[-2], b.shape[-1]), *(x.shape for x in operands))
        batch, (*_, rows, columns) = site.shape[:-2], scores
        q = a.broadcast((*batch, rows, a.shape[-1]))
        k = flipped(b).broadcast((*batch, columns, a.shape[-1]))
        operands = [x.broadcast((*batch, rows, columns)) for x in operands]
        if self.softmax.axis == -2:
            q, k, operands = k, q, list(map(flipped, operands))
        y = site.result(order_like(q if self.lead else flipped(q), site.shape))
        v, target = (values, y) if self.lead else (flipped(values), flipped(y))
        if prod(y.shape):
            is_small = q.shape[-1] + v.shape[-1] <= _MOST_FEATURES
            suits_panels = is_small and q.shape[-2] > SHORT and 0 not in k.shape
            write = self._in_blocks if suits_panels else self._apart
            write(site, target, q, k, batched(v, batch), *operands)
        return y

    def _in_blocks(self, site: Site, y: Placed, q: Placed, k: Placed, *rest: Placed) -> None:
        arrays = [flipped(y), flipped(q), k, *map(flipped, rest)]
        batch, (y_at, q_at, k_at, v_at, *operands) = as_matrices(arrays)
        (queries, width), (keys, depth) = y.shape[-2:], k.shape[-2:]
        tile = panel_tile(y.dtype, queries, width)
        sizes = queries, keys, depth, width, even_part(keys, PIECE), even_part(depth, PIECE)
        matrices = y_at, q_at, k_at, v_at, (*operands,)
        factors = self.scale, 0.5 ** keys.bit_length()
        of = AttentionBlocks(
            y.dtype, tile, self.softmax.weighing, *matrices, batch, *sizes, *factors
        )
        scratch = of.scratch_rows * tile.width * y.dtype.itemsize
        work = prod(q.shape[:-1]) * keys * ceil_div(depth + width, PRODUCTS_AN_ELEMENT)
        site.sweep(Step(attention_kernel, (of,), prod(of.grid), scratch), arrays, work)

    def _apart(self, site: Site, y: Placed, q: Placed, k: Placed, *rest: Placed) -> None:
        """With so few queries or such long ones, the scores are small beside the operands."""
        (v, *operands), order = rest, tuple(range(len(y.shape)))
        if self.scale != 1:
            scaled = site.temporary(q.shape, q.order)
            site.map((Term("mul", (operand(0), self.scale)),), [q], scaled)
            q = scaled
        weights = site.temporary((*q.shape[:-1], k.shape[-2]), order)
        write_product(site, q, flipped(k), weights)
        replace(self.softmax, axis=-1).write(site, [weights, *operands], weights)
        write_product(site, weights, v, y)
