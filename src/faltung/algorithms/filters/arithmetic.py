"""The quickest arithmetic that gives ndimage's very integers, or floats within the contract."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from faltung.problem.dtypes import FLOAT32
from faltung.problem.filters import Recipe, Weights

_FLOAT64, _INT16 = np.dtype(np.float64), np.dtype(np.int16)
_LONGEST_SUM = 1024  # in float32, whose roundings then add up to under 1e-4 at worst
_SMALLEST, _LARGEST = float(np.finfo(FLOAT32).tiny), float(np.finfo(FLOAT32).max)


class Arithmetic(NamedTuple):
    """Sums in `dtype`. If `literal`, they take ndimage's order and each of its roundings."""

    dtype: np.dtype[Any]
    literal: bool
    finite: bool  # all that is multiplied, so that a weight of zero does nothing


def arithmetic_for(recipe: Recipe, x: np.dtype[Any], y: np.dtype[Any], longest: int) -> Arithmetic:
    """`longest` is the most taps in one sum."""
    numbers = np.concatenate([[recipe.cval], *(each.weights.ravel() for each in recipe.passes)])
    finite = x.kind != "f" and bool(np.isfinite(numbers).all())
    if y.kind == "f":
        narrow = suits_float32(recipe, x, y) and longest <= _LONGEST_SUM
        return Arithmetic(FLOAT32 if narrow else _FLOAT64, False, finite)
    if not (finite and is_whole(numbers)) or recipe.magnitude:
        return Arithmetic(_FLOAT64, True, finite)
    bound = len(recipe.chains) * max(
        np.abs(each.weights, dtype=float).sum() * max(peak(y if later else x), abs(recipe.cval))
        for chain in recipe.chains
        for later, each in enumerate(chain)
    )
    divides = any(each.kind == "mean" for each in recipe.passes)
    if bound < 2**31 and max(x.itemsize, y.itemsize) <= 2 and not divides:
        return Arithmetic(_INT16, False, True)  # wrapping commutes with sums and products
    return Arithmetic(FLOAT32 if bound < 2**24 else _FLOAT64, bool(bound >= 2**53), True)


def suits_float32(recipe: Recipe, x: np.dtype[Any], y: np.dtype[Any]) -> bool:
    """Whether it holds the input and the result, and the weights to its full precision."""
    wide = [each.weights.ravel() for each in recipe.passes if each.weights.dtype != FLOAT32]
    sizes = np.abs(np.concatenate([[recipe.cval], *wide]))
    extreme = (sizes > _LARGEST) | (sizes < _SMALLEST) & (sizes > 0)
    return y == FLOAT32 and np.can_cast(x, y) and not extreme.any()


def is_whole(numbers: Weights) -> bool:
    return bool(((numbers == np.rint(numbers)) & (np.abs(numbers) < 2**53)).all())


def peak(dtype: np.dtype[Any]) -> float:
    return 2.0 ** (8 * dtype.itemsize)
