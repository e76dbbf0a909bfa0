"""Two products of matrices with a softmax between them."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

from faltung.algorithms.shapes import even_part
from faltung.algorithms.sweeps import SHORT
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
from faltung.graph.ops.rows import Softmax
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, broadcast
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.kernels.attention import AttentionBlocks, attention_kernel
from faltung.pickles import stored
from faltung.problem.formula import Term, operand
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

_MOST_FEATURES = 2048  # of a query and of its result together, which stay in scratch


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

    def products(self, shape: Shape, *shapes: Shape) -> int:
        a, b = shapes[:2]
        width = shape[-1 if self.lead else -2]
        return prod(shape[:-2]) * a[-2] * b[-1] * (a[-1] + width)

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        """In terms of q (queries, depth), k (keys, depth) and v (keys, width)."""
        a, b, values, *operands = inputs
        scores: Any = broadcast((a.shape[-2], b.shape[-1]), *(x.shape for x in operands))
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
        if k.shape[-2]:
            replace(self.softmax, axis=-1).write(site, [weights, *operands], weights)
        write_product(site, weights, v, y)
