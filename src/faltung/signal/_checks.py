"""Checks of the arguments. Where programs may match SciPy's message, ours begins with its words."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from faltung.api.arrays import Array
from faltung.problem.checks import choice
from faltung.problem.geometry import NDIMAGE_MODES, Shape
from faltung.signal._geometry import MODES

_NUMBERS = "biufc"  # kinds of dtype
_BOUNDARIES_2D = {
    "fill": "constant",
    "wrap": "wrap",
    "symm": "reflect",
    "pad": "constant",
    "circular": "wrap",
    "symmetric": "reflect",
}


def operands(in1: ArrayLike, in2: ArrayLike) -> tuple[Array, Array]:
    first, second = _numbers("in1", in1), _numbers("in2", in2)
    if first.ndim != second.ndim:
        raise ValueError(
            f"in1 and in2 should have the same dimensionality, got shapes {first.shape} and "
            f"{second.shape}; give the kernel a size of 1 on each axis that it should not filter"
        )
    return first, second


def images(in1: ArrayLike, in2: ArrayLike) -> tuple[Array, Array]:
    first, second = _numbers("in1", in1), _numbers("in2", in2)
    if not first.ndim == second.ndim == 2:
        raise ValueError(
            f"in1 and in2 must have two axes, got shapes {first.shape} and {second.shape}; "
            "convolve and correlate take any number"
        )
    return first, second


def one_holds_the_other(first: Shape, second: Shape, ones_broadcast: bool = False) -> None:
    sizes = [pair for pair in zip(first, second, strict=True) if not (ones_broadcast and 1 in pair)]
    if len({n > k for n, k in sizes if n != k}) > 1:
        raise ValueError(
            "For 'valid' mode, one must be at least as large as the other in every dimension, "
            f"but in1 and in2 have shapes {first} and {second}"
        )


def paired_axes(first: Shape, second: Shape, axes: Any) -> Shape:
    """Those outside `axes` on which both sizes are the same."""
    try:
        given = [operator.index(axis) for axis in (axes if np.iterable(axes) else [axes])]
    except TypeError:
        raise ValueError(f"axes must be a scalar or iterable of integers, got {axes!r}") from None
    if not given:
        raise ValueError("when provided, axes cannot be empty; None stands for all")
    if not all(-len(first) <= axis < len(first) for axis in given):
        raise ValueError(f"axes exceeds dimensionality of input: {axes!r} for shape {first}")
    others = sorted(set(range(len(first))) - {axis % len(first) for axis in given})
    if len(others) + len(given) > len(first):
        raise ValueError(f"all axes must be unique, got {axes!r}")
    if any(1 != first[axis] != second[axis] != 1 for axis in others):
        raise ValueError(
            f"incompatible shapes for in1 and in2: {first} and {second}; "
            f"outside axes={axes!r}, their sizes must be equal or 1"
        )
    return tuple(axis for axis in others if first[axis] == second[axis])


def mode(value: Any) -> str:
    if isinstance(value, str) and value in MODES:
        return value
    if isinstance(value, str) and value in NDIMAGE_MODES:
        raise ValueError(f"ndimage's mode={value!r} is mode='same', boundary={value!r} here")
    raise ValueError(f"acceptable mode flags are 'valid', 'same', or 'full', got {value!r}")


def boundary(value: Any) -> str:
    if isinstance(value, str) and value not in NDIMAGE_MODES and value in _BOUNDARIES_2D:
        ours = _BOUNDARIES_2D[value]
        raise ValueError(f"convolve2d's boundary={value!r} is boundary={ours!r} here")
    return choice("boundary", value, NDIMAGE_MODES)


def boundary_2d(value: Any) -> str:
    """As a padding mode."""
    return NDIMAGE_MODES[_BOUNDARIES_2D[choice("boundary", value, _BOUNDARIES_2D)]]


def cval(given: Any, dtype: np.dtype[Any]) -> Array | None:
    """In the result's dtype, unless it is zero."""
    if type(given) is int and not given:
        return None
    value = np.asarray(given)
    if value.ndim or value.dtype.kind not in _NUMBERS:
        raise TypeError(f"cval must be a number of up to 64 bits, got {given!r}")
    if (fill := _cast(value, dtype)) is None:
        raise ValueError(
            f"cval is {given!r}, which the result's dtype {dtype} cannot hold; "
            "convert an input to a dtype that can"
        )
    return fill if fill else None


def fillvalue(given: Any, dtype: np.dtype[Any]) -> Array | None:
    """As `cval`, but an integer result drops its fraction."""
    if type(given) is int and not given:
        return None
    value = np.asarray(given)
    if value.size != 1 or value.dtype.kind not in _NUMBERS:
        raise ValueError(f"`fillvalue` must be scalar or an array with one number, got {given!r}")
    if value.dtype.kind == "f" and dtype.kind in "iu":
        value = np.asarray(np.trunc(value))
    if (fill := _cast(value.reshape(()), dtype)) is None:
        raise ValueError(
            f"could not cast `fillvalue` directly to the output dtype {dtype}, got {given!r}; "
            "convert an input to a dtype that can hold it"
        )
    return fill if fill else None


def _cast(value: Array, dtype: np.dtype[Any]) -> Array | None:
    """None if more than rounding would change the value."""
    with np.errstate(invalid="ignore"):
        fill = (value if dtype.kind == "c" else value.real).astype(dtype)
    is_lost = dtype.kind in "biu" and fill.item() != value.item()
    return None if is_lost or (value.imag and dtype.kind != "c") else fill


def _numbers(name: str, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in _NUMBERS:
        raise TypeError(
            f"{name} must hold bool, integers, or real or complex floats, got dtype {array.dtype}"
        )
    return array
