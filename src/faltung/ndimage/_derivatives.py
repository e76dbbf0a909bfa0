"""Finite differences."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from faltung.api.arrays import Array
from faltung.api.entries import entry_point
from faltung.api.filters import Pass
from faltung.ndimage._arguments import Axes, Output, PerAxis, chosen_axes, per_axis
from faltung.ndimage._running import filtered
from faltung.ndimage._weighted import line

_SLOPE, _CURVATURE = np.array([-1.0, 0, 1]), np.array([1.0, -2, 1])
_BINOMIAL, _BOX = np.array([1.0, 2, 1]), np.ones(3)


@entry_point
def sobel(
    input: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: complex = 0.0,
) -> Array:
    """[-1, 0, 1] along `axis` and [1, 2, 1] along all others, as `scipy.ndimage.sobel` gives it.

    mode: for all axes, or for each. The other arguments are as for `correlate`.
    output: give a signed dtype for unsigned pixels, whose negative slopes would wrap around.
    """
    x = np.asarray(input)
    return filtered(x, [_smoothed_slope(x.ndim, axis, _BINOMIAL, mode)], output, cval)


@entry_point
def prewitt(
    input: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: complex = 0.0,
) -> Array:
    """As `scipy.ndimage.prewitt` gives it: `sobel` with [1, 1, 1] along the other axes."""
    x = np.asarray(input)
    return filtered(x, [_smoothed_slope(x.ndim, axis, _BOX, mode)], output, cval)


@entry_point
def laplace(
    input: ArrayLike,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
) -> Array:
    """The sum of [1, -2, 1] along each of `axes`, as `scipy.ndimage.laplace` gives it.

    mode: for all of `axes`, or for each. The other arguments are as for `correlate`.
    """
    x = np.asarray(input)
    chosen = chosen_axes(axes, x.ndim)
    settings = zip(chosen, per_axis("mode", mode, len(chosen)), strict=True)
    return filtered(x, [[line(_CURVATURE, *each)] for each in settings], output, cval)


def _smoothed_slope(ndim: int, axis: int, smoothing: Array, mode: PerAxis[str]) -> list[Pass]:
    axis, modes = normalize_axis_index(axis, ndim), per_axis("mode", mode, ndim)
    across = [line(smoothing, other, modes[other]) for other in range(ndim) if other != axis]
    return [line(_SLOPE, axis, modes[axis]), *across]
