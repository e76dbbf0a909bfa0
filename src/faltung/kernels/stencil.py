"""Pooling and resizing: each result combines a few inputs, which tables list by axis.

    y[i, j, :] = Σ_a Σ_b weight[a] * weight[b] * x[offset[a] + offset[b], :]

with a over the entries of i and b over those of j, for any number of axes; or the maximum of the
same inputs. Each input passes through one formula, and each result through another. The operands
are the workspace, y, x, the table of words, and the weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, minimum, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Vector
from faltung.kernels.formulas import evaluate
from faltung.kernels.maps import REDUCTIONS
from faltung.problem.formula import Formula
from faltung.problem.nest import Shape, dot

_VECTORS = (4, 2, 1)  # finished at once


@dataclass(frozen=True)
class Stencil:
    """The axes with tables come after the plain ones. A task is a block of the last of them.

    Output i of the n-th of them has the entries from `words[tables[n] + i]` to the next one's. An
    entry's number places its offset among the words, and its weight among the weights.
    """

    dtype: np.dtype[Any]
    storages: tuple[Storage | None, ...]  # of y and of x
    kind: str  # "sum" or "max"
    before: Formula
    after: Formula
    extents: Shape
    block: int
    tables: Shape
    x_strides: Shape  # of the plain axes
    y_strides: Shape
    channels: int
    channel_strides: tuple[int, int]  # of y and of x

    @property
    def grid(self) -> Shape:
        return (*self.extents[:-1], ceil_div(self.extents[-1], self.block))


def _greater(a: Vector, b: Vector) -> Vector:
    return b.where(a > b, a)


def stencil_kernel(builder: Builder, worker: Worker, stencil: Stencil) -> None:
    y, x, weights = (worker.operand(builder, slot, stencil.dtype) for slot in (1, 2, 4))
    y, x = y.cast(y.dtype, stencil.storages[0]), x.cast(x.dtype, stencil.storages[1])
    zero = builder.zero(y.dtype)
    words, plain, lanes = worker.operand(builder, 3, WORDS), len(stencil.x_strides), y.lanes
    (neutral, combine), (y_step, x_step) = REDUCTIONS[stencil.kind], stencil.channel_strides
    if stencil.kind == "max" and x.storage:
        combine = _greater  # no byte is a NaN

    def entries(spans: Sequence[Shape], place: Pointer, weight: Vector | None) -> Iterator[Any]:
        if not spans:
            yield place, weight
            return
        for entry in builder.range(spans[0][1], spans[0][0]):
            own = (weights + entry).broadcast() if stencil.kind == "sum" else None
            product = own * weight if own and weight else own
            yield from entries(spans[1:], place + words[entry], product)

    def finish(
        spans: Sequence[Shape], source: Pointer, target: Pointer, vectors: int, count: int | None
    ) -> None:
        totals = [builder.variable(zero.like(neutral)) for _ in range(vectors)]
        for place, weight in entries(spans, source, None):
            for j, total in enumerate(totals):
                value = (place + j * lanes * x_step).load(count, x_step)
                value = evaluate(stencil.before, [value], zero)
                total.value = (
                    value.fma(weight, total.value) if weight else combine(total.value, value)
                )
        for j, total in enumerate(totals):
            value = evaluate(stencil.after, [total.value], zero)
            (target + j * lanes * y_step).store(value, count, y_step)

    for task in worker.tasks(builder):
        *outer, block = unravel(task, stencil.grid)
        source, first = x + dot(outer[:plain], stencil.x_strides), block * stencil.block
        for column in builder.range(minimum(first + stencil.block, stencil.extents[-1]), first):
            position, done = (*outer, column), 0
            target, tabled = y + dot(position, stencil.y_strides), position[plain:]
            spans = [
                (words[t + i], words[t + i + 1])
                for t, i in zip(stencil.tables, tabled, strict=True)
            ]
            for vectors in _VECTORS:
                end = stencil.channels // (vectors * lanes) * (vectors * lanes)
                for c in builder.range(end, done, vectors * lanes):
                    finish(spans, source + c * x_step, target + c * y_step, vectors, None)
                done = end
            left = stencil.channels - done
            with builder.when(left > 0):
                finish(spans, source + done * x_step, target + done * y_step, 1, left)
