"""The functions, and the arithmetic that each dtype gets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from faltung.api.arrays import Array
from faltung.api.entries import entry_point
from faltung.problem.checks import choice
from faltung.problem.geometry import NDIMAGE_MODES, Shape
from faltung.signal import _checks as check
from faltung.signal._floats import METHODS, float_sums
from faltung.signal._geometry import LATE, Arrangement, arrange, kept_part
from faltung.signal._integers import integer_sums


@entry_point
def convolve(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    *,
    boundary: str = "constant",
    cval: complex = 0,
) -> Array:
    """The convolution of two arrays, as `scipy.signal.convolve` gives it.

    in1, in2: with the same number of axes. Below, n and k are their sizes on one of them.
    mode: "full" gives n + k - 1 outputs, "same" n, and "valid" |n - k| + 1.
    method: "auto", "direct" or "fft".
    boundary: how `in1` goes on beyond its edges, in `scipy.ndimage`'s terms: "constant" (with
        `cval`), "reflect", "mirror", "nearest" or "wrap".

    Returns a NumPy array of the inputs' common dtype. Integer results are exact, and wrap around.
    """
    return _convolve(*check.operands(in1, in2), mode, method, boundary, cval)


@entry_point
def correlate(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    *,
    boundary: str = "constant",
    cval: complex = 0,
) -> Array:
    """The cross-correlation, as `scipy.signal.correlate` gives it.

    It is `convolve` with `in2` reversed and conjugated, with the same arguments and shapes.
    """
    first, second = check.operands(in1, in2)
    return _convolve(first, _adjoint(second), mode, method, boundary, cval)


@entry_point
def fftconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: int | Sequence[int] | None = None
) -> Array:
    """The convolution in floating point, as `scipy.signal.fftconvolve` gives it.

    in1, in2: with the same number of axes. Integers and bool count as float64.
    mode: as for `convolve`.
    axes: those to convolve along, or None for all. The others broadcast.

    It takes an FFT where that is faster than direct summation.
    """
    first, second = check.operands(in1, in2)
    if first.ndim == 0:
        return first * second
    if first.size == 0 or second.size == 0:
        return np.array([])
    check.mode(mode)
    paired = () if axes is None else check.paired_axes(first.shape, second.shape, axes)
    if mode == "valid":
        check.one_holds_the_other(first.shape, second.shape, ones_broadcast=True)
    arrangement = arrange(first.shape, second.shape, mode, None, "auto", paired)
    if arrangement.slide.axes:
        floats = (a.dtype if a.dtype.kind in "fc" else np.float64 for a in (first, second))
        return _sums(first, second, arrangement, None, np.result_type(*floats, np.float32))
    # SciPy then multiplies, in the operands' own dtype.
    return _sums(first, second, arrangement, None, np.promote_types(first.dtype, second.dtype))


@entry_point
def oaconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: int | Sequence[int] | None = None
) -> Array:
    """As `scipy.signal.oaconvolve` gives it. It is `fftconvolve`, which also cuts long inputs.

    in1, in2: with the same number of axes. The result's shape is as for `fftconvolve`.
    """
    return fftconvolve(in1, in2, mode, axes)


@entry_point
def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: complex = 0,
) -> Array:
    """The convolution of two arrays of two axes, as `scipy.signal.convolve2d` gives it.

    mode: as for `convolve`, whose shapes and dtypes the result has.
    boundary: how `in1` goes on beyond its edges: "fill" (with `fillvalue`), "wrap" or "symm".
    """
    return _convolve2d(*check.images(in1, in2), check.mode(mode), boundary, fillvalue)


@entry_point
def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: complex = 0,
) -> Array:
    """The cross-correlation of two arrays of two axes, as `scipy.signal.correlate2d` gives it.

    It is `convolve2d` with `in2` reversed and conjugated. With "same" it centres an even kernel one
    place later than `correlate`.
    """
    first, second = check.images(in1, in2)
    kept = LATE if check.mode(mode) == "same" else mode
    y = _convolve2d(first, _adjoint(second), kept, boundary, fillvalue)
    # With "valid", SciPy conjugates whichever input is the smaller.
    return y.conj() if y.dtype.kind == "c" and mode == "valid" and second.size > first.size else y


def _convolve(in1: Array, in2: Array, mode: str, method: str, boundary: str, cval: Any) -> Array:
    check.mode(mode)
    choice("method", method, METHODS)
    edges, dtype = NDIMAGE_MODES[check.boundary(boundary)], np.promote_types(in1.dtype, in2.dtype)
    fill = check.cval(cval, dtype) if edges == "zeros" else None
    if in1.ndim == 0:
        return in1 * in2
    if not (in2.size and (in1.size or mode == "same")):
        name, empty = ("in2", in2) if in1.size else ("in1", in1)
        raise ValueError(f"{name} must not be empty, got shape {empty.shape}")
    return _with_edges(in1, in2, mode, method, edges, fill, dtype)


def _convolve2d(in1: Array, in2: Array, mode: str, boundary: str, fillvalue: Any) -> Array:
    edges, dtype = check.boundary_2d(boundary), np.promote_types(in1.dtype, in2.dtype)
    fill = check.fillvalue(fillvalue, dtype) if edges == "zeros" else None
    if fill is None and dtype.kind in "fc" and not np.isfinite(in2).all():
        fill = np.zeros((), dtype)  # Here SciPy multiplies such taps by the zeros.
    return _with_edges(in1, in2, mode, "auto", edges, fill, dtype)


def _with_edges(
    in1: Array,
    in2: Array,
    mode: str,
    method: str,
    edges: str,
    fill: Array | None,
    dtype: np.dtype[Any],
) -> Array:
    if mode == "valid":
        check.one_holds_the_other(in1.shape, in2.shape)
        edges, fill = "zeros", None
    if not (in1.size and in2.size):
        padding = 0 if fill is None else fill * in2.sum(dtype=dtype)
        return np.full(_result_shape(in1.shape, in2.shape, mode), padding, dtype)
    is_bare = edges == "zeros" and fill is None
    arrangement = arrange(in1.shape, in2.shape, mode, None if is_bare else edges, method)
    return _sums(in1, in2, arrangement, fill, dtype)


def _sums(
    in1: Array, in2: Array, arrangement: Arrangement, fill: Array | None, dtype: np.dtype[Any]
) -> Array:
    x, w = arrangement.operands(in1, in2)
    if not arrangement.slide.axes:
        with np.errstate(invalid="ignore", over="ignore"):
            return np.multiply(x, w, order="C")
    sums = float_sums if dtype.kind in "fc" else integer_sums
    return sums(x, w, arrangement.slide, fill, dtype)


def _result_shape(first: Shape, second: Shape, mode: str) -> list[int]:
    parts = (kept_part(n, k, mode) for n, k in zip(first, second, strict=True))
    return [max(stop - start, 0) for start, stop in parts]


def _adjoint(kernel: Array) -> Array:
    kernel = np.asarray(kernel[(slice(None, None, -1),) * kernel.ndim])
    return kernel.conj() if kernel.dtype.kind == "c" else kernel
