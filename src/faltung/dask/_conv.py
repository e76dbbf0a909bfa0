"""One convolution of a chunked array."""

from __future__ import annotations

from typing import Any

import dask.array

from faltung.api.arrays import Array, readable
from faltung.dask._cuts import Cut, sliding, whole
from faltung.dask._models import runner_of
from faltung.dask._sources import TileSource
from faltung.dask._tasks import Operand, Output, lazy_arrays
from faltung.graph.compiled import CompiledGraph
from faltung.graph.graph import Graph
from faltung.problem import layout
from faltung.problem.activation import ActivationLike
from faltung.problem.checks import choice, float_dtype
from faltung.problem.geometry import Geometry, Padding, PerAxis, check_ranks, make_geometry
from faltung.problem.nest import Shape


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    residual: Any = None,
    activation: ActivationLike = None,
    data_format: str = "channels_first",
    threads: int = 1,
) -> dask.array.Array:
    """`faltung.conv`, lazily and chunk by chunk, under the options that are in force now.

    x: (N, C, *spatial), where N may be left out. It is a Dask array with any chunks, or an array
        that can be sliced, such as Zarr's. Integers are converted to the dtype of w.
    w, bias: (K, C/groups, *kernel) and (K,), in memory. They are copied.
    residual: an array like x that broadcasts to the output.
    threads: for each task. Dask already runs one task on each core.

    Returns a Dask array (N, K, *spatial). Its chunks are those of x, divided by the stride.
    """
    image, w = TileSource("x", x), readable("w", w)
    float_dtype("the dtype of w", w.dtype)
    choice("data_format", data_format, layout.DATA_FORMATS)
    check_ranks("x", image.shape, w.shape)
    image.add_axes((0,) * (w.ndim - len(image.shape)))
    axes = layout.image_axes(w.ndim - 2, True, data_format)
    w = w.transpose(layout.weight_axes(w.ndim - 2, data_format))
    geometry = make_geometry(w.shape, stride, padding, dilation, groups, padding_mode)
    shape = layout.place(geometry.output_shape(layout.pick(image.shape, axes)), axes)

    cuts = _cuts(image, geometry, axes, shape)
    operands = [Operand(image, image.blocks(w.dtype, padding_mode), [cut.reads for cut in cuts])]
    if residual is not None:
        operands.append(_residual(TileSource("residual", residual), operands[0], cuts, shape))
    graph = _unpadded(w, bias, geometry, activation, axes, len(operands))
    outputs = [Output(shape, w.dtype)]
    (y,) = lazy_arrays(
        "conv", runner_of(graph, threads), operands, cuts, outputs, drops_batch=bool(image.absent)
    )
    return y


def _cuts(image: TileSource, geometry: Geometry, axes: Shape, shape: Shape) -> list[Cut]:
    batch, channels, *spatial = axes
    cuts = {
        batch: sliding(batch, image.edges(batch), shape[batch]),
        channels: whole(image.shape[channels]),
    }
    padding = geometry.padding_for(layout.pick(image.shape, spatial))
    windows = zip(spatial, geometry.spans, geometry.stride, padding, strict=True)
    for axis, span, stride, (before, _) in windows:
        cuts[axis] = sliding(axis, image.edges(axis), shape[axis], span, stride, before)
    return [cuts[axis] for axis in sorted(cuts)]


def _residual(residual: TileSource, image: Operand, cuts: list[Cut], shape: Shape) -> Operand:
    """Its tiles are broadcast by the kernel, so axes of one element stay so."""
    given, wanted = residual.shape, shape[len(image.source.absent) :]
    pairs = zip(reversed(given), reversed(wanted), strict=False)
    if len(given) > len(wanted) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"residual must broadcast to the output's shape, {wanted}, got {given}")
    residual.add_axes(tuple(range(len(shape) - len(given))))
    reads = [
        cut.shares[0].kept if cut.shares and size > 1 else [range(size)] * len(cut.reads)
        for cut, size in zip(cuts, residual.shape, strict=True)
    ]
    return Operand(residual, residual.blocks(image.blocks.dtype), reads)


def _unpadded(
    w: Array, bias: Any, geometry: Geometry, activation: ActivationLike, axes: Shape, inputs: int
) -> CompiledGraph:
    """A graph, since that keeps its packed weights from one size of tile to the next."""
    graph, free = Graph(), [None] * w.ndim
    names = ("x", "residual")[:inputs]
    x, *residual = (graph.transpose(graph.input(name, free, w.dtype), axes) for name in names)
    y = graph.conv(
        x,
        w,
        bias,
        stride=geometry.stride,
        dilation=geometry.dilation,
        groups=geometry.groups,
        residual=residual[0] if residual else None,
        activation=activation,
        name="conv",
    )
    return graph.compile(graph.transpose(y, layout.place(range(w.ndim), axes)))
