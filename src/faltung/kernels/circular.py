"""Rounding to whole numbers, and the sine and cosine, which count whole quarter turns."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

import numpy as np

from faltung.jit.vectors import Mask, Vector
from faltung.kernels.functions import polynomial
from faltung.kernels.wide import Wide

_QUARTER_TURN = Fraction("1.570796326794896619231321691639751442098584699687552910487472296153908")


def nearest(x: Vector) -> Vector:
    """Half to even."""
    whole = 2.0 ** np.finfo(x.dtype).nmant  # from here on, every number is
    return x.where(abs(x) < whole, (abs(x) + whole - whole).with_sign_of(x))


def floor(x: Vector) -> Vector:
    near = nearest(x)
    return near.where(near > x, near - 1.0)


def ceil(x: Vector) -> Vector:
    return -floor(-x)


def sin(x: Vector) -> Vector:
    return _or_far(x, _sine(x, 0).where(_is_tiny(x), x), "sin")


def cos(x: Vector) -> Vector:
    return _or_far(x, _sine(x, 1), "cos")


def _is_tiny(x: Vector) -> Mask:
    return abs(x) < float(np.finfo(x.dtype).eps)


def _turn_bits(x: Vector) -> int:
    """Of the most quarter turns that vectors take away."""
    return 14 if x.dtype.itemsize == 4 else 26


def _sine(x: Vector, ahead: int) -> Vector:
    """So many quarter turns ahead of x."""
    x = x.where(_is_tiny(x), 0.0)  # whose powers would be denormal
    turns, info = nearest(x * (2 / math.pi)), np.finfo(x.dtype)
    first, second, *small = _parts(info.nmant + 1 - _turn_bits(x), 5 if info.bits == 32 else 4)
    rest = Wide.sum(turns.fma(-first, x), turns * -second)
    for part in small:
        rest += turns * -part
    r, low = rest.settled().high, rest.settled().low
    square, terms = r * r, 5 if info.bits == 32 else 9
    odd, even = (
        [(-1) ** n / math.factorial(2 * n + shift) for n in range(1, terms + 1 - shift)]
        for shift in (1, 0)
    )
    sine = r + (r * polynomial(square, odd)).fma(square, low)
    cosine = square.fma(polynomial(square, even), -r * low) + 1.0
    # Adding this leaves the count in the low bits.
    count = (turns + (1.5 * 2.0**info.nmant + ahead)).as_bits_of(np.dtype(f"i{x.dtype.itemsize}"))
    value = sine.where((count & 1).equals(1), cosine)
    return value.where((count & 2).equals(2), -value)


def _or_far(x: Vector, near: Vector, name: str) -> Vector:
    """The C library takes the rare lanes that need all the digits of π."""
    code, kind, is_far = x.code, x.value.type, abs(x) > 2.0 ** _turn_bits(x)
    condition = is_far.any().value
    before = code.block
    with code.if_then(condition, rare=True):
        far = x.holding(code.external(f"llvm.{name}.{kind.suffix}", kind, x.value))
        outcomes = (near.value, before), (near.where(is_far, far).value, code.block)
    result = code.phi(kind)
    for outcome in outcomes:
        result.add_incoming(*outcome)
    return x.holding(result)


@cache
def _parts(bits: int, count: int) -> tuple[float, ...]:
    """They add up to π / 2. All but the last are so short that their multiples are exact."""
    parts, rest = list[float](), _QUARTER_TURN
    for _ in range(count - 1):
        mantissa, exponent = math.frexp(rest)
        parts.append(math.ldexp(round(math.ldexp(mantissa, bits)), exponent - bits))
        rest -= Fraction(parts[-1])
    return (*parts, float(rest))
