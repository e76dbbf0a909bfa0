"""Cross-correlation in floating point, from real sums in float32 or float64."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array, readable
from faltung.api.filters import Filter, Pass, new_result
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import options
from faltung.signal._geometry import Slide, surrounded
from faltung.signal._stacks import MOST_AXES, stacked_sums

METHODS = ("auto", "direct", "fft")
FLOAT64 = np.dtype(np.float64)
QUICK_BITS = 47  # An FFT sums whole numbers exactly up to 53 bits, but is slower for the last few.
_FEWEST_TAPS_TO_JOIN = 400


def float_sums(x: Array, w: Array, slide: Slide, fill: Array | None, dtype: np.dtype[Any]) -> Array:
    """`fill` is the value around x, or None for zeros that are in no sum."""
    if fill is not None:
        if dtype.char in "fd":
            return engine_sums(x, w, slide, dtype, float(fill))
        x, slide = surrounded(x, w, slide, fill)
    return (_complex_sums if dtype.kind == "c" else _real_sums)(x, w, slide, dtype)


def _real_sums(x: Array, w: Array, slide: Slide, dtype: np.dtype[Any]) -> Array:
    if dtype.char == "e":
        return _real_sums(x, w, slide, np.dtype(np.float32)).astype(dtype)
    if dtype.char == "g":
        return _long_double_sums(x.astype(dtype), w.astype(dtype), slide)
    if slide.edges == "zeros" and w.dtype.kind == "f" and not np.isfinite(w).all():
        return _with_non_finite_taps(x, w, slide, dtype)
    return engine_sums(x, w, slide, dtype)


def _complex_sums(x: Array, w: Array, slide: Slide, dtype: np.dtype[Any]) -> Array:
    """Four real products, or two if an operand is real. Three would cancel digits."""
    real = np.finfo(dtype).dtype
    if x.dtype.kind != "c":
        y = new_result(None, slide.shape, dtype)
        y.real, y.imag = _real_sums(x, w.real, slide, real), _real_sums(x, w.imag, slide, real)
        return y
    # The two parts of x are channels.
    x, slide = x[..., None].view(x.real.dtype), slide._replace(shape=(*slide.shape, 2))
    y = _real_sums(x, w.real[..., None], slide, real)
    if w.dtype.kind == "c":
        turned = _real_sums(x, w.imag[..., None], slide, real)
        with np.errstate(invalid="ignore"):
            y[..., 0] -= turned[..., 1]
            y[..., 1] += turned[..., 0]
    return y.view(dtype)[..., 0]


def engine_sums(x: Array, w: Array, slide: Slide, dtype: np.dtype[Any], fill: float = 0) -> Array:
    """By the slide's method, in a dtype that the engine stores."""
    if slide.method == "direct":
        with options(numerics="strict", algorithm=None):
            return _sums(x, w, slide, dtype, fill)
    if slide.method == "fft":
        # SciPy's FFT takes any operands, so where ours does not the planner chooses.
        with suppress(UnsupportedError), options(algorithm="fft"):
            return _sums(x, w, slide, dtype, fill)
    return _sums(x, w, slide, dtype, fill)


def _sums(x: Array, w: Array, slide: Slide, dtype: np.dtype[Any], fill: float) -> Array:
    taps = [w.shape[axis] for axis in slide.axes]
    is_one = prod(taps) == w.size
    if _can_join(x, w, slide, dtype, fill) if len(taps) > MOST_AXES else not is_one:
        return stacked_sums(x.astype(dtype, copy=False), w.astype(dtype, copy=False), slide)
    if x.dtype.char in "?e":
        x = x.view(np.uint8) if x.dtype.kind == "b" else x.astype(np.float32)
    x, y = readable("x", x), new_result(None, slide.shape, dtype)
    for image, kernel, out in [(x, w, y)] if is_one else _unstacked(x, w, y, slide):
        only = Pass(kernel.reshape(taps), slide.axes, slide.before, slide.edges)
        Filter([[only]], fill)(image, out)
    return y


def _can_join(x: Array, w: Array, slide: Slide, dtype: np.dtype[Any], fill: float) -> bool:
    """Joined axes take an FFT, but would spread a NaN along its row."""
    is_large = slide.taps(w) >= _FEWEST_TAPS_TO_JOIN and slide.method != "direct"
    is_plain = slide.edges == "zeros" and not fill and dtype.kind == "f"
    return is_large and is_plain and bool(np.isfinite(x).all() and np.isfinite(w).all())


def _unstacked(x: Array, w: Array, y: Array, slide: Slide) -> Iterator[list[Array]]:
    """Each kernel of a stack, with the parts of x and y that belong to it."""
    counts = [1 if axis in slide.axes else size for axis, size in enumerate(w.shape)]
    for position in np.ndindex(*counts):
        yield [_part(array, position, counts) for array in (x, w, y)]


def _part(array: Array, position: tuple[int, ...], counts: list[int]) -> Array:
    axes = zip(position, counts, array.shape, strict=True)
    return array[tuple(slice(i, i + 1) if n == size > 1 else slice(None) for i, n, size in axes)]


def _with_non_finite_taps(x: Array, w: Array, slide: Slide, dtype: np.dtype[Any]) -> Array:
    """The engine multiplies such a tap by padding, so the terms that it is truly in are counted."""
    # An infinite tap leaves its sign behind: a zero would turn an infinite pixel into NaN.
    y = engine_sums(x, np.nan_to_num(w, nan=0, posinf=1, neginf=-1), slide, dtype)
    terms = engine_sums(np.ones(x.shape), np.where(np.isfinite(w), 0.0, 1.0), slide, FLOAT64)
    signs = np.zeros_like(terms)
    if np.isinf(w).any():
        pixels, taps = np.nan_to_num(np.sign(x, dtype=float)), np.where(np.isinf(w), np.sign(w), 0)
        signs = engine_sums(pixels, taps, slide, FLOAT64)
    with np.errstate(invalid="ignore"):
        y += np.where(terms > 0, np.where(abs(signs) == terms, signs * np.inf, np.nan), 0)
    return y


def _long_double_sums(x: Array, w: Array, slide: Slide) -> Array:
    """The operands' leading bits are summed exactly, and the rest needs no more than float64."""
    bits = (QUICK_BITS - slide.taps(w).bit_length()) // 2
    (x_whole, x_rest, x_scale), (w_whole, w_rest, w_scale) = _cut(x, bits), _cut(w, bits)
    sums = partial(_real_sums, slide=slide, dtype=FLOAT64)
    y = sums(x_whole, w_whole).astype(x.dtype)
    y += sums(x_whole, w_rest).astype(x.dtype) + sums(x_rest, w_whole + w_rest)
    np.ldexp(y, x_scale + w_scale, out=y)
    if not (np.isfinite(x).all() and np.isfinite(w).all()):
        special = sums(*(np.where(np.isfinite(a), np.sign(a), a).astype(float) for a in (x, w)))
        np.copyto(y, special, where=~np.isfinite(special))
    return y


def _cut(array: Array, bits: int) -> tuple[Array, Array, int]:
    """The finite values as (whole + rest) 2^scale, with whole numbers of at most so many bits."""
    finite = np.nan_to_num(array, nan=0, posinf=0, neginf=0)
    scale = int(np.frexp(abs(finite).max())[1]) - bits
    rest, whole = np.modf(np.ldexp(finite, -scale))
    return whole.astype(float), rest.astype(float), scale
