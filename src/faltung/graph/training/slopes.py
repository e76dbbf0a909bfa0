"""The gradients of elementwise functions. At a kink, each takes the side that PyTorch does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from faltung.graph.graph import Graph
from faltung.problem.activation import Activation, softplus

# From the graph, the result's gradient, the result, and the function's arguments.
Slope = Callable[..., Any]
_SILU_SLOPE = Activation("silu_slope")


def _term(graph: Graph, function: str, *arguments: Any) -> Any:
    return graph._pointwise(function, None, *arguments)


def _where_positive(graph: Graph, x: Any, a: Any, b: Any) -> Any:
    return _term(graph, "where", _term(graph, "less", 0.0, x), a, b)


def _power(graph: Graph, g: Any, y: Any, x: Any, exponent: Any) -> Any:
    return g * (x ** (exponent - 1) * exponent)


def _clip(graph: Graph, g: Any, y: Any, x: Any, low: float, high: float) -> Any:
    return _term(graph, "if_between", g, y, low, high)


def _hardswish(graph: Graph, g: Any, y: Any, x: Any) -> Any:
    return g * _term(graph, "hardswish_slope", x)


def _gelu(graph: Graph, g: Any, y: Any, x: Any) -> Any:
    erf, bell = _term(graph, "erf", x * math.sqrt(0.5)), _term(graph, "exp", x * x * -0.5)
    return g * (erf * 0.5 + 0.5 + x * bell * (2 * math.pi) ** -0.5)


def _gelu_tanh(graph: Graph, g: Any, y: Any, x: Any) -> Any:
    linear, square = math.sqrt(8 / math.pi), x * x * (0.044715 * math.sqrt(8 / math.pi))
    gate: Any = graph.activation(x * (square + linear), "sigmoid")
    return g * (gate + gate * (1 - gate) * x * (square * 3 + linear))


def _mish(graph: Graph, g: Any, y: Any, x: Any) -> Any:
    gate: Any = graph.activation(graph.activation(x, softplus()), "tanh")
    return g * (gate + x * graph.activation(x, "sigmoid") * (1 - gate * gate))


def _softplus(graph: Graph, g: Any, y: Any, x: Any, beta: float, threshold: float) -> Any:
    smooth = g * graph.activation(x * beta, "sigmoid")
    return _where_positive(graph, x * beta - threshold, g, smooth)


# By function, or kind of activation: a slope for each argument that may be a tensor.
SLOPES: dict[str, tuple[Slope, ...]] = {
    "copy": (lambda graph, g, y, x: g,),
    "add": (lambda graph, g, y, a, b: g,) * 2,
    "sub": (lambda graph, g, y, a, b: g, lambda graph, g, y, a, b: -g),
    "mul": (lambda graph, g, y, a, b: g * b, lambda graph, g, y, a, b: g * a),
    "div": (lambda graph, g, y, a, b: g / b, lambda graph, g, y, a, b: -g * (a / b / b)),
    "neg": (lambda graph, g, y, x: -g,),
    "abs": (lambda graph, g, y, x: g * (_term(graph, "less", 0, x) - _term(graph, "less", x, 0)),),
    "sqrt": (lambda graph, g, y, x: g / (y * 2),),
    "pow": (_power,),
    "exp": (lambda graph, g, y, x: g * y,),
    "expm1": (lambda graph, g, y, x: g * (y + 1),),
    "log": (lambda graph, g, y, x: g / x,),
    "log1p": (lambda graph, g, y, x: g / (x + 1),),
    "erf": (lambda graph, g, y, x: g * (graph.exp(-(x * x)) * (2 / math.sqrt(math.pi))),),
    "prelu": (
        lambda graph, g, y, x, slope: _where_positive(graph, x, g, g * slope),
        lambda graph, g, y, x, slope: _where_positive(graph, x, 0.0, g * x),
    ),
    "relu": (lambda graph, g, y, x: _term(graph, "if_above", g, y, 0.0),),
    "clip": (_clip,),
    "leaky_relu": (  # unless the slope is negative, the result has the sign of x
        lambda graph, g, y, x, slope: _where_positive(graph, x if slope < 0 else y, g, g * slope),
    ),
    "hardswish": (_hardswish,),
    "sigmoid": (lambda graph, g, y, x: g * (1 - y) * y,),
    "tanh": (lambda graph, g, y, x: g * (1 - y * y),),
    "silu": (lambda graph, g, y, x: g * graph.activation(x, _SILU_SLOPE),),
    "gelu": (_gelu,),
    "gelu_tanh": (_gelu_tanh,),
    "mish": (_mish,),
    "softplus": (_softplus,),
}
