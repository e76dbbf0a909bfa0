"""Whole numbers, whose sums must come out exact."""

from __future__ import annotations

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import minimum, select
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Mask, Vector


def nearest_whole(value: Vector) -> Vector:
    """Adding the power of two from which on all numbers are whole leaves no bits for a fraction."""
    large, size = 2.0 ** np.finfo(value.dtype).nmant, abs(value)
    return value.where(size < large, (size + large - large).with_sign_of(value))


@routine
def are_whole(builder: Builder, start: Pointer, length: int, rows: int, pitch: int) -> int:
    """1 if no number in these rows has a fraction, else 0. It ends at the first that has."""
    whole, row, column = (builder.variable(first) for first in (1, 0, 0))
    with builder.loop() as leave_if:
        leave_if((row.value == rows) | (whole.value == 0))
        value = (start + (row.value * pitch + column.value)).load()
        real = Mask.first(builder.code, minimum(length - column.value, start.lanes), start.lanes)
        whole.value = select((real & (abs(value - nearest_whole(value)) > 0)).any(), 0, 1)
        ended = column.value + start.lanes >= length
        row.value += select(ended, 1, 0)
        column.value = select(ended, 0, column.value + start.lanes)
    return whole.value


def whole_lanes(builder: Builder, start: Pointer, count: int, pitch: int) -> Mask:
    """Those in which none of these vectors has a fraction. It ends once all have shown one."""
    fractions, row = builder.variable(builder.zero(start.dtype)), builder.variable(0)
    with builder.loop() as leave_if:
        leave_if((row.value == count) | (fractions.value.equals(0).bits() == 0))
        value = (start + row.value * pitch).load()
        fractions.value = fractions.value.at_least(abs(value - nearest_whole(value)))
        row.value += 1
    return fractions.value.equals(0)
