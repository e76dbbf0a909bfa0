"""Moving averages."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from faltung.api.arrays import Array
from faltung.api.entries import entry_point
from faltung.api.filters import Pass
from faltung.ndimage._arguments import (
    ArgumentError,
    Axes,
    Output,
    PerAxis,
    chosen_axes,
    per_axis,
    whole,
)
from faltung.ndimage._running import filtered
from faltung.ndimage._weighted import line


@entry_point
def uniform_filter(
    input: ArrayLike,
    size: PerAxis[int] = 3,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: complex = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The mean of a box around each element, as `scipy.ndimage.uniform_filter` gives it.

    size, mode, origin: for all of `axes`, or for each. An axis with a size of 1 is left alone.
    The other arguments are as for `correlate`. An integer result is truncated after each axis.
    """
    x = np.asarray(input)
    chosen = chosen_axes(axes, x.ndim)
    sizes, modes = per_axis("size", size, len(chosen)), per_axis("mode", mode, len(chosen))
    settings = zip(sizes, chosen, modes, per_axis("origin", origin, len(chosen)), strict=True)
    chain = [
        _mean(int(taps), axis, edge, shift) for taps, axis, edge, shift in settings if taps > 1
    ]
    return filtered(x, [chain], output, cval)


@entry_point
def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """The mean of `size` neighbours on one axis, as `scipy.ndimage.uniform_filter1d` gives it.

    The other arguments are as for `correlate`.
    """
    x = np.asarray(input)
    if whole("size", size) < 1:
        raise ArgumentError(f"size must be at least 1, got {size}")
    only = _mean(size, normalize_axis_index(axis, x.ndim), mode, origin)
    return filtered(x, [[only]], output, cval)


def _mean(size: int, axis: int, mode: str, origin: int) -> Pass:
    return line(np.ones(size), axis, mode, origin, "mean")
