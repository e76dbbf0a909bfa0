"""Nests whose arrays are narrower than their sums: halves and bytes."""

from __future__ import annotations

from math import gcd, prod

from faltung.problem.dtypes import BYTES, HALVES, INT32
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest, Slot, View
from faltung.problem.quantization import Encoding, Factor, magnitude
from faltung.problem.values import changed


def in_halves(nest: Nest, *dtypes: str | None) -> Nest:
    """For x, w, y, a bias and a residual of these dtypes, each a half or that of the sums."""
    halves = {
        name: changed(view, dtype=dtype)
        for name, dtype in zip(("x", "w", "y", "bias", "residual"), dtypes, strict=True)
        if dtype in HALVES and (view := getattr(nest, name))
    }
    return changed(nest, **halves)


def in_bytes(nest: Nest, encoding: Encoding, x: str, w: str, residual: str | None) -> Nest:
    """For a checked encoding, and arrays of these dtypes."""
    channels = nest.inputs if nest.kind == "dgrad" else nest.outputs

    def stored(view: View, dtype: str | None, zero: int | None) -> View:
        return changed(view, dtype=dtype if dtype in BYTES else None, zero=zero or None)

    def row(index: int) -> View:
        start = Factor.CHANNELS + index * nest.groups * channels
        return View(Slot.TABLE, channels, 1, (0, 0, 0, 0), start, "int32" if index else None)

    nest = changed(
        nest,
        dtype=INT32,
        x=stored(nest.x, x, encoding.x_zero),
        w=stored(nest.w, w, encoding.w_zero),
        y=stored(nest.y, encoding.y_dtype, encoding.y_zero),
        residual=nest.residual and stored(nest.residual, residual, encoding.residual_zero),
        scale=None if encoding.y_dtype == "int32" else row(0),
        w_zero=row(1) if encoding.w_zero is None else None,
        sum_levels=encoding.sum_levels,
    )
    _check_fits_int32(nest)
    return nest


def largest_factors(nest: Nest) -> tuple[int, int]:
    """Of x and of w in a quantised nest, whatever they hold."""
    assert nest.x.dtype
    assert nest.w.dtype
    w_zero = None if nest.w_zero else nest.w.zero or 0
    return magnitude(nest.x.dtype, nest.x.zero or 0), magnitude(nest.w.dtype, w_zero)


def largest_sum(nest: Nest) -> int:
    if nest.kind != "dgrad":
        return nest.inputs * prod(nest.kernel) * prod(largest_factors(nest))
    taps = (-(-a.taps * gcd(a.stride, a.dilation) // a.stride) for a in nest.axes)  # of a phase
    return nest.outputs * prod(taps) * prod(largest_factors(nest))


def _check_fits_int32(nest: Nest) -> None:
    if (largest := largest_sum(nest)) >= 1 << 31:
        x, w = largest_factors(nest)
        raise UnsupportedError(
            f"a sum of {largest // (x * w)} products of up to {x} * {w} could overflow int32, "
            f"which holds {((1 << 31) - 1) // (x * w)} of them; split the input channels"
        )
