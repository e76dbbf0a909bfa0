"""Arithmetic and activations. Those that the graph lacks are formulas, which it fuses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from math import inf
from typing import Any

import numpy as np

from faltung.graph.graph import Graph
from faltung.onnx._converters.node_view import ON_TENSORS, NodeView, converts, require
from faltung.onnx._values import BOOL, NUMBERS
from faltung.problem.activation import GELU_TANH, MISH, Clip, LeakyReLU, softplus


def _elu(graph: Graph, x: Any, alpha: float, width: float = 1.0) -> Any:
    below = graph.activation(x, Clip(-inf, 0))
    return graph.relu(x) + graph.expm1(below if width == 1 else below / width) * alpha


def _gelu(graph: Graph, x: Any, approximate: str) -> Any:
    require(approximate in ("none", "tanh"), f"approximate is {approximate!r}")
    return graph.activation(x, "gelu" if approximate == "none" else GELU_TANH)


def _formula(operator: str, formula: Callable[..., Any], **defaults: Any) -> None:
    """formula(graph, *inputs, **attributes)."""

    def convert(graph: Graph, node: NodeView) -> Any:
        attributes = {name: node.attribute(name, default) for name, default in defaults.items()}
        return formula(graph, *node.tensors(), **attributes)

    ON_TENSORS[operator] = convert


for _name in ("PRelu", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Floor", "Ceil", "Round"):
    _formula(_name, getattr(Graph, _name.lower()))
for _name in ("Relu", "Sigmoid", "Tanh", "HardSwish"):
    _formula(_name, partial(Graph.activation, activation=_name.lower()))
_formula("Sum", lambda g, *terms: reduce(g.add, terms))
_formula("Mean", lambda g, *terms: reduce(g.add, terms) / len(terms))
_formula("Reciprocal", lambda g, x: 1 / x)
_formula("LeakyRelu", lambda g, x, alpha: g.activation(x, LeakyReLU(alpha)), alpha=0.01)
_formula(
    "HardSigmoid",
    lambda g, x, alpha, beta: g.activation(x * alpha + beta, Clip(0, 1)),
    alpha=0.2,
    beta=0.5,
)
_formula(
    "Swish",
    lambda g, x, alpha: x * g.activation(x if alpha == 1 else x * alpha, "sigmoid"),
    alpha=1.0,
)
_formula("Gelu", _gelu, approximate="none")
_formula("Elu", _elu, alpha=1.0)
_formula("Celu", lambda g, x, alpha: _elu(g, x, alpha, alpha), alpha=1.0)
_formula(
    "Selu",
    lambda g, x, alpha, gamma: _elu(g, x, alpha) * gamma,
    alpha=1.6732631921768188,
    gamma=1.0507010221481323,
)
_formula("Softplus", partial(Graph.activation, activation=softplus()))
_formula(
    "ThresholdedRelu", lambda g, x, alpha: g._where(g._test("less", alpha, x), x, 0), alpha=1.0
)
_formula("Softsign", lambda g, x: x / (abs(x) + 1))
_formula("Mish", partial(Graph.activation, activation=MISH))


@converts("Pow")
def power(graph: Graph, node: NodeView) -> Any:
    """The exponent may have another type."""
    x, exponent = node.tensor(0), node.value(1)
    if isinstance(exponent, np.ndarray):
        return graph.pow(x, node.array(1).astype(x.dtype))
    return graph.pow(x, graph._cast(node.tensor(1, NUMBERS), x.dtype))


@converts("Clip")
def clip(graph: Graph, node: NodeView) -> Any:
    x, bounds = node.tensor(0, NUMBERS), node.inputs[1:]
    if x.dtype.kind == "f" and all(each is None or isinstance(each, np.ndarray) for each in bounds):
        (low,), (high,) = node.numbers(1) or [-inf], node.numbers(2) or [inf]
        return graph.activation(x, Clip(min(low, high), high))
    for position, function in enumerate(("maximum", "minimum"), 1):
        if node.has(position):
            x = graph._arithmetic(function, x, node.tensor(position, NUMBERS))
    return x


@converts("Dropout")
def dropout(graph: Graph, node: NodeView) -> Any:
    node.attribute("seed"), node.attribute("ratio")
    is_training = any(node.numbers(2) or ())
    require(not is_training or node.numbers(1) == [0], "it is in training mode")
    x = node.tensor(0)
    return [x, graph.expand(np.ones((), BOOL), x.shape)] if any(node.wanted[1:]) else x
