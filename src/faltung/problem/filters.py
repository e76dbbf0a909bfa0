"""A linear filter as values: chains of passes, each of which correlates along some axes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from faltung.problem.frozen import dataclass
from faltung.problem.geometry import Shape
from faltung.problem.values import lazy

Weights = np.ndarray[Any, np.dtype[Any]]

NEGLIGIBLE = float(np.finfo(np.float64).eps)  # to ndimage, as a weight or a difference of two


class Pass(NamedTuple):
    """y[i] = Σ weights[j] * x[i - before + j], on ascending `axes`.

    `mode` is a padding mode of `conv`, in which "zeros" stands for the filter's constant. `kind`
    says which sum is meant, where rounding or a NaN can tell them apart:

        dense       every tap, in any order
        line        that of ndimage's `correlate1d`
        footprint   that of ndimage's `correlate`, which skips negligible weights
        mean        of as many neighbours as there are weights, which are ones
    """

    weights: Weights
    axes: Shape
    before: Shape
    mode: str = "zeros"
    kind: str = "dense"

    def counted_weights(self) -> Weights:
        """With zeros for those that are skipped."""
        if self.kind != "footprint":
            return self.weights
        return np.where(np.abs(self.weights) > NEGLIGIBLE, self.weights, 0)


@dataclass(frozen=True, eq=False)
class Recipe:
    """The sum of the chains' results, or for a `magnitude` the root of the sum of their squares.

    A chain's passes are on different axes. Each pads its own input, and its result has the dtype
    of the filter's.
    """

    chains: tuple[tuple[Pass, ...], ...]
    cval: float
    magnitude: bool

    @lazy
    def passes(self) -> list[Pass]:
        return [each for chain in self.chains for each in chain]

    @lazy
    def shape(self) -> Hashable:
        """All but the weights' values."""
        passes = [(weights.shape, weights.dtype, *rest) for weights, *rest in self.passes]
        return *passes, *map(len, self.chains), self.cval.hex(), self.magnitude

    @lazy
    def key(self) -> Hashable:
        return self.shape, *[each.weights.tobytes() for each in self.passes]


class Layout(NamedTuple):
    """An array without its values. The strides count bytes."""

    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]
