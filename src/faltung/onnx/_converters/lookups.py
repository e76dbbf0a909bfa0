"""Operators that read a tensor at computed places, or that find such places."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.building.core import Tensor
from faltung.graph.building.logic import MOST_POSITIONS
from faltung.graph.graph import Graph
from faltung.graph.ops.lookups import GridSample
from faltung.graph.ops.stencils import Pool
from faltung.graph.sizes import are_known, derive
from faltung.onnx._converters.node_view import ON_TENSORS, NodeView, converts, require
from faltung.onnx._values import DTYPES, NUMBERS
from faltung.pickles import stored
from faltung.problem.errors import UnsupportedError
from faltung.problem.geometry import Geometry, Shape

_INDICES = np.dtype(np.int32), np.dtype(np.int64)
_MODES = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_MODES |= {"bilinear": "linear", "bicubic": "cubic"}  # before opset 20


def gather(graph: Graph, node: NodeView, x: Any, axis: int) -> Any:
    """Gather, where it is no slice."""
    indices = _indices(graph, node)
    column = graph.reshape(indices, _on_axis(prod(indices.shape), axis, x.ndim))
    y = _checked(graph, node, x, {axis: column})
    return graph.reshape(y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@converts("GatherElements")
def gather_elements(graph: Graph, node: NodeView) -> Any:
    x, indices = node.tensor(0, DTYPES), _indices(graph, node)
    axis = node.axis(x.ndim, 0)
    for other, (size, wanted) in enumerate(zip(x.shape, indices.shape, strict=True)):
        x = x if other == axis or size == wanted else graph.slice(x, other, 0, wanted)
    return graph.reshape(_checked(graph, node, x, {axis: indices}), indices.shape)


@converts("GatherND")
def gather_nd(graph: Graph, node: NodeView) -> Any:
    x, indices, first = (
        node.tensor(0, DTYPES),
        _indices(graph, node),
        node.attribute("batch_dims", 0),
    )
    *places, count = indices.shape
    require(are_known(count), "the number of indexed axes is unknown")
    require(0 <= first <= len(places) and 0 < count <= x.ndim - first, "ranks disagree")
    shape = (*places[:first], *_on_axis(prod(places[first:]), 0, x.ndim - first))
    columns = {
        first + i: graph.reshape(graph.slice(indices, -1, i, i + 1), shape) for i in range(count)
    }
    return graph.reshape(_checked(graph, node, x, columns), (*places, *x.shape[first + count :]))


def _indices(graph: Graph, node: NodeView) -> Any:
    return graph._cast(node.tensor(1, _INDICES), np.int64)


def _on_axis(extent: Any, axis: int, rank: int) -> list[Any]:
    return [extent if other == axis else 1 for other in range(rank)]


def _checked(graph: Graph, node: NodeView, x: Any, indices: Mapping[int, Tensor]) -> Any:
    for axis, index in indices.items():
        is_outside = graph._test("outside", index, x.shape[axis])
        node.forbid(is_outside, f"an index is out of range for axis {axis}")
    return graph._gather(x, indices)


@converts("GridSample")
def grid_sample(graph: Graph, node: NodeView) -> Any:
    mode, padding = node.attribute("mode", "linear"), node.attribute("padding_mode", "zeros")
    require(mode in _MODES, f"mode is {mode!r}")
    require(padding in ("zeros", "border", "reflection"), f"padding_mode is {padding!r}")
    op = GridSample(_MODES[mode], padding, bool(node.attribute("align_corners")))
    return graph._add(op, *node.tensors())


def _position(is_least: bool, graph: Graph, node: NodeView) -> Any:
    x = graph._as_float(node.tensor(0, NUMBERS))
    axis, last = node.axis(x.ndim, 0), bool(node.attribute("select_last_index"))
    y = graph._position_of_max(-x if is_least else x, axis, last)
    return (
        y
        if node.attribute("keepdims", 1)
        else graph.reshape(y, x.shape[:axis] + x.shape[axis + 1 :])
    )


ON_TENSORS.update(ArgMax=partial(_position, False), ArgMin=partial(_position, True))


def pooled_indices(graph: Graph, x: Any, y: Any, is_by_column: bool) -> Any:
    """Where in all of x each maximum of a pool first occurs."""
    pool, sizes = graph._nodes[y._index].op, x.shape[2:]
    if not isinstance(pool, Pool) or max(pool.window.dilation) > 1:
        raise UnsupportedError("indices with dilation are not supported")
    windows = [n for pair in zip(y.shape[2:], pool.window.spans, strict=True) for n in pair]
    taps, places = dict[int, Tensor](), 0.0
    for axis, size in enumerate(sizes):
        pair = windows[2 * axis : 2 * axis + 2]
        table = graph._table(
            derive(_taps, pool.window, sizes, axis, pair[0]), tuple(pair), np.int64
        )
        taps[2 + axis] = graph.reshape(table, _on_axis(prod(pair), 2 + axis, x.ndim))
        column = graph.reshape(table, (*pair, *[1] * (len(windows) - 2 * axis - 2)))
        places = graph._cast(column, np.float32) + places * size
    values = graph.reshape(graph._gather(x, taps), (*x.shape[:2], *windows))
    maxima = graph.reshape(y, (*y.shape[:2], *(n for size in y.shape[2:] for n in (size, 1))))
    found = graph._where(graph._test("less", values, maxima), inf, places)
    index = graph._cast(graph.min(found, range(3, values.ndim, 2)), np.int64)
    if is_by_column:
        rest, index = index, graph._borrow(np.array(0))
        for size in reversed(sizes):
            coordinate, rest = (graph._arithmetic(f, rest, size) for f in ("mod", "div"))
            index = graph._arithmetic("add", coordinate, graph._arithmetic("mul", index, size))
    planes = (*x.shape[:2], *[1] * len(sizes))
    return graph._arithmetic(
        "add", index, graph._table(derive(_starts, planes, prod(sizes)), planes, np.int64)
    )


@stored("onnx.taps")
def _taps(window: Geometry, sizes: Shape, axis: int, outputs: int) -> Array:
    """The inputs of each window along an axis. The nearest stands in for the padding."""
    require(prod(sizes) <= MOST_POSITIONS, f"indices need images of up to {MOST_POSITIONS} pixels")
    starts = np.arange(outputs) * window.stride[axis] - window.padding_for(sizes)[axis][0]
    return np.add.outer(starts, range(window.spans[axis])).clip(0, sizes[axis] - 1)


@stored("onnx.starts")
def _starts(planes: Shape, pixels: int) -> Array:
    return np.arange(prod(planes)).reshape(planes) * pixels
