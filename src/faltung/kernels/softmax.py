"""The softmax of a formula, row by row, so that a row is read from memory once."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import minimum
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.formulas import evaluate
from faltung.kernels.functions import lifted_exp
from faltung.kernels.matrices import Matrix, Rows
from faltung.kernels.reductions import Reduced
from faltung.problem.formula import COPY, Formula
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

Zeroes = Literal["masked", "undefined"] | None


@dataclass(frozen=True)
class Weighing:
    """How scores become weights that add up to 1 in each row.

    If it is `causal`, row i has no weights beyond column i. A row is undefined, and so NaN, if it
    has a NaN or Inf, or is masked: all -Inf. `zeroes` says which rows are 0 instead.
    """

    formula: Formula
    causal: bool
    zeroes: Zeroes

    def share(self, total: Vector) -> Vector:
        """What a row's powers are multiplied by, given their total."""
        blank = ~(total > 0.0) if self.zeroes == "undefined" else total.equals(0.0)
        return (1.0 / total).where(blank, 0.0 if self.zeroes else math.nan)


def lowest(zero: Vector) -> Vector:
    """Where a greatest score starts. From -Inf, a score of -Inf would be at a distance of NaN."""
    return zero.like(float(np.finfo(zero.dtype).min))


def greater(greatest: Vector, score: Vector) -> Vector:
    """It overlooks a NaN, whose power spoils the total anyway."""
    return greatest.at_least(score)


def softmax_kernel(builder: Builder, worker: Worker, of: Rows, weighing: Weighing) -> None:
    columns = of.shape[1]
    for (y, *operands), top, end in of.blocks(builder, worker):
        for row in builder.range(end, top):
            line, lines = y.at(row, 0), [x.at(row, 0) for x in operands]
            seen = minimum(row + 1, columns) if weighing.causal else columns
            share = _write_powers(builder, weighing, lines, line, seen)
            for start, count in builder.vectors(seen, share.lanes):
                weights = line.load(start, count) * share
                line.store(weights.where(share.equals(0.0), 0.0), start, count)
            if weighing.causal:
                for start, count in builder.vectors(columns - seen, share.lanes):
                    line.store(share * 0.0, seen + start, count)


def _write_powers(
    builder: Builder, weighing: Weighing, operands: Sequence[Matrix], y: Matrix, columns: int
) -> Vector:
    """Of one row. Returns their share."""
    zero, scores = builder.zero(y.start.dtype), operands[0] if weighing.formula == COPY else y

    def score(index: Shape, count: int | None) -> Vector:
        value = evaluate(weighing.formula, [x.load(index[0], count) for x in operands], zero)
        if scores is y:
            y.store(value, index[0], count)
        return value

    def power(greatest: Vector, index: Shape, count: int | None) -> Vector:
        value = lifted_exp(scores.load(index[0], count) - greatest)
        y.store(value, index[0], count)
        return value

    maxima, sums = (
        Reduced(kind, (columns,), (), (1.0, 0.0), COPY, None, paired=True)
        for kind in ("max", "sum")
    )
    greatest = greater(lowest(zero), maxima.by_lane(builder, zero, score).high)
    total = sums.by_lane(builder, zero, partial(power, greatest.across_lanes(greater)))
    return weighing.share(total.rounded().across_lanes(operator.add))
