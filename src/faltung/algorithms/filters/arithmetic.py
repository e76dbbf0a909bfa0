"""The quickest arithmetic that gives ndimage's very integers, or floats within the contract."""

from __future__ import annotations

from math import frexp
from typing import Any, NamedTuple

import numpy as np

from faltung.kernels.filters.sums import WIDE
from faltung.problem.dtypes import FLOAT32
from faltung.problem.filters import Pass, Recipe, Weights

_INT16 = np.dtype(np.int16)
_LONGEST_SUM = 1024  # in float32, whose roundings then add up to under 1e-4 at worst
_MOST_DOUBTS = 0.02  # of the outputs, each of which has its whole vector summed again
_SMALLEST, _LARGEST = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)


class Arithmetic(NamedTuple):
    """Sums in `dtype`. If `literal`, they give the integers of ndimage's own sums in float64.

    In float32, that means summing again wherever a result is too near a whole number to tell.
    Inputs are then at most `peak`.
    """

    dtype: np.dtype[Any]
    literal: bool
    finite: bool  # all that is multiplied, so that a weight of zero does nothing
    peak: float = 0.0

    @property
    def sums_again(self) -> bool:
        return self.literal and self.dtype == FLOAT32


def arithmetic_for(
    recipe: Recipe, x: np.dtype[Any], y: np.dtype[Any], longest: int, plain: bool
) -> Arithmetic:
    """`longest` is the most taps in one sum. If `plain`, no sum is taken twice."""
    numbers = np.concatenate([[recipe.cval], *(each.weights.ravel() for each in recipe.passes)])
    finite = x.kind != "f" and bool(np.isfinite(numbers).all())
    if y.kind == "f":
        narrow = suits_float32(recipe, x, y) and longest <= _LONGEST_SUM
        return Arithmetic(FLOAT32 if narrow else WIDE, False, finite)
    if not finite or recipe.magnitude or not recipe.cval.is_integer():
        return Arithmetic(WIDE, True, finite)
    largest = max(peak(x), peak(y), abs(recipe.cval))
    if not is_whole(numbers):
        narrow = not plain and all(_is_seldom_whole(each, largest) for each in recipe.passes)
        return Arithmetic(FLOAT32 if narrow else WIDE, True, True, largest)
    bound = len(recipe.chains) * max(
        np.abs(each.weights, dtype=float).sum() * max(peak(y if later else x), abs(recipe.cval))
        for chain in recipe.chains
        for later, each in enumerate(chain)
    )
    means = [each.weights.size for each in recipe.passes if each.kind == "mean"]
    if means:  # only of bytes, whose sums neither wrap nor are negative
        are_bytes = x == np.uint8 and y != np.int8 and 0 <= recipe.cval < 256
        short = (
            are_bytes and len(means) == len(recipe.passes) and 1 < min(means) <= max(means) <= 128
        )
    else:  # wrapping commutes with sums and products
        short = bound < 2**31
    if short and max(x.itemsize, y.itemsize) <= 2:
        return Arithmetic(_INT16, False, True)
    return Arithmetic(FLOAT32 if bound < 2**24 else WIDE, bool(bound >= 2**53), True)


def sure_parts(weights: Weights, peak: float) -> int:
    """A power of two. In any order, a sum in float32 errs by less than half of such a part of 1."""
    error = (weights.size + 2) * 2.0**-24 * np.abs(weights).sum(dtype=float) * peak
    return 1 << min(max(-frexp(error)[1] - 1, 0), 16)


def _is_seldom_whole(each: Pass, peak: float) -> bool:
    """Even on a smooth image, where sums with few or simple weights often are."""
    parts = sure_parts(each.weights, peak)
    if each.kind == "mean" or parts * _MOST_DOUBTS < 1 or each.weights.size > _LONGEST_SUM:
        return False
    pixels = np.random.default_rng(0).integers(99, 102, (512, each.weights.size))
    sums = (pixels * each.weights.ravel()).sum(axis=1)
    return bool(np.mean(np.rint(sums * parts) % parts == 0) < _MOST_DOUBTS)


def suits_float32(recipe: Recipe, x: np.dtype[Any], y: np.dtype[Any]) -> bool:
    """Whether it holds the input and the result, and the weights to its full precision."""
    wide = [p.counted_weights().ravel() for p in recipe.passes if p.weights.dtype != FLOAT32]
    sizes = np.abs(np.concatenate([[recipe.cval], *wide]))
    extreme = (sizes > _LARGEST) | (sizes < _SMALLEST) & (sizes > 0)
    return y == FLOAT32 and np.can_cast(x, y) and not extreme.any()


def is_whole(numbers: Weights) -> bool:
    return bool(((numbers == np.rint(numbers)) & (np.abs(numbers) < 2**53)).all())


def peak(dtype: np.dtype[Any]) -> float:
    return 2.0 ** (8 * dtype.itemsize)
