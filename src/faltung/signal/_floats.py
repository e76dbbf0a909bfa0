"""Real and complex cross-correlation of bare arrays, through `conv`."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from faltung._arrays import Array
from faltung._functional import conv
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import options
from faltung.signal._edges import Edges

METHODS = ("auto", "direct", "fft")


def real_sums(x: Array, w: Array, edges: Edges, method: str, dtype: np.dtype[Any]) -> Array:
    working = np.promote_types(dtype, np.float32)
    x, w = x.astype(working, copy=False), np.ascontiguousarray(w, working)
    if edges.mode == "zeros" and not np.isfinite(w).all():
        y = _with_non_finite_taps(x, w, edges, method)
    else:
        y = run_conv(x, w, edges, method)
    return y.astype(dtype, copy=False)


def complex_sums(x: Array, w: Array, edges: Edges, method: str, dtype: np.dtype[Any]) -> Array:
    """Four real products, or two if an operand is real. Three would cancel digits."""
    y = np.empty(edges.result_shape(x, w), dtype)
    sums = partial(real_sums, edges=edges, method=method, dtype=y.real.dtype)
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

    def run() -> Array:
        y: Array = conv(x[None], w[None, None], padding=edges.padding, padding_mode=edges.mode)[0]
        return y

    if method == "direct":
        with options(numerics="strict", algorithm=None):
            return run()
    if method == "fft":
        # SciPy's FFT takes any operands, so where ours does not the planner chooses.
        with suppress(UnsupportedError), options(algorithm="fft"):
            return run()
    return run()


def _with_non_finite_taps(x: Array, w: Array, edges: Edges, method: str) -> Array:
    """`conv` may multiply such a tap by padding, so each is added where it meets the image."""
    # An infinite tap leaves its sign behind: a zero would turn an infinite pixel into NaN.
    y = run_conv(x, np.nan_to_num(w, nan=0, posinf=1, neginf=-1), edges, method)
    begins = np.array(edges.padding)[:, 0]
    for tap in np.argwhere(~np.isfinite(w)):
        shift = tap - begins
        start = np.maximum(-shift, 0)
        stop = np.maximum(np.minimum(y.shape, x.shape - shift), start)
        pixels = x[tuple(map(slice, start + shift, stop + shift))]
        with np.errstate(invalid="ignore"):
            y[tuple(map(slice, start, stop))] += w[tuple(tap)] * pixels
    return y
