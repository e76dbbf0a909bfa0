"""Reductions, softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from faltung.graph.graph import Graph
from faltung.onnx._converters.node_view import ON_TENSORS, NodeView, converts, require
from faltung.onnx._values import DTYPES, FLOATS
from faltung.problem.activation import Clip


def _log_sum_exp(graph: Graph, x: Any, over: Callable[..., Any]) -> Any:
    limit = float(np.finfo(x.dtype).max)  # an infinite shift would make NaN
    shift = graph.activation(over("max", x), Clip(-limit, limit))
    return graph.log(over("sum", graph.exp(x - shift))) + shift


# Each is a formula of the graph, x, and `over`, which reduces and keeps the axes.
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceSum": lambda g, x, over: over("sum", x),
    "ReduceMean": lambda g, x, over: over("mean", x),
    "ReduceProd": lambda g, x, over: over("prod", x),
    "ReduceMax": lambda g, x, over: over("max", x),
    "ReduceMin": lambda g, x, over: over("min", x),
    "ReduceL1": lambda g, x, over: over("sum", abs(x)),
    "ReduceL2": lambda g, x, over: g.sqrt(over("sum", x * x)),
    "ReduceSumSquare": lambda g, x, over: over("sum", x * x),
    "ReduceLogSum": lambda g, x, over: g.log(over("sum", x)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(operator: str, graph: Graph, node: NodeView) -> Any:
    formula = _REDUCTIONS[operator]
    dtypes = DTYPES if operator in ("ReduceMax", "ReduceMin") else FLOATS
    given, keeps_all = node.tensor(0, dtypes), node.attribute("noop_with_empty_axes")
    x = graph._as_float(given)
    axes = node.axes(1, x.ndim) or ([] if keeps_all else list(range(x.ndim)))
    y = formula(graph, x, lambda kind, t: getattr(graph, kind)(t, axes, True) if axes else t)
    if given.dtype not in FLOATS:  # of no elements, it is an end of their range
        ends = (0, 1) if given.dtype == bool else attrgetter("min", "max")(np.iinfo(given.dtype))
        y = graph._cast(graph.activation(y, Clip(*ends)), given.dtype)
    if node.attribute("keepdims", 1):
        return y
    return graph.reshape(y, [n for axis, n in enumerate(x.shape) if axis not in axes])


ON_TENSORS.update({name: partial(_reduce, name) for name in _REDUCTIONS})


def _softmax_axes(node: NodeView, rank: int) -> list[int]:
    """Before opset 13, it runs over all axes from the given one on."""
    return [node.axis(rank, -1)] if node.opset >= 13 else list(range(node.axis(rank, 1), rank))


@converts("Softmax")
def softmax(graph: Graph, node: NodeView) -> Any:
    x = node.tensor(0)
    return graph.softmax(x, _softmax_axes(node, x.ndim))


@converts("LogSoftmax")
def log_softmax(graph: Graph, node: NodeView) -> Any:
    x = node.tensor(0)
    axes = _softmax_axes(node, x.ndim)
    shifted = x - graph.max(x, axes, keepdims=True)
    # The greatest term is 1. Summed apart, it does not swallow the small ones.
    near = graph.relu(shifted + 1)
    large, small = (graph.sum(t, axes, keepdims=True) for t in (near, graph.exp(shifted) - near))
    return shifted - graph.log1p((large - 1) + small)


def _epsilon(node: NodeView) -> float:
    node.attribute("stash_type")  # statistics have the type of x, which is float32 at least
    return float(node.attribute("epsilon", 1e-5))


@converts("BatchNormalization")
def batch_norm(graph: Graph, node: NodeView) -> Any:
    node.attribute("momentum")
    require(not node.attribute("training_mode") and len(node.wanted) == 1, "it is in training mode")
    x, weight, bias, mean, variance = node.tensors()
    return graph.batch_norm(x, mean, variance, weight, bias, _epsilon(node))


@converts("InstanceNormalization")
def instance_norm(graph: Graph, node: NodeView) -> Any:
    x, weight, bias = node.tensors()
    return graph.instance_norm(x, weight, bias, _epsilon(node))


@converts("GroupNormalization")
def group_norm(graph: Graph, node: NodeView) -> Any:
    (x, weight, bias), groups = node.tensors(), node.attribute("num_groups")
    if node.opset < 21:  # which has a weight and a bias for each group
        shape = groups, x.shape[1] // groups
        weight, bias = (
            graph.flatten(graph.expand(graph.reshape(each, (groups, 1)), shape), 0)
            for each in (weight, bias)
        )
    return graph.group_norm(x, groups, weight, bias, _epsilon(node))


@converts("LayerNormalization")
def layer_norm(graph: Graph, node: NodeView) -> Any:
    x = node.tensor(0)
    axes, epsilon = range(node.axis(x.ndim, -1), x.ndim), _epsilon(node)
    y = graph.layer_norm(x, axes, node.tensor(1), node.optional(2), epsilon)
    if not any(node.wanted[1:]) or x.dtype != np.float32:
        return y
    mean = graph.mean(x, axes, keepdims=True)
    return [y, mean, 1 / graph.sqrt(graph.mean((x - mean) ** 2, axes, keepdims=True) + epsilon)]


@converts("RMSNormalization")
def rms_norm(graph: Graph, node: NodeView) -> Any:
    x, weight = node.tensors()
    square = graph.mean(x * x, range(node.axis(x.ndim, -1), x.ndim), keepdims=True)
    return x * (1 / graph.sqrt(square + _epsilon(node))) * weight


@converts("LpNormalization")
def lp_norm(graph: Graph, node: NodeView) -> Any:
    x, p = node.tensor(0), node.attribute("p", 2)
    require(p in (1, 2), f"p is {p}")
    axis = node.axis(x.ndim, -1)
    x = x * (1 / graph._unit(x, axis))
    total = graph.sum(abs(x) if p == 1 else x * x, axis, keepdims=True)
    norm = total if p == 1 else graph.sqrt(total)
    return x / graph.maximum(norm, float(np.finfo(x.dtype).tiny))  # zeros stay zeros


@converts("MeanVarianceNormalization")
def standardise(graph: Graph, node: NodeView) -> Any:
    x, axes = node.tensor(0), node.attribute("axes", [0, 2, 3])
    centred = x - graph.mean(x, axes or None, keepdims=True)
    deviation = graph.sqrt(graph.mean(centred * centred, axes or None, keepdims=True))
    return centred / (deviation + node.attribute("epsilon", 1e-9))
