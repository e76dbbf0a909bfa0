"""Activations on vectors. Each keeps a NaN, and is accurate to a few units in the last place."""

from __future__ import annotations

from collections.abc import Callable

from faltung.jit.vectors import Vector
from faltung.kernels.functions import erfc_of_positive, exp_of_negative, split_exp
from faltung.problem.activation import Activation


def activate(x: Vector, activation: Activation | None) -> Vector:
    if activation is None:
        return x
    return _FORMULAS[activation.kind](x, *activation.parameters)


def _sigmoid(x: Vector) -> Vector:
    small = exp_of_negative(-abs(x))
    return small.where(x > 0.0, 1.0) / (1.0 + small)


def _tanh(x: Vector) -> Vector:
    scale, excess = split_exp(-2.0 * abs(x))
    exp_minus_one = scale.fma(excess, scale - 1.0)
    negative = exp_minus_one / (2.0 + exp_minus_one)
    return (0.0 - negative).where(x < 0.0, negative)


def _gelu(x: Vector) -> Vector:
    tail = 0.5 * erfc_of_positive(abs(x), 2.0)
    return x * tail.where(x > 0.0, 1.0 - tail)


_FORMULAS: dict[str, Callable[..., Vector]] = {
    "relu": lambda x: x.at_least(0.0),
    "clip": lambda x, low, high: x.at_least(low).at_most(high),
    "leaky_relu": lambda x, slope: x.where(x < 0.0, x * slope),
    "hardswish": lambda x: x * ((x + 3.0).at_least(0.0).at_most(6.0) * (1 / 6)),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "tanh": _tanh,
    "gelu": _gelu,
}
