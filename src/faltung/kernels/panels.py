"""Weights in the tile's order: [group][panel of output channels][reduction][channel in panel]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, minimum, round_up, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.program import Step
from faltung.jit.runner import Worker
from faltung.kernels.copies import copy_rows, fill_with_zeros
from faltung.kernels.operands import Operand, along_axis, along_channels, block_at, runs
from faltung.problem.nest import Box, Nest, Shape, View, dense_strides, dot

_PACKED_AT_ONCE = 2048


@dataclass(frozen=True)
class Reduction:
    """The summed axes (input channel, then taps), cut into pieces.

    A piece is a box, and also an interval of the summation order. So the last, shorter piece of an
    axis has the first offsets of a whole one.
    """

    extents: Shape
    piece: Shape
    channel_major: bool

    @classmethod
    def cut(cls, extents: Shape, longest: int, channel_major: bool) -> Reduction:
        piece = [1] * 4
        for axis in (3, 2, 1, 0) if channel_major else (0, 3, 2, 1):
            piece[axis] = ceil_div(extents[axis], ceil_div(extents[axis], longest))
            longest = longest // piece[axis] if piece[axis] == extents[axis] else 1
        return cls(extents, tuple(piece), channel_major)

    def ordered(self, values: Sequence[int]) -> Shape:
        """From (channel, *taps) to the order of summation."""
        return tuple(values) if self.channel_major else (*values[1:], values[0])

    def unordered(self, values: Sequence[int]) -> Shape:
        return tuple(values) if self.channel_major else (values[3], *values[:3])

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.extents, self.piece))

    def box(self, index: int) -> Box:
        position = self.unordered(unravel(index, self.ordered(self.counts)))
        return block_at(position, self.piece, self.extents)

    def strides(self, extents: Shape, width: int) -> Shape:
        """Of a box, packed."""
        return self.unordered(dense_strides(self.ordered(extents), width))


def is_channel_major(nest: Nest) -> bool:
    """Whether raw weights keep each input channel's taps together, as C order does."""
    taps = [abs(s) for s, n in zip(nest.w.axes[1:], nest.kernel[1:], strict=True) if n > 1]
    return bool(taps) and nest.inputs > 1 and abs(nest.w.axes[0]) > min(taps)


def specialise_weights(nest: Nest, reduction: Reduction) -> View:
    """Mark the unit stride that raw weights are read along."""
    if nest.w.channel == 1:
        return along_channels(nest.w)
    # An axis of length 1 has no stride to speak of, and must not break up a run.
    order = reduction.ordered(range(4))
    strides = list(nest.w.axes)
    if reduction.extents[order[-1]] == 1:
        strides[order[-1]] = next((strides[a] for a in order[::-1] if reduction.extents[a] > 1), 1)
    return along_axis(replace(nest.w, axes=tuple(strides)), order[-1])


def panels_size(nest: Nest, width: int) -> int:
    return nest.groups * round_up(nest.outputs, width) * prod(nest.reduction)


def panels_view(nest: Nest, reduction: Reduction, width: int, slot: int, offset: int = 0) -> View:
    """Valid for channels that start a panel."""
    depth = prod(nest.reduction)
    strides = reduction.strides(nest.reduction, width)
    return View(slot, round_up(nest.outputs, width) * depth, depth, strides, offset)


def pack_piece(
    builder: Builder,
    w: Operand,
    reduction: Reduction,
    extents: Shape,
    channels: int,
    panel: Pointer,
    width: int,
) -> None:
    """Pack the box of raw weights that starts at `w`. Channels past the last are harmless."""
    source = replace(w, axes=reduction.ordered(w.axes))
    _pack(builder, source, reduction.ordered(extents), channels, panel, Const(width))


@routine
def _pack(
    builder: Builder, w: Operand, extents: Shape, channels: int, panel: Pointer, width: int
) -> None:
    with builder.when(channels < width):
        fill_with_zeros(builder, panel, prod(extents) * width)
    strides = dense_strides(extents, width)
    for first, length in runs(builder, extents, [w.axes]):
        source, target = w.at(pixel=first), panel + dot(first, strides)
        copy_rows(builder, source, (w.axes[3], w.channel), target, width, (length, channels))


def packing_step(nest: Nest, channel_major: bool, width: int, slot: int, offset: int = 0) -> Step:
    reduction = Reduction.cut(nest.reduction, _PACKED_AT_ONCE, channel_major)
    raw, packed = (
        specialise_weights(nest, reduction),
        panels_view(nest, reduction, width, slot, offset),
    )
    grid = (nest.groups, ceil_div(nest.outputs, width), prod(reduction.counts))
    arguments = (raw, packed, nest.dtype, nest.outputs, reduction, Const(width), grid)
    return Step(packing_kernel, arguments, prod(grid))


def packing_kernel(
    builder: Builder,
    worker: Worker,
    raw: View,
    packed: View,
    dtype: np.dtype[Any],
    outputs: int,
    reduction: Reduction,
    width: int,
    grid: Shape,
) -> None:
    for task in worker.tasks(builder):
        group, panel, piece = unravel(task, grid)
        first, box = panel * width, reduction.box(piece)
        source, target = (
            Operand.bind(builder, worker, view.moved(group, first, box.start), dtype)
            for view in (raw, packed)
        )
        channels = minimum(width, outputs - first)
        pack_piece(builder, source, reduction, box.extents, channels, target.start, width)


def bundling_kernel(builder: Builder, worker: Worker, nest: Nest, packed: View, width: int) -> None:
    """Panels that run on from one group's outputs to the next's, number by number."""
    channels, depth = nest.groups * nest.outputs, prod(nest.reduction)
    for panel in worker.tasks(builder):
        start = Operand.bind(builder, worker, packed, nest.dtype).start + panel * depth * width
        for lane in builder.range(width):
            channel, place = (
                minimum(panel * width + lane, channels - 1),
                builder.variable(start + lane),
            )
            view = nest.w.moved(channel // nest.outputs, channel % nest.outputs)
            w = Operand.bind(builder, worker, view, nest.dtype)
            for *tap, c in builder.grid((*nest.kernel[1:], nest.inputs)):
                place.value.store(w.at(pixel=(c, *tap)).broadcast(), count=1)
                place.value += width
