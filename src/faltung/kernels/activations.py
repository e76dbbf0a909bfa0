"""Activations on vectors. Each keeps a NaN, and its relative accuracy in the tails."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeGuard

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.abreast import abreast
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

_SHORT = ("relu", "clip", "leaky_relu", "hardswish")  # a few instructions each
_ABREAST = 4


def activate(x: Vector, activation: Activation | None) -> Vector:
    if activation is None:
        return x
    return _FORMULAS[activation.kind](x, *activation.parameters)


def is_long(activation: Activation | None) -> TypeGuard[Activation]:
    return activation is not None and activation.kind not in _SHORT


def activate_all(
    builder: Builder, vectors: Sequence[Vector], activation: Activation | None
) -> list[Vector]:
    """A long formula gets all the registers to itself, in a routine that kernels share."""
    if not is_long(activation) or len(vectors) < _ABREAST:
        return [activate(x, activation) for x in vectors]
    lanes = vectors[0].lanes
    places = builder.stack(len(vectors) * lanes, vectors[0].dtype)
    places.store_all(vectors)
    rounds, rest = divmod(len(vectors), _ABREAST)
    _activate_in_place(builder, places, Const(_ABREAST), rounds, activation)
    if rest:
        _activate_in_place(builder, places + rounds * _ABREAST * lanes, Const(rest), 1, activation)
    return [(places + i * lanes).load() for i in range(len(vectors))]


@routine
def _activate_in_place(
    builder: Builder, x: Pointer, vectors: int, rounds: int, activation: Activation
) -> None:
    builder.stack(1).prefetch()  # aligns the stack, where a spill might else straddle two pages
    for start in builder.range(rounds * vectors * x.lanes, step=vectors * x.lanes):
        some = [(x + start + i * x.lanes).load() for i in range(vectors)]
        (x + start).store_all(abreast(partial(activate, activation=activation), some))


def _odds(x: Vector) -> Vector:
    """Those of sigmoid(x), lifted."""
    return lifted_exp(x.at_most(saturation(x)))


def _saturated(x: Vector) -> Vector:
    """Cut at a power of two, which passes through a product and a quotient unchanged."""
    return x.at_most(2.0 ** math.ceil(math.log2(saturation(x))))


def _silu(x: Vector) -> Vector:
    cut = _saturated(x)
    return _gated(x, cut, lifted_exp(cut))


def _gated(x: Vector, cut: Vector, odds: Vector) -> Vector:
    """x times the chance with these lifted odds. It divides last: the chance may be denormal."""
    return cut * odds / (odds + lift(x)) - (cut - x)


def _sigmoid(x: Vector) -> Vector:
    odds = _odds(x)
    return odds / (odds + lift(x))


def _silu_slope(x: Vector) -> Vector:
    cut = _saturated(x)
    odds = lifted_exp(cut)
    share = x.like(1.0) / (odds + lift(x))
    return odds * share * cut.fma(share * lift(x), 1.0)


def _tanh(x: Vector) -> Vector:
    far = saturation(x) + 1  # where adding 2 cannot round up, so that the limit is exactly 1
    excess = scaled_expm1((2.0 * abs(x)).at_most(far))
    return (excess / (excess + 2.0)).with_sign_of(x)


def _gelu(x: Vector) -> Vector:
    size = abs(x.at_most(math.sqrt(2 * saturation(x))))
    return (size * lifted_normal_tail(size)).fma(-1 / lift(x), x.at_least(-0.0))


def _gelu_tanh(x: Vector) -> Vector:
    """(1 + tanh u) / 2 is sigmoid(2u), which does not cancel."""
    slope = math.sqrt(8 / math.pi)
    return _gated(x, _saturated(x), _odds(x * (x * (0.044715 * slope)).fma(x, slope)))


def _mish(x: Vector) -> Vector:
    """tanh(softplus(x)) has the odds e (1 + e / 2), with e = exp(x)."""
    odds = _odds(x)
    return _gated(x, _saturated(x), odds * odds.fma(0.5 / lift(x), 1.0))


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
    "silu": _silu,
    "tanh": _tanh,
    "gelu": _gelu,
    # Only graphs have these.
    "gelu_tanh": _gelu_tanh,
    "mish": _mish,
    "softplus": _softplus,
    "silu_slope": _silu_slope,
}
