"""Views, copies and joins. Strides are PyTorch's concern only where a tensor leaves a region."""

from __future__ import annotations

import operator
from functools import partial
from math import prod
from typing import Any

import torch

from faltung.graph.building.core import Tensor, checked_axis
from faltung.graph.graph import Graph
from faltung.graph.sizes import are_known
from faltung.graph.training.forward import Differentiable
from faltung.torch._compile.converters.table import batched, converts, listed, require

_view = partial(converts, may_alias=True)


@_view("contiguous", "clone", "cpu")
@_view("to", "type", "type_as", "float", "double", "half", "bfloat16")
def _same(graph: Graph, input: Any, *args: Any, **kwargs: Any) -> Any:
    return input


@_view("detach")
def _detach(graph: Graph, input: Any) -> Any:
    return graph.detach(input) if isinstance(graph, Differentiable) else input


@_view("dropout", "dropout1d", "dropout2d", "dropout3d")
def _dropout(
    graph: Graph, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    require(not training or p == 0, "it drops values at random")
    return input


@_view("view", "reshape")
def _reshape(graph: Graph, input: Any, *sizes: Any, shape: Any = None) -> Any:
    require(not any(isinstance(size, torch.dtype) for size in sizes), "it reinterprets bits")
    return graph.reshape(input, listed(sizes) if shape is None else shape)


@_view("view_as", "reshape_as")
def _reshape_as(graph: Graph, input: Any, other: Any) -> Any:
    return graph.reshape(input, other.shape)


@_view("flatten")
def _flatten(graph: Graph, input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = checked_axis(start_dim, input.ndim), checked_axis(end_dim, input.ndim) + 1
    shape = input.shape
    return graph.reshape(input, (*shape[:start], prod(shape[start:end]), *shape[end:]))


@_view("unflatten")
def _unflatten(graph: Graph, input: Any, dim: int, sizes: Any) -> Any:
    axis = checked_axis(dim, input.ndim)
    return graph.reshape(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


@_view("squeeze")
def _squeeze(graph: Graph, input: Any, *dims: Any, dim: Any = None) -> Any:
    given = listed(dims if dim is None else [dim]) if dims or dim is not None else range(input.ndim)
    axes = {checked_axis(axis, input.ndim) for axis in given}
    return graph.reshape(input, [n for a, n in enumerate(input.shape) if a not in axes or n != 1])


@_view("unsqueeze")
def _unsqueeze(graph: Graph, input: Any, dim: int) -> Any:
    axis = checked_axis(dim, input.ndim + 1)
    return graph.reshape(input, (*input.shape[:axis], 1, *input.shape[axis:]))


@_view("permute")
def _permute(graph: Graph, input: Any, *axes: Any, dims: Any = None) -> Any:
    return graph.transpose(input, listed(axes) if dims is None else dims)


@_view("transpose", "swapaxes")
def _transpose(graph: Graph, input: Any, dim0: int, dim1: int) -> Any:
    axes = list(range(input.ndim))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return graph.transpose(input, axes)


@_view("t")
def _t(graph: Graph, input: Any) -> Any:
    return graph.transpose(input, range(input.ndim)[::-1])


@_view("movedim", "moveaxis")
def _movedim(graph: Graph, input: Any, source: int, destination: int) -> Any:
    axes = list(range(input.ndim))
    axes.insert(checked_axis(destination, input.ndim), axes.pop(source))
    return graph.transpose(input, axes)


@_view("expand")
def _expand(graph: Graph, input: Any, *sizes: Any) -> Any:
    return graph.expand(input, [1 if n == -1 else n for n in listed(sizes)])


@_view("expand_as")
def _expand_as(graph: Graph, input: Any, other: Any) -> Any:
    return graph.expand(input, other.shape)


@_view("narrow")
def _narrow(graph: Graph, input: Any, dim: int, start: Any, length: Any) -> Any:
    return graph.slice(graph.slice(input, dim, start), dim, None, length)


@_view("select")
def _select(graph: Graph, input: Any, dim: int, index: Any) -> Any:
    return _squeeze(graph, _narrow_to_one(graph, input, dim, index), dim)


def _narrow_to_one(graph: Graph, x: Any, axis: int, index: Any) -> Any:
    shape = list(x.shape)
    shape[axis] = 1
    return graph.reshape(_narrow(graph, x, axis, index, 1), shape)


@_view(operator.getitem)
def _getitem(graph: Graph, input: Any, index: Any) -> Any:
    if not isinstance(input, Tensor):
        return input[index]
    entries = index if isinstance(index, tuple) else (index,)
    require(not any(isinstance(e, Tensor | list | tuple | bool) for e in entries), "it gathers")
    skipped, axis = input.ndim - sum(e is not None and e is not ... for e in entries), 0
    for entry in entries:
        if entry is ...:
            axis += skipped
        elif entry is None:
            input, axis = _unsqueeze(graph, input, axis), axis + 1
        elif isinstance(entry, slice):
            if entry != slice(None):
                input = graph.slice(input, axis, entry.start, entry.stop, entry.step)
            axis += 1
        else:
            input = _select(graph, input, axis, entry)
    return input


@_view("chunk")
def _chunk(graph: Graph, input: Any, chunks: int, dim: int = 0) -> Any:
    """PyTorch leaves out parts that would be empty."""
    return tuple(part for part in graph.split(input, chunks, dim) if part.shape[dim] != 0)


@_view("split")
def _split(graph: Graph, input: Any, split_size_or_sections: Any, dim: int = 0) -> Any:
    sizes, extent = split_size_or_sections, input.shape[dim]
    if not isinstance(sizes, tuple | list):
        require(are_known(sizes, extent), "the number of parts varies")
        sizes = [min(sizes, extent - start) for start in range(0, extent, sizes)]
    return graph.split(input, sizes, dim)


@_view("unbind")
def _unbind(graph: Graph, input: Any, dim: int = 0) -> Any:
    return tuple(_select(graph, input, dim, index) for index in range(input.shape[dim]))


@converts("cat", "concat", "concatenate")
def _cat(graph: Graph, tensors: Any, dim: int = 0, *, axis: int | None = None) -> Any:
    return graph.concat(tensors, dim if axis is None else axis)


@converts("stack")
def _stack(graph: Graph, tensors: Any, dim: int = 0) -> Any:
    return graph.concat([_unsqueeze(graph, tensor, dim) for tensor in tensors], dim)


@converts("repeat")
def _repeat(graph: Graph, input: Any, *repeats: Any) -> Any:
    counts = listed(repeats)
    shape = (1,) * (len(counts) - input.ndim) + input.shape
    apart = graph.reshape(input, [n for size in shape for n in (1, size)])
    copies = graph.expand(apart, [n for count in counts for n in (count, 1)])
    return graph.reshape(copies, list(map(operator.mul, counts, shape)))


@converts("repeat_interleave")
def _repeat_interleave(graph: Graph, input: Any, repeats: int, dim: int) -> Any:
    axis, shape = checked_axis(dim, input.ndim), list(input.shape)
    shape[axis] *= repeats
    unit = [1] * (input.ndim - axis - 1)
    return graph.reshape(graph.expand(_unsqueeze(graph, input, axis + 1), (repeats, *unit)), shape)


@converts("pixel_shuffle")
def _pixel_shuffle(graph: Graph, input: Any, upscale_factor: int) -> Any:
    require(input.ndim <= 4, "it has several batch axes")
    return batched(graph, input, 2, lambda x: graph.depth_to_space(x, upscale_factor))


@converts("pixel_unshuffle")
def _pixel_unshuffle(graph: Graph, input: Any, downscale_factor: int) -> Any:
    *outer, channels, height, width = input.shape
    block = downscale_factor
    height, width = height // block, width // block
    blocks = graph.reshape(input, (*outer, channels, height, block, width, block))
    moved = graph.transpose(blocks, (*range(len(outer) + 1), -3, -1, -4, -2))
    return graph.reshape(moved, (*outer, channels * block * block, height, width))


@_view("channel_shuffle")  # its example is a view if nothing moves
def _channel_shuffle(graph: Graph, input: Any, groups: int) -> Any:
    grouped = _unflatten(graph, input, 1, (groups, input.shape[1] // groups))
    return graph.reshape(_transpose(graph, grouped, 1, 2), input.shape)
