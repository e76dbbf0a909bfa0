"""Elementary functions on vectors, each over its whole range. docs/functions.md has their errors.

Denormal numbers are slow on some CPUs. So no step makes one, unless the argument or the result is
about that small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.polynomial.chebyshev import cheb2poly

from faltung.jit.vectors import Vector
from faltung.kernels.wide import Wide, remainder

_LN2 = Fraction("0.693147180559945309417232121458176568075500134")
# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = float(_LN2 - Fraction(_LN2_HIGH))
_NEGLIGIBLE = 2.0**-64  # added to a square, to keep it normal
# By bytes in a number: the quotient of polynomials with the least relative error from
# exp(x² / 2) P(X > x), for a standard normal X and any x at which that chance is not 0.
# fmt: off
_NORMAL_TAIL = {
    4: (
        (0.5, 0.43779456279931345, 0.18283782881401833, 0.04049154680840452, 0.004092967543202642),
        (1.0, 1.673473974072479, 1.2009107372079681, 0.46841479961495497, 0.10150376535453419,
         0.01025942736259551),
    ),
    8: (
        (0.5, 0.7744897345728685, 0.5934829906352993, 0.2889259332375366, 0.09751477382526756,
         0.02356535549036103, 0.00407702836767252, 0.0004886128959328957, 3.7087147440155434e-05,
         1.3780744109066295e-06),
        (1.0, 2.3468640299485957, 2.559492557070432, 1.712560966541306, 0.7808847490422409,
         0.2544669445423995, 0.06028744906751474, 0.010312558263837883, 0.0012282252207820765,
         9.29636923967057e-05, 3.4543202829346613e-06),
    ),
}
# fmt: on


def maximum(a: Vector, b: Vector) -> Vector:
    return a.where(a < b, b).where(b.is_nan(), b)


def minimum(a: Vector, b: Vector) -> Vector:
    return a.where(a > b, b).where(b.is_nan(), b)


def binade(x: Vector) -> Vector:
    """The greatest normal power of two that is at most x, or else the least."""
    info = np.finfo(x.dtype)
    _, exponent = x.clamped(float(info.smallest_normal), float(info.max)).split()
    return _power_of_two(exponent)


def saturation(x: Vector) -> float:
    """From here on, exp(-x) vanishes beside 1."""
    return (np.finfo(x.dtype).nmant + 3) * math.log(2)


def lift(x: Vector) -> float:
    """A power of two that makes all denormals normal, with room to spare."""
    return 2.0 ** _lift_bits(x)


def lifted_exp(x: Vector) -> Vector:
    """exp(x) * lift(x), for an x up to `saturation`. It is 0 long after exp(x) is."""
    x = x.at_least(_underflow(x))
    exponent, scale = _nearest_whole(x, 1 / math.log(2), _lift_bits(x))
    return scale * polynomial(_less_ln2(x, exponent), _exp_series(x))


def exp(x: Vector) -> Vector:
    x = x.at_least(_underflow(x)).at_most(-_underflow(x))
    exponent, _ = _nearest_whole(x, 1 / math.log(2))
    return _scaled(polynomial(_less_ln2(x, exponent), _exp_series(x)), exponent)


def expm1(x: Vector) -> Vector:
    """As twice its half, whose scale does not overflow before the result does."""
    info = np.finfo(x.dtype)
    bounded = x.at_least(-saturation(x)).at_most((info.maxexp + 0.25) * math.log(2))
    return (2.0 * scaled_expm1(bounded, -1)).where(abs(x) < float(info.eps) / 4, x)


def scaled_expm1(x: Vector, bits: int = 0) -> Vector:
    """(exp(x) - 1) * 2**bits, for an x far from underflow and overflow."""
    exponent, scale = _nearest_whole(x, 1 / math.log(2), bits)
    rest = _less_ln2(x, exponent)
    return (scale * rest).fma(polynomial(rest, _exp_series(x)[1:]), scale - 2.0**bits)


def log(x: Vector) -> Vector:
    """e ln 2 + ln(1 + f), whose leading term f is kept apart since it is exact."""
    f, e = _near_one(x)
    s = f / (f + 2.0)
    square = s * s
    series = s.fma(square.fma(polynomial(square, _artanh_series(x)[1:]), -f), f)
    result = e.fma(_LN2_HIGH, e.fma(_LN2_LOW, series))
    result = result.where(x.equals(0.0), -math.inf).where(x < 0.0, math.nan)
    return x.where(x < math.inf, result)


def log1p(x: Vector) -> Vector:
    """The second term restores what rounding took from 1 + x."""
    total = x + 1.0
    result = Wide(log(total), (x - (total - 1.0)) / total).rounded()
    return result.where(total.equals(1.0), x)


def power(x: Vector, y: Vector) -> Vector:
    """As C's `pow`. Twice the precision makes it exact wherever the result fits."""
    info, size = np.finfo(x.dtype), abs(x)
    enough = 2.0 ** (info.nmant + 16)  # to overflow with any base but 1
    finite = _exp2(_log2(size) * y.at_least(-enough).at_most(enough))
    extreme = size.where(y < 0.0, 1.0 / size)
    size = extreme.where(size < math.inf, finite).where(size.equals(0.0), extreme)
    odd = size.with_sign_of(x).where(_fraction(0.5 * y).equals(0.0), size)
    fractional = size.where(x.where(x.equals(-math.inf), 0.0) < 0.0, math.nan)
    result = odd.where(_fraction(y) > 0.0, fractional).where(y.is_nan(), y)
    return result.where(y.equals(0.0), 1.0).where(x.equals(1.0), 1.0)


def lifted_normal_tail(x: Vector, variance: float = 1.0) -> Vector:
    """P(X > x) * lift(x), for x >= 0 and a normal X. The variance is a power of two."""
    unit = -2 * variance  # exp's argument is x² / unit, and is never rounded
    x = x.at_most(math.sqrt(unit * _underflow(x)))
    exponent, scale = _nearest_whole(x, x * (1 / (unit * math.log(2))), _lift_bits(x))
    rest = remainder(x, x, exponent.fma(unit * _LN2_HIGH, -_NEGLIGIBLE))
    rest = exponent.fma(-unit * _LN2_LOW, rest)
    bell = scale * polynomial(rest, _stretched(_exp_series(x), unit))
    above, below = (
        polynomial(x, _stretched(each, math.sqrt(variance)))
        for each in _NORMAL_TAIL[x.dtype.itemsize]
    )
    return bell * (above / below)


def erf(x: Vector) -> Vector:
    size = abs(x).at_most(math.sqrt(saturation(x)))
    far = lifted_normal_tail(size, 0.5).fma(-2 / lift(x), 1.0)
    first, *rest = _erf_series(x)
    near = size.fma(polynomial(size.fma(size, _NEGLIGIBLE), [first - 1, *rest]), size)
    return far.where(size < 1.0, near).with_sign_of(x)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _log2(x: Vector) -> Wide:
    """Of a positive, finite x. The series' first two terms need twice the precision."""
    f, e = _near_one(x)
    s = Wide(f, x.like(0.0)) / Wide.sum(f, x.like(2.0))
    square = s * s
    small = square.high * polynomial(square.high, _artanh_series(x, extra=2)[2:])
    series = (Wide.constant(Fraction(2, 3), x) + small) * square + x.like(2.0)
    return series * s * Wide.constant(1 / _LN2, x) + e


def _exp2(x: Wide) -> Vector:
    most = -_underflow(x.high) / math.log(2)
    high, low = x.high.at_least(-most).at_most(most), x.low.where(abs(x.high) > most, 0.0)
    exponent, _ = _nearest_whole(high, 1.0)
    rest = Wide.sum(high - exponent, low) * Wide.constant(_LN2, high)
    curve = rest.high * polynomial(rest.high, _exp_series(high, extra=1)[2:])
    line = Wide.sum(high.like(1.0), rest.high)
    return _scaled(line.high + rest.high.fma(curve, rest.low.fma(line.high, line.low)), exponent)


def _lift_bits(x: Vector) -> int:
    return 2 * (np.finfo(x.dtype).nmant + 1)


def _underflow(x: Vector) -> float:
    """Where the scale of a lifted exponential has an exponent field of 0."""
    return (1 - np.finfo(x.dtype).maxexp - _lift_bits(x)) * math.log(2)


def _nearest_whole(x: Vector, factor: Vector | float, bits: int = 0) -> tuple[Vector, Vector]:
    """(n, 2 ** (n + bits)), for the whole number n that is nearest to x * factor."""
    info = np.finfo(x.dtype)
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1 + bits)
    shifted = x.fma(factor, rounder)
    return shifted - rounder, shifted.low_bits_as_exponent()


def _power_of_two(exponent: Vector) -> Vector:
    return _nearest_whole(exponent, 1.0)[1]


def _scaled(x: Vector, exponent: Vector) -> Vector:
    """x * 2**exponent, in two steps, of which only the last can underflow or overflow."""
    half, first = _nearest_whole(exponent, 0.5)
    return x * first * _power_of_two(exponent - half)


def _less_ln2(x: Vector, times: Vector) -> Vector:
    return times.fma(-_LN2_LOW, times.fma(-_LN2_HIGH, x))


def _near_one(x: Vector) -> tuple[Vector, Vector]:
    """(f, e) with x = (1 + f) * 2**e, and 1 + f between √½ and √2."""
    info = np.finfo(x.dtype)
    denormal = x < float(info.smallest_normal)
    m, e = x.where(denormal, x * 2.0**info.nmant).split()
    e, large = e.where(denormal, e - info.nmant), m > math.sqrt(2)
    return m.where(large, 0.5 * m) - 1.0, e.where(large, e + 1.0)


def _fraction(x: Vector) -> Vector:
    """The distance to the nearest integer."""
    whole = 2.0 ** np.finfo(x.dtype).nmant  # from here on, every number is
    size = abs(x).at_most(whole)
    return abs(size + whole - whole - size)


def _exp_series(x: Vector, extra: int = 0) -> list[float]:
    """Of exp(r), for |r| <= ln 2 / 2. It starts with exactly 1 + r."""
    taylor = tuple(1 / math.factorial(n) for n in range(2, 20))
    terms = (5 if x.dtype.itemsize == 4 else 11) + extra
    return [1.0, 1.0, *_economised(taylor, math.log(2) / 2, terms)]


def _artanh_series(x: Vector, extra: int = 0) -> list[float]:
    """Of ln((1 + s) / (1 - s)) / s, in s²."""
    return [2 / (2 * n + 1) for n in range((5 if x.dtype.itemsize == 4 else 11) + extra)]


def _erf_series(x: Vector) -> Sequence[float]:
    """Of erf(x) / x, in x², for |x| <= 1."""
    even = (2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(22))
    taylor = tuple(each for coefficient in even for each in (coefficient, 0.0))
    return _economised(taylor, 1.0, 13 if x.dtype.itemsize == 4 else 25)[::2]


@cache
def _economised(taylor: tuple[float, ...], radius: float, terms: int) -> tuple[float, ...]:
    """A series cut to fewer terms by Chebyshev's polynomials, which spread the error evenly."""
    series = np.array(taylor)
    for degree in reversed(range(terms, len(series))):
        chebyshev = np.array(_stretched(cheb2poly([0] * degree + [1]).tolist(), radius))
        series = (series - series[-1] / chebyshev[-1] * chebyshev)[:-1]
    return tuple(series.tolist())


def _stretched(coefficients: Sequence[float], unit: float) -> list[float]:
    """Those of p(x / unit)."""
    return [c / unit**n for n, c in enumerate(coefficients)]
