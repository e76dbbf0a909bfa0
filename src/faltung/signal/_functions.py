"""The two functions: their checks, and the arithmetic that each dtype gets."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from faltung._arrays import Array
from faltung.problem.checks import choice
from faltung.signal._edges import BOUNDARIES, MODES, arrange
from faltung.signal._floats import METHODS, complex_sums, real_sums
from faltung.signal._integers import integer_sums

_WIDEST = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}  # Bytes, by kind of dtype.
_BOUNDARIES_IN_2D = {"fill": "constant", "symm": "reflect"}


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


def _convolve(in1: Array, in2: Array, mode: str, method: str, boundary: str, cval: Any) -> Array:
    _check_edges(mode, boundary)
    choice("method", method, METHODS)
    if in1.ndim != in2.ndim:
        raise ValueError(
            f"in1 and in2 must have the same number of axes, got shapes {in1.shape} and "
            f"{in2.shape}; give the kernel a size of 1 on each axis that it should not filter"
        )
    dtype = np.result_type(in1.dtype, in2.dtype)
    fill = _fill(cval, dtype) if BOUNDARIES[boundary] == "zeros" else None
    if in1.ndim == 0:
        return in1 * in2
    x, w, edges = arrange(in1, in2, mode, BOUNDARIES[boundary], fill)
    if dtype.kind == "f":
        return real_sums(x, w, edges, method, dtype)
    if dtype.kind == "c":
        return complex_sums(x, w, edges, method, dtype)
    # The cast wraps around, and for bool says whether any product is true.
    return integer_sums(x, w, edges, method, 8 * dtype.itemsize).astype(dtype, copy=False)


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
    if array.ndim > 3:
        raise ValueError(f"{name} must have at most three axes, got shape {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} must not be empty, got shape {array.shape}")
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
