"""Depthwise convolution in place: a strip of outputs slides over one vector of channels.

    y[i, :] += Σ_t x[i * stride + t, :] * w[t, :]        for each row of the kernel

The register tile loads x once for each product. Here a load serves every tap of a kernel row, and
taps that lie in the padding are skipped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from faltung.jit.arguments import Static
from faltung.jit.builder import Builder, Variable
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, is_known, maximum, minimum, select, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.census import Piece, Sequel
from faltung.kernels.copies import fill_with_zeros
from faltung.kernels.epilogue import Output
from faltung.kernels.operands import Operand, block_at
from faltung.kernels.patches import PatchShare
from faltung.kernels.prologue import BoundPrologue
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Nest, Shape, View, dot
from faltung.system.caches import CACHE_LINE


@dataclass(frozen=True)
class Strip(Static):
    """Neighbouring outputs on the last axis, and the taps that are in registers at once.

    A longer row of the kernel is taken in such segments, and `rest` taps are then left. With
    `ragged`, the channels may end within a vector.
    """

    outputs: int
    taps: int
    stride: int
    rest: int | None = None
    ragged: bool = False

    @property
    def inputs(self) -> int:
        return (self.outputs - 1) * self.stride + self.taps

    def uses(self, column: int) -> list[tuple[int, int]]:
        """The (output, tap) pairs that read an input."""
        pairs = ((i, column - i * self.stride) for i in range(self.outputs))
        return [(i, tap) for i, tap in pairs if 0 <= tap < self.taps]


def sliding_grid(nest: Nest, block: Shape, chunk: int) -> Shape:
    return (ceil_div(nest.outputs, chunk), *map(ceil_div, nest.pixels, block))


def sliding_kernel(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    strip: Strip,
    block: Shape,
    chunk: int,
    sequel: Sequel | None = None,
) -> None:
    """A task is a block of rows times a chunk of channels. Panels are one vector wide."""
    chunks, *blocks = sliding_grid(nest, block, chunk)
    for task in worker.tasks(builder):
        *position, index = unravel(task, (*blocks, chunks))
        box, first = block_at(position, block, nest.pixels), index * chunk
        part = nest.crop(0, first, minimum(chunk, nest.outputs - first), box)
        part = replace(part, x=part.x.moved(channel=first))
        w, gap = Operand.bind(builder, worker, part.w, nest.dtype), nest.axes[3].dilation
        for row in builder.grid(box.extents[:3]):
            for first_output in builder.range(
                gap if is_known(gap, 1) else minimum(gap, nest.pixels[3])
            ):
                line = part if is_known(gap, 1) else _interleaved(part, first_output)
                rows = _Rows.of(builder, worker, line, row, w, worker.scratch(builder))
                _slide(builder, strip, rows, Output.bind(builder, worker, line).moved((*row, 0)))
        if sequel:
            sequel.census.take(builder, worker, Piece(task // chunks, box, first, part.outputs))


def _interleaved(nest: Nest, first: int) -> Nest:
    """The columns of a dilated nest that lie whole gaps after one, on which it is dense."""
    gap = nest.axes[3].dilation
    axis, skipped = nest.axes[3].interleaved(first)

    def spread(view: View, start: int) -> View:
        return replace(
            view.moved(pixel=(0, 0, 0, start)), axes=(*view.axes[:3], view.axes[3] * gap)
        )

    x, y, residual = (
        spread(nest.x, skipped),
        spread(nest.y, first),
        nest.residual and spread(nest.residual, first),
    )
    return replace(nest, axes=(*nest.axes[:3], axis), x=x, y=y, residual=residual)


@dataclass(frozen=True)
class SlidingMethod:
    """The weight gradient by the same strips. Its blocks are single rows of dy.

        dw[t, :] += Σ_i dy[i, :] * x[i * stride + t, :]

    Outputs past the end of a row count as zeros, which a NaN in x would spoil: it needs a repair.
    """

    strip: Strip
    table: int  # an offset into scratch

    def sum_share(self, builder: Builder, worker: Worker, share: PatchShare) -> None:
        part, dw = share.part, Operand(share.sums, Const(1), share.strides)
        fill_with_zeros(builder, share.sums, share.patches.size)
        for _, box in share.blocks(builder, (1, 1, 1, part.pixels[3]), part.pixels):
            rows = _Rows.of(builder, worker, part, box.start[:3], dw, share.scratch + self.table)
            dy = Operand.bind(builder, worker, part.w.moved(pixel=box.start), part.dtype)
            _slide_gradient(builder, self.strip, rows, dy)


@dataclass(frozen=True)
class _Rows:
    """The kernel's rows that one row of outputs uses: `table` has their offsets into x and w."""

    axis: Axis
    channels: int
    x: Pointer
    pitch: int
    w: Operand
    table: Pointer
    count: int
    unread: Pointer
    prologue: BoundPrologue | None

    @classmethod
    def of(
        cls, builder: Builder, worker: Worker, nest: Nest, row: Shape, w: Operand, scratch: Pointer
    ) -> _Rows:
        table = scratch.cast(WORDS)
        count, (batch, depth, height, width) = builder.variable(0), nest.axes
        for taps in builder.grid(nest.kernel[1:3]):
            d, h = (
                output * axis.stride - axis.before + tap * axis.dilation
                for axis, output, tap in zip((depth, height), row[1:], taps, strict=True)
            )
            with builder.when((d >= 0) & (d < depth.size) & (h >= 0) & (h < height.size)):
                table[2 * count.value] = dot((d, h), nest.x.axes[1:3])
                table[2 * count.value + 1] = dot(taps, w.axes[1:3])
                count.value += 1
        image = nest.x.moved(pixel=(row[0] - batch.before, 0, 0, 0))
        bound = Operand.bind(builder, worker, image, nest.dtype)
        last = [
            axis.span(i + 1, axis.taps) - 1 - axis.before
            for axis, i in zip((depth, height), row[1:], strict=True)
        ]
        unread = bound.start + (last[0] * nest.x.axes[1] + (last[1] + 1) * nest.x.axes[2])
        return cls(
            width,
            nest.outputs,
            bound.start,
            image.axes[3],
            w,
            table,
            count.value,
            unread,
            bound.prologue,
        )

    def strips(self, builder: Builder, strip: Strip, next_row: Pointer) -> Iterator[_Place]:
        """Loop over strips and vectors of channels. Strips at the edges get code of their own.

        That order is too scattered for the hardware's prefetcher, so the next rows of x and of y
        or dy are fetched meanwhile, front to back.
        """
        axis, line = self.axis, CACHE_LINE // self.x.itemsize
        lines = ceil_div(strip.outputs * self.x.lanes, line)
        streams = [
            (builder.variable(self.unread), lines * strip.stride**2),
            (builder.variable(next_row), lines),
        ]
        for first in builder.range(axis.outputs, step=strip.outputs):
            left = first * strip.stride - axis.before
            inside = (left >= 0) & (left + axis.span(strip.outputs, axis.taps) <= axis.size)
            for whole in builder.branch(inside & (first + strip.outputs <= axis.outputs)):
                outputs = None if whole else _real_bits(first, strip.outputs, axis.outputs)
                x = self.x + left * self.pitch
                vectors = ((k, None) for k in builder.range(self.channels, step=x.lanes))
                for k, lanes in (
                    builder.vectors(self.channels, x.lanes) if strip.ragged else vectors
                ):
                    for ahead, count in streams:
                        for i in range(count):
                            (ahead.value + i * line).prefetch()
                        ahead.value += count * line
                    yield _Place(first, k, lanes, x + k, None if whole else left, outputs)

    def inputs(
        self, builder: Builder, place: _Place, start: _SegmentStart
    ) -> Iterator[tuple[int, Vector]]:
        loaded = load_real(
            builder, start.x, self.pitch, start.inputs, start.strip.inputs, place.lanes
        )
        if not self.prologue:
            return loaded
        change = self.prologue.moved(place.channel).function(
            builder, lambda row: row.load(place.lanes)
        )
        return ((column, change(x)) for column, x in loaded)

    def each(self, builder: Builder, strip: Strip, place: _Place) -> Iterator[_SegmentStart]:
        """Loop over the segments of the kernel's rows, but for those that lie in the padding."""
        for segment, tap in self._segments(builder, strip):
            left = None if place.left is None else place.left + tap
            bits = None if left is None else _real_bits(left, segment.inputs, self.axis.size)
            x, w = place.x + tap * self.pitch, self.w.at(place.channel) + tap * self.w.axes[3]
            with builder.when(bits is None or bits != 0):
                # Of a long row's segments, most lie within the image even at its edge.
                within = (
                    strip.rest is not None
                    and bits is not None
                    and bits == (1 << segment.inputs) - 1
                )
                for whole in builder.branch(within):
                    for entry in builder.range(2 * self.count, step=2):
                        row, taps = x + self.table[entry], w + self.table[entry + 1]
                        yield _SegmentStart(segment, row, taps, None if whole else bits)

    def _segments(self, builder: Builder, strip: Strip) -> Iterator[tuple[Strip, int]]:
        if strip.rest is None:
            yield strip, 0
            return
        for tap in builder.range(self.axis.taps - strip.rest, step=strip.taps):
            yield strip, tap
        if strip.rest:
            yield replace(strip, taps=strip.rest), self.axis.taps - strip.rest


class _Place(NamedTuple):
    """A strip at one vector of channels. One at an edge has the column of its first input, and a
    bit for each output that exists."""

    first: int
    channel: int
    lanes: int | None  # that are in use, if not all
    x: Pointer
    left: int | None
    outputs: int | None


class _SegmentStart(NamedTuple):
    """Where a segment's inputs and taps start, with a bit for each input that exists."""

    strip: Strip
    x: Pointer
    w: Pointer
    inputs: int | None


def _real_bits(first: int, count: int, size: int) -> int:
    low, high = (minimum(maximum(edge - first, 0), count) for edge in (0, size))
    return (1 << high) - (1 << low)


def _exists(bits: int | None, position: int) -> object:
    return bits is None or bits & (1 << position) != 0


def load_real(
    builder: Builder,
    start: Pointer,
    pitch: int,
    bits: int | None,
    count: int,
    lanes: int | None = None,
) -> Iterator[tuple[int, Vector]]:
    """Unroll over a row's vectors, each under the condition that it exists. None means all do."""
    for i in range(count):
        with builder.when(_exists(bits, i)):
            yield i, start.load(lanes)
        start += pitch


def add_row(
    strip: Strip,
    inputs: Iterator[tuple[int, Vector]],
    weights: list[Vector],
    sums: list[Variable[Vector]],
) -> None:
    """The products of one row of the kernel, input by input."""
    for column, x in inputs:
        for i, tap in strip.uses(column):
            sums[i].value = x.fma(weights[tap], sums[i].value).pinned()


def store_strip(
    builder: Builder,
    sums: list[Variable[Vector]],
    output: Output,
    gap: int,
    exists: Callable[[int], object],
    channel: int,
    lanes: int | None,
) -> None:
    """Outputs that lie `gap` apart. The first one exists."""

    def read(i: int, operand: Operand) -> Vector:
        column = select(exists(i), i * gap, 0) if operand is output.residual else 0
        return operand.at(channel, (0, 0, 0, column)).load(lanes, operand.channel)

    reads = [partial(read, i) for i in range(len(sums))]
    for i, result in enumerate(output.finish_all(builder, [s.value for s in sums], reads)):
        with builder.when(i == 0 or exists(i)):
            output.y.at(channel, (0, 0, 0, i * gap)).store(result, lanes, output.y.channel)


@routine
def _slide(builder: Builder, strip: Strip, rows: _Rows, output: Output) -> None:
    for place in rows.strips(builder, strip, output.y.at(pixel=(0, 0, 1, 0))):
        sums = [builder.variable(builder.zero(rows.x.dtype)) for _ in range(strip.outputs)]
        for start in rows.each(builder, strip, place):
            weights = [(start.w + tap * start.w.lanes).load() for tap in range(start.strip.taps)]
            add_row(start.strip, rows.inputs(builder, place, start), weights, sums)
        y, exists = output.moved((0, 0, 0, place.first)), partial(_exists, place.outputs)
        store_strip(builder, sums, y, 1, exists, place.channel, place.lanes)


@routine
def _slide_gradient(builder: Builder, strip: Strip, rows: _Rows, dy: Operand) -> None:
    zero, pitch = builder.zero(dy.start.dtype), dy.axes[3]
    for place in rows.strips(builder, strip, dy.at(pixel=(0, 0, 1, 0))):
        start = dy.at(place.channel, (0, 0, 0, place.first))
        gradients = [builder.variable(zero) for _ in range(strip.outputs)]
        for i, gradient in load_real(builder, start, pitch, place.outputs, strip.outputs):
            gradients[i].value = gradient
        for row in rows.each(builder, strip, place):
            segment, dw = row.strip, row.w
            sums = [builder.variable(zero) for _ in range(segment.taps)]
            for column, x in rows.inputs(builder, place, row):
                for i, tap in segment.uses(column):
                    sums[tap].value = x.fma(gradients[i].value, sums[tap].value).pinned()
            for total in sums:
                dw.store(dw.load() + total.value)
                dw += rows.w.axes[3]
