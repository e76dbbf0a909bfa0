"""The types that halves and bytes are multiplied in. For bytes, all give the same integers."""

from __future__ import annotations

from faltung.jit.target import Target
from faltung.problem.dtypes import FLOAT32
from faltung.problem.nest import Nest
from faltung.problem.precision import largest_sum
from faltung.problem.values import changed


def in_pairs(nest: Nest) -> Nest:
    """Less their zero points, any bytes fit 16 bits."""
    return changed(nest, terms="int16")


def in_words(nest: Nest, target: Target) -> Nest:
    """The densest dot product. Those of bytes need weights whose zero point is mid-range."""
    centred = nest.w_zero is None and nest.w.zero == (128 if nest.w.dtype == "uint8" else None)
    terms = next((terms for terms in ("uint8", "int8") if terms in target.dots), None)
    return changed(nest, terms=terms) if terms and centred and nest.inputs > 2 else in_pairs(nest)


def in_lanes(nest: Nest) -> Nest:
    """One product a lane. In float32 it takes one instruction, and sums are exact up to 2**24."""
    if nest.quantized and largest_sum(nest) <= 1 << 24:
        return changed(nest, dtype=FLOAT32)
    return nest


def in_native_bfloat16(nest: Nest, target: Target) -> Nest | None:
    """With an odd channel, a word would be filled up with whatever follows, which may be NaN."""
    able = nest.x.dtype == nest.w.dtype == "bfloat16" in target.dots and nest.inputs % 2 == 0
    return changed(nest, terms="bfloat16") if able and not nest.input_activation else None
