"""How far apart two sizes of one layer are, and how far what was made for one serves others."""

from __future__ import annotations

from math import inf, prod

from faltung.problem.nest import Shape

MEASUREMENT_REACH = 2.0
PACKING_REACH = 5.0  # further, since packing again takes longer than a call


def distance(first: Shape, second: Shape) -> float:
    """The largest factor between their pixels: on any one axis, or in all."""
    if first == second:
        return 1.0
    if len(first) != len(second) or 0 in (*first, *second):
        return inf
    pairs = *zip(first, second, strict=True), (prod(first), prod(second))
    return max(max(pair) / min(pair) for pair in pairs)
