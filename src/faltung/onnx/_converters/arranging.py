"""Operators that arrange values anew. One converter serves tensors, constants and shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.graph import Graph
from faltung.graph.sizes import Size, are_known, derive
from faltung.onnx._converters import lookups
from faltung.onnx._converters.node_view import ON_ARRAYS, ON_TENSORS, NodeView, converts, require
from faltung.onnx._values import STORED, Symbolic, settled
from faltung.pickles import stored

_TO_THE_END = 2**63 - 1
_MOST_GATHERED = 16  # slices that are concatenated
Converter = Callable[[Any, NodeView, Any], Any]


class _Arrays:
    """The graph's methods, on NumPy's arrays. It has no instances."""

    reshape, transpose, concat = np.reshape, np.transpose, np.concatenate

    @staticmethod
    def expand(x: Array, shape: Sequence[int]) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))

    @staticmethod
    def slice(x: Array, axis: int, *bounds: int | None) -> Array:
        return x[(slice(None),) * axis + (slice(*bounds),)]


def _tensor(node: NodeView, position: int) -> Any:
    return node.tensor(position, STORED)


def _arranges(operator: str) -> Callable[[Converter], Converter]:
    """The converter takes a graph or `_Arrays`, the node, and its first input."""

    def register(converter: Converter) -> Converter:
        def on_arrays(node: NodeView) -> Any:
            result = converter(_Arrays, node, node.array(0))
            parts = result if type(result) is list else [result]
            return [settled(part, node.value(0).dtype) for part in parts]

        ON_ARRAYS[operator] = on_arrays
        ON_TENSORS[operator] = lambda graph, node: converter(graph, node, _tensor(node, 0))
        return converter

    return register


@_arranges("Identity")
def identity(graph: Any, node: NodeView, x: Any) -> Any:
    return x


@_arranges("Reshape")
def reshape(graph: Any, node: NodeView, x: Any) -> Any:
    wanted, keeps_zero = tuple(node.sizes(1)), node.attribute("allowzero", 0)
    shape = []
    for axis, size in enumerate(wanted):
        if size == 0 and not keeps_zero:
            size = x.shape[axis]
        elif isinstance(size, Size) and size not in (x.shape if keeps_zero else x.shape[axis:][:1]):
            size = derive(_reshaped, axis, wanted, x.shape, keeps_zero)  # it may be 0 or -1
        shape.append(size)
    return graph.reshape(x, shape)


@stored("onnx.reshaped")
def _reshaped(axis: int, wanted: Sequence[int], given: Sequence[int], keeps_zero: bool) -> int:
    shape = [n if n or keeps_zero or a >= len(given) else given[a] for a, n in enumerate(wanted)]
    return shape[axis] if shape[axis] != -1 else prod(given) // -prod(shape)


@_arranges("Flatten")
def flatten(graph: Any, node: NodeView, x: Any) -> Any:
    axis = node.attribute("axis", 1)
    require(abs(axis) <= x.ndim, f"axis {axis} is out of range")
    parts = x.shape[:axis], x.shape[axis:]
    return graph.reshape(x, [part[0] if len(part) == 1 else prod(part) for part in parts])


@_arranges("Squeeze")
def squeeze(graph: Any, node: NodeView, x: Any) -> Any:
    if not (axes := node.axes(1, x.ndim)):
        require(are_known(x.shape), "the axes to drop depend on the size")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@_arranges("Unsqueeze")
def unsqueeze(graph: Any, node: NodeView, x: Any) -> Any:
    axes, sizes = node.numbers(1, "axes"), iter(x.shape)
    rank = x.ndim + len(axes)
    new = {range(rank)[axis] for axis in axes}
    require(len(new) == len(axes), f"axes {axes} are not distinct")
    return graph.reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


@_arranges("Transpose")
def transpose(graph: Any, node: NodeView, x: Any) -> Any:
    return graph.transpose(x, node.attribute("perm") or list(range(x.ndim))[::-1])


@_arranges("Expand")
def expand(graph: Any, node: NodeView, x: Any) -> Any:
    return graph.expand(x, node.sizes(1))


@_arranges("Tile")
def tile(graph: Any, node: NodeView, x: Any) -> Any:
    pairs = list(zip(node.sizes(1), x.shape, strict=True))
    spread = graph.reshape(x, [n for size in x.shape for n in (1, size)])
    return graph.reshape(graph.expand(spread, list(chain(*pairs))), [a * b for a, b in pairs])


@_arranges("Concat")
def concat(graph: Any, node: NodeView, x: Any) -> Any:
    read = node.array if graph is _Arrays else partial(_tensor, node)
    return graph.concat([x, *map(read, range(1, len(node.inputs)))], node.axis(x.ndim))


@_arranges("Slice")
def slice_(graph: Any, node: NodeView, x: Any) -> Any:
    starts, stops = node.sizes(1), node.sizes(2)
    axes, steps = node.axes(3, x.ndim) or range(len(starts)), node.sizes(4) or [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        if not are_known(step) or step < 0:  # unlike Python's, it has a first element at least
            start = derive(max, start, -x.shape[axis])
        if (start, stop, step) != (0, _TO_THE_END, 1):
            x = graph.slice(x, axis, start, stop, step)
    return x


@_arranges("Split")
def split(graph: Any, node: NodeView, x: Any) -> Any:
    axis, count = node.axis(x.ndim, 0), node.attribute("num_outputs", len(node.wanted))
    extent = x.shape[axis]
    if sizes := node.sizes(1, "split"):
        sizes[-1] = derive(_last_part, tuple(sizes), extent)
    else:
        sizes = [(extent + count - 1) // count] * count
    require(len(sizes) == len(node.wanted), "the parts and the outputs differ in number")
    return [graph.slice(x, axis, *ends) for ends in pairwise(accumulate(sizes, initial=0))]


@stored("onnx.last_part")
def _last_part(sizes: Sequence[int], extent: int) -> int:
    require(sum(sizes) == extent and min(sizes) >= 0, f"parts {sizes} do not add up to {extent}")
    return sizes[-1]


@_arranges("Gather")
def gather(graph: Any, node: NodeView, x: Any) -> Any:
    axis = node.axis(x.ndim, 0)
    if graph is not _Arrays and not isinstance(node.value(1), np.ndarray | Symbolic):
        return lookups.gather(graph, node, x, axis)
    indices = node.array(1)
    if graph is _Arrays:
        return (
            x.take(indices.astype(np.int64), axis)
            if x.ndim > 1
            else x[indices.astype(np.int64), ...]
        )
    taken = [derive(_index, index, x.shape[axis]) for index in indices.reshape(-1).tolist()]
    steps = {b - a for a, b in pairwise(taken)} if are_known(*taken) else set()
    if len(steps) == 1 and (step := steps.pop()):
        stop = taken[-1] + step
        parts = [graph.slice(x, axis, taken[0], None if stop < 0 else stop, step)]
    elif 0 < len(taken) <= _MOST_GATHERED:
        parts = [graph.slice(x, axis, index, index + 1) for index in taken]
    else:
        return lookups.gather(graph, node, x, axis)
    joined = graph.concat(parts, axis) if len(parts) > 1 else parts[0]
    return graph.reshape(joined, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@stored("onnx.index")
def _index(index: int, extent: int) -> int:
    require(-extent <= index < extent, f"index {index} is out of range for a size of {extent}")
    return index % extent


@converts("DepthToSpace")
def depth_to_space(graph: Graph, node: NodeView) -> Any:
    x, block = _tensor(node, 0), node.attribute("blocksize")
    return graph.depth_to_space(x, block, node.attribute("mode", "DCR"))


@converts("SpaceToDepth")
def space_to_depth(graph: Graph, node: NodeView) -> Any:
    x, block = _tensor(node, 0), node.attribute("blocksize")
    batch, channels, height, width = x.shape
    rows, columns = height // block, width // block
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[node.attribute("mode", "DCR")]
    blocks = graph.transpose(
        graph.reshape(x, (batch, channels, rows, block, columns, block)), order
    )
    return graph.reshape(blocks, (batch, channels * block * block, rows, columns))
