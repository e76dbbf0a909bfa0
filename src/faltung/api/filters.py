"""Linear filters of arrays with any number of axes, as `faltung.signal` and `ndimage` need them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from faltung.api.arrays import Allocator, Array, overlap
from faltung.problem import layout
from faltung.problem.filters import Pass as Pass
from faltung.problem.filters import Recipe
from faltung.problem.geometry import Shape
from faltung.system.fork import no_fork


class Filter:
    """The sum of some chains of passes, or the `magnitude` of the vector that they form."""

    def __init__(
        self, chains: Sequence[Sequence[Pass]], cval: float = 0.0, magnitude: bool = False
    ) -> None:
        self._recipe = Recipe(tuple(map(tuple, chains)), float(cval), magnitude)

    def __call__(self, x: Array, out: Array) -> None:
        """Both are aligned, and hold integers, float32 or float64. They may overlap.

        For a single pass, the shape of `out` says how many outputs its axes have.
        """
        if out.size:
            _engine()(self._recipe, x.copy("K") if overlap(x, out) else x, out)


def new_result(like: Array | None, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Uninitialised, and in the memory order of an array, or else in C's."""
    plain = like is None or like.flags.c_contiguous
    return _allocator(None if plain or like is None else like.strides, shape, dtype).empty()


@lru_cache(maxsize=64)
def _allocator(strides: Shape | None, shape: Shape, dtype: np.dtype[Any]) -> Allocator:
    order = list(range(len(shape)))
    if strides and all(strides):
        order.sort(key=lambda axis: -abs(strides[axis]))
    return Allocator(shape, layout.strides_in_order(shape, order), dtype)


@cache
def _engine() -> Callable[[Recipe, Array, Array], None]:
    """LLVM loads at the first call, which keeps importing the front ends light."""
    with no_fork:  # a child would wait for ever on the half-done import
        from faltung.api.filter_calls import apply

    return apply
