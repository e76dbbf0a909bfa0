"""The functions: their checks, and the arithmetic that each dtype gets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from faltung.api.arrays import Array
from faltung.api.entries import entry_point
from faltung.problem.checks import choice
from faltung.signal._edges import BOUNDARIES, MODES, arrange
from faltung.signal._floats import METHODS, float_sums
from faltung.signal._integers import integer_sums
from faltung.signal._stacks import convolve_along, cropping

_WIDEST = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}  # Bytes, by kind of dtype.
_BOUNDARIES_IN_2D = {"fill": "constant", "symm": "reflect"}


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
    """The convolution of two arrays of up to three axes, as `scipy.signal.convolve` gives it.

    in1, in2: with the same number of axes. Below, n and k are their sizes on one of them.
    mode: "full" gives n + k - 1 outputs, "same" n, and "valid" |n - k| + 1.
    method: "auto", "direct" or "fft".
    boundary: how `in1` goes on beyond its edges, in `scipy.ndimage`'s terms: "constant" (with
        `cval`), "reflect", "mirror", "nearest" or "wrap".

    Returns a NumPy array of the inputs' common dtype. Integer results are exact, and wrap around.
    """
    return _convolve(_numbers("in1", in1), _numbers("in2", in2), mode, method, boundary, cval)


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
    first, second = _numbers("in1", in1), np.flip(_numbers("in2", in2))
    second = second.conj() if second.dtype.kind == "c" else second
    return _convolve(first, second, mode, method, boundary, cval)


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
    first, second = _numbers("in1", in1), _numbers("in2", in2)
    _check_ranks(first, second)
    if first.ndim == 0:
        return first * second
    if first.size == 0 or second.size == 0:
        return np.array([])
    choice("mode", mode, MODES)
    sliding = _sliding_axes(first, second, axes)
    _check_valid(first, second, mode, sliding)
    if not sliding:  # SciPy then multiplies, in the operands' own dtype
        return np.array((first * second)[cropping(first.shape, second.shape, (), mode)])
    floats = (a.dtype if a.dtype.kind in "fc" else np.float64 for a in (first, second))
    return convolve_along(first, second, sliding, mode, np.result_type(*floats, np.float32))


@entry_point
def oaconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: int | Sequence[int] | None = None
) -> Array:
    """As `scipy.signal.oaconvolve` gives it. It is `fftconvolve`, which also cuts long inputs.

    in1, in2: with the same number of axes. The result's shape is as for `fftconvolve`.
    """
    return fftconvolve(in1, in2, mode, axes)


def _sliding_axes(in1: Array, in2: Array, axes: Any) -> list[int]:
    """Those of the given axes on which neither size is 1."""
    try:
        given = range(in1.ndim) if axes is None else normalize_axis_tuple(axes, in1.ndim, "axes")
    except TypeError:
        raise ValueError(f"axes must be None, an integer or integers, got {axes!r}") from None
    if not given:
        raise ValueError("axes must name at least one axis, or be None for all")
    sizes = list(enumerate(zip(in1.shape, in2.shape, strict=True)))
    if any(axis not in given and 1 != n != k != 1 for axis, (n, k) in sizes):
        raise ValueError(
            f"outside axes={axes!r}, the sizes of in1 and in2 must be equal or 1, "
            f"got shapes {in1.shape} and {in2.shape}"
        )
    return [axis for axis, pair in sizes if axis in given and 1 not in pair]


def _convolve(in1: Array, in2: Array, mode: str, method: str, boundary: str, cval: Any) -> Array:
    _check_edges(mode, boundary)
    choice("method", method, METHODS)
    for name, array in (("in1", in1), ("in2", in2)):
        if array.ndim > 3:
            raise ValueError(f"{name} must have at most three axes, got shape {array.shape}")
        if array.size == 0:
            raise ValueError(f"{name} must not be empty, got shape {array.shape}")
    _check_ranks(in1, in2)
    _check_valid(in1, in2, mode, range(in1.ndim))
    dtype = np.result_type(in1.dtype, in2.dtype)
    fill = _fill(cval, dtype) if BOUNDARIES[boundary] == "zeros" else None
    if in1.ndim == 0:
        return in1 * in2
    x, w, edges = arrange(in1[None, None], in2[None, None], mode, BOUNDARIES[boundary], fill)
    if dtype.kind in "fc":
        y = float_sums(x, w, edges, method, dtype)
    else:  # The cast wraps around, and for bool says whether any product is true.
        y = integer_sums(x, w, edges, method, 8 * dtype.itemsize).astype(dtype, copy=False)
    return y.reshape(y.shape[3:])


def _check_ranks(in1: Array, in2: Array) -> None:
    if in1.ndim != in2.ndim:
        raise ValueError(
            f"in1 and in2 must have the same number of axes, got shapes {in1.shape} and "
            f"{in2.shape}; give the kernel a size of 1 on each axis that it should not filter"
        )


def _check_valid(in1: Array, in2: Array, mode: str, axes: Sequence[int]) -> None:
    larger = {np.sign(in1.shape[axis] - in2.shape[axis]) for axis in axes}
    if mode == "valid" and larger >= {1, -1}:
        raise ValueError(
            "with mode 'valid', one of in1 and in2 must be at least as large as the other "
            f"on every axis, got shapes {in1.shape} and {in2.shape}"
        )


def _check_edges(mode: object, boundary: object) -> None:
    """SciPy's other functions have other words for the edges, which are answered with ours."""
    if isinstance(mode, str) and mode in BOUNDARIES:
        raise ValueError(f"ndimage's mode={mode!r} is mode='same', boundary={mode!r} here")
    if isinstance(boundary, str) and (ours := _BOUNDARIES_IN_2D.get(boundary)):
        raise ValueError(f"convolve2d's boundary={boundary!r} is boundary={ours!r} here")
    choice("mode", mode, MODES)
    choice("boundary", boundary, BOUNDARIES)


def _numbers(name: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if array.dtype.itemsize > _WIDEST.get(array.dtype.kind, -1):
        raise TypeError(
            f"{name} must hold bool, integers, or real or complex floats of up to double "
            f"precision, got dtype {array.dtype}"
        )
    return array


def _fill(cval: Any, dtype: np.dtype[Any]) -> Array | None:
    """`cval` in the result's dtype, unless it is zero."""
    value = np.asarray(cval)
    if value.ndim or value.dtype.kind not in _WIDEST:
        raise TypeError(f"cval must be a number of up to 64 bits, got {cval!r}")
    if not value:
        return None
    with np.errstate(invalid="ignore"):
        fill = (value if dtype.kind == "c" else value.real).astype(dtype)
    if (value.imag and dtype.kind != "c") or (dtype.kind in "biu" and fill.item() != value.item()):
        raise ValueError(
            f"cval is {cval!r}, which the result's dtype {dtype} cannot hold; "
            "convert an input to a dtype that can"
        )
    return fill
