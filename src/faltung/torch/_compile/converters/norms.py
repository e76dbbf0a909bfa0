"""Normalisations. The functions of these names in `torch` order their arguments differently."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.nn import functional

from faltung.graph.graph import Graph
from faltung.graph.training.forward import Differentiable
from faltung.torch import _private
from faltung.torch._compile.converters.reductions import norm
from faltung.torch._compile.converters.table import converts, listed, require


@converts(functional.batch_norm)
def _batch_norm(
    graph: Graph,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not training:
        return graph.batch_norm(input, running_mean, running_var, weight, bias, eps)
    if isinstance(graph, Differentiable):
        running = running_mean, running_var
        return graph.learning_batch_norm(input, running, weight, bias, momentum, eps)
    require(running_mean is None and running_var is None, "it updates its running statistics")
    unit = [1] * (input.ndim - 2)
    weight, bias = (t if t is None else graph.reshape(t, (-1, *unit)) for t in (weight, bias))
    return graph.layer_norm(input, (0, *range(2, input.ndim)), weight, bias, eps)


@converts(functional.instance_norm)
def _instance_norm(
    graph: Graph,
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return graph.batch_norm(input, running_mean, running_var, weight, bias, eps)
    require(running_mean is None and running_var is None, "it updates its running statistics")
    return graph.instance_norm(input, weight, bias, eps)


@converts("group_norm")
def _group_norm(
    graph: Graph,
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    return graph.group_norm(input, num_groups, weight, bias, eps)


@converts("layer_norm")
def _layer_norm(
    graph: Graph,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    return graph.layer_norm(input, _last_axes(normalized_shape), weight, bias, eps)


@converts("rms_norm")
def _rms_norm(
    graph: Graph, input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Any:
    power = graph.mean(input * input, _last_axes(normalized_shape), keepdims=True)
    y = input * (1 / graph.sqrt(power + (float(np.finfo(input.dtype).eps) if eps is None else eps)))
    return y if weight is None else y * weight


@converts(functional.normalize)
def _normalize(graph: Graph, input: Any, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Any:
    return input / graph.maximum(norm(graph, input, p, dim, keepdim=True), eps)


@converts(_private.weight_norm)
def _weight_norm(graph: Graph, v: Any, g: Any, dim: int = 0) -> Any:
    """Here -1 is no axis: it asks for the norm of the whole."""
    require(dim >= -1 and v.ndim > 1, "the axis is negative, or the only one")
    return v * (g / norm(graph, v, 2, [a for a in range(v.ndim) if a != dim], keepdim=True))


def _last_axes(shape: Any) -> tuple[int, ...]:
    return tuple(range(-len(listed([shape])), 0))
