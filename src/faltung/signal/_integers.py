"""Exact cross-correlation of integers, from sums in float64.

Each operand is cut into limbs, x = sum of x_i << shift_i, so narrow that the sums of two limbs are
exact. Those are shifted and added as 64-bit integers. Small values need one limb each.

No sum of limbs exceeds max|x_i| max|w_j| taps, and `conv` sums whole numbers exactly below 2^53.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.signal._edges import Edges
from faltung.signal._floats import run_conv

# An FFT is exact too, but takes further transforms for the last few bits.
_EXACT_BITS, _QUICK_BITS = 53, 47
_FEWEST_FFT_TAPS = 100


class _Split(NamedTuple):
    """The bits at which the limbs of each operand start."""

    x: range
    w: range

    def products(self, bits: int) -> int:
        """Those that reach the low `bits` bits of the result."""
        return sum(i + j < bits for i in self.x for j in self.w)


def integer_sums(x: Array, w: Array, edges: Edges, method: str, bits: int) -> Array:
    """As int64, of which the low `bits` bits are those of the true sums."""
    shape = edges.result_shape(x, w)
    taps = w[0, 0].size
    exact_bits = _EXACT_BITS if method == "direct" or taps < _FEWEST_FFT_TAPS else _QUICK_BITS
    split = _split(_width(x), _width(w), exact_bits - (taps - 1).bit_length(), bits)
    w_limbs = list(_limbs(w, split.w))
    total = np.zeros(shape, np.int64)
    for x_shift, x_limb in _limbs(x, split.x):
        for w_shift, w_limb in w_limbs:
            if x_shift + w_shift < bits:
                term = run_conv(x_limb, w_limb, edges, method).astype(np.int64)
                total += np.left_shift(term, x_shift + w_shift, out=term)
    return total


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
