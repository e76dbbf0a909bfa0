"""Real and complex cross-correlation of stacks, through `conv`."""

from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.api.functional import conv
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import options
from faltung.signal._edges import Edges

METHODS = ("auto", "direct", "fft")
_THIN, _FEWEST_TAPS_TO_TRANSPOSE = 4, 160


def float_sums(x: Array, w: Array, edges: Edges, method: str, dtype: np.dtype[Any]) -> Array:
    return (_complex_sums if dtype.kind == "c" else _real_sums)(x, w, edges, method, dtype)


def _real_sums(x: Array, w: Array, edges: Edges, method: str, dtype: np.dtype[Any]) -> Array:
    working = np.promote_types(dtype, np.float32)
    x, w = x.astype(working, copy=False), np.ascontiguousarray(w, working)
    if edges.mode == "zeros" and not np.isfinite(w).all():
        y = _with_non_finite_taps(x, w, edges, method)
    else:
        y = run_conv(x, w, edges, method)
    return y.astype(dtype, copy=False)


def _complex_sums(x: Array, w: Array, edges: Edges, method: str, dtype: np.dtype[Any]) -> Array:
    """Four real products, or two if an operand is real. Three would cancel digits."""
    y = np.empty(edges.result_shape(x, w), dtype)
    sums = partial(_real_sums, edges=edges, method=method, dtype=y.real.dtype)
    if w.dtype.kind != "c":
        y.real, y.imag = sums(x.real.copy(), w), sums(x.imag.copy(), w)
    elif x.dtype.kind != "c":
        y.real, y.imag = sums(x, w.real), sums(x, w.imag)
    else:
        real, imaginary = x.real.copy(), x.imag.copy()
        with np.errstate(invalid="ignore"):
            y.real = sums(real, w.real) - sums(imaginary, w.imag)
            y.imag = sums(real, w.imag) + sums(imaginary, w.real)
    return y


def run_conv(x: Array, w: Array, edges: Edges, method: str) -> Array:
    """`x` and `w` have one dtype, float32 or float64."""
    order = _thin_axes_first(w.shape[2:])
    if method != "direct" and order != sorted(order):
        axes = [0, 1, *(2 + axis for axis in order)]
        x, w = x.transpose(axes), w.transpose(axes)
        edges = edges._replace(padding=tuple(edges.padding[axis] for axis in order))
        y = run_conv(x, w, edges, method)
        return np.ascontiguousarray(y.transpose(0, 1, 2, *(3 + np.argsort(order))))

    def run() -> Array:
        kernels = w.reshape(-1, 1, *w.shape[2:])
        y: Array = conv(
            x.swapaxes(0, 1), kernels, padding=edges.padding, groups=len(x), padding_mode=edges.mode
        )
        return y.reshape(len(y), *w.shape[:2], *y.shape[2:]).swapaxes(0, 1)

    if method == "direct":
        with options(numerics="strict", algorithm=None):
            return run()
    if method == "fft":
        # SciPy's FFT takes any operands, so where ours does not the planner chooses.
        with suppress(UnsupportedError), options(algorithm="fft"):
            return run()
    return run()


def _thin_axes_first(kernel: tuple[int, ...]) -> list[int]:
    """The FFT needs a long last axis, which stereo sound and colour images do not have."""
    axes = range(len(kernel))
    is_long = prod(kernel) >= _FEWEST_TAPS_TO_TRANSPOSE
    return sorted(axes, key=lambda axis: is_long and kernel[axis] > _THIN)


def _with_non_finite_taps(x: Array, w: Array, edges: Edges, method: str) -> Array:
    """`conv` may multiply such a tap by padding, so the terms that it is really in are counted."""
    # An infinite tap leaves its sign behind: a zero would turn an infinite pixel into NaN.
    y = run_conv(x, np.nan_to_num(w, nan=0, posinf=1, neginf=-1), edges, method)
    terms = run_conv(np.ones(x.shape), np.where(np.isfinite(w), 0.0, 1.0), edges, method)
    signs = np.zeros_like(terms)
    if np.isinf(w).any():
        pixels, taps = np.nan_to_num(np.sign(x, dtype=float)), np.where(np.isinf(w), np.sign(w), 0)
        signs = run_conv(pixels, taps.astype(float), edges, method)
    with np.errstate(invalid="ignore"):
        y += np.where(terms > 0, np.where(abs(signs) == terms, signs * np.inf, np.nan), 0)
    return y
