"""Recognising a kernel that is an outer product."""

from __future__ import annotations

from math import frexp
from typing import Any

import numpy as np

from faltung.algorithms.filters.arithmetic import is_whole
from faltung.problem.filters import Weights

# How far each product of factors may be from its weight. It is relative, so zeros stay in place.
_TOLERANCES = {4: 2e-6, 8: 2e-13}
_MOST_GAIN = 8  # bits, by which a later pass may magnify what the first has lost to underflow
PASS_TAPS = 5  # a further pass costs as much


def factors(weights: Weights, dtype: np.dtype[Any]) -> list[Weights]:
    """Kernels on different axes, whose product these weights are to a result of the dtype.

    There are several only if that saves work. Those of whole numbers are whole, and exact.
    """
    found = []
    for axis, taps in enumerate(weights.shape):
        if taps + weights.size // taps + PASS_TAPS < weights.size:
            line, weights = _split(weights, axis, dtype.itemsize)
            found += [] if line is None else [line]
    return [*found, weights]


def _split(weights: Weights, axis: int, itemsize: int) -> tuple[Weights | None, Weights]:
    """A factor on the axis, if there is one, and the other factor."""
    tolerance = _TOLERANCES.get(itemsize, 0.0)
    # Most kernels fail on their middle four weights, which spares a look at the rest.
    middle = weights[tuple(slice((n - 1) // 2, (n + 3) // 2) for n in weights.shape)]
    (a, *_, b), (c, *_, d) = middle.swapaxes(0, axis).reshape(2, -1).tolist()
    if not abs(a * d - b * c) <= 5 * tolerance * abs(a * d):
        return None, weights
    wide = weights.astype(np.float64)
    pivot = np.unravel_index(np.abs(wide).argmax(), wide.shape)
    if not 0 < abs(wide[pivot]) < np.inf:
        return None, weights
    line = wide[tuple(slice(None) if a == axis else slice(i, i + 1) for a, i in enumerate(pivot))]
    if is_whole(wide):
        line, tolerance = line / np.gcd.reduce(line.astype(np.int64), axis=None), 0.0
    else:  # the first pass then overflows only where a result does
        line = np.ldexp(line, -min(frexp(np.abs(line).sum())[1], _MOST_GAIN))
    with np.errstate(all="ignore"):
        rest = wide.take([pivot[axis]], axis) / line.flat[pivot[axis]]
        held = (each.astype(f"f{itemsize}") if tolerance else each for each in (line, rest))
        fits = (np.abs(np.multiply(*held, dtype=float) - wide) <= tolerance * np.abs(wide)).all()
    return (line, rest) if fits and (tolerance or is_whole(rest)) else (None, weights)
