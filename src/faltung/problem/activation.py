"""Activations, which are applied last: y = activation(conv + bias + residual)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from faltung.pickles import stored


@stored("LeakyReLU")
@dataclass(frozen=True)
class LeakyReLU:
    """y = x where x > 0, and slope * x elsewhere."""

    slope: float = 0.01

    def __post_init__(self) -> None:
        _check_number("slope", self.slope)
        if math.isinf(self.slope):
            raise ValueError(f"slope must be finite, got {self.slope}")


@stored("Clip")
@dataclass(frozen=True)
class Clip:
    """y = min(max(x, low), high). Either bound may be infinite."""

    low: float
    high: float

    def __post_init__(self) -> None:
        _check_number("low", self.low)
        _check_number("high", self.high)
        if self.low > self.high:
            raise ValueError(f"low must not exceed high, got low={self.low} and high={self.high}")


@stored("Activation")
@dataclass(frozen=True)
class Activation:
    """The form that kernels see: the kind selects code, the parameters are run-time arguments."""

    kind: str
    parameters: tuple[float, ...] = ()


ActivationLike = str | LeakyReLU | Clip | Activation | None

NAMED_ACTIVATIONS = {
    "relu": Activation("relu"),
    "relu6": Activation("clip", (0.0, 6.0)),
    "leaky_relu": Activation("leaky_relu", (LeakyReLU.slope,)),
    "gelu": Activation("gelu"),
    "silu": Activation("silu"),
    "sigmoid": Activation("sigmoid"),
    "tanh": Activation("tanh"),
    "hardswish": Activation("hardswish"),
}
# What front ends give to a graph on the CPU. Convolutions do not take them by name.
GELU_TANH, MISH = Activation("gelu_tanh"), Activation("mish")


def softplus(beta: float = 1.0, threshold: float = math.inf) -> Activation:
    """ln(1 + exp(beta x)) / beta, but x itself where beta x is above the threshold."""
    return Activation("softplus", (float(beta), float(threshold)))


def resolve_activation(activation: object) -> Activation | None:
    match activation:
        case None | Activation():
            return activation
        case LeakyReLU(slope):
            return Activation("leaky_relu", (float(slope),))
        case Clip(low, high):
            return Activation("clip", (float(low), float(high)))
        case str() if activation in NAMED_ACTIVATIONS:
            return NAMED_ACTIVATIONS[activation]
    error = ValueError if isinstance(activation, str) else TypeError
    raise error(
        f"activation must be one of {', '.join(map(repr, NAMED_ACTIVATIONS))}, "
        f"a faltung.LeakyReLU, a faltung.Clip or None, got {activation!r}"
    )


def _check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, got NaN")
