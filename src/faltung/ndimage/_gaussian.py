"""The Gaussian and its derivatives."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from faltung.api.arrays import Array
from faltung.api.entries import entry_point
from faltung.api.filters import Pass
from faltung.ndimage._arguments import Axes, Output, PerAxis, chosen_axes, per_axis, whole
from faltung.ndimage._running import filtered
from faltung.ndimage._weighted import line

_NARROWEST = 1e-15  # An axis with no larger sigma is left alone.
_WIDEST_KEPT = 1024  # The radius up to which weights are cached.


@entry_point
def gaussian_filter(
    input: ArrayLike,
    sigma: PerAxis[float],
    order: PerAxis[int] = 0,
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: PerAxis[int | None] = None,
    axes: Axes = None,
) -> Array:
    """A Gaussian blur or one of its derivatives, as `scipy.ndimage.gaussian_filter` gives it.

    sigma: the standard deviation, in elements. An axis with a sigma of 0 is left alone.
    order: that of the derivative.
    radius: the weights on either side of the centre, by default `truncate` times sigma.

    These three and `mode` are for all of `axes`, or for each. The other arguments are as for
    `correlate`. An integer result is truncated after each axis.
    """
    x = np.asarray(input)
    chain = _chain(chosen_axes(axes, x.ndim), sigma, order, mode, truncate, radius)
    return filtered(x, [chain], output, cval)


@entry_point
def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """`gaussian_filter` along one axis, as `scipy.ndimage.gaussian_filter1d` gives it."""
    x = np.asarray(input)
    only = line(_weights(sigma, order, truncate, radius), normalize_axis_index(axis, x.ndim), mode)
    return filtered(x, [[only]], output, cval)


@entry_point
def gaussian_laplace(
    input: ArrayLike,
    sigma: PerAxis[float],
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: PerAxis[int | None] = None,
) -> Array:
    """The sum of a Gaussian's second derivatives, as `scipy.ndimage.gaussian_laplace` gives it.

    mode: for all of `axes`, or for the derivative along each.
    radius: for all axes of the input, or for each. The rest is as for `gaussian_filter`.
    """
    x = np.asarray(input)
    chosen = chosen_axes(axes, x.ndim)
    sigmas = per_axis("sigma", sigma, len(chosen))
    if len(chosen) < x.ndim:  # Only then does SciPy give the sigmas the order of `axes`.
        given = dict(zip(chosen, sigmas, strict=True))
        sigmas = [given.get(axis, 0) for axis in range(x.ndim)]
    chains = _derivatives(2, x.ndim, chosen, sigmas, mode, truncate, radius)
    return filtered(x, chains, output, cval)


@entry_point
def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: PerAxis[float],
    output: Output = None,
    mode: PerAxis[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    truncate: float = 4.0,
    radius: PerAxis[int | None] = None,
) -> Array:
    """The length of a Gaussian's gradient, as `scipy.ndimage.gaussian_gradient_magnitude` gives it.

    axes: those of the gradient. As in SciPy the others are smoothed too, unless their sigma is 0.
    sigma, radius: for all axes of the input, or for each.
    mode: for all of `axes`, or for the derivative along each. The rest is as for `gaussian_filter`.
    """
    x = np.asarray(input)
    chains = _derivatives(1, x.ndim, chosen_axes(axes, x.ndim), sigma, mode, truncate, radius)
    return filtered(x, chains, output, cval, magnitude=True)


def _derivatives(
    order: int, ndim: int, axes: Sequence[int], sigma: Any, mode: Any, truncate: float, radius: Any
) -> list[list[Pass]]:
    """One along each of `axes`, smoothed along all other axes."""
    every = range(ndim)
    return [
        _chain(every, sigma, [order * (other == axis) for other in every], edge, truncate, radius)
        for axis, edge in zip(axes, per_axis("mode", mode, len(axes)), strict=True)
    ]


def _chain(
    axes: Sequence[int], sigma: Any, order: Any, mode: Any, truncate: float, radius: Any
) -> list[Pass]:
    named = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    settings = zip(axes, *[per_axis(*each, len(axes)) for each in named.items()], strict=True)
    return [
        line(_weights(deviation, derivative, truncate, reach), axis, edge)
        for axis, deviation, derivative, edge, reach in settings
        if deviation > _NARROWEST
    ]


def _weights(sigma: Any, order: int, truncate: float, radius: Any) -> Array:
    if not 0 < sigma < np.inf:
        raise ValueError(f"sigma must be positive and finite, got {sigma!r}")
    if (order := whole("order", order)) < 0:
        raise ValueError(f"order must not be negative, got {order}")
    if radius is None:
        if (radius := int(truncate * float(sigma) + 0.5)) < 0:
            raise ValueError(f"truncate must not be negative, got {truncate!r}")
    elif not isinstance(radius, Integral) or int(radius) < 0:
        raise ValueError(f"radius must be an integer that is not negative, got {radius!r}")
    # As in SciPy, a float32 sigma stays one until it meets an array.
    deviation = sigma if isinstance(sigma, np.floating) else float(sigma)
    sampled = _sampled if radius <= _WIDEST_KEPT else _sampled.__wrapped__
    return sampled(deviation * deviation, order, int(radius))


@lru_cache(maxsize=256, typed=True)
def _sampled(variance: float, order: int, radius: int) -> Array:
    """A derivative of a bell that sums to 1, mirrored for a correlation."""
    t, slope = np.arange(-radius, radius + 1.0), -1 / float(variance)
    bell = np.exp(-0.5 / variance * t**2)
    # A derivative is the bell times a polynomial p. The next one has p' + slope t p.
    p = np.ones(1)
    for _ in range(order):
        p = np.r_[(p * np.arange(len(p)))[1:], 0, 0] + np.r_[0, slope * p]
    factor = np.vander(t, order + 1, increasing=True) @ p
    weights: Array = (factor * (bell / bell.sum()))[::-1].copy()
    weights.flags.writeable = False
    return weights
