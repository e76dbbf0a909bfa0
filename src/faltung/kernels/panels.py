"""Weights in the tile's order: [group][panel of output channels][reduction][channel in panel]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from operator import or_

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, minimum, round_up, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.steps import Step
from faltung.jit.storage import Storage
from faltung.kernels.copies import copy_rows, fill_with_zeros
from faltung.kernels.operands import Operand, along_axis, along_channels, block_at, rounding, runs
from faltung.problem.dtypes import INT32, bit_dtype
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, View, dense_strides, dot
from faltung.problem.values import changed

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
    def cut(cls, extents: Shape, longest: int, channel_major: bool, grain: int = 1) -> Reduction:
        """The channels are cut at multiples of `grain` only."""
        piece, grains, longest = [1] * 4, (extents[0] // grain, *extents[1:]), longest // grain
        for axis in (3, 2, 1, 0) if channel_major else (0, 3, 2, 1):
            piece[axis] = ceil_div(grains[axis], ceil_div(grains[axis], longest))
            longest = longest // piece[axis] if piece[axis] == grains[axis] else 1
        return cls(extents, (piece[0] * grain, *piece[1:]), channel_major)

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
    return bool(taps) and not nest.terms and nest.inputs > 1 and abs(nest.w.axes[0]) > min(taps)


def specialise_weights(nest: Nest, reduction: Reduction) -> View:
    """Mark the unit stride that raw weights are read along."""
    if nest.w.channel == 1:
        return along_channels(nest.w)
    # An axis of length 1 has no stride to speak of, and must not break up a run.
    order = reduction.ordered(range(4))
    strides = list(nest.w.axes)
    if reduction.extents[order[-1]] == 1 and not nest.terms:
        strides[order[-1]] = next((strides[a] for a in order[::-1] if reduction.extents[a] > 1), 1)
    return along_axis(replace(nest.w, axes=tuple(strides)), order[-1])


def panels_size(nest: Nest, width: int) -> int:
    return nest.groups * round_up(nest.outputs, width) * prod(nest.reduction)


def panels_view(nest: Nest, reduction: Reduction, width: int, slot: int, offset: int = 0) -> View:
    """Valid for channels that start a panel."""
    depth = prod(nest.reduction)
    strides = reduction.strides(nest.reduction, width)
    return View(slot, round_up(nest.outputs, width) * depth, depth, strides, offset)


@dataclass(frozen=True)
class RawWeights:
    """From some output channel and place in the reduction on. `inputs` channels are left."""

    w: Operand
    zeros: Operand | None
    inputs: int
    terms: str | None

    @classmethod
    def bind(
        cls, builder: Builder, worker: Worker, nest: Nest, group: int, output: int, start: Shape
    ) -> RawWeights:
        first, dtype = start[0] * nest.fold, nest.dtype
        if nest.terms and not nest.rounds_factors:
            dtype = INT32
        w = nest.w.moved(group, output, (first, *start[1:]))
        zeros = None
        if nest.w_zero:
            zeros = Operand.bind(builder, worker, nest.w_zero.moved(group, output), dtype)
        return cls(Operand.bind(builder, worker, w, dtype), zeros, nest.inputs - first, nest.terms)

    def pack(
        self,
        builder: Builder,
        reduction: Reduction,
        extents: Shape,
        channels: int,
        panel: Pointer,
        width: int,
        low: int | None = None,
    ) -> None:
        """Pack a box of the reduction. Channels past the last are harmless.

        Split weights have their low parts in another panel, at a distance of `low`.
        """
        source = replace(self, w=replace(self.w, axes=reduction.ordered(self.w.axes)))
        rows = panel
        if self.terms and self.w.start.dtype == INT32:
            rows = panel.cast(INT32, Storage(bit_dtype(self.terms).name))
        elif self.terms:
            rows = rounding(panel, low)
        _pack(builder, source, reduction.ordered(extents), channels, rows, Const(width))


@routine
def _pack(
    builder: Builder, raw: RawWeights, extents: Shape, channels: int, rows: Pointer, width: int
) -> None:
    """Terms first get a row each. Their input channels are the last of the `extents`."""
    w, fold = raw.w, rows.dtype.itemsize // rows.itemsize
    strides = dense_strides((*extents[:3], extents[3] * fold), width)
    real = (*extents[:3], minimum(extents[3] * fold, raw.inputs)) if raw.terms else extents
    with builder.when((channels < width) | (prod(real) < prod(extents) * fold)):
        for plane in rows.planes:
            fill_with_zeros(builder, plane.cast(rows.dtype), prod(extents) * width)
    for first, length in runs(builder, real, [w.axes, strides]):
        source, target = w.at(pixel=first), rows + dot(first, strides)
        copy_rows(builder, source, (w.axes[3], w.channel), target, width, (length, channels))
        if raw.zeros:
            _subtract(builder, raw.zeros, target, width, (length, channels))
    if raw.terms:
        interleave(builder, rows, prod(extents), width)


def _subtract(
    builder: Builder, zeros: Operand, rows: Pointer, pitch: int, shape: tuple[int, int]
) -> None:
    for k, count in builder.vectors(shape[1], rows.lanes):
        zero = zeros.at(k).load(count, zeros.channel)
        for row in builder.range(shape[0]):
            place = rows + (row * pitch + k)
            place.store(place.load() - zero)


def interleave(builder: Builder, terms: Pointer, depth: int, width: int) -> None:
    """Rows of terms become `depth` rows of words, in the same place."""
    bits, starts = 8 * terms.itemsize, range(0, width, terms.lanes)
    for row in builder.range(depth):
        for plane in terms.planes:
            words = plane.cast(INT32) + row * width
            rows = words.cast(INT32, Storage(f"uint{bits}"))
            columns = [[(rows + (i * width + k)).load() for i in range(32 // bits)] for k in starts]
            for k, column in zip(starts, columns, strict=True):
                (words + k).store(reduce(or_, (term << i * bits for i, term in enumerate(column))))


def packing_step(nest: Nest, channel_major: bool, width: int, slot: int, offset: int = 0) -> Step:
    reduction = Reduction.cut(nest.reduction, _PACKED_AT_ONCE, channel_major, nest.grain)
    raw = changed(nest, w=specialise_weights(nest, reduction)).weights_only()
    packed = panels_view(nest, reduction, width, slot, offset)
    grid = (nest.groups, ceil_div(nest.outputs, width), prod(reduction.counts))
    return Step(packing_kernel, (raw, packed, reduction, Const(width), grid), prod(grid))


def packing_kernel(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    packed: View,
    reduction: Reduction,
    width: int,
    grid: Shape,
) -> None:
    for task in worker.tasks(builder):
        group, panel, piece = unravel(task, grid)
        first, box = panel * width, reduction.box(piece)
        raw = RawWeights.bind(builder, worker, nest, group, first, box.start)
        target = Operand.bind(builder, worker, packed.moved(group, first, box.start), nest.dtype)
        channels = minimum(width, nest.outputs - first)
        raw.pack(builder, reduction, box.extents, channels, target.start, width)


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
