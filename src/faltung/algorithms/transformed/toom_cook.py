"""Winograd's matrices, derived from interpolation points.

F(m, r) gives m outputs of an r-tap correlation as Aᵀ[(G w) ⊙ (Bᵀ x)], with m + r - 1 products: it
is the transpose of multiplying two polynomials by evaluation and interpolation.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faltung.kernels.transformed.transforms import Matrix
from faltung.problem.frozen import dataclass

# Beside infinity. Of the sets of short binary fractions in ± pairs, which make exact and cheap
# transforms, these amplify rounding errors about the least.
_POINTS: list[tuple[float, ...]] = [
    (),
    (0,),
    (1, -1),
    (0, 1, -1),
    (0.5, -0.5, 1.5, -1.5),
    (0, 0.75, -0.75, 1.5, -1.5),
    (0.25, -0.25, 0.75, -0.75, 2, -2),
    (0, 0.5, -0.5, 1, -1, 2, -2),
]
MOST_POINTS = len(_POINTS)
_WHOLE_POINTS: list[tuple[float, ...]] = [
    (),
    (0,),
    (1, -1),
    (0, 1, -1),
    (0, 1, -1, 2),
    (0, 1, -1, 2, -2),
]
MOST_WHOLE_POINTS = len(_WHOLE_POINTS)
Table = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Filtering:
    """Bᵀ, G and Aᵀ."""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix


@cache
def filtering(outputs: int, taps: int, stride: int) -> Filtering:
    return Filtering(*(Matrix.of(t.tolist()) for t in _tables(outputs, taps, stride, _POINTS)))


@cache
def whole_filtering(outputs: int, taps: int, stride: int) -> Filtering:
    """In integers, for pairs of int16. G's denominators go to Aᵀ, which gets a common divisor."""
    bt, g, at = _tables(outputs, taps, stride, _WHOLE_POINTS)
    denominators = np.rint(1 / np.where(g == 0, np.inf, abs(g)).min(axis=1)).astype(int)
    divisor = int(np.lcm.reduce(denominators))

    def whole(table: Table, **more: Any) -> Matrix:
        matrix = Matrix.of(np.rint(table).tolist())
        return replace(matrix, coefficients=replace(matrix.coefficients, **more))

    return Filtering(
        whole(bt, terms="int16"),
        whole(g * denominators[:, None], terms="int16"),
        whole(at * divisor / denominators, divisor=divisor),
    )


def point_count(outputs: int, taps: int, stride: int, most: int = MOST_POINTS) -> int:
    return sum(outputs + len(run) - 1 for run in _runs(outputs, taps, stride, most))


def _tables(
    outputs: int, taps: int, stride: int, points: list[tuple[float, ...]]
) -> tuple[Table, Table, Table]:
    """Each run of taps is a dense correlation with points of its own."""
    span = (outputs - 1) * stride + taps
    parts = []
    for run in _runs(outputs, taps, stride, len(points)):
        bt, g, at = _toom_cook(outputs, len(run), points[outputs + len(run) - 2])
        picked_inputs = np.eye(span)[run.start :: stride][: len(bt)]
        parts.append((bt @ picked_inputs, g @ np.eye(taps)[run], at.T))
    bt, g, a = (np.vstack(tables) for tables in zip(*parts, strict=True))
    return bt, g, a.T


def _runs(outputs: int, taps: int, stride: int, most_points: int) -> Iterator[range]:
    """A stride splits the taps into phases, and a long phase is cut into even parts."""
    for first in range(min(stride, taps)):
        phase = range(first, taps, stride)
        count = -(-len(phase) // (most_points - outputs + 1))
        yield from (
            phase[len(phase) * i // count : len(phase) * (i + 1) // count] for i in range(count)
        )


def _toom_cook(outputs: int, taps: int, points: tuple[float, ...]) -> tuple[Table, Table, Table]:
    if taps == 1:
        return np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs)
    if outputs == 1:
        return np.eye(taps), np.eye(taps), np.ones((1, taps))

    def evaluation(terms: int) -> Table:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Lagrange's polynomials. Their denominators go to the weights, which are transformed once.
    others = [[q for q in points if q != p] for p in points]
    numerators = [[*np.poly(roots)[::-1], 0] for roots in others] + [[*np.poly(points)[::-1]]]
    denominators = [
        np.prod([p - q for q in roots]) for p, roots in zip(points, others, strict=True)
    ]
    g = evaluation(taps) / np.array([*denominators, 1.0])[:, None]
    return np.array(numerators, np.float64), g, evaluation(outputs).T
