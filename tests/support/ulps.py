"""Exact functions, arguments of every exponent, and errors in units of the last place."""

import math

import mpmath
import numpy as np

WIDE = np.longdouble
SPECIAL = [0.0, 1, 0.5, 2, 3, 1e30, math.inf]
SPECIAL = [*SPECIAL, *(-x for x in map(float, SPECIAL)), math.nan]


@np.vectorize(otypes=[WIDE])
def _erfc(x):
    if not abs(x) < 28:
        return math.erfc(x)
    with mpmath.workprec(80):
        high = float(x)
        return WIDE(str(mpmath.erfc(mpmath.mpf(high) + float(x - high))))


def _erf(x):
    series = x * (1 - x * x / 3 + x**4 / 10 - x**6 / 42 + x**8 / 216) / np.sqrt(np.arctan(WIDE(1)))
    return np.where(abs(x) < 0.02, series, np.sign(x) * (1 - _erfc(abs(x))))


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def gelu_tanh_gate(x):
    return np.sqrt(2 / np.arctan(WIDE(1))) * x * (1 + WIDE("0.044715") * x * x)


EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _erfc(-x / np.sqrt(WIDE(2))) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(gelu_tanh_gate(x)),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "softplus": _softplus,
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
}
# The largest errors, as docs/functions.md promises them.
BOUNDS = {
    **dict.fromkeys(["floor", "ceil", "round"], 0),
    "sqrt": 0.5,
    "pow": 1,
    **dict.fromkeys(["exp", "log", "erf", "sin", "cos"], 1.5),
    "log1p": 2,
    **dict.fromkeys(["expm1", "elu", "sigmoid", "hardswish", "softplus"], 3),
    **dict.fromkeys(["tanh", "silu", "gelu_tanh"], 4),
    "mish": 5,
    "gelu": 10,
}


def arguments(dtype, count=1000):
    """Both signs of every exponent, and more of them where functions bend or underflow."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    exponents = np.tile(exponents, -(-count // len(exponents)))
    sizes = np.ldexp(random.uniform(1, 1.999, len(exponents)), exponents)
    top = math.log(info.max)
    spans = (0, 2), (0, 6), (0, math.sqrt(3 * top)), (0, top), (0.97 * top, 1.25 * top)
    sizes = np.concatenate([sizes, [info.max], *(random.uniform(*span, count) for span in spans)])
    return np.concatenate([SPECIAL, sizes, -sizes]).astype(dtype)


@np.errstate(all="ignore")
def errors(result, exact):
    """A wrong NaN, infinity or sign of zero is an infinite error."""
    info, rounded = np.finfo(result.dtype), exact.astype(result.dtype)
    _, exponent = np.frexp(np.maximum(abs(exact), info.smallest_normal))
    units = abs(result - exact) / np.ldexp(WIDE(info.eps), exponent - 1)
    units[(result == rounded) & np.isinf(result) | np.isnan(result) & np.isnan(exact)] = 0
    units[(result == 0) & (np.signbit(result) != np.signbit(exact))] = np.inf
    return np.nan_to_num(units, nan=np.inf).astype(float)


@np.errstate(all="ignore")
def function_errors(name, x, result):
    """Less, for the tanh form of GELU, what the rounding of its cubic explains."""
    wide = x.astype(WIDE)
    units = errors(result, EXACT[name](wide))
    if name == "gelu_tanh":
        units -= 3 * np.nan_to_num(-gelu_tanh_gate(wide)).clip(0, 1000).astype(float)
    return units


def assert_accurate(name, x, result, bound=None):
    units = function_errors(name, x, result)
    worst = units.argmax()
    assert units[worst] <= (bound or BOUNDS[name]), (name, x[worst], result[worst])
