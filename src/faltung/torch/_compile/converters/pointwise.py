"""Arithmetic and activations. An operation in place is converted like any other."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import inf
from typing import Any

from faltung.graph.building.core import Tensor
from faltung.graph.graph import Graph
from faltung.graph.sizes import derive
from faltung.problem.activation import GELU_TANH, MISH, Clip, LeakyReLU, softplus
from faltung.torch._compile.converters.table import converts, require

_UNARY: dict[str, Callable[[Graph, Any], Any]] = {
    "abs": lambda graph, x: abs(x),
    "neg": lambda graph, x: -x,
    "square": lambda graph, x: x * x,
    "reciprocal": lambda graph, x: 1 / x,
    "sqrt": lambda graph, x: graph.sqrt(x),
    "rsqrt": lambda graph, x: 1 / graph.sqrt(x),
    "exp": lambda graph, x: graph.exp(x),
    "log": lambda graph, x: graph.log(x),
    "expm1": lambda graph, x: graph.expm1(x),
    "log1p": lambda graph, x: graph.log1p(x),
    "erf": lambda graph, x: graph.erf(x),
    "mish": lambda graph, x: graph.activation(x, MISH),
    "hardsigmoid": lambda graph, x: graph.activation(x + 3, "relu6") / 6,
}


def _unary(name: str) -> None:
    @converts(name)
    def convert(graph: Graph, input: Any, inplace: bool = False) -> Any:
        return _UNARY[name](graph, input) if name in _UNARY else graph.activation(input, name)


def _operator(function: Any, in_place: Any) -> None:
    @converts(function, in_place)
    def convert(graph: Graph, a: Any, b: Any) -> Any:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return getattr(graph, function.__name__.removeprefix("true"))(a, b)
        return derive(function, a, b)


for _name in (*_UNARY, "relu", "relu6", "silu", "sigmoid", "tanh", "hardswish"):
    _unary(_name)
for _name in ("add", "sub", "mul", "truediv", "pow"):
    _operator(getattr(operator, _name), getattr(operator, f"i{_name}"))
converts(operator.neg)(_UNARY["neg"])
converts(abs, operator.abs)(_UNARY["abs"])


@converts("add")
def _add(graph: Graph, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return graph.add(input, other if alpha == 1 else other * alpha)


@converts("sub", "subtract")
def _sub(graph: Graph, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    return graph.sub(input, other if alpha == 1 else other * alpha)


@converts("mul", "multiply")
def _mul(graph: Graph, input: Any, other: Any) -> Any:
    return graph.mul(input, other)


@converts("div", "divide", "true_divide")
def _div(graph: Graph, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    require(rounding_mode is None, "the quotient is rounded")
    return graph.div(input, other)


@converts("pow")
def _pow(graph: Graph, input: Any, exponent: Any) -> Any:
    return graph.pow(input, exponent)


@converts("addcmul")
def _addcmul(graph: Graph, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    return input + (tensor1 if value == 1 else tensor1 * value) * tensor2


@converts("maximum")
def _maximum(graph: Graph, input: Any, other: Any) -> Any:
    return graph.maximum(input, other)


@converts("minimum")
def _minimum(graph: Graph, input: Any, other: Any) -> Any:
    return graph.minimum(input, other)


@converts("clamp", "clip", "clamp_min", is_differentiable=False)
def _clamp(graph: Graph, input: Any, min: Any = None, max: Any = None) -> Any:
    low, high = -inf if min is None else min, inf if max is None else max
    if isinstance(low, int | float) and isinstance(high, int | float):
        return graph.activation(input, Clip(low, high))
    return graph.minimum(graph.maximum(input, low), high)


@converts("clamp_max", is_differentiable=False)
def _clamp_max(graph: Graph, input: Any, max: Any) -> Any:
    return _clamp(graph, input, max=max)


@converts("hardtanh")
def _hardtanh(
    graph: Graph, input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Any:
    return _clamp(graph, input, min_val, max_val)


@converts("leaky_relu")
def _leaky_relu(
    graph: Graph, input: Any, negative_slope: float = 0.01, inplace: bool = False
) -> Any:
    return graph.activation(input, LeakyReLU(negative_slope))


@converts("prelu")
def _prelu(graph: Graph, input: Any, weight: Any) -> Any:
    by_channel = (-1, *[1] * (input.ndim - 2)) if input.ndim else ()
    return graph.prelu(input, graph.reshape(weight, by_channel))


@converts("elu", is_differentiable=False)
def _elu(graph: Graph, input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    require(isinstance(inplace, bool), "it has a scale")  # which `elu_` takes in this place
    return graph.relu(input) + alpha * graph.expm1(_clamp(graph, input, max=0))


@converts("gelu")
def _gelu(graph: Graph, input: Any, approximate: str = "none") -> Any:
    return graph.activation(input, "gelu" if approximate == "none" else GELU_TANH)


@converts("softplus")
def _softplus(graph: Graph, input: Any, beta: float = 1, threshold: float = 20) -> Any:
    return graph.activation(input, softplus(beta, threshold))


@converts("glu")
def _glu(graph: Graph, input: Any, dim: int = -1) -> Any:
    values, gates = graph.split(input, 2, dim)
    return values * graph.activation(gates, "sigmoid")
