"""Winograd's transform of the weights, G w, as [panel][piece][point][input][output]."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, Protocol

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, minimum, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.kernels.copies import fill_with_zeros
from faltung.kernels.denormals import Lifts
from faltung.kernels.operands import Operand
from faltung.kernels.panels import RawWeights, Reduction
from faltung.kernels.tile import Tile
from faltung.kernels.transformed.strips import (
    WEIGHT_SLICE,
    Transforms,
    transform_outer_axes,
)
from faltung.kernels.transformed.transforms import ChannelRuns, transform
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape, View, dense_strides, dot


@dataclass(frozen=True)
class Filters:
    """How the weights are read, whichever transform follows."""

    tile: Tile
    piece: int
    kernel: Shape  # of a phase
    order: Reduction
    stacked: bool  # as in `Tiles`; there is then one piece

    def depth(self, nest: Nest) -> int:
        return nest.reduction[0] * prod(axis.stride for axis in nest.axes if self.stacked)


@dataclass(frozen=True)
class Panels(Filters):
    """The transformed weights. `plane` is the distance from one point to the next."""

    transforms: Transforms
    plane: int

    @property
    def piece_size(self) -> int:
        return prod(self.transforms.points) * self.plane


class Lifting(Protocol):
    def lifts(
        self, builder: Builder, worker: Worker, dtype: np.dtype[Any], group: int
    ) -> Lifts: ...


def weights_kernel(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    panels: Panels,
    packed: View,
    buffer_size: int,
    lifting: Lifting | None,
) -> None:
    """Transform all weights, a piece of a panel for each task."""
    width, scratch = panels.tile.width, worker.scratch(builder).cast(nest.dtype)
    grid = (nest.groups, ceil_div(nest.outputs, width), ceil_div(panels.depth(nest), panels.piece))
    for task in worker.tasks(builder):
        group, panel, piece = unravel(task, grid)
        target = Operand.bind(builder, worker, packed, nest.dtype).start + task * panels.piece_size
        where = group, panel * width, piece * panels.piece
        buffers = [scratch, scratch + buffer_size]
        transform_weights(builder, worker, nest, panels, where, target, buffers, lifting)
        # No product reads the rest of a plane, but the search for denormals does.
        used = minimum(panels.piece, panels.depth(nest) - where[2]) * width
        for plane in builder.range(panels.piece_size, step=panels.plane):
            fill_with_zeros(builder, target + (plane + used), panels.plane - used)


def transform_weights(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    panels: Panels,
    where: tuple[int, int, int],
    target: Pointer,
    buffers: list[Pointer],
    lifting: Lifting | None,
) -> None:
    """One piece of one panel, from its group, first output and first input."""
    transforms, width = panels.transforms, panels.tile.width
    taps, lifts = (
        [m.width for m in transforms.weights],
        lifting and lifting.lifts(builder, worker, nest.dtype, where[0]),
    )
    planes = dense_strides(transforms.points, panels.plane)
    pack = pack_phases if panels.stacked else _pack_slices
    for (by_channel, *by_tap), first, count in pack(
        builder, worker, nest, panels, where, buffers[0]
    ):
        if lifts:
            shape = prod(taps) * count, minimum(width, nest.outputs - where[1])
            lifts.apply(builder, buffers[0], shape, width, where[1], undo=False)
        array = ChannelRuns(buffers[0], (*taps, count), (*by_tap[-transforms.rank :], by_channel))
        array = transform_outer_axes(builder, transforms.weights, array, buffers, width, width)
        result = ChannelRuns(target + first * width, (*transforms.points, count), (*planes, width))
        transform(builder, transforms.weights[-1], transforms.rank - 1, array, result, width)


def _pack_slices(
    builder: Builder, worker: Worker, nest: Nest, panels: Panels, where: Shape, buffer: Pointer
) -> Iterator[tuple[Shape, int, int]]:
    """Loop over a piece's input channels: the buffer's strides, the first, and their number."""
    (group, first_output, first_input), width = where, panels.tile.width
    outputs = minimum(width, nest.outputs - first_output)
    inputs = minimum(panels.piece, nest.reduction[0] - first_input)
    for c in builder.range(inputs, step=WEIGHT_SLICE):
        start, extents = (
            (first_input + c, 0, 0, 0),
            (minimum(WEIGHT_SLICE, inputs - c), *nest.kernel[1:]),
        )
        raw = RawWeights.bind(builder, worker, nest, group, first_output, start)
        raw.pack(builder, panels.order, extents, outputs, buffer, width)
        yield panels.order.strides(extents, width), c, extents[0]


def pack_phases(
    builder: Builder, worker: Worker, nest: Nest, panels: Filters, where: Shape, buffer: Pointer
) -> Iterator[tuple[Shape, int, int]]:
    """The same for stacked phases. Those with a tap fewer are filled up with zeros."""
    (group, first_output, _), width = where, panels.tile.width
    outputs, steps = minimum(width, nest.outputs - first_output), [a.stride for a in nest.axes[1:]]
    taps, run = tuple(map(ceil_div, nest.kernel[1:], steps)), nest.reduction[0] * steps[2]
    strides, row = dense_strides(taps, run * width), (nest.reduction[0], 1, 1, nest.kernel[3])
    for phase in builder.grid(steps[:2]):
        fill_with_zeros(builder, buffer, taps[0] * strides[0])
        for index in builder.grid(
            [ceil_div(nest.kernel[1 + a] - phase[a], steps[a]) for a in (0, 1)]
        ):
            start = (0, *(phase[a] + index[a] * steps[a] for a in (0, 1)), 0)
            raw = RawWeights.bind(builder, worker, nest, group, first_output, start)
            raw.pack(builder, panels.order, row, outputs, buffer + dot(index, strides[:2]), width)
        yield (width, *strides), dot(phase, dense_strides(steps[:2], run)), run
