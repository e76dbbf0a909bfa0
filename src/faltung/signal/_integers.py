"""Exact cross-correlation of integers, from sums in float64.

Each operand is cut into limbs, x = sum of x_i << shift_i, so narrow that the sums of two limbs are
exact. Those are shifted and added as 64-bit integers. Small values need one limb each.

No sum of limbs exceeds B = max|x_i| max|w_j| taps. Direct summation is exact while B <= 2^53. Any
other algorithm has an error of at most 1e-12 B sqrt(outputs) in L2 norm, and so in each output, by
the accuracy contract; rounding removes it while that is under 1/2.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from faltung._arrays import Array
from faltung.signal._edges import Edges
from faltung.signal._floats import run_conv

_DIRECT_BITS = 53
_ROUNDED_BITS = 38  # 1e-12 * 2^38 = 0.27
# Rough costs of one output, in taps of direct summation. They decide speed alone.
_TRANSFORM_TAPS = 150
_CONVERSION_TAPS = 50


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
    method, split = _choose(_width(x), _width(w), w.size, prod(shape), method, bits)
    w_limbs = list(_limbs(w, split.w))
    total = np.zeros(shape, np.int64)
    for x_shift, x_limb in _limbs(x, split.x):
        for w_shift, w_limb in w_limbs:
            if x_shift + w_shift < bits:
                sums = run_conv(x_limb, w_limb, edges, method)
                term = np.rint(sums, out=sums).astype(np.int64)
                total += np.left_shift(term, x_shift + w_shift, out=term)
    return total


def _choose(
    x_width: int, w_width: int, taps: int, outputs: int, method: str, bits: int
) -> tuple[str, _Split]:
    """Direct sums allow wider limbs, and so fewer products; a transform makes each cheaper."""

    def split(exact_bits: int) -> _Split | None:
        room = exact_bits - (taps - 1).bit_length()
        if x_width + w_width <= room:
            return _Split(range(0, x_width, x_width), range(0, w_width, w_width))
        splits = (_Split(range(0, x_width, n), range(0, w_width, room - n)) for n in range(1, room))
        return min(splits, key=lambda split: split.products(bits), default=None)

    direct = split(_DIRECT_BITS)
    assert direct  # No kernel has 2^51 taps.
    rounded = split(_ROUNDED_BITS - ((outputs - 1).bit_length() + 1) // 2)
    if method == "direct" or rounded is None:
        return "direct", direct
    direct_cost = direct.products(bits) * (taps + _CONVERSION_TAPS)
    rounded_cost = rounded.products(bits) * (min(taps, _TRANSFORM_TAPS) + _CONVERSION_TAPS)
    return (method, rounded) if rounded_cost <= direct_cost else ("direct", direct)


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
