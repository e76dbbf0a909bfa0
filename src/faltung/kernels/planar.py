"""Few outputs, or planar ones: the lanes hold neighbouring pixels, and the weights are broadcast.

    sums[k, i] += Σ_d w[k, d] * window[i + offsets[d]]

This is the register tile with the roles of x and w exchanged. The window has a plane for each
channel and phase of the stride, and i runs through a plane as if it were one long row. The sums
that fall between two rows are not stored.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import starmap
from math import prod

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, minimum, select, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.epilogue import Output
from faltung.kernels.operands import Operand, block_at
from faltung.kernels.streams import Runs, Stream
from faltung.kernels.tile import Product, Series, Tile, multiply
from faltung.kernels.window import ONE_CHANNEL, InputRules, Span, gather_window
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Nest, Shape, dense_strides, dot


@dataclass(frozen=True)
class PlanarBlocks:
    """`offsets` place the table, the sums and the window in scratch."""

    tile: Tile
    block: Shape
    piece: int  # the most terms in one sum
    extents: Shape  # of a plane
    plane: int
    pitch: int  # of the sums
    lookahead: int  # how much of each plane of y to fetch before it is stored
    offsets: Shape

    def grid(self, nest: Nest) -> Shape:
        return (*map(ceil_div, nest.pixels, self.block), nest.groups)


def plane_extent(axis: Axis, outputs: int) -> int:
    return outputs + (axis.taps - 1) * axis.dilation // axis.stride


def phase_count(axis: Axis) -> int:
    return minimum(axis.stride, axis.span(1, axis.taps))


def planar_kernel(builder: Builder, worker: Worker, nest: Nest, planes: PlanarBlocks) -> None:
    table, sums, window = ((worker.scratch(builder) + at).cast(nest.dtype) for at in planes.offsets)
    table, strides, width = table.cast(WORDS), dense_strides(planes.extents), planes.tile.width
    depth, lanes, tabled = prod(nest.reduction), sums.lanes, builder.variable(0)
    for task in worker.tasks(builder):
        with builder.when(tabled.value == 0):
            tabled.value = 1
            _fill_offsets(builder, table, nest, planes)
        *position, group = unravel(task, planes.grid(nest))
        part = nest.crop(group, 0, nest.outputs, block_at(position, planes.block, nest.pixels))
        _gather(builder, worker, part, planes, window)
        segments = ceil_div(dot([n - 1 for n in part.pixels], strides) + 1, width)
        w, output = (
            Operand.bind(builder, worker, part.w, nest.dtype),
            Output.bind(builder, worker, part),
        )
        for panel in builder.range(nest.outputs, step=lanes):
            outputs = minimum(lanes, nest.outputs - panel)
            for first in builder.range(depth, step=planes.piece):
                product = Product(
                    x=w.at(panel) + first * lanes,
                    rows=Const(1),
                    steps=Const(lanes),
                    height=outputs,
                    depth=minimum(planes.piece, depth - first),
                    w=window,
                    sums=sums,
                    pitch=planes.pitch,
                    resume=first,
                    panel_rows=table + first,
                )
                _multiply_block(builder, planes, product, segments, output.y, panel)
            for k, *row in builder.grid((outputs, *part.pixels[:3])):
                line = sums + (k * planes.pitch + dot(row, strides[:3]))
                for column, count in builder.vectors(part.pixels[3], lanes):
                    output.store_row((line + column).load(), panel + k, (*row, column), count)


def _multiply_block(
    builder: Builder, planes: PlanarBlocks, whole: Product, segments: int, y: Operand, panel: int
) -> None:
    """In as many shares as there are planes of y to fetch meanwhile, one in each."""
    width = planes.tile.width
    shares = select(planes.lookahead > 0, minimum(whole.height, segments), 1)
    for share in builder.range(shares):
        first, end = (segments * n // shares for n in (share, share + 1))
        product = replace(whole, w=whole.w + first * width, sums=whole.sums + first * width)
        streams = (Stream(y.at(panel + share), Runs(planes.lookahead)),)
        series = Series(end - first, 0, width, width, whole.w, streams)
        multiply(builder, planes.tile, product, series, None)


def _fill_offsets(builder: Builder, table: Pointer, nest: Nest, planes: PlanarBlocks) -> None:
    entry, axes = builder.variable(table), nest.axes[1:]
    by_plane = dense_strides((nest.inputs, *map(phase_count, axes)), planes.plane)
    for *taps, c in builder.grid((*nest.kernel[1:], nest.inputs)):
        reaches = [(tap * axis.dilation, axis.stride) for tap, axis in zip(taps, axes, strict=True)]
        plane = dot((c, *(reach % step for reach, step in reaches)), by_plane)
        entry.value[0] = plane + dot(
            [reach // step for reach, step in reaches], dense_strides(planes.extents)[1:]
        )
        entry.value += 1


def _gather(
    builder: Builder, worker: Worker, part: Nest, planes: PlanarBlocks, window: Pointer
) -> None:
    x, plane = Operand.bind(builder, worker, part.x, part.dtype), builder.variable(window)
    counts = tuple(starmap(plane_extent, zip(part.axes, part.pixels, strict=True)))
    for c, *phases in builder.grid((part.inputs, *map(phase_count, part.axes[1:]))):
        spans = tuple(
            Span(phase - axis.before, count, axis.stride, axis.size)
            for axis, phase, count in zip(part.axes, (0, *phases), counts, strict=True)
        )
        strides = dense_strides(planes.extents)
        gather_window(
            builder,
            x.plane(c),
            spans,
            ONE_CHANNEL,
            InputRules.of(part),
            plane.value,
            strides,
        )
        plane.value += planes.plane
