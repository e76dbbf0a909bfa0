"""Elementary functions on vectors. Each keeps a NaN, and errs by a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from faltung.jit.vectors import Vector

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.121944400546905827679e-4
_ERFC_SCALE, _ERFC_END = 0.3, 26.0  # erfc(26) is about the smallest normal double
_ERF_SERIES_END = 0.5  # below it, 1 - erfc would cancel


def maximum(a: Vector, b: Vector) -> Vector:
    return a.where(a < b, b).where(b.is_nan(), b)


def minimum(a: Vector, b: Vector) -> Vector:
    return a.where(a > b, b).where(b.is_nan(), b)


def split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(s, e) with exp(x) = s * (1 + e), for an x far from overflow. On underflow, s is 0."""
    info = np.finfo(x.dtype)
    bias = info.maxexp - 1
    x = x.at_least(-bias * math.log(2))
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    rounder = 1.5 * 2.0**info.nmant + bias
    shifted = x.fma(1 / math.log(2), rounder)
    exponent = shifted - rounder
    rest = exponent.fma(-_LN2_LOW, exponent.fma(-_LN2_HIGH, x))
    taylor = [1 / math.factorial(n) for n in range(1, 8 if info.bits == 32 else 14)]
    return shifted.low_bits_as_exponent(), rest * polynomial(rest, taylor)


def exp_of_negative(x: Vector) -> Vector:
    scale, excess = split_exp(x)
    return scale.fma(excess, scale)


def exp(x: Vector) -> Vector:
    """As the square of exp(x / 2), which overflows and underflows where it should."""
    root = exp_of_negative((0.5 * x).at_most(np.finfo(x.dtype).maxexp / 2))
    return root * root


def log(x: Vector) -> Vector:
    """e ln 2 + 2 artanh((m - 1) / (m + 1)), for x = m * 2**e with m near 1."""
    info = np.finfo(x.dtype)
    denormal = x < float(info.smallest_normal)
    m, e = x.where(denormal, x * 2.0**info.nmant).split()
    e, large = e.where(denormal, e - info.nmant), m > math.sqrt(2)
    m, e = m.where(large, 0.5 * m), e.where(large, e + 1.0)
    s = (m - 1.0) / (m + 1.0)
    series = s * polynomial(s * s, [2 / n for n in range(1, 10 if info.bits == 32 else 22, 2)])
    result = e.fma(_LN2_HIGH, e.fma(_LN2_LOW, series))
    result = result.where(x.equals(0.0), -math.inf).where(x < 0.0, math.nan)
    return result.where(x.equals(math.inf), x).where(x.is_nan(), x)


def power(x: Vector, y: Vector) -> Vector:
    """Its error grows with the logarithm of the result."""
    size = exp(y * log(abs(x))).where(abs(x).equals(1.0), 1.0)
    odd = size.with_sign_of(x).where(_fraction(0.5 * y).equals(0.0), size)
    fractional = size.where(x.where(x.equals(-math.inf), 0.0) < 0.0, math.nan)
    result = odd.where(_fraction(y) > 0.0, fractional).where(y.is_nan(), y)
    return result.where(y.equals(0.0), 1.0).where(x.equals(1.0), 1.0)


def erfc_of_positive(x: Vector, divisor: float = 1.0) -> Vector:
    """erfc(x / √divisor)."""
    t = 1.0 / x.fma(_ERFC_SCALE / math.sqrt(divisor), 1.0)
    fit = polynomial(t.fma(2.0, -1.0), _erfc_coefficients(9 if x.dtype.itemsize == 4 else 21))
    return exp_of_negative(-1 / divisor * x * x) * t * fit


def erf(x: Vector) -> Vector:
    terms = range(6 if x.dtype.itemsize == 4 else 13)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    far = (1.0 - erfc_of_positive(abs(x))).with_sign_of(x)
    return far.where(abs(x) < _ERF_SERIES_END, x * polynomial(x * x, taylor))


def _fraction(x: Vector) -> Vector:
    """The distance to the nearest integer."""
    whole = 2.0 ** np.finfo(x.dtype).nmant  # from here on, every number is
    size = abs(x).at_most(whole)
    return abs(size + whole - whole - size)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


@cache
def _erfc_coefficients(degree: int) -> list[float]:
    """P with erfc(z) = exp(-z²) * t * P(2t - 1), where t = 1 / (1 + _ERFC_SCALE * z)."""

    def exact(u: float) -> float:
        t = (u + 1) / 2
        z = (1 / t - 1) / _ERFC_SCALE
        return math.erfc(z) * math.exp(z * z) / t

    domain = [2 / (1 + _ERFC_SCALE * _ERFC_END) - 1, 1]
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), degree, domain)
    return [float(c) for c in fit.convert(kind=np.polynomial.Polynomial).coef]
