"""A layer norm and a formula of its result, on a few rows at a time, which stay in cache.

The second pass sums the distances from a rough mean, and their squares. The first of those sums
corrects both the mean and the variance, so nothing cancels, and equal numbers give exactly 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from faltung.jit.builder import Builder
from faltung.jit.integers import minimum
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Mask, Vector
from faltung.kernels.copies import fill_with_zeros, lane_sums
from faltung.kernels.formulas import evaluate
from faltung.kernels.matrices import Matrix, Rows
from faltung.problem.formula import Formula

_ABREAST = 4  # rows, so that no sum waits for its last term


def standardising_kernel(
    builder: Builder, worker: Worker, of: Rows, epsilon: float, formula: Formula
) -> None:
    """The formula takes the first operand, standardised, and then the others."""
    zero, columns = builder.zero(of.dtype), of.shape[1]
    statistics = [builder.stack(zero.lanes, of.dtype) for _ in range(3)]  # with a lane for each row
    centres, shifts, factors = statistics
    for arrays, top, end in of.blocks(builder, worker):
        for first in builder.range(end, top, zero.lanes):
            y, *operands = (each.at(first, 0) for each in arrays)
            shape = minimum(zero.lanes, end - first), columns
            centres.store(_moments(builder, operands[0], shape, None)[0])
            shift, square = _moments(builder, operands[0], shape, centres)
            variance = square.where(square < math.inf, (square - shift * shift).at_least(0.0))
            shifts.store(shift)
            factors.store(1.0 / (variance + epsilon).sqrt())
            for row in builder.range(shape[0]):
                centre, shift, factor = ((each + row).broadcast() for each in statistics)
                target, *lines = (each.at(row, 0) for each in (y, *operands))
                for start, count in builder.vectors(columns, zero.lanes):
                    x, *others = (line.load(start, count) for line in lines)
                    value = evaluate(formula, [(x - centre - shift) * factor, *others], zero)
                    target.store(value, start, count)


def _moments(
    builder: Builder, x: Matrix, shape: tuple[int, int], centres: Pointer | None
) -> Sequence[Vector]:
    """A lane for each row: its mean, or the means of its distances and of their squares."""
    (rows, columns), zero = shape, builder.zero(x.start.dtype)
    lanes = zero.lanes
    moments = [builder.stack(lanes * lanes, zero.dtype) for _ in range(2 if centres else 1)]
    with builder.when(rows < lanes):
        for sums in moments:
            fill_with_zeros(builder, sums, lanes * lanes)
    for first in builder.range(rows, step=_ABREAST):
        some = [minimum(first + i, rows - 1) for i in range(_ABREAST)]
        lines = [(x.at(row, 0), (centres + row).broadcast() if centres else None) for row in some]
        totals = [[builder.variable(zero) for _ in moments] for _ in some]
        for start, count in builder.vectors(columns, lanes):
            for (line, centre), (total, *squares) in zip(lines, totals, strict=True):
                value = line.load(start, count)
                value = value - centre if centre else value
                if count is not None:
                    value = zero.where(Mask.first(builder.code, count, lanes), value)
                total.value += value
                for square in squares:
                    square.value = value.fma(value, square.value)
        for row, own in zip(some, totals, strict=True):
            for sums, total in zip(moments, own, strict=True):
                (sums + row * lanes).store(total.value)
    by_row = ([(sums + row * lanes).load() for row in range(lanes)] for sums in moments)
    return [lane_sums(vectors) / columns for vectors in by_row]
