"""Reductions and softmax. A `dtype` argument shows in the form of the result alone."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import torch

from faltung.graph.building.core import Tensor
from faltung.graph.graph import Graph
from faltung.graph.sizes import derive
from faltung.torch._compile.converters.table import converts, listed, require


def _axes(dim: Any) -> tuple[int, ...] | None:
    """To PyTorch, no axes means all."""
    return None if dim is None else listed([dim]) or None


def _reduction(name: str, kind: str) -> None:
    @converts(name)
    def convert(
        graph: Graph, input: Any, dim: Any = None, keepdim: bool = False, **synonyms: Any
    ) -> Any:
        require(synonyms.keys() <= {"axis", "keepdims", "dtype"}, f"it has {', '.join(synonyms)}")
        axes = _axes(synonyms.get("axis", dim))
        return getattr(graph, kind)(input, axes, synonyms.get("keepdims", keepdim))


def _extreme(kind: str) -> None:
    @converts(kind)
    def convert(graph: Graph, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Tensor):
            return getattr(graph, f"{kind}imum")(input, dim)
        values = getattr(graph, kind)(input, dim, keepdim)
        return values if dim is None else (values, None)  # without the indices


for _name in ("sum", "mean", "prod", "amax", "amin"):
    _reduction(_name, _name.removeprefix("a"))
_extreme("max")
_extreme("min")


def _spread(
    is_squared: bool,
    graph: Graph,
    input: Any,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    """The variance, or its root. PyTorch sums them in float64, so they hold on any data."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    axes = _axes(dim) or tuple(range(input.ndim))
    lost = float(unbiased is not False) if correction is None else correction
    freedom = derive(max, prod(input.shape[axis] for axis in axes) - lost, 0)
    unit = graph._unit(input, axes)
    scaled = input * (1 / unit)
    mean = graph.mean(scaled, axes, keepdims=True)
    rest = graph.mean(scaled - mean, axes, keepdims=True)  # which the mean lost in its rounding
    variance = graph.sum((scaled - mean - rest) ** 2, axes, keepdims=True) / freedom
    y = (variance * unit if is_squared else graph.sqrt(variance)) * unit
    kept = [n for axis, n in enumerate(y.shape) if not {axis, axis - y.ndim} & {*axes}]
    return y if keepdim else graph.reshape(y, kept)


converts("var")(partial(_spread, True))
converts("std")(partial(_spread, False))


@converts("norm", is_differentiable=False)
def norm(graph: Graph, input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    require(p in (1, 2, "fro"), f"p is {p}")
    if p == 1:
        return graph.sum(abs(input), _axes(dim), keepdim)
    return graph.sqrt(graph.sum(input * input, _axes(dim), keepdim))


@converts(torch.linalg.vector_norm, is_differentiable=False)
def _vector_norm(graph: Graph, x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return norm(graph, x, ord, dim, keepdim)


@converts("softmax")
def _softmax(graph: Graph, input: Any, dim: int, _stacklevel: Any = 3, dtype: Any = None) -> Any:
    require(dim is not None, "the axis is implicit")
    return graph.softmax(input, dim)


@converts("log_softmax")
def _log_softmax(
    graph: Graph, input: Any, dim: int, _stacklevel: Any = 3, dtype: Any = None
) -> Any:
    require(dim is not None, "the axis is implicit")
    shifted = input - graph.max(input, dim, keepdims=True)
    return shifted - graph.log(graph.sum(graph.exp(shifted), dim, keepdims=True))
