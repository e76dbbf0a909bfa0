"""Exact cross-correlation of integers.

The engine sums small ones itself. Otherwise each operand is cut into limbs, x = sum of
x_i << shift_i, so narrow that the sums of two limbs are exact in float64. Those are shifted and
added as 64-bit integers.

No sum of limbs exceeds max|x_i| max|w_j| taps, and `conv` sums whole numbers exactly below 2^53.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.signal._floats import FLOAT64, QUICK_BITS, engine_sums
from faltung.signal._geometry import Slide, surrounded

_EXACT_BITS, _ENGINE_BITS = 53, 31
_FEWEST_FFT_TAPS = 200  # The engine would sum wide integers directly, however many.


class _Split(NamedTuple):
    """The bits at which the limbs of each operand start."""

    x: range
    w: range

    def products(self, bits: int) -> int:
        """Those that reach the low `bits` bits of the result."""
        return sum(i + j < bits for i in self.x for j in self.w)


def integer_sums(
    x: Array, w: Array, slide: Slide, fill: Array | None, dtype: np.dtype[Any]
) -> Array:
    """They wrap around. For bool they say whether any product is true."""
    is_direct = slide.method == "direct" or (slide.method == "auto" and w.size < _FEWEST_FFT_TAPS)
    carries = (w.size - 1).bit_length()
    if (is_direct or x.itemsize < 4) and w.size == slide.taps(w):
        x_width = 8 * x.itemsize if x.itemsize < 4 else _width(x)
        if max(x_width, 0 if fill is None else _width(fill)) + _width(w) + carries < _ENGINE_BITS:
            counts = np.min_scalar_type(w.size) if dtype.kind == "b" else dtype
            y = engine_sums(x, w, slide, counts, 0 if fill is None else float(fill))
            return y.astype(dtype, copy=False)
    if fill is not None:
        x, slide = surrounded(x, w, slide, fill)

    bits = 8 * dtype.itemsize
    room = (_EXACT_BITS if is_direct else QUICK_BITS) - carries
    split = _split(_width(x), _width(w), room, bits)
    w_limbs = list(_limbs(w, split.w))
    total = np.zeros(slide.shape, np.int64)
    for x_shift, x_limb in _limbs(x, split.x):
        for w_shift, w_limb in w_limbs:
            if x_shift + w_shift < bits:
                term = engine_sums(x_limb, w_limb, slide, FLOAT64).astype(np.int64)
                total += np.left_shift(term, x_shift + w_shift, out=term)
    return total.astype(dtype, copy=False)


def _split(x_width: int, w_width: int, room: int, bits: int) -> _Split:
    """With the fewest products, each of at most `room` bits."""
    if x_width + w_width <= room:
        return _Split(range(0, x_width, x_width), range(0, w_width, w_width))
    splits = (_Split(range(0, x_width, n), range(0, w_width, room - n)) for n in range(1, room))
    return min(splits, key=lambda split: split.products(bits))


def _width(array: Array) -> int:
    """The bits of the largest magnitude."""
    return max(int(array.max()), -int(array.min()), 1).bit_length()


def _limbs(array: Array, shifts: range) -> Iterator[tuple[int, Array]]:
    """The top limb keeps the sign, so that none exceeds 2^step in magnitude."""
    if len(shifts) == 1:
        yield 0, array.astype(np.float64)
        return
    for shift in shifts:
        limb = array >> shift
        if shift != shifts[-1]:
            limb &= (1 << shifts.step) - 1
        yield shift, limb.astype(np.float64)
