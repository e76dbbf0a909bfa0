"""Activations on vectors. Each keeps a NaN, and its relative accuracy in the tails."""

from __future__ import annotations

import math
from collections.abc import Callable

from faltung.jit.vectors import Vector
from faltung.kernels.functions import (
    exp,
    lift,
    lifted_exp,
    lifted_normal_tail,
    log1p,
    saturation,
    scaled_expm1,
)
from faltung.problem.activation import Activation


def activate(x: Vector, activation: Activation | None) -> Vector:
    if activation is None:
        return x
    return _FORMULAS[activation.kind](x, *activation.parameters)


def _odds(x: Vector) -> Vector:
    """Those of sigmoid(x), lifted."""
    return lifted_exp(x.at_most(saturation(x)))


def _gated(x: Vector, odds: Vector) -> Vector:
    """x times the chance with these lifted odds. It divides last: the chance may be denormal."""
    gated = x.at_most(saturation(x)) * odds / (odds + lift(x))
    return gated.where(x > saturation(x), x)


def _sigmoid(x: Vector) -> Vector:
    odds = _odds(x)
    return odds / (odds + lift(x))


def _tanh(x: Vector) -> Vector:
    excess = scaled_expm1((2.0 * abs(x)).at_most(saturation(x)))
    return (excess / (excess + 2.0)).with_sign_of(x)


def _gelu(x: Vector) -> Vector:
    size = abs(x.at_most(math.sqrt(2 * saturation(x))))
    return (size * lifted_normal_tail(size)).fma(-1 / lift(x), x.at_least(-0.0))


def _gelu_tanh(x: Vector) -> Vector:
    """(1 + tanh u) / 2 is sigmoid(2u), which does not cancel."""
    slope = math.sqrt(8 / math.pi)
    return _gated(x, _odds(x * (x * (0.044715 * slope)).fma(x, slope)))


def _mish(x: Vector) -> Vector:
    """tanh(softplus(x)) has the odds e (1 + e / 2), with e = exp(x)."""
    odds = _odds(x)
    return _gated(x, odds * odds.fma(0.5 / lift(x), 1.0))


def _softplus(x: Vector, beta: float, threshold: float) -> Vector:
    steep = x * beta
    smooth = steep.at_least(0.0) + log1p(exp(-abs(steep.at_most(saturation(x)))))
    return (smooth / beta).where(steep > threshold, x)


_FORMULAS: dict[str, Callable[..., Vector]] = {
    "relu": lambda x: x.at_least(0.0),
    "clip": lambda x, low, high: x.at_least(low).at_most(high),
    "leaky_relu": lambda x, slope: x.where(x < 0.0, x * slope),
    "hardswish": lambda x: x * ((x + 3.0).at_least(0.0).at_most(6.0) * (1 / 6)),
    "sigmoid": _sigmoid,
    "silu": lambda x: _gated(x, _odds(x)),
    "tanh": _tanh,
    "gelu": _gelu,
    # Only graphs have these.
    "gelu_tanh": _gelu_tanh,
    "mish": _mish,
    "softplus": _softplus,
}
