"""A pass as lists of taps, on the axes of x and in the order in which they are added."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import isqrt

import numpy as np

from faltung.algorithms.filters.arithmetic import Arithmetic, sure_parts
from faltung.algorithms.filters.factors import PASS_TAPS
from faltung.kernels.filters.endings import Reciprocal
from faltung.problem.filters import NEGLIGIBLE, Pass, Weights
from faltung.problem.frozen import dataclass
from faltung.problem.geometry import Shape

_SHORTEST_SPLIT_BOX = 12


@dataclass(frozen=True, eq=False)
class Sum:
    """Each row of `places` is a tap's position: 1 if it reads the spare buffer, and then its axes.

    The last taps have `partners`, which share their weights and are added with a `sign`. If there
    is a `literal` sum, it replaces the results that are whole on a grid of so many `parts`.
    """

    halo: Shape
    places: Weights
    weights: Weights
    partners: Weights
    sign: int = 0
    in_order: bool = False
    fused: bool = True
    divisor: float | Reciprocal | None = None
    to_spare: bool = False
    literal: Sum | None = None
    parts: int = 0

    @property
    def loads(self) -> int:
        return len(self.places) + len(self.partners)


@dataclass(frozen=True, eq=False)
class Stage:
    """Sums that share one padding, and give a result in the filter's dtype."""

    sums: tuple[Sum, ...]
    edges: dict[int, tuple[int, str]]  # for each of its axes: what comes before, and the mode


def stage_of(
    each: Pass, factors: Sequence[Weights], rank: int, arithmetic: Arithmetic, plain: bool
) -> Stage:
    """If `plain`, each factor is one sum."""
    skips, sums = each.kind == "footprint" or arithmetic.finite, list[Sum]()
    in_floats = arithmetic.dtype.kind == "f"
    # A power of two rounds nothing, and keeps the sum for a mean of huge values finite.
    scale = 0.5 ** each.weights.size.bit_length() if each.kind == "mean" and in_floats else 1.0
    for factor in factors:
        shape = dict(zip(each.axes, factor.shape, strict=True))
        weights = factor.astype(np.float64).reshape([shape.get(axis, 1) for axis in range(rank)])
        weights *= scale
        if arithmetic.literal and each.kind != "mean":
            literal = replace(_literal_sum(weights, each.kind, skips), in_order=True, fused=False)
            quick = replace(
                _free_sum(weights, skips),
                literal=literal,
                parts=sure_parts(weights, arithmetic.peak),
            )
            sums.append(quick if arithmetic.sums_again else literal)
        elif _is_long_box(weights) and not plain:
            sums += _box_sums(weights)
        else:
            sums.append(_free_sum(weights, skips))
    if each.kind == "mean":
        size = each.weights.size
        sums[-1] = replace(sums[-1], divisor=size * scale if in_floats else Reciprocal.of(size))
    edges = {axis: (at, each.mode) for axis, at in zip(each.axes, each.before, strict=True)}
    return Stage(tuple(sums), edges)


def merged(stages: Sequence[Stage]) -> Stage | None:
    """The total of single sums on different axes, as one. Their taps stay in their order."""
    edges = {axis: edge for stage in stages for axis, edge in stage.edges.items()}
    sums = [each for stage in stages for each in stage.sums]
    halo = np.sum([each.halo for each in sums], axis=0)
    if (
        len(sums) > len(stages)
        or len(edges) < sum(len(stage.edges) for stage in stages)
        or any(each.sign or each.divisor for each in sums)
        or not all(0 <= before <= halo[axis] for axis, (before, _) in edges.items())
    ):
        return None
    centre = np.array([0, *(edges.get(axis, (0,))[0] for axis in range(len(halo)))])
    places = [
        each.places + centre * [False, *(axis not in stage.edges for axis in range(len(halo)))]
        for each, stage in zip(sums, stages, strict=True)
    ]
    weights = np.concatenate([each.weights for each in sums])
    total = Sum(tuple(halo.tolist()), np.concatenate(places), weights, sums[0].partners, 0, True)
    return Stage((total,), edges)


def _listed(weights: Weights, singles: Weights, pairs: Weights, sign: int, skips: bool) -> Sum:
    """Taps are given by their flat indices. A partner lies opposite."""
    flat = weights.ravel()
    if skips:
        singles, pairs = singles[flat[singles] != 0], pairs[flat[pairs] != 0]
    taps = np.concatenate([singles, pairs])
    places, partners = (
        np.transpose(np.unravel_index(indices, (1, *weights.shape)))
        for indices in (taps, flat.size - 1 - pairs)
    )
    return Sum(tuple(n - 1 for n in weights.shape), places, flat[taps], partners, sign)


def _folded(weights: Weights, sign: int, skips: bool) -> Sum:
    half = weights.size // 2
    return _listed(weights, np.arange(half, weights.size - half), np.arange(half), sign, skips)


def _free_sum(weights: Weights, skips: bool) -> Sum:
    """Opposite weights are folded, so that a derivative is exactly zero on flat data."""
    flat = weights.ravel()
    if (flat == -flat[::-1]).all():
        return _folded(weights, -1, skips)
    return _listed(weights, np.arange(flat.size), np.arange(0), 0, skips)


def _literal_sum(weights: Weights, kind: str, skips: bool) -> Sum:
    flat, taps = weights.ravel(), np.arange(weights.size)
    if kind == "line":
        half = flat.size // 2
        for sign in (1, -1) if flat.size % 2 else ():
            with np.errstate(invalid="ignore"):
                if not (np.abs(flat[:half] - sign * flat[:half:-1]) > NEGLIGIBLE).any():
                    return _folded(weights, sign, skips)
        taps = np.roll(taps, 1)
    return _listed(weights, taps, taps[:0], 0, skips)


def _is_long_box(weights: Weights) -> bool:
    is_line = weights.size == max(weights.shape) >= _SHORTEST_SPLIT_BOX
    return is_line and bool((weights == weights.flat[0]).all() and weights.flat[0])


def _box_sums(weights: Weights) -> Iterator[Sum]:
    """Sums of a few neighbours, and then of a few of those, in the spare buffer.

    A running sum would be shorter, but would carry a NaN or a huge value's error along the line.
    """
    length, unit = weights.size, np.array([0, *(n > 1 for n in weights.shape)])

    def box(sums: Sequence[int], pixels: Sequence[int], halo: int, to_spare: bool) -> Sum:
        places = np.outer([*sums, *pixels], unit)
        places[: len(sums), 0] = 1
        factors, reach = np.where(places[:, 0], 1.0, weights.flat[0]), unit[1:] * halo
        return Sum(tuple(reach.tolist()), places, factors, places[:0], to_spare=to_spare)

    first, second = _box_sizes(length)
    short = first * second
    yield box((), range(first), first - 1, True)
    if second > 1:
        yield box(range(0, short, first), (), short - first, True)
    whole = length // short * short
    yield box(range(0, whole, short), range(whole, length), length - short, False)


@lru_cache
def _box_sizes(length: int) -> tuple[int, int]:
    """With the fewest taps in all. A second size of 1 takes no sweep."""

    def taps(sizes: tuple[int, int]) -> int:
        first, second = sizes
        return first + (second + PASS_TAPS) * (second > 1) + sum(divmod(length, first * second))

    few = range(2, 2 * round(length ** (1 / 3)))
    return min([*product(range(2, 2 * isqrt(length)), [1]), *product(few, few)], key=taps)
