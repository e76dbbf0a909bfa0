"""Filters with the caller's weights."""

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
    centre,
    chosen_axes,
    padding_mode,
    per_axis,
)
from faltung.ndimage._running import filtered


@entry_point
def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The cross-correlation with `weights`, as `scipy.ndimage.correlate` gives it.

    input: of any shape, which is the result's too.
    weights: with one axis for each of `axes`, in ascending order. Complex ones are conjugated.
        Zeros among them are skipped, so they hide a NaN.
    output: the result's dtype, by default that of `input`, or an array to fill, which may be
        `input`. An integer result is truncated toward zero, and wraps around.
    mode: how `input` goes on beyond its edges: "reflect", "mirror", "nearest", "wrap", or
        "constant", with the value `cval`.
    origin: how far the weights are moved toward lower indices, for all of `axes` or for each.
    axes: those to filter along, or None for all.
    """
    x = np.asarray(input)
    only = _footprint(x, _weights(weights), mode, origin, axes)
    return filtered(x, [[_conjugated(only)]], output, cval)


@entry_point
def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: PerAxis[int] = 0,
    *,
    axes: Axes = None,
) -> Array:
    """The convolution with `weights`, as `scipy.ndimage.convolve` gives it.

    It is `correlate` with the weights mirrored about their origin on each axis, and not conjugated.
    """
    x = np.asarray(input)
    only = _footprint(x, _weights(weights), mode, origin, axes)
    return filtered(x, [[_mirrored(only)]], output, cval)


@entry_point
def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """The cross-correlation along one axis, as `scipy.ndimage.correlate1d` gives it.

    weights: with one axis. Zeros among them count. The other arguments are as for `correlate`.
    """
    x = np.asarray(input)
    only = _line(x, _weights(weights), axis, mode, origin)
    return filtered(x, [[_conjugated(only)]], output, cval)


@entry_point
def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """The convolution along one axis, as `scipy.ndimage.convolve1d` gives it.

    It is `correlate1d` with the weights mirrored about their origin, and not conjugated.
    """
    x = np.asarray(input)
    only = _line(x, _weights(weights), axis, mode, origin)
    return filtered(x, [[_mirrored(only)]], output, cval)


def line(weights: Array, axis: int, mode: str, origin: int = 0, kind: str = "line") -> Pass:
    return Pass(weights, (axis,), (centre(len(weights), origin),), padding_mode(mode), kind)


def _line(x: Array, w: Array, axis: int, mode: str, origin: int) -> Pass:
    if w.ndim != 1:
        raise ArgumentError(f"weights must have one axis, got shape {w.shape}")
    return line(w, normalize_axis_index(axis, x.ndim), mode, origin)


def _footprint(x: Array, w: Array, mode: str, origin: PerAxis[int], axes: Axes) -> Pass:
    chosen = chosen_axes(axes, x.ndim)
    if w.ndim != len(chosen):
        raise ArgumentError(f"weights.ndim ({w.ndim}) must match len(axes) ({len(chosen)})")
    origins = per_axis("origin", origin, len(chosen))
    if len(chosen) < x.ndim:  # Only then does SciPy give the origins the order of `axes`.
        origins = [each for _, each in sorted(zip(chosen, origins, strict=True))]
    if not chosen:  # One weight, which any axis may have.
        w, chosen, origins = w[None], [0], [0]
    before = tuple(map(centre, w.shape, origins))
    return Pass(w, tuple(sorted(chosen)), before, padding_mode(mode), "footprint")


def _weights(weights: ArrayLike) -> Array:
    w = np.asarray(weights)
    if not w.size:
        raise ArgumentError(f"weights must not be empty, got shape {w.shape}")
    return w.astype(complex if w.dtype.kind == "c" else float, copy=False)


def _conjugated(given: Pass) -> Pass:
    w = given.weights
    return given._replace(weights=w.conj()) if w.dtype.kind == "c" else given


def _mirrored(given: Pass) -> Pass:
    w, axes, before, *rest = given
    after = [taps - 1 - each for taps, each in zip(w.shape, before, strict=True)]
    return Pass(w[(slice(None, None, -1),) * w.ndim], axes, tuple(after), *rest)
